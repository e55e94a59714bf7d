"""Any element-wise formula over rows and columns, with optional sums down the columns or along the rows."""

from collections.abc import Sequence

from jitcaffe.kernels.cpu.copy import fill
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import PREFETCH_THRESHOLD_BYTES, get_register_lanes
from jitcaffe.kernels.cpu.runtime.operands import load_inputs, prefetch_inputs, store_outputs
from jitcaffe.kernels.cpu.runtime.vector import get_lane_indices, total, where, zeros
from jitcaffe.kernels.descriptors.operands import ColumnSums, Input, MatrixView, Output, is_flat
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.formula.inline import Formula
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide, round_up

_PREFETCH_DISTANCE = 512  # elements
_MAX_SEQUENTIAL_TERMS = 2048  # terms that are added in turn; rounding errors grow with it


@kernel
def _map_elementwise(
    task: int,
    formula: Constexpr[Formula],
    inputs: tuple[Input, ...],
    outputs: tuple[Output, ...],
    rows: int,
    columns: int,
    rows_per_task: int,
    columns_per_task: int,
    should_prefetch: bool,
    lanes: Constexpr[int],
) -> None:
    row_block, column_block = divmod(task, -(-columns // columns_per_task))
    first, end = column_block * columns_per_task, min((column_block + 1) * columns_per_task, columns)
    for row in range(row_block * rows_per_task, min((row_block + 1) * rows_per_task, rows)):
        for column in range(first, end, lanes):
            if should_prefetch:
                prefetch_inputs(inputs, row, column + _PREFETCH_DISTANCE)
            results = formula(*load_inputs(inputs, row, column, lanes, end - column))
            store_outputs(outputs, results, row, column, end - column, row_block)


@kernel
def _sum_rows(
    task: int,
    formula: Constexpr[Formula],
    inputs: tuple[Input, ...],
    sums: Pointer,
    rows: int,
    columns: int,
    chunk_size: int,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    chunk_count = max(1, -(-columns // chunk_size))
    for index in range(task * items_per_task, min((task + 1) * items_per_task, rows * chunk_count)):
        row, chunk = divmod(index, chunk_count)
        end = min((chunk + 1) * chunk_size, columns)
        partial_sums, column = zeros(sums, 0, lanes), chunk * chunk_size
        while column + 2 * lanes <= end:  # in pairs, as each addition to `partial_sums` waits for the one before
            prefetch_inputs(inputs, row, column + _PREFETCH_DISTANCE)
            first_inputs, second_inputs = (
                load_inputs(inputs, row, column, lanes, lanes),
                load_inputs(inputs, row, column + lanes, lanes, lanes),
            )
            partial_sums += formula(*first_inputs) + formula(*second_inputs)
            column += 2 * lanes
        for last in range(column, end, lanes):
            terms = formula(*load_inputs(inputs, row, last, lanes, end - last))
            partial_sums += where(get_lane_indices(terms) < end - last, terms, 0)
        sums[index] = total(partial_sums)


def normalize_operands(inputs: Sequence[Input]) -> tuple[Input, ...]:
    return tuple(operand if isinstance(operand, tuple) else float(operand) for operand in inputs)


def map_elementwise(
    formula: Formula, rows: int, columns: int, inputs: Sequence[Input], outputs: Sequence[Output]
) -> list[KernelCall]:
    dtype = outputs[0].start.dtype
    lanes = 2 * get_register_lanes(dtype)
    sums = [output for output in outputs if isinstance(output, ColumnSums)]
    if not rows * columns:
        return [call for output in sums if output.start for call in fill(output.start, [(columns, 1)])]
    if all(is_flat(operand, columns) for operand in (*inputs, *outputs)):
        rows, columns = 1, rows * columns
    blocks, rows_per_task = partition_work(rows, columns)
    if sums:
        rows_per_task = min(max(rows_per_task, 32), _MAX_SEQUENTIAL_TERMS)
        blocks = ceil_divide(rows, rows_per_task)
    column_block, columns_per_task = partition_work(columns, rows_per_task, 4 * lanes) if blocks < 4 else (1, columns)

    should_prefetch = rows * columns * dtype.itemsize > PREFETCH_THRESHOLD_BYTES // 4

    def call(kernel_outputs: Sequence[Output]) -> KernelCall:
        operands = normalize_operands(inputs), tuple(kernel_outputs)
        return _map_elementwise(
            blocks * column_block,
            formula,
            *operands,
            rows,
            columns,
            rows_per_task,
            columns_per_task,
            should_prefetch,
            lanes,
        )

    if not sums:
        return [call(outputs)]
    row_stride = round_up(columns, lanes)
    partial_sums = allocate_scratch(len(sums) * blocks * row_stride, dtype)
    partial_starts = [partial_sums + index * blocks * row_stride for index in range(len(sums))]
    remaining = iter(partial_starts)
    calls = fill(partial_sums, [(len(sums) * blocks * row_stride, 1)])
    calls.append(call([ColumnSums(next(remaining), row_stride) if isinstance(o, ColumnSums) else o for o in outputs]))
    for output, partial_start in zip(sums, partial_starts, strict=True):
        calls += add_rows(output.start, MatrixView(partial_start, row_stride), blocks, columns) if output.start else []
    return calls


@kernel
def _add_rows(
    task: int, sums: Pointer, x: MatrixView, rows: int, columns: int, items_per_task: int, lanes: Constexpr[int]
) -> None:
    for column in range(task * items_per_task, min((task + 1) * items_per_task, columns), lanes):
        partial_sums = zeros(sums, 0, lanes)
        for row in range(rows):
            partial_sums += load_inputs((x,), row, column, lanes, columns - column)[0]
        store_outputs((MatrixView(sums, 0),), partial_sums, 0, column, columns - column, 0)


def add_rows(sums: Pointer, x: MatrixView, rows: int, columns: int) -> list[KernelCall]:
    """Add up a few rows, always in the same order, so that every run gives the same bits."""
    lanes = 4 * get_register_lanes(sums.dtype)
    task_count, items_per_task = partition_work(columns, rows, lanes)
    return [_add_rows(task_count, sums, x, rows, columns, items_per_task, lanes)]


def sum_rows(formula: Formula, rows: int, columns: int, inputs: Sequence[Input], sums: Pointer) -> list[KernelCall]:
    lanes = 2 * get_register_lanes(sums.dtype)
    chunk_size = _MAX_SEQUENTIAL_TERMS * lanes // 2
    chunk_count = max(1, ceil_divide(columns, chunk_size))
    partial_sums = allocate_scratch(rows * chunk_count, sums.dtype) if chunk_count > 1 else sums
    task_count, items_per_task = partition_work(rows * chunk_count, min(columns, chunk_size))
    calls = [
        _sum_rows(
            task_count,
            formula,
            normalize_operands(inputs),
            partial_sums,
            rows,
            columns,
            chunk_size,
            items_per_task,
            lanes,
        )
    ]
    return (
        calls + sum_rows(identity, rows, chunk_count, [MatrixView(partial_sums, chunk_count)], sums)
        if chunk_count > 1
        else calls
    )
