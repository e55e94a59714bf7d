"""Kernels over scores for classes, which are dense arrays of shape (outer, classes, inner), and over their labels.

An `index` holds a class for each of the outer * inner positions, or -1 where the position does not count.
"""

import math

import numpy as np

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import filled, get_lane_indices, load_first, store_first, total, where, zeros
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.formula.basic import truncate
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide


@kernel
def _read_labels(
    task: int,
    labels: Pointer,
    index: Pointer,
    count: Pointer,
    size: int,
    classes: int,
    skip: float,
    lanes: Constexpr[int],
) -> None:
    counts = zeros(labels, 0, lanes)
    for offset in range(0, size, lanes):
        label = truncate(load_first(labels, offset, lanes, size - offset))
        is_counted = (get_lane_indices(label) < size - offset) & (label != skip)
        is_class = (label >= 0) & (label < classes)
        counts += where(is_counted, where(is_class, filled(label, 1), math.nan), 0)
        store_first(index, offset, where(is_counted & is_class, label, -1), size - offset)
    count[0] = total(counts)


def read_labels(labels: Pointer, index: Pointer, count: Pointer, size: int, classes: int, ignored: float) -> KernelCall:
    return _read_labels(1, labels, index, count, size, classes, ignored, 2 * get_register_lanes(labels.dtype))


@inline
def _is_class(index: float, classes: int) -> bool:
    """An index may be left from before a reshape, so its range is always checked."""
    return 0 <= index < classes


@kernel
def _gather_class_scores(
    task: int, x: Pointer, index: Pointer, y: Pointer, view: ChannelView, items_per_task: int
) -> None:
    outer, inner = divmod(task * items_per_task, view.inner)
    for offset in range(task * items_per_task, min((task + 1) * items_per_task, view.outer * view.inner)):
        y[offset] = 1
        if _is_class(index[offset], view.channels):
            y[offset] = x[(outer * view.channels + int(index[offset])) * view.inner + inner]
        outer, inner = (outer, inner + 1) if inner + 1 < view.inner else (outer + 1, 0)


def gather_class_scores(x: Pointer, index: Pointer, y: Pointer, view: ChannelView) -> KernelCall:
    task_count, items_per_task = partition_work(view.pixels, 4)
    return _gather_class_scores(task_count, x, index, y, view, items_per_task)


@kernel
def _scatter_class_scores(
    task: int, x: Pointer, index: Pointer, y: Pointer, rows: int, classes: int, items_per_task: int
) -> None:
    for row in range(task * items_per_task, min((task + 1) * items_per_task, rows)):
        scores = y + row * classes
        for c in range(classes):
            scores[c] = 0
        if _is_class(index[row], classes):
            scores[int(index[row])] = x[row]


def scatter_class_scores(x: Pointer, index: Pointer, y: Pointer, rows: int, classes: int) -> KernelCall:
    task_count, items_per_task = partition_work(rows, classes)
    return _scatter_class_scores(task_count, x, index, y, rows, classes, items_per_task)


