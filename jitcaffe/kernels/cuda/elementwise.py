"""Element-wise formulas over rows and columns, with optional column sums or row sums."""

import math
from collections.abc import Sequence
from typing import Any

from numba import cuda

from jitcaffe.kernels.cuda.copy import fill
from jitcaffe.kernels.cuda.runtime.formulas import TracedFormula, cast_scalar_inputs, trace_formula
from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32, is_non_null, store
from jitcaffe.kernels.cuda.runtime.jit import MAX_BLOCK_THREADS, CudaKernel, Launch, Out, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import (
    block_stride_columns,
    block_stride_rows,
    choose_lanes,
    get_2d_launch_config,
    get_column_reduction_config,
    get_resident_block_count,
    get_row_reduction_config,
    grid_stride_rows,
    group_stride_range,
    reduce_column_sums,
    reduce_group_sum,
)
from jitcaffe.kernels.descriptors.operands import ColumnSums, Input, MatrixView, Output, is_flat
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.formula.inline import Formula
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide, get_null_pointer, round_up

_MIN_TERMS_PER_THREAD = 16  # the minimum, when a second launch adds partial sums
_MIN_CHUNK_SIZE = 8192  # of a row that is split between reduction groups


@kernel_template
def _create_elementwise_kernel(traced: TracedFormula, output_count: int, stored_count: int) -> CudaKernel:
    """The first `stored_count` outputs are stored. The rest are column sums, with a partial row per row of blocks."""
    evaluate = traced.compile()
    scalar_type = traced.dtype.type
    lanes = traced.lanes
    register_count = output_count * lanes
    sum_count = (output_count - stored_count) * lanes
    scratch_size = max(1, MAX_BLOCK_THREADS * sum_count)

    def map_elementwise(
        inputs: tuple[Input, ...],
        outputs: Out[tuple[MatrixView, ...]],
        rows: int,
        vector_count: int,
        condition: Pointer,
    ) -> None:
        if is_non_null(condition) and not math.isfinite(condition[0]):
            return
        scratch = cuda.shared.array(scratch_size, scalar_type)
        registers = cuda.local.array(register_count, scalar_type)
        for first in block_stride_columns(vector_count):
            column = (first + cuda.threadIdx.x) * lanes
            is_inside = first + cuda.threadIdx.x < vector_count
            for offset in range(register_count):
                registers[offset] = 0
            for row in grid_stride_rows(rows if is_inside else 0):
                results = evaluate(inputs, row, column)
                for index in range(output_count):
                    for lane in range(lanes):
                        offset = index * lanes + lane
                        result = results[lane][index]
                        registers[offset] = result if index < stored_count else registers[offset] + result
                for index in range(stored_count):
                    if is_non_null(outputs[index].start):
                        store(
                            outputs[index].start,
                            row * outputs[index].row_stride + column,
                            registers,
                            index * lanes,
                            lanes,
                        )
            if sum_count:
                reduce_column_sums(scratch, registers, stored_count * lanes, sum_count)
            for index in range(stored_count, output_count):
                sums = outputs[index]
                if is_inside and cuda.threadIdx.y == 0 and is_non_null(sums.start):
                    for lane in range(lanes):
                        sums.start[cuda.blockIdx.y * sums.row_stride + column + lane] = registers[index * lanes + lane]

    return CudaKernel(map_elementwise)


def _choose_operand_lanes(operands: Sequence[Input | Output], rows: int, columns: int) -> int:
    matrices = [operand for operand in operands if isinstance(operand, MatrixView) and operand.start]
    return choose_lanes(
        (matrix.start for matrix in matrices), [columns, *(matrix.row_stride for matrix in matrices if rows > 1)]
    )


