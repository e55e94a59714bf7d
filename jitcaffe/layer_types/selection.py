"""Layers that select samples, rows or maxima: BatchReindex, Filter, Embed and ArgMax."""

from collections.abc import Sequence

import numpy as np

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.layer import Blobs, Layer, at_least, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("BatchReindex")
class BatchReindex(Layer):
    """Gathers the samples of a batch by the indices in the second bottom."""

    bottoms = exactly(2)
    tops = exactly(1)
    label_bottoms = (1,)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        x, indices = bottom
        if len(indices.shape) != 1 or not x.shape:
            raise ShapeError(f"expected a batch and one axis of indices, got shapes {x.shape} and {indices.shape}")
        top[0].reshape(indices.shape + x.shape[1:])
        self.apply(ops.take, x=x, indices=indices, y=top[0])


@register_layer("Filter")
class Filter(Layer):
    """Keeps the samples of each bottom for which the last bottom is nonzero."""

    bottoms = at_least(2)
    tops = at_least(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if len(top) != len(bottom) - 1:
            raise DefinitionError(
                f"the layer needs {len(bottom) - 1} tops, one for each bottom but the last, got {len(top)}"
            )
        if any(y is x for x, y in zip(bottom, top, strict=False)):
            raise DefinitionError("Filter cannot work in place, because it changes the batch size; rename its tops")
        self._is_set_up = False

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        *inputs, selector = bottom
        if not selector.shape or set(selector.shape[1:]) - {1}:
            raise ShapeError(f"the selector must hold one value for each item, but its shape is {selector.shape}")
        # As in Caffe, the layers that follow are set up for a whole batch.
        selected = selector.read().ravel().nonzero()[0] if self._is_set_up else np.arange(selector.count)
        self._is_set_up = True
        indices = self.hidden("indices", selected.shape)
        indices.write(selected)
        for x, y in zip(inputs, top, strict=True):
            if x.shape[:1] != selector.shape[:1]:
                raise ShapeError(f"the selector is for {selector.count} items, but a bottom has shape {x.shape}")
            y.reshape(selected.shape + x.shape[1:])
            self.apply(ops.take, x=x, indices=indices, y=y)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Overridden to stay out of the net's plan, since the shapes of the tops depend on data."""
        super().forward(bottom, top)


@register_layer("Embed")
class Embed(Layer):
    """Looks up a learned vector for each index in its input."""

    bottoms = tops = exactly(1)
    label_bottoms = (0,)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.embed_param
        if not param.num_output or not param.input_dim:
            raise DefinitionError("num_output and input_dim must be above 0")
        self.parameter(0, (param.input_dim, param.num_output), param.weight_filler)
        self._bias = self.parameter(1, [param.num_output], param.bias_filler) if param.bias_term else None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(*bottom[0].shape, self.param.embed_param.num_output)
        self.apply(ops.take, x=self.blobs[0], indices=bottom[0], bias=self._bias, y=top[0])


@register_layer("ArgMax")
class ArgMax(Layer):
    """The indices or values of the `top_k` largest elements, per sample or along `axis`."""

    bottoms = tops = exactly(1)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.argmax_param
        x = bottom[0]
        output_fields: Sequence[str]
        if param.HasField("axis"):
            axis = x.axis(param.axis)
            output_fields = ["values" if param.out_max_val else "indices"]
            view = ChannelView.from_shape(x.shape, axis)
            shape = (*x.shape[:axis], param.top_k, *x.shape[axis + 1 :])
        else:
            output_fields = ["indices", "values"] if param.out_max_val else ["indices"]
            view = ChannelView.from_shape(x.shape, 1, len(x.shape))
            shape = (x.shape[x.axis(0)], len(output_fields), param.top_k, *[1] * (len(x.shape) - 3))
        if not 1 <= param.top_k <= view.channels:
            raise ShapeError(f"top_k must be from 1 to the {view.channels} values to choose from, not {param.top_k}")
        top[0].reshape(shape)
        self.apply(ops.top_k, x=x, y=top[0], view=view, k=param.top_k, shows=tuple(output_fields))
