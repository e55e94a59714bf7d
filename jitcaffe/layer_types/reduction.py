"""The Reduction layer."""

import math

from jitcaffe import ops
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("Reduction")
class Reduction(Layer):
    """The sum, mean, sum of magnitudes or sum of squares over all axes from `axis` on."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.reduction_param
        x = bottom[0]
        axis = x.axis(param.axis)
        row_size = max(1, math.prod(x.shape[axis:]))
        factor = param.coeff / row_size if param.operation == param.MEAN else param.coeff
        match param.operation:
            case param.ASUM:
                op = ops.sum_of_magnitudes
            case param.SUMSQ:
                op = ops.sum_of_squares
            case _:
                op = ops.sum_of_values
        top[0].reshape(x.shape[:axis])
        self.apply(op, x=x, y=top[0], rows=top[0].count, factor=factor)
