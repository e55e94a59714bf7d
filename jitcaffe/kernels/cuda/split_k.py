"""The second half of a split-K GEMM: partial sums are added in a fixed order, and the epilogue is applied."""

from typing import NamedTuple

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.epilogue import apply_epilogue
from jitcaffe.kernels.cuda.indirection import IndirectionTable
from jitcaffe.kernels.cuda.operands import GemmSize, Operand, OperandTables
from jitcaffe.kernels.cuda.runtime.intrinsics import VECTOR_LANES, divmod_u32, load
from jitcaffe.kernels.cuda.runtime.jit import MAX_BLOCK_THREADS, CudaKernel, Launch, Out, Scalar, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import (
    block_stride_columns,
    get_column_reduction_config,
    grid_stride_rows,
    reduce_column_sums,
)
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, round_up


class PartialSums(NamedTuple):
    """Dense results of `size`, one for each split. If `is_transposed`, their rows are the final result's columns."""

    start: Pointer
    split_count: int
    size: GemmSize
    row_stride: int
    is_transposed: int = False

    @classmethod
    def allocate(cls, split_count: int, size: GemmSize, dtype: np.dtype, is_transposed: bool = False) -> "PartialSums":
        """Rows are padded to whole vectors."""
        row_stride = round_up(size.columns, VECTOR_LANES)
        start = allocate_scratch(split_count * size.groups * size.rows * row_stride, dtype)
        return cls(start, split_count, size, row_stride, is_transposed)

    def get_operand(self) -> Operand:
        """The splits count as further sets of groups."""
        rows = IndirectionTable.from_axes((self.size.rows, self.row_stride))
        return Operand(
            self.start, rows, IndirectionTable.from_axes((self.row_stride, 1)), self.size.rows * self.row_stride
        )


@kernel_template
def _create_reduction_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    scratch_size = MAX_BLOCK_THREADS * lanes

    def reduce_splits(partial: PartialSums, c: Out[OperandTables], epilogue: Epilogue) -> None:
        """Threads that differ in y share the splits of one vector."""
        scratch = cuda.shared.array(scratch_size, scalar_type)
        sums = cuda.local.array(lanes, scalar_type)
        size = partial.size
        split_stride = size.groups * size.rows * partial.row_stride
        for first_vector in block_stride_columns(split_stride // lanes):
            index = (first_vector + cuda.threadIdx.x) * lanes
            for lane in range(lanes):
                sums[lane] = 0
            for split_index in grid_stride_rows(partial.split_count if index < split_stride else 0):
                values = load(partial.start, split_index * split_stride + index, lanes)
                for lane in range(lanes):
                    sums[lane] += values[lane]
            reduce_column_sums(scratch, sums, 0, lanes)
            if index >= split_stride or cuda.threadIdx.y > 0:
                continue
            group_row, first_column = divmod_u32(index, partial.row_stride)
            group, row = divmod_u32(group_row, size.rows)
            for lane in range(lanes):
                column = first_column + lane
                if column < size.columns:
                    c_row, c_column = (column, row) if partial.is_transposed else (row, column)
                    channel = group * (size.rows if partial.is_transposed else size.columns) + c_column
                    offset = group * c.group_stride + c.rows[2 * c_row] + c.columns[2 * c_column]
                    apply_epilogue(sums, lane, 1, epilogue, offset, channel)
                    c.start[offset] = sums[lane]

    return CudaKernel(reduce_splits)


def reduce_splits(partial: PartialSums, c: Operand, epilogue: Epilogue) -> Launch:
    """`c = epilogue(sum of the partial results)`."""
    lanes = VECTOR_LANES if partial.row_stride % VECTOR_LANES == 0 else 1
    vector_count = partial.size.groups * partial.size.rows * partial.row_stride // lanes
    kernel = _create_reduction_kernel(partial.start.dtype.type, lanes)
    return kernel(get_column_reduction_config(partial.split_count, vector_count), partial, c.get_tables(), epilogue)
