"""Floating-point primitives of the `@inline` functions that the CPU and GPU kernels share.

The CPU evaluates these functions in float64. The GPU substitutes primitives that keep the dtype of the data, so a
shared function must pass every constant and integer through `cast_like` before it meets a floating-point value.
"""

import math

from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer


@inline
def cast_like(data: Pointer, number: float) -> float:
    """Convert `number` to the type in which the device computes with the elements of `data`."""
    return float(number)


@inline
def exp(x: float) -> float:
    return math.exp(x)
