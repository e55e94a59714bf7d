"""Concatenation and splitting along an axis."""

from collections.abc import Iterator

import numpy as np

from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView, get_channels_last_layout
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op


def _copy_slices(
    context: LoweringContext, joined_name: str, slices_name: str, is_concatenation: bool
) -> Iterator[Step]:
    """Copy the list operand `slices_name` into `joined_name` if `is_concatenation`, and otherwise out of it."""
    axis = context.attributes["axis"]
    slice_names = context.items(slices_name)
    input_names = [name for name in slice_names if context.has_operand(name)] if is_concatenation else [joined_name]
    # In channels-last, axis 0 is outermost and axis 1 innermost, so a slice of either is one strided copy.
    is_channels_last = axis <= 1 and len(context.shapes[joined_name]) > 2 and any(map(context.get_layout, input_names))

    def locate_operand(name: str, is_output: bool) -> tuple[TensorView, ChannelView, tuple[int, ...]]:
        shape = context.shapes[name]
        get_tensor = context.resolve_output if is_output else context.resolve_input
        tensor = get_tensor(name, get_channels_last_layout(shape) if is_channels_last else None, True)
        view = ChannelView.from_shape(shape, 1 if is_channels_last else axis)
        return tensor, view, tensor.strides(view)

    joined, _, joined_strides = locate_operand(joined_name, is_concatenation)
    axis_stride = joined_strides[axis if is_channels_last else 1]
    cursor = joined.start
    for name in slice_names:
        if context.has_operand(name):
            tensor, view, strides = locate_operand(name, not is_concatenation)
            is_in_place = (tensor.start.buffer, tensor.start.offset) == (cursor.buffer, cursor.offset)
            if not is_in_place and is_concatenation:
                axes = zip(view, joined_strides, strides, strict=True)
                yield from context.backend.copy_strided(cursor, tensor.start, axes)
            elif not is_in_place:
                axes = zip(view, strides, joined_strides, strict=True)
                yield from context.backend.copy_strided(tensor.start, cursor, axes)
        cursor += context.shapes[name][axis] * axis_stride


concatenate = Op("concatenate", "x")
concatenate.reference = lambda x, axis: np.concatenate(x, axis)
concatenate.register_forward()(lambda context: _copy_slices(context, "y", "x", is_concatenation=True))
concatenate.register_backward("dy", "dx")(lambda context: _copy_slices(context, "dy", "dx", is_concatenation=False))

# `points` are the start indices of all slices but the first.
cut = Op("cut", "x")
cut.reference = lambda x, axis, points: np.split(x, points, axis)
cut.register_forward()(lambda context: _copy_slices(context, "x", "y", is_concatenation=False))
cut.register_backward("dy", "dx")(lambda context: _copy_slices(context, "dx", "dy", is_concatenation=True))

# It has no output, so the gradient of its input is zero.
discard = Op("discard", "x", "")
discard.reference = lambda x: {}
discard.register_forward()(lambda context: ())
discard.register_backward("", "dx")(
    lambda context: context.backend.fill_strided(context.output("dx"), [(context.count("x"), 1)])
)
