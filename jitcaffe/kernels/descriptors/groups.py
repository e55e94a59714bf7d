"""Rows that are grouped by an index, in CSR form."""

from typing import NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer


class RowGroups(NamedTuple):
    """Group `g` has the rows `members[starts[g]:starts[g + 1]]`. There are `total` groups and `rows` rows."""

    starts: Pointer
    members: Pointer
    total: int
    rows: int
