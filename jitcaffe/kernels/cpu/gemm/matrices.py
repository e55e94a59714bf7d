"""GEMM and GEMV on strided matrices, arranged so that the large operand is read once and never repacked."""

import numpy as np

from jitcaffe.kernels.composites import copy_matrix
from jitcaffe.kernels.cpu.copy import copy_strided
from jitcaffe.kernels.cpu.elementwise import add_rows
from jitcaffe.kernels.cpu.epilogue import apply_epilogue
from jitcaffe.kernels.cpu.gemm.blocking import GemmShape, TileShape, choose_tile
from jitcaffe.kernels.cpu.gemm.driver import lower_gemm
from jitcaffe.kernels.cpu.gemm.operands import MatrixA, MatrixB, MatrixC, PanelLayout
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_cache_size, get_register_lanes, get_thread_count
from jitcaffe.kernels.cpu.runtime.tiles import gather_offsets, get_index_range, keep_rows, scale_indices, sum_tile_rows
from jitcaffe.kernels.cpu.runtime.vector import load_first, spread, store_first, zeros
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import WeightSource
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.descriptors.strides import get_offset_table
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide, round_up
from jitcaffe.kernels.runtime.steps import Step

_GEMV_ROW_UNROLL = 8


def _as_matrix_a(matrix: StridedMatrix) -> MatrixA:
    row_offsets = get_offset_table((matrix.rows, matrix.row_stride))
    return MatrixA(matrix.start, row_offsets, get_offset_table((matrix.columns, matrix.column_stride)))


def _as_matrix_c(matrix: StridedMatrix) -> MatrixC:
    return MatrixC(matrix.start, get_offset_table((matrix.rows, matrix.row_stride)))


def _pack_matrix(matrix: StridedMatrix, layout: PanelLayout, dst: Pointer) -> list[KernelCall]:
    return layout.pack(dst, matrix.start, [(matrix.rows, matrix.row_stride)], matrix.column_stride)


