"""LRN and MVN, which normalise each sample independently of the batch."""

import math

from jitcaffe import ops
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.layer_types.windows import get_spatial_shape


@register_layer("LRN")
class LRN(Layer):
    """Local response normalisation, across channels or within a channel."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.lrn_param
        x = bottom[0]
        if param.local_size % 2 == 0:
            raise DefinitionError(f"local_size must be odd, not {param.local_size}")
        spatial_shape = get_spatial_shape(x)
        top[0].reshape(x.shape)
        if param.norm_region == param.ACROSS_CHANNELS:
            attributes = {"size": param.local_size, "alpha": param.alpha, "beta": param.beta, "k": param.k}
            self.apply(ops.local_response, x=x, y=top[0], scale=self.hidden("scale", x.shape), **attributes)
            return
        squares = self.hidden("squares", x.shape)
        energy = self.hidden("energy", x.shape)
        windows = (Window(param.local_size, pad=param.local_size // 2),) * 2
        self.apply(ops.multiply, a=x, b=x, y=squares)
        self.apply(ops.average_pool, x=squares, y=energy, windows=windows, outputs=spatial_shape)
        # Caffe ignores k in WITHIN_CHANNEL mode.
        self.apply(ops.damp, x=x, energy=energy, y=top[0], alpha=param.alpha, beta=param.beta)


@register_layer("MVN")
class MVN(Layer):
    """Normalises each channel of each sample, or each whole sample, to zero mean and unit variance."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.mvn_param
        x = bottom[0]
        shape = x.legacy_shape
        top[0].reshape(shape)
        row_count = math.prod(shape[: 1 if param.across_channels else 2])
        if param.normalize_variance:
            gain = self.hidden("gain", [row_count])
            self.apply(ops.standardize_rows, x=x, y=top[0], gain=gain, rows=row_count, eps=param.eps)
        else:
            self.apply(ops.center_rows, x=x, y=top[0], rows=row_count)
