"""A ReLU and a GEMM for the GPU. Run this file on a card to check and time both."""

from numba import cuda

import jitcaffe
from jitcaffe import layers, ops

TILE = 16


@ops.relu.forward.implementation(device="cuda")
@cuda.jit
def gpu_relu(x, y, negative_slope):
    i = cuda.grid(1)  # there is a thread for each element of y, and perhaps a few more
    if i < y.size:
        y[i] = x[i] if x[i] > 0 else negative_slope * x[i]


def block_for_each_tile(c):
    rows, columns = c
    return (-(-columns // TILE), -(-rows // TILE)), (TILE, TILE)


@ops.gemm.forward.implementation(device="cuda", launch=block_for_each_tile)
@cuda.jit
def tiled_gemm(a, b, c):
    left = cuda.shared.array((TILE, TILE), c.dtype)
    right = cuda.shared.array((TILE, TILE), c.dtype)
    (column, row), x, y = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y
    is_inside = row < c.shape[0] and column < c.shape[1]
    total = c[row, column] if is_inside else c.dtype.type(0)
    for first in range(0, a.shape[1], TILE):
        left[y, x] = a[row, first + x] if row < a.shape[0] and first + x < a.shape[1] else 0
        right[y, x] = b[first + y, column] if first + y < b.shape[0] and column < b.shape[1] else 0
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    if is_inside:
        c[row, column] = total


def small_net(**options):
    spec = jitcaffe.NetSpec()
    spec.data = layers.Input(shape={"dim": [3, 20]})
    spec.fc = layers.InnerProduct(spec.data, num_output=7, weight_filler={"type": "xavier"})
    spec.relu = layers.ReLU(spec.fc, in_place=True)
    spec.prob = layers.Softmax(spec.relu)
    return jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, **options)


if __name__ == "__main__":
    jitcaffe.set_mode_gpu()
    print(jitcaffe.compare(gpu_relu, shape=(64, 96, 55, 55)))
    print(jitcaffe.compare(tiled_gemm, shape=(1024, 1024, 1024)))
    print(small_net(kernels=[gpu_relu, tiled_gemm]).explain())
