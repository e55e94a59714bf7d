"""Sliding-window pooling and spatial pyramid pooling."""

import math

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.kernels.runtime.memory import ceil_divide
from jitcaffe.layer_types.layer import Blobs, Layer, between, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.layer_types.windows import get_spatial_shape, read_spatial_field, validate_windows
from jitcaffe.proto.caffe_pb2 import TRAIN, PoolingParameter


def _compute_output_size(window: Window, input_size: int, is_padded: bool, rounds_up: bool) -> int:
    padded_size = input_size + 2 * window.pad
    max_offset = padded_size - window.size
    step_count = ceil_divide(max_offset, window.stride) if rounds_up else max_offset // window.stride
    output_size = step_count + 1
    if input_size == 0 or output_size < 1:
        raise ShapeError(
            f"the kernel spans {window.size}, but the padded input size is {padded_size} (input {input_size}, "
            f"pad {window.pad})"
        )
    # As in Caffe, drop a last window that starts beyond the input.
    if is_padded and step_count * window.stride >= input_size + window.pad:
        return output_size - 1
    return output_size


class _PoolingBase(Layer):
    bottoms = exactly(1)

    def _apply_pooling(
        self,
        method: int,
        x: Blob,
        top_blobs: Blobs,
        windows: tuple[Window, ...],
        rounds_up: bool = True,
        suffix: str = "",
    ) -> None:
        """Pool `x` into `top_blobs`: the output, and optionally the argmax mask. `suffix` extends hidden blob names."""
        is_padded = any(window.pad for window in windows)
        if is_padded and method == PoolingParameter.STOCHASTIC:
            raise DefinitionError("STOCHASTIC pooling does not support padding")
        output_shape = tuple(
            _compute_output_size(window, size, is_padded, rounds_up)
            for window, size in zip(windows, get_spatial_shape(x), strict=True)
        )
        for blob in top_blobs:
            blob.reshape(x.shape[:2] + output_shape)
        y = top_blobs[0]
        attributes = {"windows": windows, "outputs": output_shape}
        choices = top_blobs[1] if len(top_blobs) > 1 else self.hidden(f"choices{suffix}", y.shape)
        if method == PoolingParameter.MAX:
            self.apply(ops.max_pool, x=x, y=y, choices=choices, shows_choices=len(top_blobs) > 1, **attributes)
        elif method == PoolingParameter.AVE:
            self.apply(ops.average_pool, x=x, y=y, **attributes)
        elif self.phase == TRAIN:
            self.apply(ops.stochastic_pool, x=x, y=y, choices=choices, **attributes)
        else:
            squares = self.hidden(f"squares{suffix}", x.shape)
            mean_square = self.hidden(f"mean square{suffix}", y.shape)
            mean = self.hidden(f"mean{suffix}", y.shape)
            self.apply(ops.multiply, a=x, b=x, y=squares)
            self.apply(ops.average_pool, x=squares, y=mean_square, **attributes)
            self.apply(ops.average_pool, x=x, y=mean, **attributes)
            self.apply(ops.positive_ratio, a=mean_square, b=mean, y=y)


@register_layer("Pooling")
class Pooling(_PoolingBase):
    """Max, average or stochastic pooling."""

    tops = between(1, 2)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.pooling_param
        kernel_sizes = read_spatial_field(param, "kernel_size", 2, 1 if param.global_pooling else None)
        strides = read_spatial_field(param, "stride", 2, 1)
        pads = read_spatial_field(param, "pad", 2, 0)
        self._windows = validate_windows(list(map(Window, kernel_sizes, strides, pads)))
        if param.global_pooling and self._windows != (Window(1), Window(1)):
            raise DefinitionError("global_pooling cannot go with a kernel size, a stride or a pad")
        if any(window.pad >= window.size for window in self._windows):
            raise DefinitionError("the pad must be smaller than the kernel")
        if param.HasField("round_mode") and param.HasField("ceil_mode"):
            raise DefinitionError("round_mode and ceil_mode say the same thing: give only one")
        if len(top) > 1 and param.pool != param.MAX:
            raise DefinitionError("only MAX pooling has a second top")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.pooling_param
        windows = tuple(map(Window, get_spatial_shape(bottom[0]))) if param.global_pooling else self._windows
        rounds_up = param.round_mode == param.CEIL and param.ceil_mode
        self._apply_pooling(param.pool, bottom[0], top, windows, rounds_up=rounds_up)


def _create_bin_window(size: int, bin_count: int) -> Window:
    kernel_size = ceil_divide(size, bin_count)
    pad = (kernel_size * bin_count - size + 1) // 2
    if pad >= kernel_size:
        raise ShapeError(f"a size of {size} cannot be divided into {bin_count} bins, as some would hold only padding")
    return Window(kernel_size, kernel_size, pad)


@register_layer("SPP")
class SpatialPyramidPooling(_PoolingBase):
    """Pools over grids of 1, 2 x 2, 4 x 4... bins, and concatenates the results into one row per sample."""

    tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.spp_param
        x = bottom[0]
        rows: list[Blob] = []
        if not param.pyramid_height:
            raise DefinitionError("pyramid_height must be specified, and above 0")
        for level in range(param.pyramid_height):
            pooled = top[0] if param.pyramid_height == 1 else self.hidden(f"pooled{level}", [0])
            windows = tuple(_create_bin_window(size, 2**level) for size in get_spatial_shape(x))
            self._apply_pooling(param.pool, x, [pooled], windows, suffix=str(level))
            if pooled is top[0]:  # Caffe leaves a single level unflattened
                return
            rows.append(self.hidden(f"row{level}", (x.shape[0], math.prod(pooled.shape[1:]))))
            self.apply(ops.copy, x=pooled, y=rows[-1])
        top[0].reshape(x.shape[0], sum(row.shape[1] for row in rows))
        self.apply(ops.concatenate, x=rows, y=top[0], axis=1)
