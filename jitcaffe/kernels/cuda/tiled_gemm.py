"""The tiled implicit GEMM behind inner product, convolution, deconvolution and their gradients.

Both operands are read through indirection tables, so a convolution needs no im2col buffer and no padding. A block
prefetches the next panels into registers while it multiplies the current ones from shared memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda import tiled_gemm_main_loop
from jitcaffe.kernels.cuda.epilogue import add_residual, apply_bias_and_activation
from jitcaffe.kernels.cuda.operands import AccessPattern, GemmSize, Operand, OperandTables, get_gemm_size
from jitcaffe.kernels.cuda.runtime.intrinsics import (
    VECTOR_ALIGNMENT,
    VECTOR_LANES,
    Memory,
    divmod_u32,
    is_non_null,
    load,
    store,
)
from jitcaffe.kernels.cuda.runtime.jit import (
    REGISTER_FILE_SIZE,
    CudaKernel,
    Launch,
    LaunchConfig,
    Out,
    Scalar,
    device_function,
    kernel_template,
    unroll,
)
from jitcaffe.kernels.cuda.runtime.threads import get_current_device
from jitcaffe.kernels.cuda.split_k import PartialSums, reduce_splits
from jitcaffe.kernels.cuda.tiled_gemm_config import GemmTile, SplitKConfig, choose_split_k_config
from jitcaffe.kernels.cuda.tiled_gemm_main_loop import COLUMN_VECTOR_STRIDE, PANEL_PADDING, ROW_VECTOR_STRIDE
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.runtime.memory import ceil_divide

_MMA_ARITHMETICS = "3xtf32", "tf32"  # under any other, this kernel uses FMA


def _create_panel_loader(
    access: AccessPattern, panel_width: int, tile: GemmTile
) -> tuple[int, Callable[..., None], Callable[..., None]]:
    """Return a thread's register count, a function that loads them from global memory, and one that stores a panel."""
    is_along_k, lanes = access
    threads = tile.threads
    panel_stride = panel_width + PANEL_PADDING
    vectors_per_line = (tile.k if is_along_k else panel_width) // lanes
    vectors_per_thread = panel_width * tile.k // lanes // threads

    @device_function
    def get_panel_coordinates(vector: int) -> tuple[int, int]:
        """The (row, k) of this thread's `vector` within the panel."""
        major, minor = divmod_u32(cuda.threadIdx.x, vectors_per_line)
        major = major + vector * (threads // vectors_per_line)
        minor = minor * lanes
        return (major, minor) if is_along_k else (minor, major)

    @device_function
    def load_registers(registers: Any, operand: OperandTables, group: int, first_row: int, first_k: int) -> None:
        for vector in range(vectors_per_thread):
            panel_row, k = get_panel_coordinates(vector)
            row, row_mask = load(operand.rows, 2 * (first_row + panel_row), 2)
            column, column_mask = load(operand.columns, 2 * (first_k + k), 2)
            for lane in range(lanes):
                registers[vector * lanes + lane] = 0
            if not row_mask & column_mask:
                values = load(operand.start, group * operand.group_stride + row + column, lanes)
                for lane in range(lanes):
                    registers[vector * lanes + lane] = values[lane]

    @device_function
    def store_panel(panel: Memory, offset: int, registers: Any) -> None:
        for vector in range(vectors_per_thread):
            panel_row, k = get_panel_coordinates(vector)
            if is_along_k:
                for lane in range(lanes):
                    store(panel, offset + (k + lane) * panel_stride + panel_row, registers, vector * lanes + lane, 1)
            else:
                store(panel, offset + k * panel_stride + panel_row, registers, vector * lanes, lanes)

    return vectors_per_thread * lanes, load_registers, store_panel


def _create_tile_writer(tile: GemmTile, lanes: int) -> Callable[..., None]:
    """Return a function that applies the epilogue to a thread's accumulators and stores them.

    Its `origin` is the (group, row, column) of the first accumulator.
    """
    thread_columns = tile.thread_columns
    vector_count = tile.thread_rows * tile.thread_columns // lanes

    @device_function
    def locate_vector(index: int, c: OperandTables, origin: tuple[int, ...]) -> tuple[int, int, int]:
        """The row, column and element offset in `c` of the accumulator vector `index`."""
        group, top, left = origin
        i, j = divmod_u32(index * lanes, thread_columns)
        row = top + i // VECTOR_LANES * ROW_VECTOR_STRIDE + i % VECTOR_LANES
        column = left + j // VECTOR_LANES * COLUMN_VECTOR_STRIDE + j % VECTOR_LANES
        return row, column, group * c.group_stride + c.rows[2 * row] + c.columns[2 * column]

    @device_function
    def add_residual_vector(
        index: int, accumulators: Any, c: OperandTables, epilogue: Epilogue, origin: tuple[int, ...]
    ) -> None:
        """Out-of-range table entries have offset 0, so no branch is needed and the loads can overlap."""
        add_residual(accumulators, index * lanes, lanes, epilogue, locate_vector(index, c, origin)[2])

    @device_function
    def store_vector(
        index: int, accumulators: Any, c: OperandTables, epilogue: Epilogue, size: GemmSize, origin: tuple[int, ...]
    ) -> None:
        row, column, offset = locate_vector(index, c, origin)
        if row < size.rows and column < size.columns:
            apply_bias_and_activation(accumulators, index * lanes, lanes, epilogue, origin[0] * size.columns + column)
            store(c.start, offset, accumulators, index * lanes, lanes)

    add_residual_vectors = unroll(add_residual_vector, vector_count)
    store_vectors = unroll(store_vector, vector_count)

    @device_function
    def write_tile(
        accumulators: Any, c: OperandTables, epilogue: Epilogue, size: GemmSize, origin: tuple[int, ...]
    ) -> None:
        if is_non_null(epilogue.residual):
            add_residual_vectors(0, accumulators, c, epilogue, origin)
        store_vectors(0, accumulators, c, epilogue, size, origin)

    return write_tile


@kernel_template
def _create_gemm_kernel(
    scalar_type: Scalar, tile: GemmTile, a_access: AccessPattern, b_access: AccessPattern, lanes: int, arithmetic: str
) -> CudaKernel:
    """`lanes` is the vector width of the stores to C."""
    rows, columns, tile_k, thread_rows, thread_columns = tile
    a_register_count, load_a, store_a = _create_panel_loader(a_access, rows, tile)
    b_register_count, load_b, store_b = _create_panel_loader(b_access, columns, tile)
    a_panel_size = tile_k * (rows + PANEL_PADDING)
    b_panel_size = tile_k * (columns + PANEL_PADDING)
    accumulator_count = thread_rows * thread_columns
    a_shared_size = 2 * a_panel_size
    b_shared_size = 2 * b_panel_size
    warps_per_row = columns // (4 * thread_columns)
    uses_fma = arithmetic == "fma"
    if uses_fma:
        multiply_panels = tiled_gemm_main_loop.create_fma_main_loop(tile)
    else:
        multiply_panels = tiled_gemm_main_loop.create_mma_main_loop(tile, uses_3xtf32=arithmetic == "3xtf32")
    write_tile = _create_tile_writer(tile, lanes)

    def tiled_gemm(
        a: OperandTables, b: OperandTables, c: Out[OperandTables], epilogue: Epilogue, size: GemmSize, k_per_split: int
    ) -> None:
        """Each split of K writes a separate result, indexed as a further set of groups."""
        a_panels = cuda.shared.array(a_shared_size, scalar_type, alignment=VECTOR_ALIGNMENT)
        b_panels = cuda.shared.array(b_shared_size, scalar_type, alignment=VECTOR_ALIGNMENT)
        accumulators = cuda.local.array(accumulator_count, scalar_type)
        next_a = cuda.local.array(a_register_count, scalar_type)
        next_b = cuda.local.array(b_register_count, scalar_type)

        # The block's tile of the result, and this thread's first row and column in it.
        quotient, tile_column = divmod_u32(cuda.blockIdx.x, (size.columns + columns - 1) // columns)
        result, tile_row = divmod_u32(quotient, (size.rows + rows - 1) // rows)
        split_index, group = divmod_u32(result, size.groups)
        warp_row, warp_column = divmod_u32(cuda.threadIdx.x >> 5, warps_per_row)
        row = warp_row * 8 * thread_rows + (cuda.threadIdx.x >> 2 & 7) * VECTOR_LANES
        column = warp_column * 4 * thread_columns + (cuda.threadIdx.x & 3) * VECTOR_LANES
        for index in range(accumulator_count):
            accumulators[index] = 0

        # The main loop, over double-buffered panels.
        k = np.int32(split_index * k_per_split)
        k_end = np.int32(min((split_index + 1) * k_per_split, size.k))
        stage = np.int32(0)
        load_a(next_a, a, group, tile_row * rows, k)
        load_b(next_b, b, group, tile_column * columns, k)
        while k < k_end:
            store_a(a_panels, stage * a_panel_size, next_a)
            store_b(b_panels, stage * b_panel_size, next_b)
            k = np.int32(k + tile_k)
            # Prefetch unconditionally and before the barrier, or the compiler moves the loads after the arithmetic.
            load_a(next_a, a, group, tile_row * rows, k)
            load_b(next_b, b, group, tile_column * columns, k)
            cuda.syncthreads()
            multiply_panels(
                0, accumulators, a_panels, stage * a_panel_size + row, b_panels, stage * b_panel_size + column
            )
            stage = np.int32(stage ^ 1)
        write_tile(accumulators, c, epilogue, size, (result, tile_row * rows + row, tile_column * columns + column))

    # The lowest register limits at which nothing spills. They apply only to the vectorized FMA variants.
    has_register_limit = uses_fma and a_access.lanes == b_access.lanes == VECTOR_LANES
    register_limit = 128 if accumulator_count + a_register_count + b_register_count <= 72 else 168
    min_blocks = REGISTER_FILE_SIZE // register_limit // tile.threads if has_register_limit else 1
    return CudaKernel(tiled_gemm, (tile.threads, min_blocks))


def multiply(
    a: Operand, b: Operand, c: Operand, epilogue: Epilogue, groups: int = 1, config: SplitKConfig | None = None
) -> list[Launch]:
    """`c = epilogue(a @ b.T)` for each group. The epilogue's channels are the columns of all groups."""
    size = get_gemm_size(a, b, groups)
    dtype = c.start.dtype
    if not size.result_count:
        return []
    tile, split_count, k_per_split = config or choose_split_k_config(size, dtype)
    arithmetic = (
        get_current_device().arithmetic
        if dtype.itemsize == 4 and get_current_device().arithmetic in _MMA_ARITHMETICS
        else "fma"
    )
    block_count = ceil_divide(size.rows, tile.rows) * ceil_divide(size.columns, tile.columns) * groups * split_count

    def create_launch(result: Operand, result_epilogue: Epilogue) -> Launch:
        access_patterns = a.choose_access_pattern(), b.choose_access_pattern()
        kernel = _create_gemm_kernel(dtype.type, tile, *access_patterns, result.count_row_lanes(), arithmetic)
        tables = a.get_tables(), b.get_tables(), result.get_tables()
        return kernel(LaunchConfig((block_count,), (tile.threads,)), *tables, result_epilogue, size, k_per_split)

    if split_count == 1:
        return [create_launch(c, epilogue)]
    partial = PartialSums.allocate(split_count, size, dtype)
    return [create_launch(partial.get_operand(), Epilogue.none(c.start)), reduce_splits(partial, c, epilogue)]
