"""Forks' element-wise layers, and their aliases of Convolution."""

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import ShapeError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.activations import Activation, Dropout
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.linear import Convolution
from jitcaffe.layer_types.registry import register_fork_layer, register_variant
from jitcaffe.ops import forks
from jitcaffe.proto.caffe_pb2 import TRAIN


@register_fork_layer("ReLU6")
class ReLU6(Activation):
    """A ReLU clamped to at most 6."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(forks.relu6, x=x, y=y, negative_slope=self.param.relu6_param.negative_slope)


@register_fork_layer("Mish")
class Mish(Activation):
    """`x * tanh(log(1 + exp(x)))`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(forks.mish, x=x, y=y)


@register_variant(
    "Dropout", lambda param: param.dropout_param.sample_weights_test or not param.dropout_param.scale_train
)
class ForkDropout(Dropout):
    """SegNet's Dropout, which may also run in the TEST phase, and Fast R-CNN's, which may skip the rescaling."""

    def is_active(self) -> bool:
        return self.phase == TRAIN or self.param.dropout_param.sample_weights_test

    def apply_function(self, x: Blob, y: Blob) -> None:
        param = self.param.dropout_param
        if param.scale_train:
            super().apply_function(x, y)
        else:
            dropped = self.hidden("dropped", x.shape)
            super().apply_function(x, dropped)
            self.apply(ops.power, x=dropped, y=y, exponent=1, scale=1 - param.dropout_ratio, shift=0)


@register_fork_layer("Axpy")
class Axpy(Layer):
    """`a * x + y` of its bottoms, where `a` has one value per sample and channel."""

    bottoms = exactly(3)
    tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        gain, x, residual = bottom
        view = ChannelView.from_shape(x.shape, 0, 2)
        if x.shape != residual.shape or gain.shape[:2] != x.shape[:2] or gain.count != view.channels or top[0] is gain:
            shapes = ", ".join(str(blob.shape) for blob in bottom)
            raise ShapeError(
                "Axpy needs bottoms of shapes (N, C), (N, C, ...) and (N, C, ...), and a top other than the first "
                f"bottom, got {shapes}"
            )
        scaled = self.hidden("scaled", x.shape)
        top[0].reshape(x.shape)
        self.apply(ops.affine, x=x, gain=gain, y=scaled, view=view)
        self.apply(ops.add, a=residual, b=scaled, y=top[0])


@register_fork_layer("DepthwiseConvolution")
class DepthwiseConvolution(Convolution):
    """An alias of Convolution."""


@register_fork_layer("ConvolutionDepthwise")
class ConvolutionDepthwise(Convolution):
    """A Convolution whose `group` defaults to the number of input channels."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.convolution_param
        if not param.HasField("group"):
            param.group = bottom[0].shape[bottom[0].axis(param.axis)]
        param.num_output = param.num_output or param.group
        super().setup(bottom, top)
