"""Rules for the ops of forks' layers, but for those that find boxes."""

import math
from collections.abc import Sequence

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.export.dynamic_sizes import multiply_sizes, require_static
from jitcaffe.export.graph import FLOAT, INTEGER, Tensor, as_int64
from jitcaffe.export.pointwise import find_channel_axes, relu
from jitcaffe.export.rules import op_rules, register_rule
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.ops import forks
from jitcaffe.ops.forks.resampling import ResampleAxis

op_rules |= {
    forks.relu6: lambda x, negative_slope: relu(x, negative_slope).apply("Clip", None, 6),
    forks.mish: lambda x: x * x.apply("Softplus").apply("Tanh"),
}


@register_rule(forks.unit_length)
def _unit_length(x: Tensor, view: ChannelView, eps: float) -> Tensor:
    x, start, end = find_channel_axes(x, view)
    return (x / (x.apply("ReduceSumSquare", axes=list(range(start, end))) + eps).apply("Sqrt")).with_shape(x.sizes)


@register_rule(forks.transpose)
def _transpose(x: Tensor, view: Shape, order: Sequence[int], keeps_maps: bool) -> Tensor:
    return x.reshape(*view).transpose(*order)


def _create_map_shape(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """The shape of maps of these sizes, with the batch and channels of `x`."""
    return x.apply("Shape", end=2).apply("Concat", as_int64(require_static(*sizes)), axis=0)


@register_rule(forks.resample)
def _resample(x: Tensor, stretches: Sequence[ResampleAxis]) -> Tensor:
    for axis, (stretch, size) in enumerate(zip(stretches, x.sizes[2:], strict=True), 2):
        if stretch.inputs != size:
            x = x.slice(axis, stretch.first, stretch.first + stretch.inputs)
    if stretches[0].is_linear:
        attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        return x.apply(
            "Resize", None, None, _create_map_shape(x, [s.outputs for s in stretches]), **attributes
        ).as_declared()
    return x.apply("Resize", None, [1, 1, *(s.outputs // s.inputs for s in stretches)], mode="nearest").as_declared()


@register_rule(forks.unpool)
def _unpool(x: Tensor, choices: Tensor, sizes: Shape) -> Tensor:
    flat = *x.sizes[:2], multiply_sizes(x.sizes[2:])
    zeros = _create_map_shape(x, [math.prod(sizes)]).apply("ConstantOfShape")
    return zeros.apply("ScatterElements", choices.reshape(*flat).cast(INTEGER), x.reshape(*flat), axis=2)


@register_rule(forks.region_pool)
def _region_pool(x: Tensor, regions: Tensor, bins: Shape, scale: float) -> Tensor:
    regions = regions.reshape(regions.sizes[0], 5)
    return x.apply("MaxRoiPool", regions, pooled_shape=bins, spatial_scale=float(scale)).as_declared()


def _round_half_away(x: Tensor) -> Tensor:
    """Halves go away from zero, where ONNX's Round takes them to an even number."""
    whole = x.apply("Abs").apply("Floor")
    return x.apply("Sign") * (whole + (x.apply("Abs") - whole >= 0.5).cast(FLOAT))


def _compute_bin_edges(first: Tensor, last: Tensor, scale: float, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """Where each bin of each region starts and ends, as (bins, regions, 1)."""
    start, end = _round_half_away(first) * scale, (_round_half_away(last) + 1) * scale
    boundaries = np.arange(bins + 1.0).reshape(-1, 1, 1) * ((end - start).apply("Max", 0.1) / bins) + start
    starts, ends = boundaries.slice(0, 0, bins).apply("Floor"), boundaries.slice(0, 1).apply("Ceil")
    return starts.apply("Clip", 0, size), ends.apply("Clip", 0, size)


def _compute_bin_weights(positions: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    return ((positions >= starts) & (positions < ends)).cast(FLOAT) / (ends - starts).apply("Max", 1)


@register_rule(forks.position_sensitive_pool)
def _position_sensitive_pool(x: Tensor, regions: Tensor, bins: Shape, scale: float) -> Tensor:
    """Each mean is a weighted sum over the rows of all images, and then one over the columns."""
    (images, channels, height, width), count = x.sizes, regions.sizes[0]
    outputs, lines = channels // math.prod(bins), multiply_sizes((images, height))
    image, left, top, right, bottom = x.graph.add_multi_output("Split", 5, regions.reshape(count, 5), axis=1)
    maps = x.reshape(images, outputs, *bins, height, width).transpose(2, 3, 0, 4, 1, 5)
    maps = maps.reshape(*bins, lines, outputs * width)
    rows = (edge + image.apply("Floor") * height for edge in _compute_bin_edges(top, bottom, scale, bins[0], height))
    row_weights = _compute_bin_weights(maps.arange_along(2), *rows).unsqueeze(1)
    column_weights = _compute_bin_weights(
        x.arange_along(3), *_compute_bin_edges(left, right, scale, bins[1], width)
    ).unsqueeze(2)
    sums = ((row_weights @ maps).reshape(*bins, count, outputs, width) * column_weights).apply(
        "ReduceSum", as_int64([4]), keepdims=0
    )
    return sums.transpose(2, 3, 0, 1).as_declared()
