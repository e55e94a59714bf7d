"""Formulas over a sum of neighbouring channels, as in local response normalisation."""

from collections.abc import Sequence

from jitcaffe.kernels.cpu.elementwise import normalize_operands
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_cache_size, get_register_lanes
from jitcaffe.kernels.cpu.runtime.operands import load_inputs, store_outputs
from jitcaffe.kernels.cpu.runtime.vector import get_lane_indices, load, store, where, zeros
from jitcaffe.kernels.descriptors.operands import Input, MatrixView
from jitcaffe.kernels.formula.inline import Formula
from jitcaffe.kernels.runtime.memory import Pointer, round_up


@kernel
def _sum_channel_windows(
    task: int,
    term: Constexpr[Formula],
    formula: Constexpr[Formula],
    inputs: tuple[Input, ...],
    outputs: tuple[MatrixView, ...],
    rows: int,
    channels: int,
    size: int,
    terms: Pointer,
    row_stride: int,
    rows_per_block: int,
    rows_per_task: int,
    lanes: Constexpr[int],
) -> None:
    padding = row_stride - -(-channels // lanes) * lanes  # zeros before each row of terms, and so after the one above
    for offset in range(0, (rows_per_block + 1) * row_stride, lanes):
        store(terms, offset, zeros(terms, 0, lanes))
    end = min((task + 1) * rows_per_task, rows)
    # Several rows at a time: a shifted load must not wait on a store that has only just been issued.
    for first in range(task * rows_per_task, end, rows_per_block):
        for row in range(first, min(first + rows_per_block, end)):
            for c in range(0, channels, lanes):
                value = term(*load_inputs(inputs, row, c, lanes, channels - c))
                store(
                    terms,
                    (row - first) * row_stride + padding + c,
                    where(get_lane_indices(value) < channels - c, value, 0),
                )
        for row in range(first, min(first + rows_per_block, end)):
            for c in range(0, channels, lanes):
                window = terms + ((row - first) * row_stride + padding + c - size // 2)
                sums = load(window, 0, lanes)
                for shift in range(1, size):
                    sums += load(window, shift, lanes)
                store_outputs(
                    outputs, formula(sums, *load_inputs(inputs, row, c, lanes, channels - c)), row, c, channels - c, 0
                )


def sum_channel_windows(
    term: Formula,
    formula: Formula,
    rows: int,
    channels: int,
    size: int,
    inputs: Sequence[Input],
    outputs: Sequence[MatrixView],
) -> KernelCall:
    dtype = outputs[0].start.dtype
    lanes, size = 2 * get_register_lanes(dtype), min(size, 2 * channels + 1)
    row_stride = round_up(channels, lanes) + round_up(max(size // 2, 1), lanes)
    rows_per_block = max(1, get_cache_size(1) // 8 // (row_stride * dtype.itemsize))
    task_count, rows_per_task = partition_work(rows, 4 * channels)
    terms = allocate_per_worker((rows_per_block + 1) * row_stride, dtype)
    operands = normalize_operands(inputs), tuple(outputs)
    return _sum_channel_windows(
        task_count,
        term,
        formula,
        *operands,
        rows,
        channels,
        size,
        terms,
        row_stride,
        rows_per_block,
        rows_per_task,
        lanes,
    )
