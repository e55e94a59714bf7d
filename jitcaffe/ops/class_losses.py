"""Classification losses. Their operands `index` and `divisor` are the outputs of `class_indices`."""

import numpy as np

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import Input, MatrixView, PerRow, broadcast_row, broadcast_scalar
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector, at_least, filled, log, where
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.classification import one_hot, select_score_layout, softmax, sum_and_divide, to_score_rows

# Caffe clamps probabilities to these values before taking the logarithm, in float64 too.
_MIN_SOFTMAX_PROBABILITY = float(np.finfo(np.float32).tiny)
_MIN_PROBABILITY = 1e-20


def _compute_cross_entropy(
    probabilities: np.ndarray, weights: np.ndarray, view: ChannelView, min_probability: float
) -> np.ndarray:
    return -(weights * np.log(np.maximum(to_score_rows(probabilities, view), min_probability))).sum()


@inline
def _negative_log_likelihood(probability: Vector, min_probability: Vector) -> Vector:
    return -log(at_least(probability, min_probability))


def _lower_mean_nll(
    context: LoweringContext, probabilities: Pointer, memory_view: ChannelView, min_probability: float
) -> list[Step]:
    label_probabilities = allocate_scratch(memory_view.pixels, context.dtype)
    gather_step = context.backend.gather_class_scores(
        probabilities, context.input("index"), label_probabilities, memory_view
    )
    return [
        gather_step,
        *sum_and_divide(
            context,
            _negative_log_likelihood,
            1,
            memory_view.pixels,
            [broadcast_row(label_probabilities), min_probability],
        ),
    ]


def _get_gradient_scale_inputs(context: LoweringContext) -> list[Input]:
    return [broadcast_scalar(context.input("dy")), broadcast_scalar(context.input("divisor"))]


# `shares` holds the probabilities. As in Caffe, no gradient propagates through that output.
softmax_loss = Op("softmax_loss", "x index divisor", "y shares")


@softmax_loss.register_reference
def _softmax_loss_reference(
    x: np.ndarray, index: np.ndarray, divisor: np.ndarray, view: ChannelView
) -> dict[str, np.ndarray]:
    probabilities = softmax.reference(x, view)
    loss = _compute_cross_entropy(probabilities, one_hot(index, view.channels), view, _MIN_SOFTMAX_PROBABILITY)
    return {"y": loss / divisor, "shares": probabilities}


@softmax_loss.register_forward()
def _softmax_loss_forward(context: LoweringContext) -> list[Step]:
    layout, memory_view = select_score_layout(context, "x")
    x = context.input("x", layout)
    probabilities = context.output("shares", layout)
    steps = [context.backend.softmax_forward(x, probabilities, *memory_view)] if context.count("x") else []
    return steps + _lower_mean_nll(context, probabilities, memory_view, _MIN_SOFTMAX_PROBABILITY)


@softmax_loss.register_backward("dy shares index divisor", "dx")
def _softmax_loss_backward(context: LoweringContext) -> list[Step]:
    layout, memory_view = select_score_layout(context, "shares")
    inputs = context.input("shares", layout), context.input("index"), context.input("dy"), context.input("divisor")
    return [context.backend.softmax_loss_backward(*inputs, context.output("dx", layout), memory_view)]


# Row `label` of `matrix` weights the log-probabilities of a position.
infogain_loss = Op("infogain_loss", "x matrix index divisor", "y shares")


@infogain_loss.register_reference
def _infogain_reference(
    x: np.ndarray, matrix: np.ndarray, index: np.ndarray, divisor: np.ndarray, view: ChannelView
) -> dict[str, np.ndarray]:
    probabilities = softmax.reference(x, view)
    weights = one_hot(index, view.channels) @ matrix.reshape(view.channels, view.channels)
    return {
        "y": _compute_cross_entropy(probabilities, weights, view, _MIN_PROBABILITY) / divisor,
        "shares": probabilities,
    }


@inline
def _weighted_nll(probability: Vector, weight: Vector) -> Vector:
    return where(weight == 0, 0, weight * _negative_log_likelihood(probability, _MIN_PROBABILITY))


@inline
def _infogain_gradient(probability: Vector, weight: Vector, row_sum: Vector, dy: Vector, divisor: Vector) -> Vector:
    return (probability * row_sum - weight) * (dy / divisor)


def _gather_infogain_rows(context: LoweringContext, view: ChannelView) -> tuple[Pointer, Step]:
    weights = allocate_scratch(view.pixels * view.channels, context.dtype)
    gather_step = context.backend.gather_class_rows(
        context.input("matrix"), context.input("index"), weights, view.pixels, view.channels
    )
    return weights, gather_step


