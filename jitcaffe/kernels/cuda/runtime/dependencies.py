"""Which commands of a sequence must wait for which, from the memory that each reads and writes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcaffe.kernels.cuda.runtime.commands import Command

Region = tuple[int, int]  # a first address, and the address after the last
ALL_MEMORY: Region = 0, 2**64


class Operation(NamedTuple):
    command: Command
    reads: Sequence[Region]
    writes: Sequence[Region]


def find_dependencies(operations: Sequence[Operation]) -> list[list[int]]:
    """For each operation, the earlier ones that it conflicts with, less those that it waits for indirectly."""
    boundaries = sorted(
        {address for operation in operations for region in (*operation.reads, *operation.writes) for address in region}
    )
    boundary_indices = {address: index for index, address in enumerate(boundaries)}

    def get_intervals(regions: Sequence[Region]) -> Iterator[int]:
        for start, end in regions:
            yield from range(boundary_indices[start], boundary_indices[end])

    # Sets of operations are bit masks.
    last_writer = [0] * len(boundaries)
    later_readers = [0] * len(boundaries)
    ancestors: list[int] = []
    dependencies: list[list[int]] = []
    for index, operation in enumerate(operations):
        conflicts = 0
        for interval in get_intervals(operation.reads):
            conflicts |= last_writer[interval]
            later_readers[interval] |= 1 << index
        for interval in get_intervals(operation.writes):
            conflicts |= last_writer[interval] | later_readers[interval]
            last_writer[interval] = 1 << index
            later_readers[interval] = 0

        direct: list[int] = []
        covered = 1 << index
        while uncovered := conflicts & ~covered:
            direct.append(uncovered.bit_length() - 1)
            covered |= ancestors[direct[-1]]
        ancestors.append(covered)
        dependencies.append(direct)
    return dependencies
