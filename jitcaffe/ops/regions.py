"""Crop, tile and im2col."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jitcaffe.kernels.descriptors.geometry import ImageView, Window
from jitcaffe.kernels.descriptors.groups import RowGroups
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView, get_channels_last_layout
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides, get_offset_table
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op


def get_logical_strides(tensor: TensorView, shape: Sequence[int]) -> tuple[int, ...]:
    if tensor.layout is None:
        return get_contiguous_strides(shape)
    image = ImageView.channels_last(tensor.start, shape, tensor.row_stride)
    return image.batch_stride, image.channel_stride, *image.strides


def _locate_operands(context: LoweringContext, src_name: str, dst_name: str) -> list[tuple[Pointer, tuple[int, ...]]]:
    """Return the start and strides of both operands, which are channels-last if the source already is."""
    is_channels_last = context.get_layout(src_name) is not None and context.get_layout(
        src_name
    ) == get_channels_last_layout(context.shapes[src_name])
    operands = []
    for name, get_tensor in (src_name, context.resolve_input), (dst_name, context.resolve_output):
        tensor = get_tensor(name, get_channels_last_layout(context.shapes[name]) if is_channels_last else None, True)
        operands.append((tensor.start, get_logical_strides(tensor, context.shapes[name])))
    return operands


def _compute_offset(corner: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(corner, strides, strict=True))


crop = Op("crop", "x")
crop.reference = lambda x, corner, sizes: x[
    *(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))
]


@crop.register_forward()
def _crop_forward(context: LoweringContext) -> Iterator[Step]:
    (x, src_strides), (y, dst_strides) = _locate_operands(context, "x", "y")
    offset = _compute_offset(context.attributes["corner"], src_strides)
    yield from context.backend.copy_strided(
        y, x + offset, zip(context.shapes["y"], dst_strides, src_strides, strict=True)
    )


@crop.register_backward("dy", "dx")
def _crop_backward(context: LoweringContext) -> Iterator[Step]:
    (dy, src_strides), (dx, dst_strides) = _locate_operands(context, "dy", "dx")
    # Zero the margins on one axis after another, narrowing to the cropped region.
    remaining_axes = list(zip(context.shapes["x"], dst_strides, strict=True))
    for axis, (first, size) in enumerate(zip(context.attributes["corner"], context.shapes["y"], strict=True)):
        input_size, stride = remaining_axes[axis]
        for start, end in (0, first), (first + size, input_size):
            yield from context.backend.fill_strided(
                dx + start * stride, [*remaining_axes[:axis], (end - start, stride), *remaining_axes[axis + 1 :]]
            )
        dx = dx + first * stride
        remaining_axes[axis] = (size, stride)
    yield from context.backend.copy_strided(dx, dy, zip(context.shapes["y"], dst_strides, src_strides, strict=True))


tile = Op("tile", "x")
tile.reference = lambda x, axis, tiles: np.concatenate([x] * tiles, axis)


@tile.register_forward()
def _tile_forward(context: LoweringContext) -> Iterator[Step]:
    (x, src_strides), (y, dst_strides) = _locate_operands(context, "x", "y")
    axis = context.attributes["axis"]
    shape = context.shapes["x"]
    repeats = context.attributes["tiles"], shape[axis] * dst_strides[axis], 0
    yield from context.backend.copy_strided(y, x, [repeats, *zip(shape, dst_strides, src_strides, strict=True)])


@tile.register_backward("dy", "dx")
def _tile_backward(context: LoweringContext) -> list[Step]:
    shape = context.shapes["x"]
    tiles = context.attributes["tiles"]
    rows, columns, _ = ChannelView.from_shape(shape, context.attributes["axis"], len(shape))
    dy, dx = context.input("dy"), context.output("dx")
    if columns == 1:
        return [*context.backend.sum_rows(identity, rows, tiles, [MatrixView(dy, tiles)], dx)]
    groups = RowGroups(get_offset_table((rows + 1, tiles)), get_offset_table((rows * tiles, 1)), rows, rows * tiles)
    return [context.backend.sum_row_groups(dx, dy, groups, columns)]


# The channels are on `axis`. Each becomes consecutive channels of `y`, one per window tap.
im2col = Op("im2col", "x")


@im2col.register_reference
def _im2col_reference(x: np.ndarray, windows: Sequence[Window], axis: int) -> np.ndarray:
    spatial = tuple(range(axis + 1, x.ndim))
    padded = np.pad(x, [(0, 0)] * (axis + 1) + [(window.pad, window.pad) for window in windows])
    patches = np.lib.stride_tricks.sliding_window_view(padded, [window.extent for window in windows], spatial)
    steps = [1] * (axis + 1) + [window.stride for window in windows] + [window.dilation for window in windows]
    patches = patches[tuple(slice(None, None, step) for step in steps)]
    by_tap = np.moveaxis(patches, range(x.ndim, patches.ndim), spatial)
    return by_tap.reshape(*x.shape[:axis], math.prod(by_tap.shape[axis : x.ndim]), *by_tap.shape[x.ndim :])


def _view_as_planes(context: LoweringContext, start: Pointer) -> ImageView:
    """View every channel of every sample as a single-channel image."""
    shape = context.shapes["x"]
    first_spatial_axis = context.attributes["axis"] + 1
    return ImageView.plain(start, (math.prod(shape[:first_spatial_axis]), 1, *shape[first_spatial_axis:]))


def _get_output_shape(context: LoweringContext) -> tuple[int, ...]:
    return context.shapes["y"][context.attributes["axis"] + 1 :]


@im2col.register_forward()
def _im2col_forward(context: LoweringContext) -> list[Step]:
    windows = context.attributes["windows"]
    counts = _get_output_shape(context)
    planes, steps = context.backend.pad_image(
        _view_as_planes(context, context.input("x")),
        [w.pad for w in windows],
        list(map(Window.get_input_end, windows, counts)),
    )
    taps = [(w.size, w.dilation * step) for w, step in zip(windows, planes.strides, strict=True)]
    positions = [(count, w.stride * step) for w, count, step in zip(windows, counts, planes.strides, strict=True)]
    sizes, src_strides = zip((planes.batch, planes.batch_stride), *taps, *positions, strict=True)
    return [
        *steps,
        *context.backend.copy_strided(
            context.output("y"), planes.start, zip(sizes, get_contiguous_strides(sizes), src_strides, strict=True)
        ),
    ]


@im2col.register_backward("dy", "dx")
def _im2col_backward(context: LoweringContext) -> list[Step]:
    return context.backend.col2im(
        _view_as_planes(context, context.output("dx")),
        context.input("dy"),
        context.attributes["windows"],
        _get_output_shape(context),
    )