@kernel
def _gather_class_rows(
    task: int,
    matrix: Pointer,
    index: Pointer,
    y: Pointer,
    rows: int,
    classes: int,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    for row in range(task * items_per_task, min((task + 1) * items_per_task, rows)):
        for c in range(0, classes, lanes):
            values = zeros(y, 0, lanes)
            if _is_class(index[row], classes):
                values = load_first(matrix, int(index[row]) * classes + c, lanes, classes - c)
            store_first(y, row * classes + c, values, classes - c)


def gather_class_rows(matrix: Pointer, index: Pointer, y: Pointer, rows: int, classes: int) -> KernelCall:
    task_count, items_per_task = partition_work(rows, classes)
    return _gather_class_rows(task_count, matrix, index, y, rows, classes, items_per_task, get_register_lanes(y.dtype))


def _partition_positions(view: ChannelView, lanes: int) -> tuple[int, int, int]:
    """The task count, chunk count and chunks per task. A chunk is all the classes of up to `lanes` positions."""
    chunk_count = view.outer * ceil_divide(view.inner, lanes)
    task_count, items_per_task = partition_work(chunk_count, view.channels * min(view.inner, lanes))
    return task_count, chunk_count, items_per_task


@inline
def _locate_chunk(number: int, view: ChannelView, lanes: int) -> tuple[int, int, int]:
    """Its first position, the offset of its first score, and how many positions are left from there."""
    outer, part = divmod(number, -(-view.inner // lanes))
    skip = part * lanes
    return outer * view.inner + skip, outer * view.channels * view.inner + skip, view.inner - skip


@kernel
def _find_top_k_hits(
    task: int,
    chunk_count: int,
    items_per_task: int,
    x: Pointer,
    label_scores: Pointer,
    view: ChannelView,
    top_k: int,
    lanes: Constexpr[int],
) -> None:
    classes, one = view.channels, filled(zeros(x, 0, lanes), 1)
    for chunk in range(task * items_per_task, min((task + 1) * items_per_task, chunk_count)):
        if view.inner == 1:
            rank = 0.0
            for c in range(0, classes, lanes):
                is_ahead = load_first(x, chunk * classes + c, lanes, classes - c) >= label_scores[chunk]
                rank += total(where(is_ahead & (get_lane_indices(one) < classes - c), one, 0))
                if rank > top_k:
                    break
            label_scores[chunk] = rank <= top_k
        else:
            position, first, count = _locate_chunk(chunk, view, lanes)
            ranks, scores = zeros(x, 0, lanes), load_first(label_scores, position, lanes, count)
            for c in range(classes):
                ranks += where(load_first(x, first + c * view.inner, lanes, count) >= scores, one, 0)
            store_first(label_scores, position, where(ranks <= top_k, one, 0), count)


def find_top_k_hits(x: Pointer, index: Pointer, hits: Pointer, view: ChannelView, top_k: int) -> list[KernelCall]:
    lanes = 4 * get_register_lanes(x.dtype)
    return [
        gather_class_scores(x, index, hits, view),
        _find_top_k_hits(*_partition_positions(view, lanes), x, hits, view, top_k, lanes),
    ]


@kernel
def _compute_class_means(
    task: int, x: Pointer, index: Pointer, means: Pointer, sums: Pointer, size: int, classes: int
) -> None:
    counts = sums + classes
    for c in range(2 * classes):
        sums[c] = 0
    for offset in range(size):
        if _is_class(index[offset], classes):
            sums[int(index[offset])] += x[offset]
            counts[int(index[offset])] += 1
    for c in range(classes):
        means[c] = sums[c] / max(counts[c], 1)


def compute_class_means(x: Pointer, index: Pointer, means: Pointer, size: int, classes: int) -> KernelCall:
    return _compute_class_means(1, x, index, means, allocate_scratch(2 * classes, np.float64), size, classes)


@kernel
def _softmax_backward(
    task: int,
    chunk_count: int,
    items_per_task: int,
    dy: Pointer,
    y: Pointer,
    dx: Pointer,
    view: ChannelView,
    lanes: Constexpr[int],
) -> None:
    step = lanes if view.inner == 1 else view.inner
    size = view.channels * view.inner
    for chunk in range(task * items_per_task, min((task + 1) * items_per_task, chunk_count)):
        _, first, positions = _locate_chunk(chunk, view, lanes)
        dot_product = zeros(y, 0, lanes)
        for offset in range(0, size, step):
            count = size - offset if view.inner == 1 else positions
            dot_product += load_first(dy, first + offset, lanes, count) * load_first(y, first + offset, lanes, count)
        if view.inner == 1:
            dot_product = filled(dot_product, total(dot_product))
        for offset in range(0, size, step):
            count = size - offset if view.inner == 1 else positions
            centered = load_first(dy, first + offset, lanes, count) - dot_product
            store_first(dx, first + offset, centered * load_first(y, first + offset, lanes, count), count)


def softmax_backward(dy: Pointer, y: Pointer, dx: Pointer, view: ChannelView) -> KernelCall:
    lanes = 2 * get_register_lanes(y.dtype)
    return _softmax_backward(*_partition_positions(view, lanes), dy, y, dx, view, lanes)


@kernel
def _softmax_loss_backward(
    task: int,
    probabilities: Pointer,
    index: Pointer,
    dy: Pointer,
    divisor: Pointer,
    dx: Pointer,
    view: ChannelView,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    """It goes through memory in order, by lines: the classes of a position, or the positions of a class."""
    length = view.channels if view.inner == 1 else view.inner
    factor, zero = dy[0] / divisor[0], zeros(dx, 0, lanes)
    first, end = task * items_per_task, min((task + 1) * items_per_task, view.outer * view.channels * view.inner)
    for line in range(first // length, -(-end // length)):
        outer, number = divmod(line, view.channels)
        start, stop = line * length, min(length, end - line * length)
        for offset in range(max(first - start, 0), stop, lanes):
            if view.inner == 1:
                labels, classes = filled(zero, index[line]), get_lane_indices(zero) + offset
            else:
                labels, classes = load_first(index, outer * length + offset, lanes, stop - offset), filled(zero, number)
            probability = load_first(probabilities, start + offset, lanes, stop - offset)
            gradient = where(classes == labels, probability - 1, probability)
            store_first(dx, start + offset, where(labels >= 0, gradient * factor, 0), stop - offset)


def softmax_loss_backward(
    probabilities: Pointer, index: Pointer, dy: Pointer, divisor: Pointer, dx: Pointer, view: ChannelView
) -> KernelCall:
    lanes = 2 * get_register_lanes(dx.dtype)
    task_count, items_per_task = partition_work(math.prod(view), 1, lanes)
    return _softmax_loss_backward(task_count, probabilities, index, dy, divisor, dx, view, items_per_task, lanes)
