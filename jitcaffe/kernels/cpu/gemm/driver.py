"""The blocked GEMM behind inner product, direct and Winograd convolution, and all their gradients.

A task computes one block of C. Its loops run over k blocks, then panels of B, then register tiles.
"""

from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.gemm.blocking import (
    Blocking,
    GemmShape,
    TileShape,
    choose_blocking,
    choose_interleaved_blocking,
)
from jitcaffe.kernels.cpu.gemm.microkernel import accumulate_dense, add_outer_product, load_tile_offsets, store_tile
from jitcaffe.kernels.cpu.gemm.operands import MatrixA, MatrixB, MatrixC
from jitcaffe.kernels.cpu.gemm.zero_skipping import SCAN_WIDTH, NonzeroLists, allocate_nonzero_lists, fill_nonzero_lists
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count
from jitcaffe.kernels.cpu.runtime.vector import Offsets, load, load_first, prefetch, store, zeros
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.strides import get_offset_table
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import CACHE_LINE, Pointer, ceil_divide, get_null_pointer

_MIN_INTERLEAVED_BATCH = 8
_PACK_PREFETCH_DISTANCE = 8  # in steps of k


class _PackBuffers(NamedTuple):
    """Per-worker buffers for operands that are slow to read in place. A null pointer means no packing."""

    b_panel: Pointer
    a_block: MatrixA  # a task's rows, tile by tile


