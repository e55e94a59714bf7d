"""SSD's Normalize, and three forks' batch normalisations that learn their own scale and shift."""

from collections.abc import Iterable

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.channel_wise import get_channel_view
from jitcaffe.layer_types.layer import Blobs, Layer, between, exactly
from jitcaffe.layer_types.registry import register_fork_layer, register_variant
from jitcaffe.ops import forks
from jitcaffe.proto.caffe_pb2 import TEST, LayerParameter

_SEGNET_FIELDS = {"scale_filler", "shift_filler", "bn_mode"}
_SEGNET_EPS = 1e-9


@register_fork_layer("Normalize")
class Normalize(Layer):
    """L2-normalises each pixel or each whole sample, and multiplies by a learned scale."""

    bottoms = tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.norm_param
        channels = bottom[0].shape[bottom[0].axis(1)]
        shape = () if param.channel_shared else (channels,)
        self.parameter(0, shape, param.scale_filler if param.HasField("scale_filler") else 1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.norm_param
        scale = self.blobs[0]
        shape = bottom[0].shape
        if param.channel_shared:
            scale = self.hidden("scale", [ChannelView.from_shape(shape).channels])
            self.apply(ops.broadcast, x=self.blobs[0], y=scale, count=scale.count)
        view = get_channel_view(bottom[0], scale.count)
        normalized = self.hidden("unit", shape)
        top[0].reshape(shape)
        norm_view = ChannelView.from_shape(shape, 1, len(shape)) if param.across_spatial else view
        self.apply(forks.unit_length, x=self.preserved("x", bottom[0]), y=normalized, view=norm_view, eps=param.eps)
        self.apply(ops.affine, x=normalized, gain=scale, y=top[0], view=view)


class _ScaledNormalization(Layer):
    bottoms = exactly(1)

    def freeze_parameters(self, indices: Iterable[int]) -> None:
        """Set `lr_mult` and `decay_mult` to 0 for the parameters at `indices`."""
        for index in indices:
            while len(self.param.param) <= index:
                self.param.param.add()
            self.param.param[index].lr_mult = self.param.param[index].decay_mult = 0

    def normalize_with_running_stats(self, x: Blob, view: ChannelView, running_stats: Blobs, eps: float) -> Blob:
        factors = self._get_channel_blobs(view, "gain", "bias")
        y = self.hidden("standardized", x.shape)
        self.apply(ops.standardizing_factors, mean=running_stats[0], variance=running_stats[1], eps=eps, **factors)
        self.apply(ops.affine, x=x, y=y, view=view, **factors)
        return y

    def normalize_with_batch_stats(self, x: Blob, view: ChannelView, eps: float) -> tuple[Blob, Blobs]:
        """Return the normalised `x`, and its batch mean and variance."""
        factors = self._get_channel_blobs(view, "gain", "bias")
        moments = self._get_channel_blobs(view, "mean", "variance")
        x = self.preserved("x", x)
        y = self.hidden("standardized", x.shape)
        self.apply(ops.moments, x=x, view=view, **moments)
        self.apply(ops.standardizing_factors, eps=eps, **moments, **factors)
        self.apply(ops.standardize, x=x, y=y, view=view, **factors)
        return y, list(moments.values())

    def update_running_stats(self, running_stats: Blobs, moments: Blobs, momentum: float) -> None:
        for total, term in zip(running_stats, moments, strict=True):
            self.apply(ops.running_total, total=total, term=term, y=total, fraction=momentum, term_weight=1 - momentum)

    def _get_channel_blobs(self, view: ChannelView, *names: str) -> dict[str, Blob]:
        return {name: self.hidden(name, [view.channels]) for name in names}


@register_fork_layer("BN")
class BN(_ScaledNormalization):
    """Batch normalisation with a scale and a shift: SegNet's and ENet's, or PSPNet's with running statistics."""

    tops = between(1, 3)  # SegNet's may also output the batch mean and variance

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.bn_param
        shape = (1, ChannelView.from_shape(bottom[0].shape).channels, 1, 1)
        self._is_segnet = self._detect_segnet_variant(len(top))
        if self._is_segnet:
            if len(top) > 1 and param.bn_mode == param.INFERENCE:
                raise DefinitionError("the mean and variance tops require bn_mode: LEARN")
            fillers = [param.scale_filler, param.shift_filler]
        else:
            fillers = [param.slope_filler, param.bias_filler, 0, int(param.frozen)]
            self.freeze_parameters(range(0 if param.frozen else 2, 4))
        for index, filler in enumerate(fillers):
            self.parameter(index, shape, filler)

    def _detect_segnet_variant(self, top_count: int) -> bool:
        field_names = {field.name for field, _ in self.param.bn_param.ListFields()}
        is_segnet = bool(field_names & _SEGNET_FIELDS) or top_count > 1 or len(self.blobs) == 2
        is_pspnet = bool(field_names - _SEGNET_FIELDS) or max(len(self.param.param), len(self.blobs)) > 2
        if is_segnet == is_pspnet:
            raise DefinitionError(
                f"two forks have a BN layer, and this one has the marks of {'both' if is_segnet else 'neither'}: "
                "give bn_param only bn_mode, scale_filler or shift_filler for SegNet's and ENet's (2 parameters), "
                "or only frozen, momentum, eps, slope_filler or bias_filler for PSPNet's (4 parameters)"
            )
        return is_segnet

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.bn_param
        x = bottom[0]
        scale, shift, *running_stats = self.blobs
        view = get_channel_view(x, scale.count)
        top[0].reshape(x.shape)
        if self._is_segnet and param.bn_mode == param.INFERENCE:
            x = self.preserved("x", x)
        elif self._is_segnet:
            x, moments = self.normalize_with_batch_stats(x, view, _SEGNET_EPS)
            for blob, moment in zip(top[1:], moments, strict=False):
                blob.reshape(scale.shape)
                self.apply(ops.copy, x=moment, y=blob)
        elif param.frozen or self.phase == TEST:
            x = self.normalize_with_running_stats(x, view, running_stats, param.eps)
        else:
            x, moments = self.normalize_with_batch_stats(x, view, param.eps)
            self.update_running_stats(running_stats, moments, param.momentum)
        self.apply(ops.affine, x=x, gain=scale, bias=shift, y=top[0], view=view)


def has_scale_and_bias(param: LayerParameter) -> bool:
    batch_norm_param = param.batch_norm_param
    return (
        batch_norm_param.scale_bias
        or batch_norm_param.HasField("scale_filler")
        or batch_norm_param.HasField("bias_filler")
    )


@register_variant("BatchNorm", has_scale_and_bias)
class ScaledBatchNorm(_ScaledNormalization):
    """NVCaffe's BatchNorm. Parameters: the running mean and variance (not sums), an unused blob, scale and bias."""

    tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.batch_norm_param
        channels = ChannelView.from_shape(bottom[0].shape).channels
        fillers = 0, 0, 1, param.scale_filler if param.HasField("scale_filler") else 1, param.bias_filler
        for index, filler in enumerate(fillers):
            self.parameter(index, [1 if index == 2 else channels], filler)
        self.freeze_parameters(range(3))

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.batch_norm_param
        x = bottom[0]
        *running_stats, _, scale, shift = self.blobs
        view = get_channel_view(x, scale.count)
        top[0].reshape(x.shape)
        eps = max(param.eps, 1e-5)  # NVCaffe's lower bound
        if param.use_global_stats or self.phase == TEST:
            x = self.normalize_with_running_stats(x, view, running_stats, eps)
        else:
            x, moments = self.normalize_with_batch_stats(x, view, eps)
            self.update_running_stats(running_stats, moments, param.moving_average_fraction)
        self.apply(ops.affine, x=x, gain=scale, bias=shift, y=top[0], view=view)
