"""The Eltwise layer, declared as a chain of binary ops."""

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.layer import Blobs, Layer, at_least, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("Eltwise")
class Eltwise(Layer):
    """The element-wise weighted sum, product or maximum of its bottoms."""

    bottoms = at_least(2)
    tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.eltwise_param
        if param.coeff and (len(param.coeff) != len(bottom) or param.operation == param.PROD):
            raise DefinitionError(
                f"coeff is for SUM alone, and must be specified once for each of the {len(bottom)} bottoms"
            )

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.eltwise_param
        shape = bottom[0].shape
        if any(x.shape != shape for x in bottom):
            raise ShapeError(f"the bottoms must have one shape, but have {[x.shape for x in bottom]}")
        top[0].reshape(shape)
        coefficients = list(param.coeff) or [1] * len(bottom)
        accumulator = bottom[0]
        for index, x in enumerate(bottom[1:], 1):
            y = top[0] if index == len(bottom) - 1 else self.hidden(f"up to {index}", shape)
            a_weight = coefficients[0] if index == 1 else 1
            b_weight = coefficients[index]
            if param.operation == param.PROD:
                self.apply(ops.multiply, a=accumulator, b=x, y=y)
            elif param.operation == param.MAX:
                # In Caffe, bottom 1 wins a tie with bottom 0; for later bottoms, the accumulator wins.
                if index == 1:
                    self.apply(ops.maximum, a=accumulator, b=x, y=y)
                else:
                    self.apply(ops.maximum, b=accumulator, a=x, y=y)
            elif a_weight == b_weight == 1:
                self.apply(ops.add, a=accumulator, b=x, y=y)
            else:
                self.apply(ops.weighted_add, a=accumulator, b=x, y=y, a_weight=a_weight, b_weight=b_weight)
            accumulator = y
