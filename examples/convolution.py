"""Convolution twice: by a GEMM alone, and channels-last with packed weights. Run this file to check and time both."""

import numpy as np
from numba import njit

import jitcaffe
from jitcaffe import layers, ops
from jitcaffe.lab import simd


@ops.gemm.forward.implementation(device="cpu")
@njit
def plain_gemm(a, b, c):
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


def outputs_last(w):
    return np.ascontiguousarray(w.transpose(2, 3, 1, 0))


@njit
def convolve_row(task, x, w, bias, y, stride, pad):
    image, row = divmod(task, y.shape[1])
    height, width, inputs, outputs = w.shape
    lanes = simd.lanes(y, 8)
    for first in range(0, outputs, lanes):
        for column in range(y.shape[2]):
            top, left, count = row * stride[0] - pad[0], column * stride[1] - pad[1], outputs - first
            sums = simd.load_first(bias, first, lanes, count)
            for i in range(max(0, -top), min(height, x.shape[1] - top)):
                for j in range(max(0, -left), min(width, x.shape[2] - left)):
                    for c in range(inputs):
                        weights = simd.load_first(w, ((i * width + j) * inputs + c) * outputs + first, lanes, count)
                        sums += x[image, top + i, left + j, c] * weights
            simd.store_first(y, (task * y.shape[2] + column) * outputs + first, sums, count)


@ops.convolution.forward.implementation(layout="channels_last", pack=outputs_last, supports=lambda x: len(x) == 4)
@njit
def vector_convolution(x, w, bias, y, stride, pad):
    simd.parallel_for(convolve_row, y.shape[0] * y.shape[1], x, w, bias, y, stride, pad)


def small_net(**options):
    spec, filler = jitcaffe.NetSpec(), {"weight_filler": {"type": "xavier"}}
    spec.data = layers.Input(shape={"dim": [2, 16, 28, 28]})
    spec.conv1 = layers.Convolution(spec.data, num_output=64, kernel_size=3, pad=1, **filler)
    spec.relu1 = layers.ReLU(spec.conv1, in_place=True)
    spec.conv2 = layers.Convolution(spec.relu1, num_output=64, kernel_size=3, stride=2, **filler)
    spec.relu2 = layers.ReLU(spec.conv2, in_place=True)
    return jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, **options)


if __name__ == "__main__":
    print(jitcaffe.compare(vector_convolution, shape=(1, 64, 28, 28), num_output=64, kernel_size=3, pad=1))
    print(jitcaffe.compare(plain_gemm, net=small_net()))
    print(small_net(kernels={"conv1": vector_convolution}).explain())
