"""Row gather and segmented row sum. The indices must be in range."""

from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like, divmod_u32, is_non_null
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.groups import RowGroups
from jitcaffe.kernels.runtime.memory import Pointer


@CudaKernel
def _gather_rows(y: Out[Pointer], x: Pointer, indices: Pointer, bias: Pointer, rows: int, columns: int) -> None:
    for index in grid_stride_range(rows * columns):
        row, column = divmod_u32(index, columns)
        value = x[int(indices[row]) * columns + column]
        y[index] = value + bias[column] if is_non_null(bias) else value


def gather_rows(y: Pointer, x: Pointer, indices: Pointer, bias: Pointer, rows: int, columns: int) -> Launch:
    return _gather_rows(get_1d_launch_config(rows * columns), y, x, indices, bias, rows, columns)


@CudaKernel
def _sum_row_groups(y: Out[Pointer], x: Pointer, groups: RowGroups, columns: int, adds: bool) -> None:
    for index in grid_stride_range(groups.total * columns):
        group, column = divmod_u32(index, columns)
        total = y[index] if adds else cast_like(y, 0)
        for member in range(groups.starts[group], groups.starts[group + 1]):
            total += x[groups.members[member] * columns + column]
        y[index] = total


def sum_row_groups(y: Pointer, x: Pointer, groups: RowGroups, columns: int, adds: bool = False) -> Launch:
    return _sum_row_groups(get_1d_launch_config(groups.total * columns), y, x, groups, columns, adds)
