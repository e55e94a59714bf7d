"""The operands of an element-wise formula over rows and columns."""

from typing import NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer


class MatrixView(NamedTuple):
    """Element (row, column) is `start[row * row_stride + column]`. An output with a null `start` is not stored."""

    start: Pointer
    row_stride: int


class PerRow(NamedTuple):
    """A broadcast column: every element of a row is `start[row * row_stride]`."""

    start: Pointer
    row_stride: int = 1


class ColumnSums(NamedTuple):
    """An output that is summed over the rows, into `start[column]`."""

    start: Pointer
    row_stride: int = 0  # between the partial sums of consecutive tasks; set by the backend


Input = MatrixView | PerRow | float


Output = MatrixView | ColumnSums


def broadcast_row(start: Pointer) -> MatrixView:
    return MatrixView(start, 0)


def broadcast_scalar(start: Pointer) -> PerRow:
    return PerRow(start, 0)


def is_flat(operand: Input | Output, columns: int) -> bool:
    """Whether the rows of `operand` can be merged into a single row."""
    if isinstance(operand, MatrixView):
        return operand.row_stride == columns
    if isinstance(operand, PerRow):
        return not operand.row_stride
    return not isinstance(operand, ColumnSums)
