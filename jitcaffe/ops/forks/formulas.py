"""Forks' element-wise and row-wise functions, and their gradients."""

import numpy as np

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import MatrixView, PerRow
from jitcaffe.kernels.formula.inline import inline, inline_formula
from jitcaffe.kernels.formula.logistic import logistic
from jitcaffe.kernels.formula.primitives import Vector, at_least, at_most, exp, sqrt, where
from jitcaffe.kernels.runtime.memory import allocate_scratch
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.elementwise import create_elementwise_op


@inline_formula("x negative_slope")
def _relu6(x: Vector, negative_slope: Vector) -> Vector:
    return at_most(at_least(x, 0) + where(negative_slope == 0, 0, negative_slope * at_most(x, 0)), 6)


@inline_formula("dy x y negative_slope")
def _relu6_gradient(dy: Vector, x: Vector, y: Vector, negative_slope: Vector) -> Vector:
    return where(y < 6, where(x > 0, dy, dy * negative_slope), 0)


relu6 = create_elementwise_op(
    "relu6", _relu6, lambda x, negative_slope: np.minimum(np.where(x > 0, x, x * negative_slope), 6), dx=_relu6_gradient
)


@inline
def _mish_gate(x: Vector) -> Vector:
    """Compute tanh(softplus(x)) with one exponential. For x above 20 it rounds to 1 in float32 and float64."""
    exp_x = exp(at_most(x, 20))
    numerator = exp_x * (exp_x + 2)
    return numerator / (numerator + 2)


@inline_formula("x")
def _mish(x: Vector) -> Vector:
    return x * _mish_gate(x)


@inline_formula("dy x")
def _mish_gradient(dy: Vector, x: Vector) -> Vector:
    gate = _mish_gate(x)
    return dy * (gate + x * (1 - gate * gate) * logistic(x))


mish = create_elementwise_op("mish", _mish, lambda x: x * np.tanh(np.logaddexp(0, x)), dx=_mish_gradient)


@inline_formula("x sharpness")
def _smooth_l1(x: Vector, sharpness: Vector) -> Vector:
    return where(abs(x) * sharpness < 1, 0.5 * sharpness * x * x, abs(x) - 0.5 / sharpness)


@inline_formula("dy x sharpness")
def _smooth_l1_gradient(dy: Vector, x: Vector, sharpness: Vector) -> Vector:
    return dy * at_least(at_most(x * sharpness, 1), -1)


# The Huber function: quadratic while `abs(x) < 1 / sharpness`, and linear beyond.
smooth_l1 = create_elementwise_op(
    "smooth_l1",
    _smooth_l1,
    lambda x, sharpness: np.where(abs(x) < 1 / sharpness, sharpness * x**2 / 2, abs(x) - 0.5 / sharpness),
    dx=_smooth_l1_gradient,
)

# Divides by the L2 norm along the channel axis of `view`.
unit_length = Op("unit_length", "x")
unit_length.reference = lambda x, view, eps: (
    x.reshape(view) / np.sqrt((x.reshape(view) ** 2).sum(1, keepdims=True) + eps)
)


@inline
def _multiply(a: Vector, b: Vector) -> Vector:
    return a * b


def _lower_row_dot_products(
    context: LoweringContext, view: ChannelView, a: MatrixView, b: MatrixView
) -> tuple[PerRow, list[Step]]:
    sums = allocate_scratch(view.pixels, a.start.dtype)
    return PerRow(sums), context.backend.sum_rows(_multiply, view.pixels, view.channels, [a, b], sums)


@inline
def _l2_normalize(x: Vector, squared_norm: Vector, eps: Vector) -> Vector:
    return x / sqrt(squared_norm + eps)


@unit_length.register_forward()
def _unit_length_forward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    x, y = context.get_input_rows("x", view), context.get_output_rows("y", view)
    squared_norm, steps = _lower_row_dot_products(context, view, x, x)
    return steps + context.backend.map_elementwise(
        _l2_normalize, view.pixels, view.channels, [x, squared_norm, context.attributes["eps"]], [y]
    )


@inline
def _l2_normalize_gradient(dy: Vector, x: Vector, x_dot_dy: Vector, squared_norm: Vector, eps: Vector) -> Vector:
    return _l2_normalize(dy - x * (x_dot_dy / (squared_norm + eps)), squared_norm, eps)


@unit_length.register_backward("dy x", "dx")
def _unit_length_backward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    dy = context.get_input_rows("dy", view)
    x = context.get_input_rows("x", view)
    dx = context.get_output_rows("dx", view)
    squared_norm, norm_steps = _lower_row_dot_products(context, view, x, x)
    x_dot_dy, dot_steps = _lower_row_dot_products(context, view, x, dy)
    inputs = dy, x, x_dot_dy, squared_norm, context.attributes["eps"]
    gradient_steps = context.backend.map_elementwise(_l2_normalize_gradient, view.pixels, view.channels, inputs, [dx])
    return norm_steps + dot_steps + gradient_steps
