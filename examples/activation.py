"""A ReLU, first as a plain loop and then with vectors and threads. Run this file to check and time both."""

from numba import njit

import jitcaffe
from jitcaffe.lab import simd

CHUNK = 16384  # elements in a task


@jitcaffe.ops.relu.forward.implementation(device="cpu")
@njit
def plain_relu(x, y, negative_slope):
    for i in range(x.size):
        y[i] = x[i] if x[i] > 0 else negative_slope * x[i]


@njit
def relu_chunk(task, x, y, negative_slope):
    lanes = simd.lanes(x, 2)
    for i in range(task * CHUNK, min((task + 1) * CHUNK, x.size), lanes):
        values = simd.load_first(x, i, lanes, x.size - i)
        simd.store_first(y, i, simd.where(values > 0, values, negative_slope * values), x.size - i)


@jitcaffe.ops.relu.forward.implementation(device="cpu")
@njit
def vector_relu(x, y, negative_slope):
    simd.parallel_for(relu_chunk, -(-x.size // CHUNK), x, y, negative_slope)


if __name__ == "__main__":
    for kernel in plain_relu, vector_relu:
        print(jitcaffe.compare(kernel, shape=(8, 32, 28, 28)))
