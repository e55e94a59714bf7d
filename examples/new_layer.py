"""A new layer type, Snake: `x + sin(a x)² / a`, with a learned `a` for each channel. Run this file to check it."""

import math

from numba import njit

import jitcaffe


@njit
def snake(x, a, y):
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            for i in range(x.shape[2]):
                y[n, c, i] = x[n, c, i] + math.sin(a[c] * x[n, c, i]) ** 2 / a[c]


@njit
def snake_gradients(dy, x, a, dx, da):
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            for i in range(x.shape[2]):
                angle = a[c] * x[n, c, i]
                dx[n, c, i] = dy[n, c, i] * (1 + math.sin(2 * angle))
                da[c] += dy[n, c, i] * (angle * math.sin(2 * angle) - math.sin(angle) ** 2) / a[c] ** 2


def by_channel(array):
    return array.reshape(*array.shape[:2], -1)


@jitcaffe.register_layer("Snake")
class Snake(jitcaffe.Layer):
    def setup(self, bottom, top):
        self.parameter(0, [bottom[0].shape[1]], 1)

    def reshape(self, bottom, top):
        if bottom[0] is top[0] or bottom[0].shape[1:2] != self.blobs[0].shape:
            raise jitcaffe.errors.ShapeError("Snake needs a top of its own, and a fixed number of channels")
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        snake(by_channel(bottom[0].data), self.blobs[0].data, by_channel(top[0].data))

    def backward(self, top, propagate_down, bottom):
        x, a = bottom[0], self.blobs[0]
        snake_gradients(by_channel(top[0].diff), by_channel(x.data), a.data, by_channel(x.diff), a.diff)


if __name__ == "__main__":
    jitcaffe.check_gradient(Snake, (2, 3, 4, 5))
    print("Snake's gradients are right.")
