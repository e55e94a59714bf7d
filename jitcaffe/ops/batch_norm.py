"""Batch normalization: the statistics become a gain and a bias for each channel, which `affine` applies."""

import numpy as np

from jitcaffe.kernels.descriptors.operands import Input, broadcast_row, broadcast_scalar
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector, at_least, sqrt, where
from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.per_channel import PerChannelEmitter, affine

moments = Op("moments", "x", "mean variance")
moments.reference = lambda x, view: {"mean": x.reshape(view).mean((0, 2)), "variance": x.reshape(view).var((0, 2))}


@inline
def _compute_deviations(x: Vector, pivot: Vector) -> tuple[Vector, Vector]:
    return x - pivot, (x - pivot) * (x - pivot)


@inline
def _compute_moments(
    pivot: Vector, deviation_sum: Vector, squared_deviation_sum: Vector, inverse_count: Vector
) -> tuple[Vector, Vector]:
    mean_deviation = deviation_sum * inverse_count
    return pivot + mean_deviation, at_least(squared_deviation_sum * inverse_count - mean_deviation * mean_deviation, 0)


@moments.register_forward()
def _lower_moments(context: LoweringContext) -> list[Step]:
    """The one-pass shifted-data algorithm. Its pivot is a sample of the channel, which avoids cancellation."""
    emitter = PerChannelEmitter(context)
    x = emitter.get_input("x")
    sums = [emitter.allocate_vector(), emitter.allocate_vector()]
    pivot = emitter.sample_center_pixel(x)
    emitter.emit_map_reduce(_compute_deviations, [x, emitter.broadcast_vector(pivot)], [], sums)
    inverse_count = 1 / max(emitter.view.pixels, 1)
    outputs = [context.get_optional_output("mean"), context.get_optional_output("variance")]
    emitter.emit_vector_formula(_compute_moments, [pivot, *sums, inverse_count], outputs)
    return emitter.steps


# `mean` and `variance` are divided by the optional `weight`. A weight of zero means that there are no statistics yet.
standardizing_factors = Op("standardizing_factors", "mean variance weight", "gain bias")


@standardizing_factors.register_reference
def _compute_factors_reference(
    mean: np.ndarray, variance: np.ndarray, eps: float, weight: np.ndarray | float = 1
) -> dict[str, np.ndarray]:
    inverse_weight = 1 / weight if weight else 0
    gain = (variance * inverse_weight + eps) ** -0.5
    return {"gain": gain, "bias": -mean * inverse_weight * gain}


@inline
def _compute_factors(mean: Vector, variance: Vector, weight: Vector, eps: Vector) -> tuple[Vector, Vector]:
    inverse_weight = where(weight == 0, 0, 1 / weight)
    gain = 1 / sqrt(variance * inverse_weight + eps)
    return gain, -(mean * inverse_weight) * gain


@standardizing_factors.register_forward()
def _lower_factors(context: LoweringContext) -> list[Step]:
    weight = broadcast_scalar(context.input("weight")) if context.has_operand("weight") else 1
    mean = broadcast_row(context.input("mean"))
    variance = broadcast_row(context.input("variance"))
    inputs = [mean, variance, weight, context.attributes["eps"]]
    outputs = [broadcast_row(context.get_optional_output("gain")), broadcast_row(context.get_optional_output("bias"))]
    return context.backend.map_elementwise(_compute_factors, 1, context.count("mean"), inputs, outputs)


# `y = total * fraction + term * term_weight`. If omitted, the operand "term" is 1.
running_total = Op("running_total", "total term")
running_total.reference = lambda total, fraction, term_weight, term=1: total.ravel() * fraction + term * term_weight


@inline
def _compute_running_total(total: Vector, term: Vector, fraction: Vector, term_weight: Vector) -> Vector:
    return total * fraction + term * term_weight


@running_total.register_forward(is_elementwise=True)
def _lower_running_total(context: LoweringContext) -> list[Step]:
    term = broadcast_row(context.input("term")) if context.has_operand("term") else 1
    inputs = [
        broadcast_row(context.input("total")),
        term,
        context.attributes["fraction"],
        context.attributes["term_weight"],
    ]
    outputs = [broadcast_row(context.output("y"))]
    return context.backend.map_elementwise(_compute_running_total, 1, context.count("total"), inputs, outputs)


