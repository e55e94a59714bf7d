"""Softmax, label validation and accuracy. The channel axis of the attribute `view` is the class axis."""

import math
from collections.abc import Sequence

import numpy as np

from jitcaffe.errors import DataError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import Input, broadcast_row, broadcast_scalar
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.formula.inline import Formula, inline
from jitcaffe.kernels.formula.primitives import Vector, at_least, where
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import PythonStep, Step, StepRole
from jitcaffe.ops.base import LoweringContext, Op


def select_score_layout(context: LoweringContext, name: str) -> tuple[ChannelView | None, ChannelView]:
    """Return the layout in which to process operand `name`, and the (outer, classes, inner) view of that memory.

    An operand stays channels-last unless its classes cannot fill a SIMD register; then converting it is faster.
    """
    view = context.attributes["view"]
    if (
        view.layout
        and context.get_layout(name) == view
        and view.channels >= context.backend.host.get_vector_lanes(context.dtype)
    ):
        return view, ChannelView(view.pixels, view.channels, 1)
    return None, view


def to_score_rows(x: np.ndarray, view: ChannelView) -> np.ndarray:
    """Return `x` as a matrix with one row of class scores per position. Used by the NumPy references."""
    return x.reshape(view).transpose(0, 2, 1).reshape(view.pixels, view.channels)


def one_hot(index: np.ndarray, classes: int) -> np.ndarray:
    return index.reshape(-1, 1) == np.arange(classes)


softmax = Op("softmax", "x")


@softmax.register_reference
def _softmax_reference(x: np.ndarray, view: ChannelView) -> np.ndarray:
    exponentials = np.exp(x.reshape(view) - x.reshape(view).max(1, keepdims=True, initial=-math.inf))
    return (exponentials / exponentials.sum(1, keepdims=True)).reshape(x.shape)


@softmax.register_forward()
def _softmax_forward(context: LoweringContext) -> list[Step]:
    layout, memory_view = select_score_layout(context, "x")
    x, y = context.input("x", layout), context.output("y", layout)
    return [context.backend.softmax_forward(x, y, *memory_view)] if context.count("x") else []


@softmax.register_backward("dy y", "dx")
def _softmax_backward(context: LoweringContext) -> list[Step]:
    layout, memory_view = select_score_layout(context, "y")
    return [
        context.backend.softmax_backward(
            context.input("dy", layout), context.input("y", layout), context.output("dx", layout), memory_view
        )
    ]


# `index` is each label truncated to an integer, or -1 if it equals `ignored`. Other labels must be below `classes`.
# `divisor` is `normalizer`, or the number of non-ignored labels if that is None; it is at least 1.
class_indices = Op("class_indices", "labels", "index divisor")


@class_indices.register_reference
def _indices_reference(
    labels: np.ndarray, classes: int, ignored: int | None, normalizer: int | None
) -> dict[str, np.ndarray]:
    is_valid = np.trunc(labels) != ignored
    divisor = np.maximum(is_valid.sum() if normalizer is None else normalizer, 1)
    return {"index": np.where(is_valid, np.trunc(labels), -1), "divisor": divisor}


def encode_ignore_label(ignored: int | None) -> float:
    """Return the ignore label as a kernel argument: NaN, which equals no label, if there is none."""
    return math.nan if ignored is None else float(ignored)


def _check_labels(
    valid_count: Pointer, labels: Pointer, label_count: int, class_count: int, ignored: int | None
) -> None:
    """Raise `DataError` if the kernel found an out-of-range label, which it signals by a NaN in `valid_count`."""
    if math.isnan(valid_count[0]):
        truncated = np.trunc(labels[:label_count])
        is_in_range = (truncated >= 0) & (truncated < class_count)
        position = np.argmax(~is_in_range & (truncated != encode_ignore_label(ignored)))
        ignore_hint = "" if ignored is None else f", or the ignore_label {ignored}"
        raise DataError(
            f"label {labels[position]:.9g} (at position {position}) is out of range: "
            f"with {class_count} classes, labels must be from 0 to {class_count - 1}{ignore_hint}"
        )


