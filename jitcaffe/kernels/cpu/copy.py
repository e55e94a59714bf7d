"""Copies between any two strided layouts: layout changes, padding, packing, concatenation and cropping."""

import math
from collections.abc import Iterable
from functools import partial

from jitcaffe.kernels.composites import fill_strided
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.tiles import gather_offsets, get_index_range, transpose_tile
from jitcaffe.kernels.cpu.runtime.vector import load, load_first, spread, store, store_first
from jitcaffe.kernels.descriptors.strides import CopyAxis, canonicalize_copy, get_offset_table
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide

_MAX_RUN_LENGTH = 16384
_TRANSPOSE_BLOCK = 64  # each way, so that both sides use whole cache lines while they are in L1


@kernel
def _copy_runs(
    task: int,
    dst: Pointer,
    src: Pointer,
    dst_planes: Pointer,
    src_planes: Pointer,
    rows: CopyAxis,
    run: CopyAxis,
    count: int,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    plane, row = divmod(task * items_per_task, rows.size)
    for _ in range(min(items_per_task, count - task * items_per_task)):
        y = dst + (dst_planes[plane] + row * rows.dst_stride)
        x = src + (src_planes[plane] + row * rows.src_stride)
        if run.dst_stride == 1 and run.src_stride == 1:
            for i in range(0, run.size, lanes):
                store_first(y, i, load_first(x, i, lanes, run.size - i), run.size - i)
        elif run.dst_stride == 1 and run.src_stride == 0:
            for i in range(0, run.size, lanes):
                store_first(y, i, spread(x, 0, lanes), run.size - i)
        else:
            for i in range(run.size):
                store(y, i * run.dst_stride, load(x, i * run.src_stride, 1))
        row += 1
        if row == rows.size:
            plane, row = plane + 1, 0


@kernel
def _copy_transposed(
    task: int,
    dst: Pointer,
    src: Pointer,
    dst_planes: Pointer,
    src_planes: Pointer,
    dst_rows: Pointer,
    src_rows: Pointer,
    height: int,
    width: int,
    count: int,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    """`dst[dst_rows[i] + j] = src[src_rows[j] + i]` for i below `height` and j below `width`."""
    for block in range(task * items_per_task, min((task + 1) * items_per_task, count)):
        remainder, column_part = divmod(block, -(-width // _TRANSPOSE_BLOCK))
        plane, row_part = divmod(remainder, -(-height // _TRANSPOSE_BLOCK))
        y, x = dst + dst_planes[plane], src + src_planes[plane]
        for i in range(row_part * _TRANSPOSE_BLOCK, min((row_part + 1) * _TRANSPOSE_BLOCK, height), lanes):
            # A last square that does not fit moves back, and copies some elements twice.
            top = max(0, min(i, height - lanes))
            dst_offsets = gather_offsets(get_index_range(top, height - 1, lanes), dst_rows)
            for j in range(column_part * _TRANSPOSE_BLOCK, min((column_part + 1) * _TRANSPOSE_BLOCK, width), lanes):
                left = min(j, width - lanes)
                square = load(x + top, gather_offsets(get_index_range(left, width - 1, lanes), src_rows), lanes)
                store(y + left, dst_offsets, transpose_tile(square))


def _pop_contiguous_axes(axes: list[CopyAxis], side: str, keep: CopyAxis | None = None) -> list[CopyAxis]:
    """Remove and return the axes that together are contiguous on one side, outermost first."""
    taken: list[CopyAxis] = []
    while found := [
        a for a in axes if a != keep and getattr(a, side) == _count_elements(taken) and _count_elements(taken) < 64
    ]:
        axes.remove(found[0])
        taken.insert(0, found[0])
    return taken


def _count_elements(axes: list[CopyAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _create_offset_tables(axes: list[CopyAxis]) -> tuple[Pointer, Pointer]:
    return get_offset_table(*((a.size, a.dst_stride) for a in axes)), get_offset_table(
        *((a.size, a.src_stride) for a in axes)
    )


def _try_lower_transpose(dst: Pointer, src: Pointer, axes: list[CopyAxis]) -> KernelCall | None:
    planes = list(axes)
    row_part = _pop_contiguous_axes(planes, "src_stride", keep=axes[-1])
    column_part = _pop_contiguous_axes(planes, "dst_stride")
    height, width = _count_elements(row_part), _count_elements(column_part)
    lanes = min(8, get_register_lanes(dst.dtype))
    if min(height, width) < lanes:
        return None
    count = _count_elements(planes) * ceil_divide(height, _TRANSPOSE_BLOCK) * ceil_divide(width, _TRANSPOSE_BLOCK)
    task_count, items_per_task = partition_work(count, _count_elements(axes) // count)
    rows = _create_offset_tables(row_part)[0], _create_offset_tables(column_part)[1]
    return _copy_transposed(
        task_count, dst, src, *_create_offset_tables(planes), *rows, height, width, count, items_per_task, lanes
    )


def copy_strided(dst: Pointer, src: Pointer, axes: Iterable[tuple[int, int, int]]) -> list[KernelCall]:
    dst, src, planes = canonicalize_copy(dst, src, axes)
    if not planes:
        return []
    if planes[-1].src_stride > 1 and (call := _try_lower_transpose(dst, src, planes)):
        return [call]
    run = planes.pop()
    if not planes and run.size > _MAX_RUN_LENGTH:
        chunk_count, remainder = divmod(run.size, _MAX_RUN_LENGTH)
        tail_start = run.size - remainder
        chunk_axis = CopyAxis(chunk_count, _MAX_RUN_LENGTH * run.dst_stride, _MAX_RUN_LENGTH * run.src_stride)
        return [
            _lower_run_copy(dst, src, [], chunk_axis, run._replace(size=_MAX_RUN_LENGTH)),
            *copy_strided(
                dst + tail_start * run.dst_stride,
                src + tail_start * run.src_stride,
                [run._replace(size=remainder)],
            ),
        ]
    rows = planes.pop() if planes else CopyAxis(1, 0, 0)
    if run.src_stride > 1 and run.size < min(8, rows.size):  # one by one anyway, so let the longer loop be inside
        rows, run = run, rows
    return [_lower_run_copy(dst, src, planes, rows, run)]


def _lower_run_copy(dst: Pointer, src: Pointer, planes: list[CopyAxis], rows: CopyAxis, run: CopyAxis) -> KernelCall:
    count = _count_elements(planes) * rows.size
    task_count, items_per_task = partition_work(count, run.size)
    lanes = get_register_lanes(dst.dtype)
    return _copy_runs(task_count, dst, src, *_create_offset_tables(planes), rows, run, count, items_per_task, lanes)


fill = partial(fill_strided, copy_strided)
