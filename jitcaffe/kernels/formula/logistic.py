"""The sigmoid, softplus and tanh formulas."""

from jitcaffe.kernels.formula.inline import inline_formula
from jitcaffe.kernels.formula.primitives import Vector, at_least, exp, expm1, log1p, one_plus_exp, where


@inline_formula("x")
def logistic(x: Vector) -> Vector:
    return 1 / one_plus_exp(-x)


@inline_formula("x")
def softplus(x: Vector) -> Vector:
    """log(1 + exp(x)), without overflow."""
    return at_least(x, 0) + log1p(exp(-abs(x)))


@inline_formula("x")
def hyperbolic_tangent(x: Vector) -> Vector:
    exp_minus_one = expm1(-2 * abs(x))  # in [-1, 0], so nothing overflows
    return where(x < 0, exp_minus_one, -exp_minus_one) / (exp_minus_one + 2)