@inline
def _compute_divisor(count: Vector, count_weight: Vector, normalizer: Vector) -> Vector:
    return at_least(count * count_weight + normalizer, 1)


@class_indices.register_forward()
def _indices_forward(context: LoweringContext) -> list[Step]:
    labels = context.input("labels")
    index = context.output("index")
    divisor = context.output("divisor")
    label_count = context.count("labels")
    class_count = context.attributes["classes"]
    ignored = context.attributes["ignored"]
    normalizer = context.attributes["normalizer"]
    valid_count = allocate_scratch(1, context.dtype)
    terms: list[Input] = [broadcast_row(valid_count), float(normalizer is None), float(normalizer or 0)]
    return [
        context.backend.read_labels(labels, index, valid_count, label_count, class_count, encode_ignore_label(ignored)),
        *context.backend.map_elementwise(_compute_divisor, 1, 1, terms, [broadcast_row(divisor)]),
        PythonStep(_check_labels, (valid_count, labels, label_count, class_count, ignored), StepRole.CHECK),
    ]


# The fraction of labels among the `top_k` scores, overall and per class. Ties count against the label.
accuracy = Op("accuracy", "x index divisor", "y by_class")


@accuracy.register_reference
def _accuracy_reference(
    x: np.ndarray, index: np.ndarray, divisor: np.ndarray, view: ChannelView, top_k: int
) -> dict[str, np.ndarray]:
    scores = to_score_rows(x, view)
    is_label = one_hot(index, view.channels)
    label_scores = (scores * is_label).sum(1, keepdims=True)
    ranks = (scores >= label_scores).sum(1, keepdims=True)
    hits = (is_label & (ranks <= top_k)).sum(0)
    return {"y": hits.sum() / divisor, "by_class": hits / np.maximum(is_label.sum(0), 1)}


@inline
def _mask_ignored(hit: Vector, index: Vector) -> Vector:
    return where(index >= 0, hit, 0)


@inline
def _divide(x: Vector, divisor: Vector) -> Vector:
    return x / divisor


@accuracy.register_forward()
def _accuracy_forward(context: LoweringContext) -> list[Step]:
    layout, memory_view = select_score_layout(context, "x")
    index = context.input("index")
    hits = allocate_scratch(memory_view.pixels, context.dtype)
    steps = context.backend.find_top_k_hits(
        context.input("x", layout), index, hits, memory_view, context.attributes["top_k"]
    )
    steps += sum_and_divide(context, _mask_ignored, 1, memory_view.pixels, [broadcast_row(hits), broadcast_row(index)])
    if context.has_operand("by_class"):
        steps.append(
            context.backend.compute_class_means(
                hits, index, context.output("by_class"), memory_view.pixels, memory_view.channels
            )
        )
    return steps


def divide_scalar(context: LoweringContext, x: Pointer, divisor: Input, y: Pointer) -> list[Step]:
    """Return the steps that compute the scalar `y = x / divisor`."""
    return context.backend.map_elementwise(_divide, 1, 1, [broadcast_row(x), divisor], [broadcast_row(y)])


def sum_and_divide(
    context: LoweringContext,
    formula: Formula,
    row_count: int,
    column_count: int,
    inputs: Sequence[Input],
    divisor: Input | None = None,
) -> list[Step]:
    """Return the steps that set the output `y` to the sum of `formula` over all rows and columns, over `divisor`.

    `divisor` defaults to the op's input of that name.
    """
    divisor = broadcast_scalar(context.input("divisor")) if divisor is None else divisor
    y = context.output("y")
    sums = y if row_count == 1 else allocate_scratch(row_count, context.dtype)
    steps = context.backend.sum_rows(formula, row_count, column_count, inputs, sums)
    if row_count != 1:
        steps += context.backend.sum_rows(identity, 1, row_count, [broadcast_row(sums)], y)
    return steps + divide_scalar(context, y, divisor, y)
