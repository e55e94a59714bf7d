"""Rules for the ops that work on each element or channel, and for reductions."""

import numpy as np

from jitcaffe import ops
from jitcaffe.export.dynamic_sizes import multiply_sizes, require_static
from jitcaffe.export.graph import FLOAT, Tensor, as_int64
from jitcaffe.export.rules import op_rules, register_rule
from jitcaffe.kernels.descriptors.layout import ChannelView

op_rules |= {
    ops.copy: lambda x: x,
    ops.discard: lambda x: {},
    ops.sigmoid: lambda x: x.apply("Sigmoid"),
    ops.tanh: lambda x: x.apply("Tanh"),
    ops.absolute: lambda x: x.apply("Abs"),
    ops.bnll: lambda x: x.apply("Softplus"),
    ops.elu: lambda x, alpha: x.apply("Elu", alpha=float(alpha)),
    ops.exp: lambda x, scale, shift: x.linear(scale, shift).apply("Exp"),
    ops.log: lambda x, scale, shift, factor: x.linear(scale, shift).apply("Log").linear(factor),
    ops.threshold: lambda x, threshold: (x > threshold).cast(FLOAT),
    ops.swish: lambda x, beta: x * x.linear(beta).apply("Sigmoid"),
    ops.add: lambda a, b: a + b,
    ops.multiply: lambda a, b: a * b,
    ops.maximum: lambda a, b: a.apply("Max", b),
    ops.weighted_add: lambda a, b, a_weight, b_weight: a.linear(a_weight) + b.linear(b_weight),
    ops.positive_ratio: lambda a, b: (b > 0).apply("Where", a / b, 0),
    ops.damp: lambda x, energy, alpha, beta: x * energy.linear(alpha, 1) ** -beta,
}


@register_rule(ops.relu)
def relu(x: Tensor, negative_slope: float) -> Tensor:
    return x.apply("LeakyRelu", alpha=float(negative_slope)) if negative_slope else x.apply("Relu")


@register_rule(ops.clip)
def _clip(x: Tensor, low: float, high: float) -> Tensor:
    return x.apply("Clip", low, max(low, high))  # where the two cross, Caffe gives the lower bound


@register_rule(ops.power)
def _power(x: Tensor, exponent: float, scale: float, shift: float) -> Tensor:
    return x.linear(scale, shift) if exponent == 1 else x.linear(scale, shift) ** exponent


def find_channel_axes(x: Tensor, view: ChannelView) -> tuple[Tensor, int, int]:
    """`x` and the range of its axes that are the view's channels. It is reshaped only if it has no such range."""
    shape = x.sizes
    for length in (1, *range(2, len(shape) + 1), 0):
        for start in range(len(shape) - length + 1):
            parts = shape[:start], shape[start : start + length], shape[start + length :]
            if tuple(map(multiply_sizes, parts)) == view:
                return x, start, start + length
    return x.reshape(*view), 1, 2


def _broadcast_to_channels(x: Tensor, view: ChannelView, *operands: Tensor | None) -> list:
    """`x`, and the numbers for its channels in a shape that broadcasts over it."""
    x, start, end = find_channel_axes(x, view)
    shape = x.sizes[start:end] + (1,) * (len(x.sizes) - end)
    return [x, *(operand and operand.reshape(*shape) for operand in operands)]


@register_rule(ops.affine, ops.standardize)
def _affine(x: Tensor, view: ChannelView, gain: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    x, gain, bias = _broadcast_to_channels(x, view, gain, bias)
    y = x * gain if gain else x
    return (y + bias if bias else y).with_shape(x.sizes)


@register_rule(ops.prelu)
def _prelu(x: Tensor, slopes: Tensor, view: ChannelView) -> Tensor:
    x, slopes = _broadcast_to_channels(x, view, slopes)
    return x.apply("PRelu", slopes).with_shape(x.sizes)


@register_rule(ops.broadcast)
def _broadcast(x: Tensor, count: int) -> Tensor:
    return x.apply("Expand", as_int64(require_static(count)))


@register_rule(ops.moments)
def _moments(x: Tensor, view: ChannelView) -> dict[str, Tensor]:
    x = x.reshape(*view)
    mean = x.apply("ReduceMean", axes=[0, 2])
    deviation = x - mean
    variance = (deviation * deviation).apply("ReduceMean", axes=[0, 2], keepdims=0)
    return {"mean": mean.reshape(view.channels), "variance": variance}


@register_rule(ops.standardizing_factors)
def _factors(mean: Tensor, variance: Tensor, eps: float, weight: Tensor | None = None) -> dict[str, Tensor]:
    if mean.value is not None:
        operands = {"mean": mean, "variance": variance, "weight": weight}
        stored = {name: np.asarray(x.value, float) for name, x in operands.items() if x}
        factors = ops.standardizing_factors.reference(eps=eps, **stored)
        return {name: mean.graph.constant(np.reshape(values, mean.sizes)) for name, values in factors.items()}
    gain = (variance + eps) ** -0.5
    return {"gain": gain, "bias": (mean * gain).apply("Neg")}


@register_rule(ops.running_total)
def _running_total(**_: object) -> dict[str, Tensor]:
    """A layer that gathers statistics does not read them, so they never reach an output."""
    return {}


@register_rule(ops.softmax)
def _softmax(x: Tensor, view: ChannelView) -> Tensor:
    x, axis, _ = find_channel_axes(x, view)
    return x.apply("Softmax", axis=axis).with_shape(x.sizes)


def _reshape_to_rows(x: Tensor, rows: int) -> Tensor:
    axis = [multiply_sizes(x.sizes[:axis]) for axis in range(len(x.sizes) + 1)].index(rows)
    return x.reshape(rows, multiply_sizes(x.sizes[axis:]))


@register_rule(ops.center_rows)
def _centered(x: Tensor, rows: int) -> Tensor:
    x = _reshape_to_rows(x, rows)
    return x - x.apply("ReduceMean", axes=[1])


@register_rule(ops.standardize_rows)
def _standardized(x: Tensor, rows: int, eps: float) -> Tensor:
    centered = _centered(x, rows)
    return centered / ((centered * centered).apply("ReduceMean", axes=[1]).apply("Sqrt") + eps)


op_rules |= {
    ops.sum_of_values: lambda x, rows, factor: (
        _reshape_to_rows(x, rows).apply("ReduceSum", as_int64([1])).linear(factor)
    ),
    ops.sum_of_magnitudes: lambda x, rows, factor: _reshape_to_rows(x, rows).apply("ReduceL1", axes=[1]).linear(factor),
    ops.sum_of_squares: lambda x, rows, factor: (
        _reshape_to_rows(x, rows).apply("ReduceSumSquare", axes=[1]).linear(factor)
    ),
}
