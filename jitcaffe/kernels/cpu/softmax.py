"""Softmax along the last axis of an array, or along a middle one."""

import math

from jitcaffe.kernels.cpu.runtime.elementary import exp
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import (
    at_least,
    filled,
    get_lane_indices,
    greatest,
    load_first,
    store_first,
    total,
    where,
    zeros,
)
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide


@kernel
def _softmax_last(
    task: int, x: Pointer, y: Pointer, rows: int, classes: int, items_per_task: int, lanes: Constexpr[int]
) -> None:
    sums = zeros(x, 0, lanes)
    indices = get_lane_indices(sums)
    for row in range(task * items_per_task, min((task + 1) * items_per_task, rows)):
        scores, probabilities = x + row * classes, y + row * classes
        maxima = filled(sums, -math.inf)
        for c in range(0, classes, lanes):
            maxima = at_least(
                maxima, where(indices < classes - c, load_first(scores, c, lanes, classes - c), -math.inf)
            )
        maximum, sums = greatest(maxima), zeros(x, 0, lanes)
        for c in range(0, classes, lanes):
            is_class = indices < classes - c
            exponential = exp(where(is_class, load_first(scores, c, lanes, classes - c) - maximum, 0))
            sums += where(is_class, exponential, 0)
            store_first(probabilities, c, exponential, classes - c)
        denominator = total(sums)
        for c in range(0, classes, lanes):
            store_first(probabilities, c, load_first(probabilities, c, lanes, classes - c) / denominator, classes - c)


@kernel
def _softmax_middle(
    task: int,
    x: Pointer,
    y: Pointer,
    chunk_count: int,
    classes: int,
    inner: int,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    for chunk in range(task * items_per_task, min((task + 1) * items_per_task, chunk_count)):
        outer, part = divmod(chunk, -(-inner // lanes))
        first, count = outer * classes * inner + part * lanes, inner - part * lanes
        class_offsets = range(first, first + classes * inner, inner)
        sums = zeros(x, 0, lanes)
        maximum = filled(sums, -math.inf)
        for offset in class_offsets:
            maximum = at_least(maximum, load_first(x, offset, lanes, count))
        for offset in class_offsets:
            exponential = exp(load_first(x, offset, lanes, count) - maximum)
            sums += exponential
            store_first(y, offset, exponential, count)
        for offset in class_offsets:
            store_first(y, offset, load_first(y, offset, lanes, count) / sums, count)


def softmax_forward(x: Pointer, y: Pointer, outer: int, classes: int, inner: int) -> KernelCall:
    lanes = get_register_lanes(y.dtype)
    if inner == 1:
        task_count, items_per_task = partition_work(outer, 4 * (classes + lanes))
        return _softmax_last(task_count, x, y, outer, classes, items_per_task, lanes)
    chunk_count = outer * ceil_divide(inner, 2 * lanes)
    task_count, items_per_task = partition_work(chunk_count, 8 * classes * lanes)
    return _softmax_middle(task_count, x, y, chunk_count, classes, inner, items_per_task, 2 * lanes)
