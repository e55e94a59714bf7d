"""Small formulas that several ops and both backends use."""

from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector, nearest_integer, where


@inline
def identity(x: Vector) -> Vector:
    return x


@inline
def truncate(x: Vector) -> Vector:
    """Round towards zero, as Caffe does when it reads a label."""
    nearest = nearest_integer(abs(x))
    magnitude = where(nearest > abs(x), nearest - 1, nearest)
    return where(x < 0, -magnitude, magnitude)