@inline
def _locate_task(task: int, shape: GemmShape, blocking: Blocking) -> tuple[int, int, int, int]:
    """The split-K index, matrix index, first row and first column of `task`."""
    outer, column_block = divmod(task, -(-shape.columns // blocking.columns))
    if blocking.interleaves_batch:
        split = 0
        row_block, matrix = divmod(outer, shape.batch)
    else:
        outer, row_block = divmod(outer, -(-shape.rows // blocking.rows))
        split, matrix = divmod(outer, shape.batch)
    return split, matrix, row_block * blocking.rows, column_block * blocking.columns


@inline
def _pack_a_block(dst: MatrixA, src: MatrixA, row_count: int, k_count: int, tile_rows: int, lanes: int) -> None:
    """Pack an A in which the rows of each tile are adjacent in memory. `lanes` is at least `tile_rows`."""
    unmasked_rows = max(0, row_count - lanes + tile_rows) // tile_rows * tile_rows
    for k in range(k_count):
        src_column = src.start + src.k_offsets[k]
        dst_column = dst.start + k * tile_rows
        prefetch_column = src.start + src.k_offsets[min(k + _PACK_PREFETCH_DISTANCE, k_count - 1)]
        for row in range(0, unmasked_rows, tile_rows):
            prefetch(prefetch_column, src.row_offsets[row])
            store(dst_column, dst.row_offsets[row], load(src_column, src.row_offsets[row], lanes))
        for row in range(unmasked_rows, row_count, tile_rows):
            values = load_first(src_column, src.row_offsets[row], lanes, min(tile_rows, row_count - row))
            store(dst_column, dst.row_offsets[row], values)


@inline
def _pack_b_panel(dst: Pointer, src: Pointer, k_stride: int, k_count: int, column_count: int, lanes: int) -> None:
    """Copy one panel into contiguous memory, with zeros in the lanes from `column_count` on."""
    for k in range(k_count):
        store(dst, k * lanes, load_first(src, k * k_stride, lanes, column_count))


@inline
def _get_block_epilogue(epilogue: Epilogue, residual: Pointer, is_last_block: bool, null_pointer: Pointer) -> Epilogue:
    """Every k block adds `residual`. Only the last one applies the bias and the activation."""
    if is_last_block:
        return Epilogue(epilogue.bias, residual, epilogue.activation, epilogue.slopes)
    return Epilogue(null_pointer, residual, epilogue.activation * 0, null_pointer)  # 0, in the field's type


@inline
def _prefetch_c_tile(
    c: Pointer, residual: Pointer, c_rows: Offsets, offset: int, lookahead: int, line_lanes: int, lanes: int
) -> None:
    """Prefetch the tile at `offset + lookahead`: from `residual` if it is set, and from `c` if `lookahead` is."""
    for lane in range(0, lanes, line_lanes):
        if residual:
            prefetch(residual + (offset + lookahead + lane), c_rows)
        if lookahead:
            prefetch(c + (offset + lookahead + lane), c_rows)


@kernel
def _gemm(
    task: int,
    a: MatrixA,
    b: MatrixB,
    c: MatrixC,
    shape: GemmShape,
    blocking: Blocking,
    epilogue: Epilogue,
    buffers: _PackBuffers,
    nonzeros: NonzeroLists,
    null_pointer: Pointer,
    line_lanes: Constexpr[int],
    a_pack_lanes: Constexpr[int],
    tile_rows: Constexpr[int],
    lanes: Constexpr[int],
) -> None:
    split, matrix, first_row, first_column = _locate_task(task, shape, blocking)
    row_count = min(blocking.rows, shape.rows - first_row)
    end_column = min(first_column + blocking.columns, shape.columns)
    first_k = split * blocking.k
    end_k = min(first_k + blocking.k, shape.k)
    a_start = a.start + matrix * a.batch_stride
    b_start = b.start + matrix * b.batch_stride
    c_origin = matrix * c.batch_stride + split * c.split_stride
    next_task_row = min(first_row + row_count, shape.rows - 1)
    c_lookahead = c.row_offsets[next_task_row] - c.row_offsets[first_row] if blocking.streams_a else 0

    for k in range(first_k, max(end_k, first_k + 1), blocking.k_block):  # an empty k still applies the epilogue
        k_count = min(blocking.k_block, end_k - k)
        next_k = k + k_count
        a_block = MatrixA(a_start, a.row_offsets + first_row, a.k_offsets + k, 0)
        if buffers.a_block.start:
            _pack_a_block(buffers.a_block, a_block, row_count, k_count, tile_rows, a_pack_lanes)
            a_block = buffers.a_block
        nonzero_count = 0
        if nonzeros.start:
            nonzero_count = fill_nonzero_lists(
                nonzeros, a_block.start + k, a_block.row_offsets, row_count, tile_rows, k_count
            )
        residual = c.start if k > first_k else epilogue.residual
        block_epilogue = _get_block_epilogue(epilogue, residual, next_k == end_k, null_pointer)

        # Prefetches are spread evenly over the k steps. They cover the next task's rows of A, or the next panel of B.
        steps_per_panel = nonzero_count or max(1, -(-row_count // tile_rows) * k_count)
        prefetch_at = a_block.start + a.row_offsets[next_task_row]
        prefetch_stride = b.k_stride if buffers.b_panel else -(-lanes * k_count // steps_per_panel)
        if blocking.streams_a:
            a_block_size = a.row_offsets[next_task_row] - a.row_offsets[first_row]
            prefetch_stride = -(-a_block_size // (blocking.columns // lanes * steps_per_panel))
        prefetched_a_rows = 0

        for column in range(first_column, end_column, lanes):
            column_count = shape.columns - column
            channel = matrix * shape.columns + column
            c_offset = c_origin + column
            panel = b_start + (column // lanes * b.panel_stride + k * b.k_stride)
            if not blocking.streams_a:
                prefetch_at = panel + b.panel_stride
                if column + lanes >= end_column and next_k < end_k:
                    prefetch_at = b_start + (first_column // lanes * b.panel_stride + next_k * b.k_stride)
            if buffers.b_panel:
                _pack_b_panel(buffers.b_panel, panel, b.k_stride, k_count, column_count, lanes)
                panel = buffers.b_panel
            nonzero_list = nonzeros.start

            for row in range(0, row_count, tile_rows):
                if residual or c_lookahead:
                    c_rows = load_tile_offsets(c.row_offsets + first_row, row, row_count, tile_rows)
                    _prefetch_c_tile(c.start, residual, c_rows, c_offset, c_lookahead, line_lanes, lanes)

                a_rows = load_tile_offsets(a_block.row_offsets, row, row_count, tile_rows)
                sums = zeros(panel, a_rows, lanes)
                if nonzero_count:
                    step_count = int(np.intp(nonzero_list[0]))  # numba's int() alone would keep 16 bits
                    for index in range(step_count):  # as a separate function, this loop spills more registers
                        step = int(np.intp(nonzero_list[1 + index]))
                        a_column = a_block.start + k + step
                        prefetch(prefetch_at + index * prefetch_stride, 0)
                        sums = add_outer_product(sums, a_column, a_rows, panel + step * lanes, lanes)
                    nonzero_list += nonzeros.list_stride
                else:
                    step_count = k_count
                    sums = accumulate_dense(
                        a_block.start, a_rows, a_block.k_offsets, k_count, panel, prefetch_at, prefetch_stride, lanes
                    )

                if not buffers.b_panel:
                    prefetch_at += step_count * prefetch_stride
                elif row // tile_rows * line_lanes < lanes:  # the first tiles cover the next panel, a line per k each
                    prefetch_at += line_lanes
                elif prefetched_a_rows < row_count and next_k + 1 < end_k:  # the later ones, the next k block of A
                    prefetch_at = a_start + (a.row_offsets[first_row + prefetched_a_rows] + a.k_offsets[next_k])
                    prefetch_stride = a.k_offsets[next_k + 1] - a.k_offsets[next_k]
                    prefetched_a_rows += line_lanes
                else:
                    prefetch_at = panel
                    prefetch_stride = 0

                # Loaded again, to keep registers free in the k loop.
                c_rows = load_tile_offsets(c.row_offsets + first_row, row, row_count, tile_rows)
                if column_count >= lanes:  # a separate copy for full tiles, which then need no masks or registers
                    store_tile(sums, c.start, c_rows, block_epilogue, c_offset, channel, lanes, lanes)
                else:
                    store_tile(sums, c.start, c_rows, block_epilogue, c_offset, channel, lanes, column_count)
            if buffers.b_panel:
                prefetch_stride = b.k_stride


def _should_pack_a(a: MatrixA, blocking: Blocking, tile: TileShape) -> bool:
    """A column-major A uses little of each cache line, and its columns may all map to one cache set."""
    row_offsets = a.row_offsets[:]
    if blocking.columns < 2 * tile.lanes or row_offsets.size < 2 * tile.rows:
        return False
    is_within_tile = np.arange(1, row_offsets.size) % tile.rows != 0
    return bool((np.diff(row_offsets)[is_within_tile] == 1).all())


def _allocate_pack_buffers(
    a: MatrixA, b: MatrixB, blocking: Blocking, tile: TileShape, a_pack_lanes: int
) -> _PackBuffers:
    dtype = a.start.dtype
    b_panel = get_null_pointer(dtype) if b.is_packed else allocate_per_worker(blocking.k_block * tile.lanes, dtype)
    if b.is_packed or not _should_pack_a(a, blocking, tile):
        return _PackBuffers(b_panel, MatrixA(get_null_pointer(dtype), a.row_offsets, a.k_offsets))
    tile_count = ceil_divide(blocking.rows, tile.rows)
    tile_stride = blocking.k_block * tile.rows + 2 * a_pack_lanes
    start = allocate_per_worker(tile_count * tile_stride, dtype)
    row_offsets = get_offset_table((tile_count, tile_stride), (tile.rows, 1))
    return _PackBuffers(b_panel, MatrixA(start, row_offsets, get_offset_table((blocking.k_block, tile.rows))))


def lower_gemm(
    a: MatrixA,
    b: MatrixB,
    c: MatrixC,
    shape: GemmShape,
    tile: TileShape,
    epilogue: Epilogue | None = None,
    split_count: int = 1,
    threads: int | None = None,
) -> KernelCall:
    """`c = epilogue(a @ b)`. The epilogue's channel for column j of matrix m is `m * shape.columns + j`.

    With a `split_count` above 1, `c` receives that many partial results, which the caller sums.
    """
    dtype = c.start.dtype
    line_lanes = CACHE_LINE // dtype.itemsize
    matrices_share_lines = c.batch_stride == shape.columns <= 2 * line_lanes
    if b.is_packed and shape.batch >= _MIN_INTERLEAVED_BATCH and matrices_share_lines:
        blocking = choose_interleaved_blocking(shape, tile, dtype.itemsize)
    else:
        blocking = choose_blocking(shape, tile, dtype.itemsize, split_count, b.is_packed, threads or get_thread_count())
    a_pack_lanes = 1 << (tile.rows - 1).bit_length()
    buffers = _allocate_pack_buffers(a, b, blocking, tile, a_pack_lanes)
    can_skip_zeros = blocking.k % SCAN_WIDTH == 0 and not buffers.a_block.start
    nonzeros = allocate_nonzero_lists(
        a.k_offsets,
        k_block=blocking.k_block if can_skip_zeros else 0,
        tile_count=ceil_divide(blocking.rows, tile.rows),
        panel_count=ceil_divide(blocking.columns, tile.lanes),
    )
    operands = a, b, c, shape, blocking, epilogue or Epilogue.none(c.start), buffers, nonzeros, get_null_pointer(dtype)
    return _gemm(blocking.count_tasks(shape, split_count), *operands, line_lanes, a_pack_lanes, *tile)