def lower_split_k_gemm(a: MatrixA, b: MatrixB, c: Pointer, shape: GemmShape, tile: TileShape) -> list[Step]:
    """`c = a @ b` for a dense `c`. If `c` is small relative to the inputs, k is split between threads."""
    c_size = shape.batch * shape.rows * shape.columns
    input_size = shape.batch * shape.k * (shape.rows + shape.columns)
    split_count = min(8 * get_thread_count(), shape.k // 256, input_size // max(1, 8 * c_size))
    dense_c = MatrixC(c, get_offset_table((shape.rows, shape.columns)), shape.rows * shape.columns, c_size)
    if split_count < 2 or get_thread_count() == 1:
        return [lower_gemm(a, b, dense_c, shape, tile)]
    partial_sums = allocate_scratch(split_count * c_size, c.dtype)
    return [
        lower_gemm(a, b, dense_c._replace(start=partial_sums), shape, tile, split_count=split_count),
        *add_rows(c, MatrixView(partial_sums, c_size), split_count, c_size),
    ]


def _multiply_transposed(c: StridedMatrix, a: StridedMatrix, b: StridedMatrix, epilogue: Epilogue | None) -> list[Step]:
    """`c = epilogue((b.T @ a.T).T)`, which transposes `a` and `c` instead of `b`."""
    dtype = c.start.dtype
    c_transposed = StridedMatrix.dense(allocate_scratch(c.rows * c.columns, dtype), c.columns, c.rows)
    sums = StridedMatrix.dense(allocate_scratch(c.rows * c.columns, dtype), c.rows, c.columns) if epilogue else c
    steps = [
        *multiply_matrices(c_transposed, b.transposed(), a.transposed()),
        *copy_matrix(copy_strided, sums, c_transposed.transposed()),
    ]
    if epilogue:
        steps += reduce_partial_sums(c, sums.start, 1, epilogue)
    return steps


def multiply_matrices(
    c: StridedMatrix, a: StridedMatrix, b: StridedMatrix, epilogue: Epilogue | None = None
) -> list[Step]:
    if b.column_stride != 1 and 2 * a.rows < b.columns:
        return _multiply_transposed(c, a, b, epilogue)
    dtype = c.start.dtype
    shape = GemmShape(c.rows, c.columns, a.columns)
    tile = choose_tile(shape.rows, shape.columns, dtype)
    if b.column_stride == 1 and shape.rows <= 256:
        unpacked_b = MatrixB(b.start, b.row_stride, tile.lanes)
        return [lower_gemm(_as_matrix_a(a), unpacked_b, _as_matrix_c(c), shape, tile, epilogue)]
    layout = PanelLayout(shape.k, shape.columns, tile.lanes)
    packed = allocate_scratch(layout.element_count, dtype)
    return [
        *_pack_matrix(b, layout, packed),
        lower_gemm(_as_matrix_a(a), layout.create_view(packed), _as_matrix_c(c), shape, tile, epilogue),
    ]


@kernel
def _reduce_partial_sums(
    task: int,
    y: StridedMatrix,
    sums: Pointer,
    split_count: int,
    epilogue: Epilogue,
    rows_per_task: int,
    lanes: Constexpr[int],
) -> None:
    for row in range(task * rows_per_task, min((task + 1) * rows_per_task, y.rows)):
        for column in range(0, y.columns, lanes):
            count = y.columns - column
            offset = row * y.row_stride + column
            result = zeros(sums, 0, lanes)
            for split in range(split_count):
                result += load_first(sums, (split * y.rows + row) * y.columns + column, lanes, count)
            store_first(y.start, offset, apply_epilogue(result, epilogue, offset, 0, column, lanes, count), count)


def reduce_partial_sums(y: StridedMatrix, sums: Pointer, split_count: int, epilogue: Epilogue) -> list[Step]:
    """`y = epilogue(sum of the split_count dense matrices in sums)`."""
    task_count, rows_per_task = partition_work(y.rows, y.columns * split_count)
    return [
        _reduce_partial_sums(task_count, y, sums, split_count, epilogue, rows_per_task, get_register_lanes(sums.dtype))
    ]


@kernel
def _gemv(
    task: int,
    x: Pointer,
    w: StridedMatrix,
    partial_sums: Pointer,
    nonzero_rows: Pointer,
    rows_per_task: int,
    columns_per_task: int,
    lanes: Constexpr[int],
) -> None:
    split, column_block = divmod(task, -(-w.columns // columns_per_task))
    nonzero_count = 0
    for row in range(split * rows_per_task, min((split + 1) * rows_per_task, w.rows)):
        nonzero_rows[nonzero_count] = row
        nonzero_count += x[row] != 0
    first_column = column_block * columns_per_task
    end_column = min((column_block + 1) * columns_per_task, w.columns)
    y = partial_sums + split * w.columns
    for index in range(0, max(nonzero_count, 1), _GEMV_ROW_UNROLL):
        rows = gather_offsets(get_index_range(index, max(nonzero_count - 1, 0), _GEMV_ROW_UNROLL), nonzero_rows)
        factors = keep_rows(spread(x, rows, lanes), 0, nonzero_count - index)
        row_offsets = scale_indices(rows, w.row_stride)
        for column in range(first_column, end_column, lanes):
            count = end_column - column
            result = sum_tile_rows(factors * load_first(w.start + column, row_offsets, lanes, count))
            if index:
                result += load_first(y, column, lanes, count)
            store_first(y, column, result, count)


def lower_gemv(y: StridedMatrix, x: Pointer, w: StridedMatrix, epilogue: Epilogue) -> list[Step]:
    """`y = epilogue(x @ w)` for a vector `x`. It is memory-bound, so it skips the rows of `w` where `x` is zero."""
    dtype = y.start.dtype
    column_block_count = ceil_divide(w.columns * dtype.itemsize, get_cache_size(1) // 2)
    columns_per_task = round_up(ceil_divide(w.columns, column_block_count), 64)
    split_count, rows_per_task = partition_work(w.rows, w.columns // 8, _GEMV_ROW_UNROLL)
    partial_sums = allocate_scratch(split_count * w.columns, dtype)
    nonzero_rows = allocate_per_worker(rows_per_task, np.int64)
    task_count = split_count * ceil_divide(w.columns, columns_per_task)
    lanes = 2 * get_register_lanes(dtype)
    return [
        _gemv(task_count, x, w, partial_sums, nonzero_rows, rows_per_task, columns_per_task, lanes),
        *reduce_partial_sums(y, partial_sums, split_count, epilogue),
    ]


def multiply_by_weights(
    y: StridedMatrix, x: StridedMatrix, weights: WeightSource, has_a_row_per_input: bool, epilogue: Epilogue
) -> list[Step]:
    """Constant `weights` are packed once: transposed for a GEMV if `y` has one row, and into panels otherwise."""
    input_count = x.columns
    output_count = y.columns
    weight_strides = (output_count, 1) if has_a_row_per_input else (1, input_count)

    def view_weights(start: Pointer) -> StridedMatrix:
        return StridedMatrix(start, input_count, output_count, *weight_strides)

    if not y.rows * output_count:
        return []
    if y.rows == 1 and has_a_row_per_input:
        return lower_gemv(y, x.start, view_weights(weights.plain()), epilogue)
    if not weights.is_constant:
        return multiply_matrices(y, x, view_weights(weights.plain()), epilogue)
    if y.rows == 1:

        def transpose_weights(dst: Pointer, src: Pointer) -> list[KernelCall]:
            return copy_matrix(copy_strided, StridedMatrix.dense(dst, input_count, output_count), view_weights(src))

        packed = weights.get_packed_weights(("by input", input_count), input_count * output_count, transpose_weights)
        return lower_gemv(y, x.start, StridedMatrix.dense(packed, input_count, output_count), epilogue)
    shape = GemmShape(y.rows, output_count, input_count)
    tile = choose_tile(y.rows, output_count, y.start.dtype)
    layout = PanelLayout(input_count, output_count, tile.lanes)
    packed = weights.get_packed_weights(
        (layout, has_a_row_per_input),
        layout.element_count,
        lambda dst, src: _pack_matrix(view_weights(src), layout, dst),
    )
    return [lower_gemm(_as_matrix_a(x), layout.create_view(packed), _as_matrix_c(y), shape, tile, epilogue)]
