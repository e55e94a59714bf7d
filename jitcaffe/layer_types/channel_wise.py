"""Layers with per-channel parameters: BatchNorm, Scale, Bias and PReLU."""

from jitcaffe import ops
from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.layer import Blobs, Layer, between, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.proto.caffe_pb2 import TEST


def get_channel_view(x: Blob, channel_count: int) -> ChannelView:
    view = ChannelView.from_shape(x.shape)
    if view.channels != channel_count:
        raise ShapeError(f"the parameters are for {channel_count} channels, but the input's shape is {x.shape}")
    return view


@register_layer("BatchNorm")
class BatchNorm(Layer):
    """Normalises each channel with batch statistics or running statistics."""

    bottoms = tops = exactly(1)
    keeps_statistics = True

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if any(spec.lr_mult for spec in self.param.param):
            raise DefinitionError("BatchNorm parameters are running statistics, so each param entry needs lr_mult: 0")
        channels = ChannelView.from_shape(bottom[0].shape).channels
        for index, size in enumerate((channels, channels, 1)):
            self.parameter(index, [size])

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.batch_norm_param
        mean, variance, weight = self.blobs
        view = get_channel_view(bottom[0], mean.count)
        top[0].reshape(bottom[0].shape)
        factors = {name: self.hidden(name, mean.shape) for name in ("gain", "bias")}
        if self._uses_global_stats():
            self.apply(ops.standardizing_factors, mean=mean, variance=variance, weight=weight, eps=param.eps, **factors)
            self.apply(ops.affine, x=bottom[0], y=top[0], view=view, **factors)
            return

        x = self.preserved("x", bottom[0])
        moments = {name: self.hidden(name, mean.shape) for name in ("mean", "variance")}
        self.apply(ops.moments, x=x, view=view, **moments)
        self.apply(ops.standardizing_factors, eps=param.eps, **moments, **factors)
        self.apply(ops.standardize, x=x, y=top[0], view=view, **factors)

        bessel_correction = view.pixels / (view.pixels - 1) if view.pixels > 1 else 1
        self._update_running_total(mean, moments["mean"])
        self._update_running_total(variance, moments["variance"], bessel_correction)
        self._update_running_total(weight, None)

    def _uses_global_stats(self) -> bool:
        param = self.param.batch_norm_param
        return param.use_global_stats if param.HasField("use_global_stats") else self.phase == TEST

    def _update_running_total(self, total: Blob, term: Blob | None, term_weight: float = 1) -> None:
        fraction = self.param.batch_norm_param.moving_average_fraction
        self.apply(ops.running_total, total=total, term=term, y=total, fraction=fraction, term_weight=term_weight)


def _get_parameter_shape(x: Blob, axis: int, axis_count: int) -> Shape:
    """Return `axis_count` dimensions of `x` starting at `axis`, or all remaining ones if `axis_count` is -1."""
    start = x.axis(axis)
    if axis_count < -1 or start + axis_count > len(x.shape):
        raise ShapeError(f"num_axes ({axis_count}) from axis {start} on does not fit the input's shape {x.shape}")
    return x.shape[start:] if axis_count == -1 else x.shape[start : start + axis_count]


def _get_broadcast_view(x: Blob, operand: Blob, axis: int) -> ChannelView:
    start = x.axis(axis) if operand.shape else 0
    if x.shape[start : start + len(operand.shape)] != operand.shape:
        raise ShapeError(f"shape {operand.shape} does not match the input's shape {x.shape} from axis {start} on")
    return ChannelView.from_shape(x.shape, start, len(operand.shape))


@register_layer("Scale")
class Scale(Layer):
    """Multiplies by a learned array or a second bottom, and may add a learned bias."""

    bottoms = between(1, 2)
    tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.scale_param
        if len(bottom) > 1:
            self._gain = bottom[1]
        else:
            shape = _get_parameter_shape(bottom[0], param.axis, param.num_axes)
            self._gain = self.parameter(0, shape, param.filler if param.HasField("filler") else 1)
        bias_index = 0 if len(bottom) > 1 else 1
        self._bias = self.parameter(bias_index, self._gain.shape, param.bias_filler) if param.bias_term else None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        view = _get_broadcast_view(bottom[0], self._gain, self.param.scale_param.axis)
        if self._bias and self._bias.shape != self._gain.shape:
            raise ShapeError(f"the bias has shape {self._bias.shape}, but the scale {self._gain.shape}")
        top[0].reshape(bottom[0].shape)
        self.apply(ops.affine, x=bottom[0], gain=self._gain, bias=self._bias, y=top[0], view=view)


@register_layer("Bias")
class Bias(Layer):
    """Adds a learned array or a second bottom."""

    bottoms = between(1, 2)
    tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.bias_param
        if len(bottom) == 1:
            self.parameter(0, _get_parameter_shape(bottom[0], param.axis, param.num_axes), param.filler)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        bias = bottom[1] if len(bottom) > 1 else self.blobs[0]
        view = _get_broadcast_view(bottom[0], bias, self.param.bias_param.axis)
        top[0].reshape(bottom[0].shape)
        self.apply(ops.affine, x=bottom[0], bias=bias, y=top[0], view=view)


@register_layer("PReLU")
class PReLU(Layer):
    """A ReLU with learned slopes for negative values."""

    bottoms = tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.prelu_param
        shape = () if param.channel_shared else (bottom[0].shape[bottom[0].axis(1)],)
        if param.channel_shared and self.blobs and self.blobs[0].count == 1:
            self.blobs[0].reshape(())
        self.parameter(0, shape, param.filler if param.HasField("filler") else 0.25)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        slopes = self.blobs[0]
        if self.param.prelu_param.channel_shared:
            slopes = self.hidden("slopes", [ChannelView.from_shape(bottom[0].shape).channels])
            self.apply(ops.broadcast, x=self.blobs[0], y=slopes, count=slopes.count)
        view = get_channel_view(bottom[0], slopes.count)
        top[0].reshape(bottom[0].shape)
        self.apply(ops.prelu, x=bottom[0], slopes=slopes, y=top[0], view=view)
