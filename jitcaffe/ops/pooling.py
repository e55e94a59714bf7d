"""2-D pooling. The attributes `windows` and `outputs` hold the `Window` and the output size of each spatial axis."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jitcaffe import random_state
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.kernels.descriptors.layout import get_channels_last_layout
from jitcaffe.kernels.descriptors.pooling import WindowIndices, get_window_indices
from jitcaffe.kernels.formula.inline import inline_formula
from jitcaffe.kernels.formula.primitives import Vector, where
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import PythonStep, Step, StepRole
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.elementwise import create_elementwise_op


def _pool_reference(
    x: np.ndarray, windows: Sequence[Window], outputs: Sequence[int], pool: Callable[[np.ndarray, int], np.ndarray]
) -> np.ndarray:
    """`pool` receives a window's pixels and its area, which includes the padding but nothing beyond it."""
    y = np.zeros((*x.shape[:2], *outputs))
    for output_index in np.ndindex(*outputs):
        starts = [index * window.stride - window.pad for index, window in zip(output_index, windows, strict=True)]
        ends = [
            min(start + window.size, size + window.pad)
            for start, window, size in zip(starts, windows, x.shape[2:], strict=True)
        ]
        patch = x[:, :, max(starts[0], 0) : ends[0], max(starts[1], 0) : ends[1]]
        if patch.size:
            y[..., *output_index] = pool(patch, (ends[0] - starts[0]) * (ends[1] - starts[1]))
    return y


def _compute_window_indices(context: LoweringContext) -> list[WindowIndices]:
    return list(
        map(get_window_indices, context.attributes["windows"], context.shapes["x"][2:], context.attributes["outputs"])
    )


# `choices` locates each maximum: by its index in the feature map if `shows_choices`, and otherwise by its tap index.
max_pool = Op("max_pool", "x", "y choices")
max_pool.reference = lambda x, windows, outputs, shows_choices: {
    "y": _pool_reference(x, windows, outputs, lambda patch, area: patch.max((2, 3)))
}


def _compute_argmax_indices(context: LoweringContext) -> list[WindowIndices]:
    rows, columns = _compute_window_indices(context)
    if context.attributes.get("shows_choices"):
        return [rows._replace(values=rows.inputs * context.shapes["x"][3]), columns._replace(values=columns.inputs)]
    return [rows._replace(values=rows.values * context.attributes["windows"][1].size), columns]


@max_pool.register_forward()
def _max_pool_forward(context: LoweringContext) -> Iterator[Step]:
    x = context.get_input_image("x")
    y = context.get_output_image("y", may_be_strided=not context.has_operand("choices"))
    yield context.backend.max_pool_forward(
        x,
        y,
        _compute_argmax_indices(context),
        context.get_optional_output("choices", get_channels_last_layout(context.shapes["y"])),
    )


@max_pool.register_backward("dy choices", "dx")
def _max_pool_backward(context: LoweringContext) -> Iterator[Step]:
    dy = context.get_input_image("dy", may_be_strided=False)
    choices = context.input("choices", get_channels_last_layout(context.shapes["y"]))
    yield context.backend.max_pool_backward(
        dy,
        context.get_output_image("dx"),
        [indices.reversed() for indices in _compute_argmax_indices(context)],
        choices,
    )


average_pool = Op("average_pool", "x")
average_pool.reference = lambda x, windows, outputs: _pool_reference(
    x, windows, outputs, lambda patch, area: patch.sum((2, 3)) / area
)


def _compute_average_weights(context: LoweringContext) -> list[WindowIndices]:
    def add_weights(indices: WindowIndices, window: Window, size: int) -> WindowIndices:
        padded_extents = np.minimum(window.size, size + 2 * window.pad - indices.outputs * window.stride)
        return indices._replace(values=1 / padded_extents)

    return list(
        map(add_weights, _compute_window_indices(context), context.attributes["windows"], context.shapes["x"][2:])
    )


@average_pool.register_forward()
def _average_pool_forward(context: LoweringContext) -> Iterator[Step]:
    yield context.backend.sum_weighted_windows(
        context.get_input_image("x"), context.get_output_image("y"), _compute_average_weights(context)
    )


@average_pool.register_backward("dy", "dx")
def _average_pool_backward(context: LoweringContext) -> Iterator[Step]:
    indices = [axis_indices.reversed() for axis_indices in _compute_average_weights(context)]
    yield context.backend.sum_weighted_windows(context.get_input_image("dy"), context.get_output_image("dx"), indices)


# Samples one value from each window, with probability proportional to that value. There is no padding.
stochastic_pool = Op("stochastic_pool", "x", "y choices")
stochastic_pool.backward.append(_max_pool_backward)


@stochastic_pool.register_reference
def _stochastic_reference(x: np.ndarray, windows: Sequence[Window], outputs: Sequence[int]) -> dict[str, np.ndarray]:
    """Return an independent sample from the same distribution."""

    def sample_patch(patch: np.ndarray, area: int) -> np.ndarray:
        values = patch.reshape(*patch.shape[:2], -1)
        sums = values.cumsum(2)
        is_reached = sums >= sums[..., -1:] * random_state.get_generator().random((*patch.shape[:2], 1))
        return np.take_along_axis(values, is_reached.argmax(2, keepdims=True), 2)[..., 0]

    return {"y": _pool_reference(x, windows, outputs, sample_patch)}


def _draw_uniform(values: Pointer, count: int) -> None:
    values[:count] = random_state.get_generator().random(count, np.float32)  # the same draws for either dtype


@stochastic_pool.register_forward(is_pure=False)
def _stochastic_forward(context: LoweringContext) -> Iterator[Step]:
    x = context.get_input_image("x")
    y = context.get_output_image("y", may_be_strided=False)
    random_values = allocate_scratch(context.count("y"), context.dtype)
    choices = context.output("choices", get_channels_last_layout(context.shapes["y"]))
    yield PythonStep(_draw_uniform, (random_values, context.count("y")), StepRole.INPUT)
    yield context.backend.sample_windows(x, y, context.attributes["windows"], random_values, choices)


@inline_formula("a b")
def _ratio(a: Vector, b: Vector) -> Vector:
    return where(b > 0, a / b, 0)


@inline_formula("dy b")
def _ratio_da(dy: Vector, b: Vector) -> Vector:
    return _ratio(dy, b)


@inline_formula("dy a b")
def _ratio_db(dy: Vector, a: Vector, b: Vector) -> Vector:
    return -_ratio(dy, b) * _ratio(a, b)


# `a / b` where `b` is positive, else 0. A window's mean square over its mean is `stochastic_pool`'s expected value.
positive_ratio = create_elementwise_op(
    "positive_ratio",
    _ratio,
    lambda a, b: np.divide(a, b, out=np.zeros_like(a), where=b > 0),
    inputs="a b",
    da=_ratio_da,
    db=_ratio_db,
)
