"""Layers whose top has the shape of their bottom: element-wise activations, Dropout and Softmax."""

import math

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.proto.caffe_pb2 import TRAIN


class Activation(Layer):
    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(bottom[0].shape)
        self.apply_function(bottom[0], top[0])

    def apply_function(self, x: Blob, y: Blob) -> None:
        """Declare the ops that compute `y` from `x`. `y` already has the shape of `x`, and may be the same blob."""


@register_layer("ReLU")
class ReLU(Activation):
    """`max(x, 0)`, plus `negative_slope * min(x, 0)`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.relu, x=x, y=y, negative_slope=self.param.relu_param.negative_slope)


@register_layer("Sigmoid")
class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.sigmoid, x=x, y=y)


@register_layer("TanH")
class TanH(Activation):
    """The hyperbolic tangent."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.tanh, x=x, y=y)


@register_layer("ELU")
class ELU(Activation):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.elu, x=x, y=y, alpha=self.param.elu_param.alpha)


@register_layer("AbsVal")
class AbsVal(Activation):
    """The absolute value."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.absolute, x=x, y=y)


@register_layer("BNLL")
class BNLL(Activation):
    """`log(1 + exp(x))`, also called softplus."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.bnll, x=x, y=y)


def _compute_log_base(base: float) -> float:
    if base == -1:
        return 1
    if not 0 < base < math.inf:
        raise DefinitionError(f"base must be positive, or -1 for e, but is {base:g}")
    return math.log(base)


@register_layer("Exp")
class Exp(Activation):
    """`base ** (scale * x + shift)`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        param = self.param.exp_param
        log_base = _compute_log_base(param.base)
        self.apply(ops.exp, x=x, y=y, scale=param.scale * log_base, shift=param.shift * log_base)


@register_layer("Log")
class Log(Activation):
    """The logarithm of `scale * x + shift`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        param = self.param.log_param
        if param.base == 1:
            raise DefinitionError("the logarithm is undefined for base 1")
        factor = 1 / _compute_log_base(param.base)
        self.apply(ops.log, x=x, y=y, scale=param.scale, shift=param.shift, factor=factor)


@register_layer("Power")
class Power(Activation):
    """`(scale * x + shift) ** power`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        param = self.param.power_param
        self.apply(ops.power, x=x, y=y, exponent=param.power, scale=param.scale, shift=param.shift)


@register_layer("Threshold")
class Threshold(Activation):
    """1 where the input is above `threshold`, and 0 elsewhere."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.threshold, x=x, y=y, threshold=self.param.threshold_param.threshold)


@register_layer("Clip")
class Clip(Activation):
    """Clamps values to the range from `min` to `max`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        param = self.param.clip_param
        if not (param.HasField("min") and param.HasField("max")):
            raise DefinitionError("clip_param must set both min and max")
        self.apply(ops.clip, x=x, y=y, low=param.min, high=param.max)


@register_layer("Swish")
class Swish(Activation):
    """`x * sigmoid(beta * x)`."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        self.apply(ops.swish, x=x, y=y, beta=self.param.swish_param.beta)


@register_layer("Dropout")
class Dropout(Activation):
    """In the TRAIN phase, zeroes values with probability `dropout_ratio` and rescales the rest."""

    def is_active(self) -> bool:
        return self.phase == TRAIN

    def apply_function(self, x: Blob, y: Blob) -> None:
        ratio = self.param.dropout_param.dropout_ratio
        if not self.is_active() or ratio == 0:
            self.apply(ops.copy, x=x, y=y)
        elif 0 < ratio < 1:
            mask = self.hidden("mask", x.shape)
            self.apply(ops.dropout_mask, x=x, y=mask, ratio=ratio)
            self.apply(ops.multiply, a=x, b=mask, y=y)
        else:
            raise DefinitionError(f"dropout_ratio must be at least 0 and below 1, but is {ratio:g}")


@register_layer("Softmax")
class Softmax(Activation):
    """Normalises the scores along `axis` to probabilities."""

    def apply_function(self, x: Blob, y: Blob) -> None:
        axis = x.axis(self.param.softmax_param.axis)
        self.apply(ops.softmax, x=x, y=y, view=ChannelView.from_shape(x.shape, axis))
