"""Sizes that follow the batch. They are found by reshaping a net for two batch sizes and comparing the sizes."""

import math
from collections.abc import Sequence
from typing import Any


class NeedsFixedBatch(Exception):  # noqa: N818  (not an error: the export goes on with a fixed batch)
    """A size that follows the batch would have to be written into the graph."""


class DynamicSize(int):
    """A size that follows the batch, with its value at the net's own batch size. It equals no plain number."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DynamicSize) and int(self) == int(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def multiply_sizes(sizes: Sequence[int]) -> int:
    return DynamicSize(math.prod(sizes)) if any(isinstance(size, DynamicSize) for size in sizes) else math.prod(sizes)


def require_static(*sizes: int) -> list[int]:
    if any(isinstance(size, DynamicSize) for size in sizes):
        raise NeedsFixedBatch
    return list(sizes)


def mark_dynamic_sizes(one: Any, other: Any) -> Any:
    """Shapes or attributes at one batch size, with `DynamicSize` for each number that differs at another."""
    if isinstance(one, dict) and one.keys() == other.keys():
        return {name: mark_dynamic_sizes(one[name], other[name]) for name in one}
    if one == other:
        return one
    if isinstance(one, int):
        return DynamicSize(one)
    if isinstance(one, tuple) and len(one) == len(other):
        return getattr(one, "_make", tuple)(map(mark_dynamic_sizes, one, other))
    raise NeedsFixedBatch
