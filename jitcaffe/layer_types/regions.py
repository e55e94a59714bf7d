"""Crop, Tile and Im2col."""

import math

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.layer_types.windows import compute_convolution_output_size, read_convolution_windows


@register_layer("Crop")
class Crop(Layer):
    """Crops the first bottom to the shape of the second, from `axis` on."""

    bottoms = exactly(2)
    tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.crop_param
        x, reference = bottom
        axis = x.axis(param.axis)
        rank = len(x.shape)
        if len(param.offset) not in (0, 1, rank - axis):
            raise DefinitionError(f"offset must be specified once, or once for each of the {rank - axis} cropped axes")
        if len(reference.shape) < rank:
            raise ShapeError(f"the second bottom needs {rank} axes like the first, but its shape is {reference.shape}")
        offsets = tuple(param.offset) or (0,)
        if len(offsets) == 1:
            offsets *= rank - axis
        corner = (0,) * axis + offsets
        sizes = x.shape[:axis] + reference.shape[axis:rank]
        if any(start + size > input_size for start, size, input_size in zip(corner, sizes, x.shape, strict=True)):
            raise ShapeError(f"a region of shape {sizes} at {corner} does not fit in the input's shape {x.shape}")
        top[0].reshape(sizes)
        self.apply(ops.crop, x=x, y=top[0], corner=corner, sizes=sizes)


@register_layer("Tile")
class Tile(Layer):
    """Repeats its input `tiles` times along an axis."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.tile_param
        x = bottom[0]
        if param.tiles < 1:
            raise DefinitionError("tiles must be specified, and above 0")
        axis = x.axis(param.axis)
        top[0].reshape(*x.shape[:axis], x.shape[axis] * param.tiles, *x.shape[axis + 1 :])
        self.apply(ops.tile, x=x, y=top[0], axis=axis, tiles=param.tiles)


@register_layer("Im2col")
class Im2col(Layer):
    """Unfolds each convolution window into the channel axis."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.convolution_param
        x = bottom[0]
        axis = x.axis(param.axis)
        channels, *sizes = x.shape[axis:]
        if not sizes:
            raise ShapeError(f"the input needs a spatial axis after axis {axis}, but its shape is {x.shape}")
        windows = read_convolution_windows(param, len(sizes))
        tap_count = math.prod(window.size for window in windows)
        top[0].reshape(*x.shape[:axis], channels * tap_count, *map(compute_convolution_output_size, windows, sizes))
        self.apply(ops.im2col, x=x, y=top[0], windows=windows, axis=axis)
