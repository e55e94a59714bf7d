"""ReLU, which is usually fused into the node that produces its input."""

import numpy as np

from jitcaffe.kernels.formula.inline import inline_formula
from jitcaffe.kernels.formula.primitives import Vector, at_least, at_most, where
from jitcaffe.ops.elementwise import create_elementwise_op


@inline_formula("x negative_slope")
def _compute_relu(x: Vector, negative_slope: Vector) -> Vector:
    return at_least(x, 0) + where(negative_slope == 0, 0, negative_slope * at_most(x, 0))


@inline_formula("dy x negative_slope")
def _compute_relu_dx(dy: Vector, x: Vector, negative_slope: Vector) -> Vector:
    return where(x > 0, dy, dy * negative_slope)


relu = create_elementwise_op(
    "relu", _compute_relu, lambda x, negative_slope: np.where(x > 0, x, x * negative_slope), dx=_compute_relu_dx
)
