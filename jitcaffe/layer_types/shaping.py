"""Layers that change or discard a shape without moving data: Flatten, Reshape and Silence."""

import math

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.layer import Blobs, Layer, at_least, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("Flatten")
class Flatten(Layer):
    """Merges the axes from `axis` to `end_axis` into one."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.flatten_param
        x = bottom[0]
        start = x.axis(param.axis)
        end = x.axis(param.end_axis) + 1
        if start > end:
            raise ShapeError(f"axis ({param.axis}) lies after end_axis ({param.end_axis}) in shape {x.shape}")
        top[0].reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])
        top[0].share_data(x)
        self.apply(ops.copy, x=x, y=top[0])


@register_layer("Reshape")
class Reshape(Layer):
    """The same values in a new shape, where 0 copies an input dimension and -1 is inferred."""

    bottoms = tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        sizes = list(self.param.reshape_param.shape.dim)
        if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
            raise DefinitionError(f"the new shape may have one -1 and no other negative size, but is {sizes}")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.reshape_param
        input_shape = bottom[0].shape
        start = param.axis if param.axis >= 0 else len(input_shape) + param.axis + 1
        end = len(input_shape) if param.num_axes == -1 else start + param.num_axes
        if not 0 <= start <= end <= len(input_shape):
            raise ShapeError(
                f"axis ({param.axis}) and num_axes ({param.num_axes}) do not fit the input's shape {input_shape}"
            )
        if 0 in param.shape.dim[len(input_shape) - start :]:
            raise ShapeError(
                f"a 0 in the new shape {list(param.shape.dim)} has no size to copy from shape {input_shape}"
            )
        new_sizes = [size or input_shape[start + index] for index, size in enumerate(param.shape.dim)]
        output_shape = [*input_shape[:start], *new_sizes, *input_shape[end:]]
        if -1 in output_shape:
            inferred_axis = output_shape.index(-1)
            known_sizes = [size for size in output_shape if size != -1]
            known_count = math.prod(known_sizes)
            if known_count == 0:  # an empty batch: infer the size from the nonzero dimensions
                output_shape[inferred_axis] = math.prod(filter(None, input_shape)) // math.prod(
                    filter(None, known_sizes)
                )
            elif bottom[0].count % known_count == 0:
                output_shape[inferred_axis] = bottom[0].count // known_count
        if math.prod(output_shape) != bottom[0].count:
            raise ShapeError(
                f"the {bottom[0].count} values of shape {input_shape} cannot take shape {tuple(output_shape)}"
            )
        top[0].reshape(output_shape)
        top[0].share_data(bottom[0])
        top[0].share_diff(bottom[0])


@register_layer("Silence")
class Silence(Layer):
    """Consumes blobs, so that they are not outputs of the net."""

    bottoms = at_least(1)
    tops = exactly(0)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        for x in bottom:
            self.apply(ops.discard, x=x)