@infogain_loss.register_forward()
def _infogain_forward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    x = context.input("x", view.layout)
    probabilities = context.output("shares", view.layout)
    weights, gather_step = _gather_infogain_rows(context, view)
    sum_steps = sum_and_divide(
        context, _weighted_nll, 1, context.count("x"), [broadcast_row(probabilities), broadcast_row(weights)]
    )
    return [context.backend.softmax_forward(x, probabilities, view.pixels, view.channels, 1), gather_step, *sum_steps]


@infogain_loss.register_backward("dy shares matrix index divisor", "dx")
def _infogain_backward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    weight_rows, gather_step = _gather_infogain_rows(context, view)
    row_sums = allocate_scratch(view.pixels, context.dtype)
    weights = MatrixView(weight_rows, view.channels)
    inputs: list[Input] = [
        context.get_input_rows("shares", view),
        weights,
        PerRow(row_sums),
        *_get_gradient_scale_inputs(context),
    ]
    return [
        gather_step,
        *context.backend.sum_rows(identity, view.pixels, view.channels, [weights], row_sums),
        *context.backend.map_elementwise(
            _infogain_gradient, view.pixels, view.channels, inputs, [context.get_output_rows("dx", view)]
        ),
    ]


# `x` holds probabilities. Here and in `hinge_loss`, the view has no inner axis.
logistic_loss = Op("logistic_loss", "x index divisor")
logistic_loss.reference = lambda x, index, divisor, view: (
    _compute_cross_entropy(x, one_hot(index, view.channels), view, _MIN_PROBABILITY) / divisor
)


@inline
def _logistic_gradient(probability: Vector, dy: Vector, divisor: Vector) -> Vector:
    return -dy / (divisor * at_least(probability, _MIN_PROBABILITY))


@logistic_loss.register_forward()
def _logistic_forward(context: LoweringContext) -> list[Step]:
    return _lower_mean_nll(context, context.input("x"), context.attributes["view"], _MIN_PROBABILITY)


@logistic_loss.register_backward("dy x index divisor", "dx")
def _logistic_backward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    index = context.input("index")
    label_probabilities = allocate_scratch(view.outer, context.dtype)
    return [
        context.backend.gather_class_scores(context.input("x"), index, label_probabilities, view),
        *context.backend.map_elementwise(
            _logistic_gradient,
            1,
            view.outer,
            [broadcast_row(label_probabilities), *_get_gradient_scale_inputs(context)],
            [broadcast_row(label_probabilities)],
        ),
        context.backend.scatter_class_scores(
            label_probabilities, index, context.output("dx"), view.outer, view.channels
        ),
    ]


# The one-versus-all hinge loss. `power` is 1 or 2.
hinge_loss = Op("hinge_loss", "x index divisor")


@hinge_loss.register_reference
def _hinge_reference(
    x: np.ndarray, index: np.ndarray, divisor: np.ndarray, view: ChannelView, power: int
) -> np.ndarray:
    signs = np.where(one_hot(index, view.channels), 1, -1)
    return (np.maximum(1 - signs * to_score_rows(x, view), 0) ** power).sum() / divisor


@inline
def _margin_violation(x: Vector, class_index: Vector, label: Vector) -> Vector:
    return at_least(1 + where(class_index == label, -x, x), 0)


@inline
def _hinge(x: Vector, class_index: Vector, label: Vector, power: Vector) -> Vector:
    violation = _margin_violation(x, class_index, label)
    return where(power == 1, violation, violation * violation)


@inline
def _hinge_gradient(
    x: Vector, class_index: Vector, label: Vector, dy: Vector, divisor: Vector, power: Vector
) -> Vector:
    violation = _margin_violation(x, class_index, label)
    slope = where(power == 1, where(violation > 0, filled(x, 1), 0), 2 * violation)
    return where(class_index == label, -slope, slope) * (dy / divisor)


def _get_hinge_inputs(context: LoweringContext) -> list[Input]:
    """Return the formula inputs: each score, its class index, and the label of its row."""
    view = context.attributes["view"]
    class_indices = wrap_array(np.arange(view.channels, dtype=context.dtype))
    return [context.get_input_rows("x", view), broadcast_row(class_indices), PerRow(context.input("index"))]


@hinge_loss.register_forward()
def _hinge_forward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    return sum_and_divide(
        context, _hinge, view.outer, view.channels, [*_get_hinge_inputs(context), context.attributes["power"]]
    )


@hinge_loss.register_backward("dy x index divisor", "dx")
def _hinge_backward(context: LoweringContext) -> list[Step]:
    view = context.attributes["view"]
    inputs = [*_get_hinge_inputs(context), *_get_gradient_scale_inputs(context), context.attributes["power"]]
    return context.backend.map_elementwise(
        _hinge_gradient, view.outer, view.channels, inputs, [context.get_output_rows("dx", view)]
    )
