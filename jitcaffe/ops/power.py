"""`(x * scale + shift) ** exponent`, with specialised formulas for common exponents."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitcaffe.kernels.formula.inline import Formula, inline_formula
from jitcaffe.kernels.formula.primitives import Vector, exp, log, sqrt, where
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.elementwise import lower_formula, register_forward_formula

power = Op("power", "x")
power.reference = lambda x, exponent, scale, shift: np.power(x * scale + shift, exponent)


@inline_formula("x value")
def _constant(x: Vector, value: Vector) -> Vector:
    return value


@inline_formula("x scale shift")
def _linear(x: Vector, scale: Vector, shift: Vector) -> Vector:
    return x * scale + shift


@inline_formula("x scale shift")
def _square(x: Vector, scale: Vector, shift: Vector) -> Vector:
    return (x * scale + shift) * (x * scale + shift)


@inline_formula("x scale shift")
def _root(x: Vector, scale: Vector, shift: Vector) -> Vector:
    return sqrt(x * scale + shift)


@inline_formula("x scale shift")
def _reciprocal(x: Vector, scale: Vector, shift: Vector) -> Vector:
    return 1 / (x * scale + shift)


@inline_formula("x scale shift exponent sign")
def _general_power(x: Vector, scale: Vector, shift: Vector, exponent: Vector, sign: Vector) -> Vector:
    base = x * scale + shift
    magnitude = exp(log(abs(base)) * exponent)
    return where(base < 0, magnitude * sign, magnitude)


def _get_negative_base_sign(exponent: float) -> float:
    """Return `(-1) ** exponent`, or NaN if `exponent` is not an integer."""
    return (-1.0) ** exponent if float(exponent).is_integer() else math.nan


def _select_formula(attributes: Mapping[str, Any]) -> tuple[Formula, dict[str, float]]:
    exponent = attributes["exponent"]
    if exponent * attributes["scale"] == 0:  # the result is independent of x, even of a NaN
        with np.errstate(all="ignore"):
            return _constant, {"value": np.power(float(attributes["shift"]), exponent)}
    formula = {1: _linear, 2: _square, 0.5: _root, -1: _reciprocal}.get(exponent, _general_power)
    return formula, {"sign": _get_negative_base_sign(exponent)}


register_forward_formula(power, _select_formula)


@inline_formula("dy slope")
def _linear_gradient(dy: Vector, slope: Vector) -> Vector:
    return dy * slope


@inline_formula("dy x scale shift slope")
def _square_gradient(dy: Vector, x: Vector, scale: Vector, shift: Vector, slope: Vector) -> Vector:
    return dy * slope * (x * scale + shift)


@inline_formula("dy x scale shift slope exponent sign")
def _general_gradient(
    dy: Vector, x: Vector, scale: Vector, shift: Vector, slope: Vector, exponent: Vector, sign: Vector
) -> Vector:
    return dy * slope * _general_power(x, scale, shift, exponent - 1, -sign)


@power.register_backward("dy x", "dx", is_elementwise=True)
def _power_backward(context: LoweringContext) -> list[Step]:
    exponent = context.attributes["exponent"]
    slope = exponent * context.attributes["scale"]
    if slope == 0 or exponent == 1:
        formula = _linear_gradient
    elif exponent == 2:
        formula = _square_gradient
    else:
        formula = _general_gradient
    return lower_formula(context, formula, ["dx"], slope=slope, sign=_get_negative_base_sign(exponent))