# `affine` with factors computed from the moments of `x` itself. Its gradient includes that dependence.
standardize = Op("standardize", "x gain bias")
standardize.forward = affine.forward
standardize.reference = affine.reference


@inline
def _compute_reduction_terms(
    dy: Vector, mask_input: Vector, mask_gain: Vector, mask_bias: Vector, x: Vector, gain: Vector, bias: Vector
) -> tuple[Vector, Vector]:
    """The terms of `dscale` and `dshift`."""
    dy = where(mask_input * mask_gain + mask_bias > 0, dy, 0)
    return dy * (x * gain + bias), dy


@inline
def _compute_dx_coefficients(
    gain: Vector, bias: Vector, scale: Vector, dscale: Vector, dshift: Vector, inverse_count: Vector
) -> tuple[Vector, Vector, Vector]:
    """The coefficient of `dy`, that of `x`, and the offset in `_compute_dx`."""
    factor = gain * scale
    return factor, -factor * dscale * inverse_count * gain, -factor * (dshift + dscale * bias) * inverse_count


@inline
def _compute_dx(
    dy: Vector,
    mask_input: Vector,
    mask_gain: Vector,
    mask_bias: Vector,
    x: Vector,
    dy_coefficient: Vector,
    x_coefficient: Vector,
    offset: Vector,
) -> Vector:
    return where(mask_input * mask_gain + mask_bias > 0, dy, 0) * dy_coefficient + (x * x_coefficient + offset)


@inline
def _compose_affine_factors(gain: Vector, bias: Vector, scale: Vector, shift: Vector) -> tuple[Vector, Vector]:
    return gain * scale, bias * scale + shift


def _lower_relu_mask(context: LoweringContext, emitter: PerChannelEmitter, gain: Pointer, bias: Pointer) -> list[Input]:
    """`mask_input`, `mask_gain` and `mask_bias`: the fused ReLU is active where they give a positive result."""
    if context.has_operand("shift"):
        factors = [emitter.allocate_vector(), emitter.allocate_vector()]
        inputs = [gain, bias, context.input("scale"), context.input("shift")]
        emitter.emit_vector_formula(_compose_affine_factors, inputs, factors)
        return [emitter.get_input("x"), *map(emitter.broadcast_vector, factors)]
    if context.has_operand("relu_output"):
        return [emitter.get_input("relu_output"), 1, 0]
    return [1, 1, 0]


@standardize.register_backward("dy x gain bias", "dx", is_elementwise=True)
def _lower_standardize_backward(context: LoweringContext) -> list[Step]:
    """Fusion may add a following Scale, as the operands `scale`, `dscale` and `dshift`, and a ReLU after that.

    The ReLU's mask is read from `relu_output`, or recomputed from the Scale's `shift`, which saves reading an array.
    """
    emitter = PerChannelEmitter(context)
    gain = context.input("gain")
    bias = context.input("bias")
    mask_inputs = _lower_relu_mask(context, emitter, gain, bias)
    shared_inputs = [emitter.get_input("dy"), *mask_inputs, emitter.get_input("x")]

    sums = [
        context.output(name) if context.has_operand(name) else emitter.allocate_vector()
        for name in ("dscale", "dshift")
    ]
    factors = [emitter.broadcast_vector(gain), emitter.broadcast_vector(bias)]
    emitter.emit_map_reduce(_compute_reduction_terms, [*shared_inputs, *factors], [], sums)

    coefficients = [emitter.allocate_vector() for _ in range(3)]
    scale = context.input("scale") or 1
    inverse_count = 1 / max(emitter.view.pixels, 1)
    emitter.emit_vector_formula(_compute_dx_coefficients, [gain, bias, scale, *sums, inverse_count], coefficients)

    dx_inputs = [*shared_inputs, *map(emitter.broadcast_vector, coefficients)]
    emitter.emit_map_reduce(_compute_dx, dx_inputs, [emitter.get_output("dx")])
    return emitter.steps
