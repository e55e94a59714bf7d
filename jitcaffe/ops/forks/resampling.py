"""Transposition, resizing and unpooling."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.descriptors.layout import get_channels_last_layout
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.descriptors.pooling import WindowIndices
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector, filled, where
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.regions import get_logical_strides
from jitcaffe.ops.selection import check_indices

# `x` is reshaped to `view`, and `y` holds those axes in `order`. With `keeps_maps`, both are feature maps.
transpose = Op("transpose", "x")
transpose.reference = lambda x, view, order, keeps_maps: x.reshape(view).transpose(order)


def _split_strides(shape: Sequence[int], strides: Sequence[int], view: Sequence[int]) -> list[int] | None:
    """Return the strides of `view` if it only splits axes of `shape`, or None if it also merges some."""
    axes = list(zip(shape, strides, strict=True))
    view_strides = []
    remaining_size = 1
    stride = 1
    for size in reversed(view):
        while remaining_size == 1 and axes:
            remaining_size, stride = axes.pop()
        if not size or remaining_size % size:
            return None
        view_strides.append(stride)
        remaining_size //= size
        stride *= size
    return view_strides[::-1]


def _locate_operand(
    context: LoweringContext, name: str, view: Sequence[int], is_channels_last: bool, is_output: bool
) -> tuple[Pointer, Sequence[int]]:
    shape = context.shapes[name]
    layout = get_channels_last_layout(shape) if is_channels_last and _split_strides(shape, shape, view) else None
    get_tensor = context.resolve_output if is_output else context.resolve_input
    tensor = get_tensor(name, layout, True)
    return tensor.start, _split_strides(shape, get_logical_strides(tensor, shape), view) or get_contiguous_strides(view)


def _lower_transpose(
    context: LoweringContext,
    src_name: str,
    dst_name: str,
    view: Sequence[int],
    order: Sequence[int],
    is_dst_channels_last: bool,
) -> Iterator[Step]:
    sizes = [view[axis] for axis in order]
    x, src_strides = _locate_operand(context, src_name, view, context.get_layout(src_name) is not None, is_output=False)
    y, dst_strides = _locate_operand(context, dst_name, sizes, is_dst_channels_last, is_output=True)
    yield from context.backend.copy_strided(
        y, x, zip(sizes, dst_strides, [src_strides[axis] for axis in order], strict=True)
    )


@transpose.register_forward()
def _transpose_forward(context: LoweringContext) -> Iterator[Step]:
    is_dst_channels_last = context.attributes["keeps_maps"] and context.get_layout("x") is not None
    return _lower_transpose(
        context, "x", "y", context.attributes["view"], context.attributes["order"], is_dst_channels_last
    )


@transpose.register_backward("dy", "dx")
def _transpose_backward(context: LoweringContext) -> Iterator[Step]:
    view, order = context.attributes["view"], context.attributes["order"]
    output_view = [view[axis] for axis in order]
    inverse_order = np.argsort(order).tolist()
    return _lower_transpose(context, "dy", "dx", output_view, inverse_order, is_dst_channels_last=True)


class ResampleAxis(NamedTuple):
    """Resampling along one axis: `inputs` pixels starting at index `first` become `outputs` pixels.

    With `is_linear`, it interpolates with aligned corners. Otherwise it repeats pixels.
    """

    first: int
    inputs: int
    outputs: int
    is_linear: bool


# The attribute `stretches` has one entry for each of the two spatial axes.
resample = Op("resample", "x")


@resample.register_reference
def _resample_reference(x: np.ndarray, stretches: Sequence[ResampleAxis]) -> np.ndarray:
    matrices = []
    for (first, input_size, output_size, is_linear), size in zip(stretches, x.shape[2:], strict=True):
        coordinates = (
            np.linspace(0, input_size - 1, output_size)
            if is_linear
            else np.arange(input_size).repeat(output_size // input_size)
        )
        matrices.append(np.maximum(1 - abs(first + coordinates[:, None] - np.arange(size)), 0))
    return matrices[0] @ x @ matrices[1].T


def _compute_window_indices(axis: ResampleAxis) -> WindowIndices:
    outputs = np.arange(axis.outputs)
    if not axis.is_linear:
        return WindowIndices(outputs, axis.first + outputs * axis.inputs // axis.outputs, np.ones(axis.outputs))
    denominator = max(axis.outputs - 1, 1)
    lower_inputs, remainders = np.divmod(outputs * (axis.inputs - 1), denominator)
    output_indices = np.tile(outputs, 2)
    input_indices = axis.first + np.append(lower_inputs, lower_inputs + 1)
    weights = np.append(denominator - remainders, remainders) / denominator
    is_nonzero = weights > 0
    return WindowIndices(output_indices[is_nonzero], input_indices[is_nonzero], weights[is_nonzero])


@resample.register_forward()
def _resample_forward(context: LoweringContext) -> Iterator[Step]:
    yield context.backend.sum_weighted_windows(
        context.get_input_image("x"),
        context.get_output_image("y"),
        list(map(_compute_window_indices, context.attributes["stretches"])),
    )


@resample.register_backward("dy", "dx")
def _resample_backward(context: LoweringContext) -> Iterator[Step]:
    window_indices = [_compute_window_indices(axis).reversed() for axis in context.attributes["stretches"]]
    yield context.backend.sum_weighted_windows(
        context.get_input_image("dy"), context.get_output_image("dx"), window_indices
    )


# Max unpooling: zeroed maps of spatial shape `sizes`, with each value of `x` at the pixel index in `choices`.
unpool = Op("unpool", "x choices")


@unpool.register_reference
def _unpool_reference(x: np.ndarray, choices: np.ndarray, sizes: tuple[int, int]) -> np.ndarray:
    y = np.zeros((*x.shape[:2], sizes[0] * sizes[1]))
    for index in np.ndindex(x.shape):
        y[*index[:2], int(choices[index])] = x[index]
    return y


@inline
def _flag_out_of_range(index: Vector, limit: Vector) -> Vector:
    return where(index >= 0, where(index < limit, filled(index, 0), 1), 1)


def _check_choices(invalid_count: Pointer, choices: Pointer, count: int, limit: int) -> None:
    if invalid_count[0]:
        check_indices(choices, count, limit)


def _get_checked_choices(context: LoweringContext) -> tuple[Pointer, list[Step]]:
    """The channels-last `choices`, and the steps that check their range. Valid ones never leave their device."""
    choices = context.input("choices", get_channels_last_layout(context.shapes["x"]))
    count = context.count("x")
    pixel_count = context.shapes["y"][2] * context.shapes["y"][3]
    invalid_count = allocate_scratch(1, context.dtype)
    counting = context.backend.sum_rows(
        _flag_out_of_range, 1, count, [MatrixView(choices, count), float(pixel_count)], invalid_count
    )
    return choices, [*counting, PythonStep(_check_choices, (invalid_count, choices, count, pixel_count))]


@unpool.register_forward()
def _unpool_forward(context: LoweringContext) -> list[Step]:
    choices, checks = _get_checked_choices(context)
    x = context.get_input_image("x", may_be_strided=False)
    y = context.get_output_image("y", may_be_strided=False)
    return [*checks, *context.backend.unpool_forward(x, choices, y)]


@unpool.register_backward("dy choices", "dx")
def _unpool_backward(context: LoweringContext) -> list[Step]:
    choices, checks = _get_checked_choices(context)
    dy = context.get_input_image("dy", may_be_strided=False)
    dx = context.get_output_image("dx", may_be_strided=False)
    return [*checks, *context.backend.unpool_backward(dx, choices, dy)]
