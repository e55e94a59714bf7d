"""Pooling in two dimensions, channels-last. Each axis has a table of the input offsets of each output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import at_least, filled, load_first, store_first, where, zeros
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.pooling import WindowIndices, WindowTable, create_window_tables
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide, get_null_pointer


class _Partition(NamedTuple):
    """A task computes `items_per_task` items; an item is `channels` channels of one output row."""

    item_count: int
    items_per_task: int
    channels: int


@inline
def _locate_item(item: int, y: ImageView, partition: _Partition) -> tuple[int, int, int, int]:
    """Its image, its row, and its range of channels."""
    batch_row, channel_block = divmod(item, -(-y.channels // partition.channels))
    image, row = divmod(batch_row, y.sizes[0])
    return image, row, channel_block * partition.channels, min((channel_block + 1) * partition.channels, y.channels)


@kernel
def _max_pool_forward(
    task: int,
    x: ImageView,
    y: ImageView,
    table_h: WindowTable,
    table_w: WindowTable,
    partition: _Partition,
    lanes: Constexpr[int],
    choices: Pointer,
) -> None:
    for item in range(
        task * partition.items_per_task, min((task + 1) * partition.items_per_task, partition.item_count)
    ):
        image, row, first, end = _locate_item(item, y, partition)
        for column in range(y.sizes[1]):
            is_empty = (
                table_h.starts[row] == table_h.starts[row + 1] or table_w.starts[column] == table_w.starts[column + 1]
            )
            for c in range(first, end, lanes):
                source = x.start + (image * x.batch_stride + c)
                maxima = filled(zeros(source, 0, lanes), 0 if is_empty else -np.inf)
                argmax = filled(maxima, -1)
                for i in range(table_h.starts[row], table_h.starts[row + 1]):
                    for j in range(table_w.starts[column], table_w.starts[column + 1]):
                        value = load_first(source, table_h.offsets[i] + table_w.offsets[j], lanes, end - c)
                        if choices:
                            argmax = where(value > maxima, table_h.values[i] + table_w.values[j], argmax)
                        maxima = at_least(maxima, value)
                offset = image * y.batch_stride + row * y.strides[0] + column * y.strides[1] + c
                store_first(y.start, offset, maxima, end - c)
                if choices:
                    store_first(choices, offset, argmax, end - c)


@kernel
def _sum_weighted_windows(
    task: int,
    x: ImageView,
    y: ImageView,
    table_h: WindowTable,
    table_w: WindowTable,
    partition: _Partition,
    lanes: Constexpr[int],
    choices: Pointer,
) -> None:
    for item in range(
        task * partition.items_per_task, min((task + 1) * partition.items_per_task, partition.item_count)
    ):
        image, row, first, end = _locate_item(item, y, partition)
        for column in range(y.sizes[1]):
            for c in range(first, end, lanes):
                sums = zeros(y.start, 0, lanes)
                for i in range(table_h.starts[row], table_h.starts[row + 1]):
                    for j in range(table_w.starts[column], table_w.starts[column + 1]):
                        offset = image * x.batch_stride + table_h.offsets[i] + table_w.offsets[j] + c
                        value = load_first(x.start, offset, lanes, end - c)
                        if choices:
                            sums += where(
                                load_first(choices, offset, lanes, end - c) == table_h.values[i] + table_w.values[j],
                                value,
                                0,
                            )
                        else:
                            sums += value * (table_h.values[i] * table_w.values[j])
                store_first(
                    y.start, image * y.batch_stride + row * y.strides[0] + column * y.strides[1] + c, sums, end - c
                )


def _build_arguments(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices]) -> tuple[object, ...]:
    register = get_register_lanes(y.start.dtype)
    lanes = register * (4 if y.channels > 2 * register else 2)
    row_count = y.batch * y.sizes[0]
    channels = max(y.channels, 1) if row_count >= 16 else 4 * lanes
    item_count = row_count * ceil_divide(y.channels, channels)
    reads = window_indices[0].inputs.size * window_indices[1].inputs.size * y.batch * y.channels
    task_count, items_per_task = partition_work(item_count, reads // max(1, 2 * item_count))
    return (
        task_count,
        x,
        y,
        *create_window_tables(x, y, window_indices),
        _Partition(item_count, items_per_task, channels),
        lanes,
    )


def max_pool_forward(
    x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer
) -> KernelCall:
    return _max_pool_forward(*_build_arguments(x, y, window_indices), choices)


def sum_weighted_windows(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices]) -> KernelCall:
    return _sum_weighted_windows(*_build_arguments(x, y, window_indices), get_null_pointer(y.start.dtype))


def max_pool_backward(
    x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer
) -> KernelCall:
    return _sum_weighted_windows(*_build_arguments(x, y, window_indices), choices)
