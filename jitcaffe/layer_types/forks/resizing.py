"""Layers that resize feature maps: Upsample and Interp."""

from jitcaffe import ops
from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.forks.bases import OutOfPlaceLayer
from jitcaffe.layer_types.layer import Blobs, between
from jitcaffe.layer_types.registry import register_fork_layer
from jitcaffe.layer_types.windows import get_spatial_shape
from jitcaffe.ops import forks
from jitcaffe.ops.forks.resampling import ResampleAxis


@register_fork_layer("Upsample")
class Upsample(OutOfPlaceLayer):
    """YOLO's nearest-neighbour upsampling; or, with a pooling mask as the second bottom, SegNet's max unpooling."""

    bottoms = between(1, 2)
    label_bottoms = (1,)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        if len(bottom) == 1:
            self._apply_nearest_neighbour(bottom[0], top[0])
        else:
            self._apply_unpooling(bottom[0], bottom[1], top[0])

    def _apply_nearest_neighbour(self, x: Blob, y: Blob) -> None:
        param = self.param.upsample_param
        if segnet_fields := [field.name for field, _ in param.ListFields() if field.name != "scale"]:
            raise DefinitionError(
                f"it has one bottom like YOLO's Upsample, but {segnet_fields[0]} like SegNet's, which has two"
            )
        if not (scale := param.scale if param.HasField("scale") else 1):
            raise DefinitionError("scale must be above 0")
        axes = tuple(ResampleAxis(0, size, size * scale, is_linear=False) for size in get_spatial_shape(x))
        y.reshape(*x.shape[:2], *(axis.outputs for axis in axes))
        self.apply(forks.resample, x=x, y=y, stretches=axes)

    def _apply_unpooling(self, x: Blob, mask: Blob, y: Blob) -> None:
        if mask.shape != x.shape:
            raise ShapeError(f"the mask must have the input's shape {x.shape}, but has {mask.shape}")
        sizes = self._compute_unpooled_shape(*get_spatial_shape(x))
        if min(sizes) < 1:
            raise DefinitionError(
                "upsample_param needs upsample_h and upsample_w, or scale_h and scale_w, or scale, above 0"
            )
        y.reshape(x.shape[:2] + sizes)
        self.apply(forks.unpool, x=x, choices=mask, y=y, sizes=sizes)
        self.apply(ops.discard, x=mask)

    def _compute_unpooled_shape(self, height: int, width: int) -> Shape:
        param = self.param.upsample_param
        if param.HasField("upsample_h") or param.HasField("upsample_w"):
            return param.upsample_h, param.upsample_w
        has_pair = param.HasField("scale_h") or param.HasField("scale_w")
        scale_h, scale_w = (param.scale_h, param.scale_w) if has_pair else (param.scale, param.scale)
        return height * scale_h - param.pad_out_h, width * scale_w - param.pad_out_w


@register_fork_layer("Interp")
class Interp(OutOfPlaceLayer):
    """Bilinear resizing with the corners aligned: by factors, to a given size, or to that of a second bottom."""

    bottoms = between(1, 2)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.interp_param
        x = bottom[0]
        if max(param.pad_beg, param.pad_end) > 0:
            raise DefinitionError("pad_beg and pad_end can only crop, so they must not be above 0")
        input_shape = tuple(size + param.pad_beg + param.pad_end for size in get_spatial_shape(x))
        output_shape = get_spatial_shape(bottom[1]) if len(bottom) > 1 else self._compute_output_shape(input_shape)
        if min(*input_shape, *output_shape) < 1:
            raise ShapeError(f"cannot resize the spatial shape {input_shape} to {output_shape}")
        top[0].reshape(x.shape[:2] + output_shape)
        axes = tuple(
            ResampleAxis(-param.pad_beg, *sizes, is_linear=True)
            for sizes in zip(input_shape, output_shape, strict=True)
        )
        self.apply(forks.resample, x=x, y=top[0], stretches=axes)
        for reference in bottom[1:]:
            self.apply(ops.discard, x=reference)

    def _compute_output_shape(self, input_shape: Shape) -> Shape:
        param = self.param.interp_param
        factor_count = param.HasField("zoom_factor") + param.HasField("shrink_factor")
        if factor_count != 1 and param.HasField("height") and param.HasField("width"):
            return param.height, param.width
        if not factor_count or min(param.zoom_factor, param.shrink_factor) < 1:
            raise DefinitionError("interp_param needs a height and a width, or a zoom_factor or shrink_factor above 0")
        return tuple((size - 1) // param.shrink_factor * param.zoom_factor + 1 for size in input_shape)
