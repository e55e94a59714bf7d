"""Rules for the ops that concatenate, split, repeat or select."""

import itertools

from jitcaffe import ops
from jitcaffe.blob import Shape
from jitcaffe.export.dynamic_sizes import require_static
from jitcaffe.export.graph import END, FLOAT, INTEGER, Tensor, as_int64
from jitcaffe.export.rules import register_rule
from jitcaffe.kernels.descriptors.layout import ChannelView


@register_rule(ops.concatenate)
def _concatenate(x: list[Tensor], axis: int) -> Tensor:
    return x[0].apply("Concat", *x[1:], axis=axis).as_declared()


@register_rule(ops.cut)
def _cut(x: Tensor, axis: int, points: Shape) -> dict[str, Tensor]:
    parts = itertools.pairwise(require_static(0, *points, END))
    return {f"y[{index}]": x.slice(axis, *part).as_declared() for index, part in enumerate(parts)}


@register_rule(ops.crop)
def _crop(x: Tensor, corner: Shape, sizes: Shape) -> Tensor:
    axes = [axis for axis, size in enumerate(sizes) if size != x.sizes[axis]]
    starts, lengths = (as_int64(require_static(*(values[axis] for axis in axes))) for values in (corner, sizes))
    return x.apply("Slice", starts, starts + lengths, as_int64(axes)).as_declared() if axes else x


@register_rule(ops.tile)
def _tile(x: Tensor, axis: int, tiles: int) -> Tensor:
    return x.apply("Tile", as_int64([tiles if index == axis else 1 for index in range(len(x.sizes))])).as_declared()


@register_rule(ops.take)
def _take(x: Tensor, indices: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.take(indices.cast(INTEGER), 0)
    return (y + bias if bias else y).as_declared()


@register_rule(ops.top_k)
def _top_k(x: Tensor, view: ChannelView, k: int, shows: tuple[str, ...]) -> Tensor:
    # Of equal values Caffe puts the last first, and ONNX the first. So the values are ranked in reverse.
    reversed_x = x.reshape(*view).apply("Slice", *as_int64([[-1], [-END], [1], [-1]]))
    values, positions = x.graph.add_multi_output("TopK", 2, reversed_x, as_int64([k]), axis=1)
    results = {"values": values, "indices": require_static(view.channels)[0] - 1 - positions.cast(FLOAT)}
    return x.graph.add("Concat", *(results[name] for name in shows), axis=1)
