"""The order in which top-k ranks (value, index) pairs."""

from jitcaffe.kernels.formula.inline import inline


@inline
def is_below(value: float, index: float, other_value: float, other_index: float) -> bool:
    return value < other_value or (value == other_value and index < other_index)
