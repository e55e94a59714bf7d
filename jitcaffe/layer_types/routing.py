"""Layers that route blobs without arithmetic: Input, Split, Concat, Slice and Parameter."""

import itertools

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.layer import Blobs, Layer, at_least, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("Input")
class Input(Layer):
    """Blobs that a script fills."""

    bottoms = exactly(0)
    tops = at_least(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        shapes = self.param.input_param.shape
        if len(shapes) not in (0, 1, len(top)):
            raise DefinitionError(
                f"input_param needs one shape, or one for each of the {len(top)} tops, got {len(shapes)}"
            )
        for blob, shape in zip(top, itertools.cycle(shapes)):
            blob.reshape(shape.dim)


@register_layer("Split")
class Split(Layer):
    """Shares one blob between several consumers, and sums their gradients."""

    bottoms = exactly(1)
    tops = at_least(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        for y in top:
            y.reshape(bottom[0].shape)
            y.share_data(bottom[0])
            self.apply(ops.copy, x=bottom[0], y=y)


@register_layer("Concat")
class Concat(Layer):
    """Concatenates its bottoms along `axis`."""

    bottoms = at_least(1)
    tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.concat_param
        first_shape = bottom[0].shape
        if param.HasField("axis") and param.HasField("concat_dim"):
            raise DefinitionError("give axis or concat_dim, not both")
        axis = bottom[0].axis(param.concat_dim if param.HasField("concat_dim") else param.axis)
        other_sizes = first_shape[:axis] + first_shape[axis + 1 :]
        for x in bottom:
            if len(x.shape) != len(first_shape) or x.shape[:axis] + x.shape[axis + 1 :] != other_sizes:
                raise ShapeError(
                    f"the bottoms may differ only on axis {axis}, but have shapes {first_shape} and {x.shape}"
                )
        top[0].reshape(*first_shape[:axis], sum(x.shape[axis] for x in bottom), *first_shape[axis + 1 :])
        if len(bottom) == 1:
            top[0].share_data(bottom[0])
            top[0].share_diff(bottom[0])
        else:
            self.apply(ops.concatenate, x=bottom, y=top[0], axis=axis)


@register_layer("Slice")
class Slice(Layer):
    """Splits its bottom along `axis`."""

    bottoms = exactly(1)
    tops = at_least(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.slice_param
        x = bottom[0]
        if param.HasField("axis") and param.HasField("slice_dim"):
            raise DefinitionError("give axis or slice_dim, not both")
        axis = x.axis(param.slice_dim if param.HasField("slice_dim") else param.axis)
        axis_size = x.shape[axis]
        if not param.slice_point and axis_size % len(top):
            raise ShapeError(f"{len(top)} tops cannot evenly share axis {axis}, which has size {axis_size}")
        points = tuple(param.slice_point) or tuple(axis_size // len(top) * index for index in range(1, len(top)))
        sizes = [end - start for start, end in itertools.pairwise((0, *points, axis_size))]
        min_size = 1 if axis_size else 0  # of each slice but the last, which may be empty
        if len(sizes) != len(top) or min(sizes[:-1], default=1) < min_size or sizes[-1] < 0:
            raise ShapeError(
                f"{len(top)} tops need {len(top) - 1} rising slice points within {axis_size}, not {list(points)}"
            )
        for y, slice_size in zip(top, sizes, strict=True):
            y.reshape(*x.shape[:axis], slice_size, *x.shape[axis + 1 :])
        if len(top) == 1:
            top[0].share_data(x)
            top[0].share_diff(x)
        else:
            self.apply(ops.cut, x=x, y=top, axis=axis, points=points)


@register_layer("Parameter")
class Parameter(Layer):
    """Exposes a learned parameter as a top."""

    bottoms = exactly(0)
    tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self.parameter(0, self.param.parameter_param.shape.dim)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(self.blobs[0].shape)
        top[0].share_data(self.blobs[0])
        top[0].share_diff(self.blobs[0])
