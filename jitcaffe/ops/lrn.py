"""Local response normalisation: `y = x * scale ** -beta`, where the scale grows with the neighbours' squares."""

from collections.abc import Iterator

import numpy as np

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.formula.inline import inline, inline_formula
from jitcaffe.kernels.formula.primitives import Vector, exp, greatest, log, sqrt
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.elementwise import create_elementwise_op

local_response = Op("local_response", "x", "y scale")


@local_response.register_reference
def _reference(x: np.ndarray, size: int, alpha: float, beta: float, k: float) -> dict[str, np.ndarray]:
    sums = [(x[:, max(0, c - size // 2) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    scale = k + alpha / size * np.stack(sums, 1)
    return {"y": x * scale**-beta, "scale": scale}


@inline
def _divide_by_power(x: Vector, scale: Vector, beta: Vector) -> Vector:
    if greatest(beta) == 0.75:  # the beta of nearly every net; two square roots cost far less than exp and log
        root = sqrt(scale)
        return x / (root * sqrt(root))
    return x * exp(-beta * log(scale))


@inline
def _square(x: Vector, weight: Vector, beta: Vector, k: Vector) -> Vector:
    return x * x


@inline
def _normalize(squares: Vector, x: Vector, weight: Vector, beta: Vector, k: Vector) -> tuple[Vector, Vector]:
    scale = k + weight * squares
    return _divide_by_power(x, scale, beta), scale


@local_response.register_forward()
def _forward(context: LoweringContext) -> Iterator[Step]:
    view = ChannelView.from_shape(context.shapes["x"])
    attributes = context.attributes
    inputs = [
        context.get_input_rows("x", view),
        attributes["alpha"] / attributes["size"],
        attributes["beta"],
        attributes["k"],
    ]
    outputs = [context.get_output_rows(name, view) for name in ("y", "scale")]
    yield context.backend.sum_channel_windows(
        _square, _normalize, view.pixels, view.channels, attributes["size"], inputs, outputs
    )


@inline
def _ratio(dy: Vector, x: Vector, y: Vector, scale: Vector, weight: Vector, beta: Vector) -> Vector:
    return dy * y / scale


@inline
def _gradient(ratios: Vector, dy: Vector, x: Vector, y: Vector, scale: Vector, weight: Vector, beta: Vector) -> Vector:
    return _divide_by_power(dy, scale, beta) - 2 * weight * beta * x * ratios


@local_response.register_backward("dy x y scale", "dx")
def _backward(context: LoweringContext) -> Iterator[Step]:
    view = ChannelView.from_shape(context.shapes["x"])
    attributes = context.attributes
    arrays = [context.get_input_rows(name, view) for name in ("dy", "x", "y", "scale")]
    inputs = [*arrays, attributes["alpha"] / attributes["size"], attributes["beta"]]
    outputs = [context.get_output_rows("dx", view)]
    yield context.backend.sum_channel_windows(
        _ratio, _gradient, view.pixels, view.channels, attributes["size"], inputs, outputs
    )


@inline_formula("x energy alpha beta")
def _damp(x: Vector, energy: Vector, alpha: Vector, beta: Vector) -> Vector:
    return _divide_by_power(x, 1 + alpha * energy, beta)


@inline_formula("dy energy alpha beta")
def _damp_dx(dy: Vector, energy: Vector, alpha: Vector, beta: Vector) -> Vector:
    return _damp(dy, energy, alpha, beta)


@inline_formula("dy x energy alpha beta")
def _damp_denergy(dy: Vector, x: Vector, energy: Vector, alpha: Vector, beta: Vector) -> Vector:
    return -alpha * beta * _damp(dy * x, energy, alpha, beta) / (1 + alpha * energy)


# The last step of normalising within a channel. `energy` is the mean square around each pixel.
damp = create_elementwise_op(
    "damp",
    _damp,
    lambda x, energy, alpha, beta: x * (1 + alpha * energy) ** -beta,
    inputs="x energy",
    dx=_damp_dx,
    denergy=_damp_denergy,
)