def map_elementwise(
    formula: Formula,
    rows: int,
    columns: int,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    may_split_rows: bool = True,
) -> list[Any]:
    """Column sums come last in `outputs`. If `may_split_rows`, a second launch may add the blocks' partial sums."""
    dtype = outputs[0].start.dtype
    stored_count = sum(isinstance(output, MatrixView) for output in outputs)
    matrices = outputs[:stored_count]
    sums = [output.start for output in outputs[stored_count:]]
    if not rows * columns:
        return [step for dst in sums if dst for step in fill(dst, [(columns, 1)])]
    if all(is_flat(operand, columns) for operand in (*inputs, *outputs)):
        rows, columns = 1, rows * columns
    lanes = _choose_operand_lanes([*inputs, *matrices], rows, columns)
    if sums and not may_split_rows:
        config = get_column_reduction_config(rows, columns // lanes)
    else:
        config = get_2d_launch_config(rows, columns // lanes, _MIN_TERMS_PER_THREAD if sums else 1)
    partial_count = config.grid[1]
    partial = [allocate_scratch(partial_count * columns, dtype) if dst and partial_count > 1 else dst for dst in sums]
    kernel_outputs = (*matrices, *(MatrixView(start, columns) for start in partial))
    kernel = _create_elementwise_kernel(trace_formula(formula, inputs, dtype, lanes), len(outputs), stored_count)
    steps = [
        kernel(
            config, cast_scalar_inputs(inputs, dtype), kernel_outputs, rows, columns // lanes, get_null_pointer(dtype)
        )
    ]
    for dst, start in zip(sums, partial, strict=True):
        if dst is not start:
            steps += sum_columns(dst, MatrixView(start, columns), partial_count, columns)
    return steps


def make_conditional(launch: Launch, condition: Pointer) -> Launch:
    """The launch of a `map_elementwise` without sums, changed to do nothing unless `condition[0]` is finite."""
    return launch._replace(arguments=(*launch.arguments[:-1], condition))


def sum_columns(sums: Pointer, x: MatrixView, rows: int, columns: int) -> list[Launch]:
    return map_elementwise(identity, rows, columns, [x], [ColumnSums(sums)], may_split_rows=False)


@kernel_template
def _create_row_sum_kernel(traced: TracedFormula) -> CudaKernel:
    evaluate = traced.compile()
    scalar_type = traced.dtype.type
    lanes = traced.lanes

    def sum_rows(
        inputs: tuple[Input, ...], sums: Out[Pointer], rows: int, columns: int, chunk_count: int, chunk_size: int
    ) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        for first in block_stride_rows(rows * chunk_count):
            index = first + cuda.threadIdx.y
            partial = scalar_type(0)
            row, chunk = divmod_u32(index, chunk_count)
            for offset in group_stride_range(
                min(chunk_size, columns - chunk * chunk_size) // lanes if row < rows else 0
            ):
                results = evaluate(inputs, row, chunk * chunk_size + offset * lanes)
                for lane in range(lanes):
                    partial += results[lane][0]
            total = reduce_group_sum(scratch, partial)
            if row < rows and cuda.threadIdx.x == 0:
                sums[index] = total

    return CudaKernel(sum_rows)


def sum_rows(formula: Formula, rows: int, columns: int, inputs: Sequence[Input], sums: Pointer) -> list[Launch]:
    lanes = _choose_operand_lanes(inputs, rows, columns)
    chunk_size = round_up(max(_MIN_CHUNK_SIZE, ceil_divide(columns * rows, 4 * get_resident_block_count())), lanes)
    chunk_count = max(1, ceil_divide(columns, chunk_size))
    chunk_size = round_up(ceil_divide(columns, chunk_count), lanes)  # balance the chunks
    partial = allocate_scratch(rows * chunk_count, sums.dtype) if chunk_count > 1 else sums
    kernel = _create_row_sum_kernel(trace_formula(formula, inputs, sums.dtype, lanes))
    config = get_row_reduction_config(rows * chunk_count, min(chunk_size, columns) // lanes)
    steps = [kernel(config, cast_scalar_inputs(inputs, sums.dtype), partial, rows, columns, chunk_count, chunk_size)]
    if chunk_count > 1:
        steps += sum_rows(identity, rows, chunk_count, [MatrixView(partial, chunk_count)], sums)
    return steps
