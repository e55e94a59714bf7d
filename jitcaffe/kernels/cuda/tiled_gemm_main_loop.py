"""The inner loop of the tiled GEMM: a thread updates its accumulators from two panels in shared memory.

A panel has one row for each k. The lanes of a warp form an 8 x 4 grid, and each owns vectors of 4 rows and of 4
columns. The FMA and tensor-core loops use the same assignment, so they share the rest of the kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import VECTOR_LANES, Memory, divmod_u32, load, mma_m16n8k8, to_tf32
from jitcaffe.kernels.cuda.runtime.jit import Scalar, device_function, unroll
from jitcaffe.kernels.cuda.tiled_gemm_config import GemmTile

PANEL_PADDING = 4  # elements added to each panel row, to avoid shared memory bank conflicts
# The distances between a thread's consecutive vectors of rows and of columns.
ROW_VECTOR_STRIDE = 8 * VECTOR_LANES
COLUMN_VECTOR_STRIDE = 4 * VECTOR_LANES


def create_fma_main_loop(tile: GemmTile) -> Callable[..., None]:
    rows = tile.thread_rows
    columns = tile.thread_columns
    tile_k = tile.k
    a_stride = tile.rows + PANEL_PADDING
    b_stride = tile.columns + PANEL_PADDING

    @device_function
    def accumulate(k: int, accumulators: Any, a: Memory, a_offset: int, b: Memory, b_offset: int) -> None:
        for row_vector in range(rows // VECTOR_LANES):
            a_values = load(a, a_offset + k * a_stride + row_vector * ROW_VECTOR_STRIDE, VECTOR_LANES)
            for column_vector in range(columns // VECTOR_LANES):
                b_values = load(b, b_offset + k * b_stride + column_vector * COLUMN_VECTOR_STRIDE, VECTOR_LANES)
                for i in range(VECTOR_LANES):
                    for j in range(VECTOR_LANES):
                        accumulators[(row_vector * VECTOR_LANES + i) * columns + column_vector * VECTOR_LANES + j] += (
                            a_values[i] * b_values[j]
                        )

    return unroll(accumulate, tile_k)


def create_mma_main_loop(tile: GemmTile, uses_3xtf32: bool) -> Callable[..., None]:
    """If `uses_3xtf32`, operands are split into high and low parts, and three MMAs approach float32 accuracy."""
    rows = tile.thread_rows
    columns = tile.thread_columns
    tile_k = tile.k
    a_stride = tile.rows + PANEL_PADDING
    b_stride = tile.columns + PANEL_PADDING

    @device_function
    def multiply_fragments(a: tuple[Scalar, ...], b: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        """Starts from zero: tensor cores truncate when they accumulate, so long sums use ordinary additions."""
        a_high = to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3])
        b_high = (to_tf32(b[0]), to_tf32(b[1]))
        zero = np.float32(0)
        accumulators = zero, zero, zero, zero
        if uses_3xtf32:
            a_low = a[0] - a_high[0], a[1] - a_high[1], a[2] - a_high[2], a[3] - a_high[3]
            accumulators = mma_m16n8k8(a_low, b_high, accumulators)
            accumulators = mma_m16n8k8(a_high, (b[0] - b_high[0], b[1] - b_high[1]), accumulators)
        return mma_m16n8k8(a_high, b_high, accumulators)

    @device_function
    def accumulate(index: int, accumulators: Any, a: Memory, a_offset: int, b: Memory, b_offset: int) -> None:
        """Update a 2 x 2 block of the thread's accumulators over 8 values of k."""
        quotient, j = divmod_u32(2 * index, columns)
        k_block, i = divmod_u32(2 * quotient, rows)
        # The instruction's k = t and t + 4 map to the panels' 2t and 2t + 1, and its column g to vector g // 2.
        g = cuda.threadIdx.x >> 2 & 7
        t = cuda.threadIdx.x & 3
        a_offset += (8 * k_block + 2 * t) * a_stride + i // VECTOR_LANES * ROW_VECTOR_STRIDE + i % VECTOR_LANES
        b_offset += (
            (8 * k_block + 2 * t) * b_stride
            + j // VECTOR_LANES * COLUMN_VECTOR_STRIDE
            + j % VECTOR_LANES
            + ((g >> 1) - t) * VECTOR_LANES
            + (g & 1)
        )
        a_even_k = load(a, a_offset, 2)
        a_odd_k = load(a, a_offset + a_stride, 2)
        fragment = multiply_fragments(
            (a_even_k[0], a_even_k[1], a_odd_k[0], a_odd_k[1]), (b[b_offset], b[b_offset + b_stride])
        )
        for element in range(4):
            accumulators[(i + element // 2) * columns + j + element % 2] += fragment[element]

    return unroll(accumulate, rows * columns * tile_k // 32)
