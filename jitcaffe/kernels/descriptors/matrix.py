"""A strided view of a matrix."""

from typing import NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer


class StridedMatrix(NamedTuple):
    """Element (i, j) is `start[i * row_stride + j * column_stride]`."""

    start: Pointer
    rows: int
    columns: int
    row_stride: int
    column_stride: int = 1

    @classmethod
    def dense(cls, start: Pointer, rows: int, columns: int) -> "StridedMatrix":
        return cls(start, rows, columns, columns)

    def transposed(self) -> "StridedMatrix":
        return StridedMatrix(self.start, self.columns, self.rows, self.column_stride, self.row_stride)
