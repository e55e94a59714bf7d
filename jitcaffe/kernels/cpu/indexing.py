"""Taking the rows that indices name, and summing rows by their indices. The indices must be in range."""

import numpy as np

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import load_first, store_first, zeros
from jitcaffe.kernels.descriptors.groups import RowGroups
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide

_CHUNK_COLUMNS = 8192  # columns; longer rows are shared between threads


@kernel
def _gather_rows(
    task: int,
    y: Pointer,
    x: Pointer,
    indices: Pointer,
    bias: Pointer,
    rows: int,
    columns: int,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    chunk_count = -(-columns // _CHUNK_COLUMNS)
    for item in range(task * items_per_task, min((task + 1) * items_per_task, rows * chunk_count)):
        row, chunk = divmod(item, chunk_count)
        source = x + int(indices[row]) * columns
        for column in range(chunk * _CHUNK_COLUMNS, min((chunk + 1) * _CHUNK_COLUMNS, columns), lanes):
            values = load_first(source, column, lanes, columns - column)
            if bias:
                values += load_first(bias, column, lanes, columns - column)
            store_first(y, row * columns + column, values, columns - column)


def gather_rows(y: Pointer, x: Pointer, indices: Pointer, bias: Pointer, rows: int, columns: int) -> KernelCall:
    task_count, items_per_task = partition_work(
        rows * ceil_divide(columns, _CHUNK_COLUMNS), min(columns, _CHUNK_COLUMNS)
    )
    return _gather_rows(task_count, y, x, indices, bias, rows, columns, items_per_task, 2 * get_register_lanes(y.dtype))


@kernel
def _sort_by_counting(task: int, groups: RowGroups, indices: Pointer) -> None:
    for group in range(groups.total + 1):
        groups.starts[group] = 0
    for row in range(groups.rows):
        groups.starts[int(indices[row])] += 1
    for group in range(groups.total):
        groups.starts[group + 1] += groups.starts[group]
    for row in range(groups.rows - 1, -1, -1):  # this moves each group's mark from its end to its start
        group = int(indices[row])
        groups.starts[group] -= 1
        groups.members[groups.starts[group]] = row


def group_rows(indices: Pointer, rows: int, count: int) -> tuple[RowGroups, KernelCall]:
    groups = RowGroups(allocate_scratch(count + 1, np.int64), allocate_scratch(rows, np.int64), count, rows)
    return groups, _sort_by_counting(1, groups, indices)


@kernel
def _sum_row_groups(
    task: int,
    y: Pointer,
    x: Pointer,
    groups: RowGroups,
    columns: int,
    adds: bool,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    chunk_count = -(-columns // _CHUNK_COLUMNS)
    for item in range(task * items_per_task, min((task + 1) * items_per_task, groups.total * chunk_count)):
        group, chunk = divmod(item, chunk_count)
        if adds and groups.starts[group] == groups.starts[group + 1]:
            continue
        for column in range(chunk * _CHUNK_COLUMNS, min((chunk + 1) * _CHUNK_COLUMNS, columns), lanes):
            sums = load_first(y, group * columns + column, lanes, columns - column) if adds else zeros(y, 0, lanes)
            for member in range(groups.starts[group], groups.starts[group + 1]):
                sums += load_first(x, groups.members[member] * columns + column, lanes, columns - column)
            store_first(y, group * columns + column, sums, columns - column)


def sum_row_groups(y: Pointer, x: Pointer, groups: RowGroups, columns: int, adds: bool = False) -> KernelCall:
    work = min(columns, _CHUNK_COLUMNS) * (1 + groups.rows // max(groups.total, 1))
    task_count, items_per_task = partition_work(groups.total * ceil_divide(columns, _CHUNK_COLUMNS), work)
    return _sum_row_groups(task_count, y, x, groups, columns, adds, items_per_task, 4 * get_register_lanes(y.dtype))
