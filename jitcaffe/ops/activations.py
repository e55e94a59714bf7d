"""Element-wise activation functions and their gradients."""

import numpy as np

from jitcaffe.kernels.formula import primitives
from jitcaffe.kernels.formula.inline import inline_formula
from jitcaffe.kernels.formula.logistic import hyperbolic_tangent, logistic, softplus
from jitcaffe.kernels.formula.primitives import Vector, at_least, at_most, filled, where
from jitcaffe.ops.elementwise import create_elementwise_op


def _sigmoid_reference(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


@inline_formula("dy y")
def _sigmoid_gradient(dy: Vector, y: Vector) -> Vector:
    return dy * y * (1 - y)


sigmoid = create_elementwise_op("sigmoid", logistic, _sigmoid_reference, dx=_sigmoid_gradient)


@inline_formula("dy y")
def _tanh_gradient(dy: Vector, y: Vector) -> Vector:
    return dy * (1 - y * y)


tanh = create_elementwise_op("tanh", hyperbolic_tangent, lambda x: np.tanh(x), dx=_tanh_gradient)


@inline_formula("x alpha")
def _elu(x: Vector, alpha: Vector) -> Vector:
    return where(x > 0, x, alpha * primitives.expm1(at_most(x, 0)))


@inline_formula("dy x y alpha")
def _elu_gradient(dy: Vector, x: Vector, y: Vector, alpha: Vector) -> Vector:
    return where(x > 0, dy, dy * (y + alpha))


elu = create_elementwise_op(
    "elu", _elu, lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))), dx=_elu_gradient
)


@inline_formula("x")
def _absolute(x: Vector) -> Vector:
    return abs(x)


@inline_formula("dy x")
def _absolute_gradient(dy: Vector, x: Vector) -> Vector:
    return where(x > 0, dy, where(x < 0, -dy, 0))


absolute = create_elementwise_op("absolute", _absolute, lambda x: np.abs(x), dx=_absolute_gradient)


@inline_formula("dy x")
def _bnll_gradient(dy: Vector, x: Vector) -> Vector:
    return dy * logistic(x)


bnll = create_elementwise_op("bnll", softplus, lambda x: np.logaddexp(0, x), dx=_bnll_gradient)


@inline_formula("x scale shift")
def _exp(x: Vector, scale: Vector, shift: Vector) -> Vector:
    return primitives.exp(x * scale + shift)


@inline_formula("dy y scale")
def _exp_gradient(dy: Vector, y: Vector, scale: Vector) -> Vector:
    return dy * y * scale


exp = create_elementwise_op("exp", _exp, lambda x, scale, shift: np.exp(x * scale + shift), dx=_exp_gradient)


@inline_formula("x scale shift factor")
def _log(x: Vector, scale: Vector, shift: Vector, factor: Vector) -> Vector:
    return primitives.log(x * scale + shift) * factor


@inline_formula("dy x scale shift factor")
def _log_gradient(dy: Vector, x: Vector, scale: Vector, shift: Vector, factor: Vector) -> Vector:
    return dy * (scale * factor) / (x * scale + shift)


log = create_elementwise_op(
    "log", _log, lambda x, scale, shift, factor: np.log(x * scale + shift) * factor, dx=_log_gradient
)


@inline_formula("x threshold")
def _threshold(x: Vector, threshold: Vector) -> Vector:
    return where(x > threshold, filled(x, 1), 0)


@inline_formula("dy")
def _threshold_gradient(dy: Vector) -> Vector:
    return filled(dy, 0)


threshold = create_elementwise_op(
    "threshold", _threshold, lambda x, threshold: 1.0 * (x > threshold), dx=_threshold_gradient
)


@inline_formula("x low high")
def _clip(x: Vector, low: Vector, high: Vector) -> Vector:
    return at_least(at_most(x, high), low)


@inline_formula("dy x low high")
def _clip_gradient(dy: Vector, x: Vector, low: Vector, high: Vector) -> Vector:
    return where((x >= low) & (x <= high), dy, 0)


clip = create_elementwise_op(
    "clip", _clip, lambda x, low, high: np.maximum(np.minimum(x, high), low), dx=_clip_gradient
)


@inline_formula("x beta")
def _swish(x: Vector, beta: Vector) -> Vector:
    return x * logistic(x * beta)


@inline_formula("dy x beta")
def _swish_gradient(dy: Vector, x: Vector, beta: Vector) -> Vector:
    gate = logistic(x * beta)
    return dy * gate * (1 + x * beta * (1 - gate))


swish = create_elementwise_op("swish", _swish, lambda x, beta: x * _sigmoid_reference(x * beta), dx=_swish_gradient)
