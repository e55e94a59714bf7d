"""The linear layers: Convolution, Deconvolution and InnerProduct."""

import math
from typing import ClassVar

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.layer_types.layer import Blobs, Layer, at_least, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.layer_types.windows import compute_convolution_output_size, read_convolution_windows
from jitcaffe.ops.base import Op


@register_layer("Convolution")
class Convolution(Layer):
    """Learned filters over any number of spatial axes, with groups and dilation."""

    bottoms = at_least(1)
    has_top_per_bottom = True
    op: ClassVar[Op] = ops.convolution

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.convolution_param
        self._axis = bottom[0].axis(param.axis)
        self._output_channels = param.num_output
        self._group_count = param.group
        self._input_channels, *spatial_shape = bottom[0].shape[self._axis :]
        self._windows = read_convolution_windows(param, len(spatial_shape))
        if not self._output_channels or not self._input_channels:
            raise DefinitionError("num_output and the input's channels must be above 0")
        if (
            not self._group_count
            or self._input_channels % self._group_count
            or self._output_channels % self._group_count
        ):
            channels = f"the {self._input_channels} input channels and the {self._output_channels} outputs"
            raise DefinitionError(f"group ({self._group_count}) must divide both {channels}")
        leading_channels, grouped_channels = self._get_weight_channels()
        kernel_shape = [window.size for window in self._windows]
        weight_shape = (leading_channels, grouped_channels // self._group_count, *kernel_shape)
        self.parameter(0, weight_shape, param.weight_filler)
        self._bias = self.parameter(1, [self._output_channels], param.bias_filler) if param.bias_term else None

    def _get_weight_channels(self) -> tuple[int, int]:
        return self._output_channels, self._input_channels

    def _compute_output_size(self, window: Window, input_size: int) -> int:
        return compute_convolution_output_size(window, input_size)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        axis = self._axis
        windows = self._windows
        rank = axis + 1 + len(windows)
        for x, y in zip(bottom, top, strict=True):
            if len(x.shape) != rank or x.shape[axis] != self._input_channels:
                expected = f"{rank} axes, with {self._input_channels} channels on axis {axis}"
                raise ShapeError(f"the weights need an input of {expected}, but its shape is {x.shape}")
            spatial_shape = map(self._compute_output_size, windows, x.shape[axis + 1 :])
            y.reshape((*x.shape[:axis], self._output_channels, *spatial_shape))
            self.apply(
                self.op,
                x=x,
                w=self.blobs[0],
                bias=self._bias,
                y=y,
                windows=windows,
                groups=self._group_count,
                axis=axis,
            )


@register_layer("Deconvolution")
class Deconvolution(Convolution):
    """The transpose of a convolution, which upsamples by its stride."""

    op = ops.deconvolution

    def _get_weight_channels(self) -> tuple[int, int]:
        return self._input_channels, self._output_channels

    def _compute_output_size(self, window: Window, input_size: int) -> int:
        if not input_size or window.get_input_end(input_size) <= window.pad:
            raise ShapeError(f"a pad of {window.pad} leaves no output from an input of size {input_size}")
        return window.get_input_end(input_size) - window.pad


@register_layer("InnerProduct")
class InnerProduct(Layer):
    """A fully connected layer."""

    bottoms = tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.inner_product_param
        axis = bottom[0].axis(param.axis)
        self._input_size = math.prod(bottom[0].shape[axis:])
        self._output_size = param.num_output
        if not self._output_size or not self._input_size:
            raise DefinitionError("num_output and the number of inputs must be above 0")
        shape = (self._input_size, self._output_size) if param.transpose else (self._output_size, self._input_size)
        self.parameter(0, shape, param.weight_filler)
        self._bias = self.parameter(1, [self._output_size], param.bias_filler) if param.bias_term else None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.inner_product_param
        x = bottom[0]
        axis = x.axis(param.axis)
        if math.prod(x.shape[axis:]) != self._input_size:
            raise ShapeError(
                f"the weights need {self._input_size} inputs from axis {axis} on, but the shape is {x.shape}"
            )
        top[0].reshape((*x.shape[:axis], self._output_size))
        self.apply(
            ops.inner_product, x=x, w=self.blobs[0], bias=self._bias, y=top[0], axis=axis, transposed=param.transpose
        )
