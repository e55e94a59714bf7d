"""Layers that permute or crop values: Permute, ShuffleChannel, Reorg and CropCenter."""

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.forks.bases import OutOfPlaceLayer
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.registry import register_fork_layer
from jitcaffe.layer_types.windows import get_spatial_shape
from jitcaffe.ops import forks


@register_fork_layer("Permute")
class Permute(OutOfPlaceLayer):
    """Permutes the axes."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0]
        leading_axes = list(self.param.permute_param.order)
        order = (*leading_axes, *(axis for axis in range(len(x.shape)) if axis not in leading_axes))
        if len(order) != len(x.shape):
            raise ShapeError(f"the order {leading_axes} must name different axes of the input's shape {x.shape}")
        top[0].reshape([x.shape[axis] for axis in order])
        self.apply(forks.transpose, x=x, y=top[0], view=x.shape, order=order, keeps_maps=False)


@register_fork_layer("ShuffleChannel")
class ShuffleChannel(Layer):
    """Interleaves the channels of `group` equal groups."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0]
        groups = self.param.shuffle_channel_param.group
        channels = x.shape[x.axis(1)]
        if not groups or channels % groups:
            raise ShapeError(f"group ({groups}) must divide the {channels} channels")
        top[0].reshape(x.shape)
        view = (x.shape[0], groups, channels // groups, *x.shape[2:])
        self.apply(forks.transpose, x=x, y=top[0], view=view, order=(0, 2, 1, *range(3, len(view))), keeps_maps=True)


@register_fork_layer("Reorg")
class Reorg(OutOfPlaceLayer):
    """Space-to-depth in Darknet's element order, or depth-to-space if `reverse`."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.reorg_param
        x = bottom[0]
        stride = param.stride
        if not stride:
            raise DefinitionError("stride must be specified, and above 0")
        height, width = get_spatial_shape(x)
        batch, channels = x.shape[:2]
        if channels % stride**2 or (not param.reverse and (height % stride or width % stride)):
            raise ShapeError(f"a stride of {stride} does not divide the input's shape {x.shape} evenly")
        reduced_channels = channels // stride**2
        if param.reverse:
            top[0].reshape(batch, reduced_channels, height * stride, width * stride)
            view = (batch, stride, stride, reduced_channels, height, width)
            order = (0, 3, 4, 1, 5, 2)
        else:  # Darknet indexes the input with the shape of the reverse output, and trained weights rely on that
            top[0].reshape(batch, channels * stride**2, height // stride, width // stride)
            view = (batch, reduced_channels, height, stride, width, stride)
            order = (0, 3, 5, 1, 2, 4)
        self.apply(forks.transpose, x=x, y=top[0], view=view, order=order, keeps_maps=True)


@register_fork_layer("CropCenter")
class CropCenter(OutOfPlaceLayer):
    """Removes `crop_size` elements from both ends of each axis."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        x = bottom[0]
        corner = tuple(self.param.crop_center_param.crop_size)
        if len(corner) != len(x.shape):
            raise ShapeError(f"crop_size must be specified once for each axis of the input's shape {x.shape}")
        sizes = tuple(size - 2 * margin for size, margin in zip(x.shape, corner, strict=True))
        if any(margin and size < 1 for size, margin in zip(sizes, corner, strict=True)):
            raise ShapeError(f"crop_size {list(corner)} leaves nothing of the input's shape {x.shape}")
        top[0].reshape(sizes)
        self.apply(ops.crop, x=x, y=top[0], corner=corner, sizes=sizes)
