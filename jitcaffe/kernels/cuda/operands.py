"""The operands of a GEMM, each described by indirection tables for its rows and columns."""

from typing import NamedTuple

from jitcaffe.kernels.cuda.indirection import DEFAULT_OVERHANG, IndirectionTable
from jitcaffe.kernels.cuda.runtime.threads import choose_lanes
from jitcaffe.kernels.runtime.memory import Pointer


class GemmSize(NamedTuple):
    """M, N and K of a GEMM, and the number of independent groups."""

    rows: int
    columns: int
    k: int
    groups: int = 1

    @property
    def result_count(self) -> int:
        return self.groups * self.rows * self.columns

    def transposed(self) -> "GemmSize":
        return self._replace(rows=self.columns, columns=self.rows)


class OperandTables(NamedTuple):
    """An `Operand` as a kernel's argument."""

    start: Pointer
    rows: Pointer
    columns: Pointer
    group_stride: int


class AccessPattern(NamedTuple):
    """The direction in which neighbouring threads read an operand, and how many elements each reads at once."""

    is_along_k: bool
    lanes: int


class Operand(NamedTuple):
    """A matrix for each group. In A and B, the columns are the reduction axis."""

    start: Pointer
    rows: IndirectionTable
    columns: IndirectionTable
    group_stride: int = 0

    def transposed(self) -> "Operand":
        return self._replace(rows=self.columns, columns=self.rows)

    def get_tables(self, overhang: int = DEFAULT_OVERHANG) -> OperandTables:
        """Each table has `overhang` masked entries after its last."""
        rows = self.rows.get_entries(False, overhang)
        columns = self.columns.get_entries(True, overhang)
        return OperandTables(self.start, rows, columns, self.group_stride)

    def count_row_lanes(self) -> int:
        """How many elements of a row one instruction can move."""
        contiguous_count = self.columns.contiguous()
        outer_strides = [*self.columns.get_outer_strides(contiguous_count), *self.rows.get_outer_strides(1)]
        return choose_lanes([self.start], [contiguous_count, self.group_stride, *outer_strides])

    def choose_access_pattern(self) -> AccessPattern:
        """Read along the axis that allows wider vectors, or else the longer contiguous range."""
        along_k = self.count_row_lanes(), self.columns.contiguous()
        along_rows = self.transposed().count_row_lanes(), self.rows.contiguous()
        lanes, _ = max(along_k, along_rows)
        return AccessPattern(along_k >= along_rows, lanes)


def get_gemm_size(a: Operand, b: Operand, groups: int) -> GemmSize:
    return GemmSize(a.rows.total, b.rows.total, a.columns.total, groups)
