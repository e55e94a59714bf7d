"""Losses between two arrays of the same size."""

import numpy as np

from jitcaffe.kernels.descriptors.operands import Input, MatrixView, PerRow, broadcast_row, broadcast_scalar
from jitcaffe.kernels.formula.basic import identity, truncate
from jitcaffe.kernels.formula.inline import inline, inline_formula
from jitcaffe.kernels.formula.logistic import logistic, softplus
from jitcaffe.kernels.formula.primitives import Vector, at_least, filled, sqrt, where
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide, wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.classification import divide_scalar, encode_ignore_label, sum_and_divide
from jitcaffe.ops.elementwise import lower_formula

_CHUNK_SIZE = 8192  # elements summed by one task


def _get_batch_size(context: LoweringContext) -> int:
    return max(context.shapes["a"][0], 1)


euclidean_loss = Op("euclidean_loss", "a b", "y difference")


@euclidean_loss.register_reference
def _euclidean_reference(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    difference = a - b.reshape(a.shape)
    return {"y": (difference**2).sum() / (2 * max(len(a), 1)), "difference": difference}


@euclidean_loss.register_forward()
def _euclidean_forward(context: LoweringContext) -> list[Step]:
    layout = context.get_layout("a")
    count = context.count("a")
    chunk_count = ceil_divide(count, _CHUNK_SIZE)
    arrays = context.input("a", layout), context.input("b", layout), context.get_optional_output("difference", layout)
    squares = allocate_scratch(chunk_count, context.dtype)
    sum_steps = sum_and_divide(
        context, identity, 1, chunk_count, [broadcast_row(squares)], 2 * _get_batch_size(context)
    )
    return [context.backend.compute_squared_distances(*arrays, squares, count, chunk_count, _CHUNK_SIZE), *sum_steps]


@inline_formula("difference dy scale")
def _euclidean_gradients(difference: Vector, dy: Vector, scale: Vector) -> tuple[Vector, Vector]:
    return difference * (dy * scale), difference * (-dy * scale)


@euclidean_loss.register_backward("dy difference", "da db")
def _euclidean_backward(context: LoweringContext) -> list[Step]:
    return lower_formula(
        context,
        _euclidean_gradients,
        ["da", "db"],
        dy=broadcast_scalar(context.input("dy")),
        scale=1 / _get_batch_size(context),
    )


# The loss is the squared distance between rows of `a` and `b` that are `similar`, and otherwise the squared amount by
# which their distance is below `margin`. With `is_legacy`, the margin applies to the squared distances, `squares`.
contrastive_loss = Op("contrastive_loss", "a b similar", "y difference squares")
_DISTANCE_EPSILON = 1e-4  # Caffe adds this to the distance before dividing by it


@contrastive_loss.register_reference
def _contrastive_reference(
    a: np.ndarray, b: np.ndarray, similar: np.ndarray, margin: float, is_legacy: bool
) -> dict[str, np.ndarray]:
    difference = a - b.reshape(a.shape)
    squares = (difference**2).sum(tuple(range(1, a.ndim)))
    dissimilar_losses = np.maximum(margin - squares, 0) if is_legacy else np.maximum(margin - np.sqrt(squares), 0) ** 2
    loss = np.where(np.trunc(similar.ravel()), squares, dissimilar_losses).sum() / (2 * max(len(a), 1))
    return {"y": loss, "difference": difference, "squares": squares}


@inline
def _contrastive_term(squares: Vector, similar: Vector, margin: Vector, is_legacy: Vector) -> Vector:
    violation = at_least(margin - where(is_legacy != 0, squares, sqrt(squares)), 0)
    return where(abs(similar) < 1, where(is_legacy != 0, violation, violation * violation), squares)


@inline
def _pair_gradient(squares: Vector, similar: Vector, margin: Vector, is_legacy: Vector) -> Vector:
    """The factor that turns a pair's difference into the gradient of its loss term."""
    distance = sqrt(squares)
    violation = margin - where(is_legacy != 0, squares, distance)
    repulsion = where(is_legacy != 0, 1, violation / (distance + _DISTANCE_EPSILON))
    return where(abs(similar) < 1, where(violation > 0, -repulsion, 0), 1)


@inline
def _contrastive_gradients(
    difference: Vector, pair_gradient: Vector, dy: Vector, scale: Vector
) -> tuple[Vector, Vector]:
    return _euclidean_gradients(difference * pair_gradient, dy, scale)


def _get_pair_inputs(context: LoweringContext, squares: Pointer) -> tuple[int, int, list[Input]]:
    """Return the pair count, the row width, and the inputs of a per-pair formula."""
    attributes = context.attributes["margin"], context.attributes["is_legacy"]
    inputs = [broadcast_row(squares), broadcast_row(context.input("similar")), *attributes]
    return context.shapes["a"][0], context.count("a") // _get_batch_size(context), inputs


@contrastive_loss.register_forward()
def _contrastive_forward(context: LoweringContext) -> list[Step]:
    arrays = (
        context.input("a"),
        context.input("b"),
        context.get_optional_output("difference"),
        context.output("squares"),
    )
    pair_count, width, terms = _get_pair_inputs(context, arrays[-1])
    sum_steps = sum_and_divide(context, _contrastive_term, 1, pair_count, terms, 2 * _get_batch_size(context))
    return [context.backend.compute_squared_distances(*arrays, pair_count * width, pair_count, width), *sum_steps]


@contrastive_loss.register_backward("dy difference squares similar", "da db")
def _contrastive_backward(context: LoweringContext) -> list[Step]:
    pair_count, width, terms = _get_pair_inputs(context, context.input("squares"))
    pair_gradients = allocate_scratch(pair_count, context.dtype)
    inputs: list[Input] = [
        MatrixView(context.input("difference"), width),
        PerRow(pair_gradients),
        broadcast_scalar(context.input("dy")),
        1 / _get_batch_size(context),
    ]
    steps = context.backend.map_elementwise(_pair_gradient, 1, pair_count, terms, [broadcast_row(pair_gradients)])
    outputs = [MatrixView(context.get_optional_output(name), width) for name in ("da", "db")]
    return steps + context.backend.map_elementwise(_contrastive_gradients, pair_count, width, inputs, outputs)


# The cross-entropy of `target` and the sigmoid of `x`. `ignored`, `normalizer` and `divisor` are as in `class_indices`.
sigmoid_loss = Op("sigmoid_loss", "x target", "y shares divisor")


@sigmoid_loss.register_reference
def _sigmoid_loss_reference(
    x: np.ndarray, target: np.ndarray, ignored: int | None, normalizer: int | None
) -> dict[str, np.ndarray]:
    target = target.reshape(x.shape)
    is_valid = np.trunc(target) != ignored
    divisor = np.maximum(is_valid.sum() if normalizer is None else normalizer, 1)
    loss = (np.logaddexp(0, x) - x * target)[is_valid].sum()
    return {"y": loss / divisor, "shares": np.exp(-np.logaddexp(0, -x)), "divisor": divisor}


@inline
def _count_valid(target: Vector, ignored: Vector) -> Vector:
    return where(truncate(target) == ignored, 0, filled(target, 1))


@inline
def _at_least_one(x: Vector) -> Vector:
    return at_least(x, 1)


@inline
def _binary_cross_entropy(x: Vector, target: Vector, ignored: Vector) -> Vector:
    # This form avoids cancellation between two large terms when a prediction is confident and correct.
    loss = softplus(-abs(x)) + x * where(x >= 0, 1 - target, -target)
    return where(truncate(target) == ignored, 0, loss)


@inline_formula("shares target ignored factor")
def _sigmoid_loss_gradient(shares: Vector, target: Vector, ignored: Vector, factor: Vector) -> Vector:
    return where(truncate(target) == ignored, 0, (shares - target) * factor)


@sigmoid_loss.register_forward()
def _sigmoid_loss_forward(context: LoweringContext) -> list[Step]:
    layout = context.get_layout("x")
    count = context.count("x")
    ignored = encode_ignore_label(context.attributes["ignored"])
    x, target = (broadcast_row(context.input(name, layout)) for name in ("x", "target"))
    divisor = context.output("divisor")
    normalizer = context.attributes["normalizer"]
    if normalizer is None:
        steps = context.backend.sum_rows(_count_valid, 1, count, [target, ignored], divisor)
        raw_divisor = divisor
    else:
        steps = []
        raw_divisor = wrap_array(np.array([normalizer], context.dtype))
    steps += context.backend.map_elementwise(
        _at_least_one, 1, 1, [broadcast_row(raw_divisor)], [broadcast_row(divisor)]
    )
    if context.has_operand("shares"):
        steps += context.backend.map_elementwise(
            logistic, 1, count, [x], [broadcast_row(context.output("shares", layout))]
        )
    return steps + sum_and_divide(
        context, _binary_cross_entropy, 1, count, [x, target, ignored], broadcast_scalar(divisor)
    )


@sigmoid_loss.register_backward("dy shares target divisor", "dx")
def _sigmoid_loss_backward(context: LoweringContext) -> list[Step]:
    factor = allocate_scratch(1, context.dtype)
    ignored = encode_ignore_label(context.attributes["ignored"])
    steps = divide_scalar(context, context.input("dy"), broadcast_scalar(context.input("divisor")), factor)
    return steps + lower_formula(
        context, _sigmoid_loss_gradient, ["dx"], factor=broadcast_scalar(factor), ignored=ignored
    )
