"""Convolution, deconvolution and inner product: `y = activation(linear(x, w) + bias + residual)`.

Layers supply `x`, `w` and `bias`. Fusion adds the residual and the activation as `PostOps`.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.kernels.descriptors.epilogue import BOUNDED_RELU, Epilogue
from jitcaffe.kernels.descriptors.fused_block import FusedConvolution
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, FilterView, ImageView, Window
from jitcaffe.kernels.descriptors.layout import ChannelView, get_channels_last_layout
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer, wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op, OpFunction, PackFunction
from jitcaffe.ops.per_channel import PerChannelEmitter
from jitcaffe.ops.post_ops import BoundedRelu, Capability, ParametricRelu, Relu

_MAX_PLANAR_CHANNELS = 4  # an image with at most this many is read in Caffe's order, without a conversion
_Index = tuple[EllipsisType | slice | int, ...]


class _WeightOperand:
    """The operand `w`, as a backend reads it."""

    def __init__(self, context: LoweringContext) -> None:
        self._context = context
        self.is_constant = context.is_constant("w")

    def plain(self) -> Pointer:
        return self._context.input("w")

    def get_packed_weights(self, key: Hashable, element_count: int, pack: PackFunction) -> Pointer:
        return self._context.get_packed_weights("w", key, element_count, pack)


def get_output_view(shapes: Mapping[str, Shape], attributes: Mapping[str, Any]) -> ChannelView:
    """The view of `y` whose channels correspond to the elements of `bias`."""
    return ChannelView.from_shape(shapes["y"], attributes["axis"])


def _fill_per_channel(context: LoweringContext, value: float) -> Pointer:
    channel_count = get_output_view(context.shapes, context.attributes).channels
    return wrap_array(np.full(channel_count, value, context.dtype))


def _lower_activation(context: LoweringContext) -> tuple[int, Pointer]:
    """The epilogue's activation code, and its parameter for each channel."""
    match context.post_ops.activation:
        case Relu(negative_slope) if negative_slope:
            return True, _fill_per_channel(context, negative_slope)
        case Relu():
            return True, get_null_pointer(context.dtype)
        case BoundedRelu(upper_bound):
            return BOUNDED_RELU, _fill_per_channel(context, upper_bound)
        case ParametricRelu():
            return True, context.input("slopes")
        case _:
            return False, get_null_pointer(context.dtype)


def _create_epilogue(context: LoweringContext, residual_layout: ChannelView | None) -> Epilogue:
    activation_code, activation_parameters = _lower_activation(context)
    bias = context.input("bias")
    residual = context.input("residual", residual_layout)
    return Epilogue(bias, residual, activation_code, activation_parameters)


def _create_image_epilogue(context: LoweringContext) -> Epilogue:
    """The epilogue for a channels-last `y`."""
    return _create_epilogue(context, get_output_view(context.shapes, context.attributes).layout)


def _create_descriptor(context: LoweringContext, x: ImageView, y: ImageView) -> ConvolutionDescriptor:
    """Describe the convolution from `x` to `y`, with at least two spatial axes."""
    windows: tuple[Window, ...] = context.attributes["windows"]
    windows = (Window(1),) * (2 - len(windows)) + windows
    filter_shape = (*context.shapes["w"][:2], *(window.size for window in windows))
    return ConvolutionDescriptor(x, y, windows, FilterView.from_shape(filter_shape, context.attributes["groups"]))


def _get_convolved_image(context: LoweringContext, name: str) -> ImageView:
    """The input `name`, over which the filter slides."""
    shape = context.get_image_shape(name)
    if 1 < shape[1] <= _MAX_PLANAR_CHANNELS and not context.get_layout(name):
        return ImageView.plain(context.input(name), shape)
    return context.get_input_image(name)


def _get_epilogue_output(context: LoweringContext, name: str) -> ImageView:
    """The output `name`. It is dense if there is a residual, because kernels use the same strides for both."""
    return context.get_output_image(name, may_be_strided=not context.post_ops.has_residual)


def _iterate_taps(windows: Sequence[Window], output_sizes: Sequence[int]) -> Iterator[tuple[_Index, _Index]]:
    """For each filter tap, its index into the weights, and the slices of the padded image that it multiplies."""
    for tap in np.ndindex(*(window.size for window in windows)):
        slices = []
        for index, window, output_size in zip(tap, windows, output_sizes, strict=True):
            start = index * window.dilation
            slices.append(slice(start, start + (output_size - 1) * window.stride + 1, window.stride))
        yield (..., *tap), (..., *slices)


def _split_groups(x: np.ndarray, groups: int, axis: int) -> np.ndarray:
    """Reshape `x` to (batch, group, channel in the group, spatial axes...)."""
    return x.reshape(-1, groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _add_grouped_bias(y: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if bias is None:
        return y
    unit_axes = (1,) * (y.ndim - 3)
    return y + bias.reshape(*y.shape[1:3], *unit_axes)


def _lower_bias_gradient(context: LoweringContext) -> list[Step]:
    emitter = PerChannelEmitter(context, get_output_view(context.shapes, context.attributes))
    emitter.emit_map_reduce(identity, [emitter.get_input("dy")], [], [context.output("dbias")])
    return emitter.steps


def _register_bias_gradient(op: Op) -> None:
    function = op.register_backward("dy", "dbias")(_lower_bias_gradient)
    function.is_bias_gradient = True


convolution = Op("convolution", "x w bias")


@convolution.register_reference
def _compute_convolution_reference(
    x: np.ndarray, w: np.ndarray, windows: Sequence[Window], groups: int, axis: int, bias: np.ndarray | None = None
) -> np.ndarray:
    padding = [(0, 0)] * 3 + [(window.pad, window.pad) for window in windows]
    x = np.pad(_split_groups(x, groups, axis), padding)
    w = w.reshape(groups, -1, *w.shape[1:])
    output_sizes = [
        (size - window.extent) // window.stride + 1 for size, window in zip(x.shape[3:], windows, strict=True)
    ]
    y = np.zeros(())
    for tap, pixels in _iterate_taps(windows, output_sizes):
        y = y + np.einsum("ngi...,goi->ngo...", x[pixels], w[tap])
    return _add_grouped_bias(y, bias)


@convolution.register_forward(capabilities=Capability.FULL_EPILOGUE)
def _lower_convolution(context: LoweringContext, algorithm: str | None = None) -> list[Step]:
    x = _get_convolved_image(context, "x")
    y = _get_epilogue_output(context, "y")
    descriptor = _create_descriptor(context, x, y)
    epilogue = _create_image_epilogue(context)
    return context.backend.convolution_forward(descriptor, _WeightOperand(context), epilogue, algorithm)


def _lower_depthwise_block(context: LoweringContext) -> Sequence[Step]:
    """A sequence of pointwise and depthwise convolutions, computed in tiles of `tile_height` rows."""
    first, *_, last = context.fused_contexts
    x = first.get_input_image("x")
    y = _get_epilogue_output(last, "y")
    stages = []
    for member in context.fused_contexts:
        _, _, windows, filters = _create_descriptor(member, x, y)
        stages.append(FusedConvolution(windows, filters, _WeightOperand(member), _create_image_epilogue(member)))
    shapes = [first.shapes["x"], *(member.shapes["y"] for member in context.fused_contexts)]
    assert context.backend.depthwise_fusion
    return context.backend.depthwise_fusion.convolve(x, y, stages, shapes, context.attributes["tile_height"])


fused_depthwise_block = OpFunction(convolution, "fused depthwise block", [], ["y"], _lower_depthwise_block)

_register_bias_gradient(convolution)


@convolution.register_backward("dy x", "dw")
def _lower_convolution_dw(context: LoweringContext, algorithm: str | None = None) -> list[Step]:
    x = _get_convolved_image(context, "x")
    dy = context.get_input_image("dy")
    descriptor = _create_descriptor(context, x, dy)
    return context.backend.convolution_backward_weights(descriptor, context.output("dw"), algorithm)


@convolution.register_backward("dy w", "dx", capabilities=Capability.RESIDUAL)
def _lower_convolution_dx(context: LoweringContext, algorithm: str | None = None) -> list[Step]:
    dy = context.get_input_image("dy")
    dx = _get_epilogue_output(context, "dx")
    descriptor = _create_descriptor(context, dx, dy)
    epilogue = _create_epilogue(context, get_channels_last_layout(context.get_image_shape("dx")))
    return context.backend.convolution_backward_data(descriptor, _WeightOperand(context), epilogue, algorithm)


deconvolution = Op("deconvolution", "x w bias")


@deconvolution.register_reference
def _compute_deconvolution_reference(
    x: np.ndarray, w: np.ndarray, windows: Sequence[Window], groups: int, axis: int, bias: np.ndarray | None = None
) -> np.ndarray:
    x = _split_groups(x, groups, axis)
    w = w.reshape(groups, -1, *w.shape[1:])
    padded_sizes = [
        (size - 1) * window.stride + window.extent for size, window in zip(x.shape[3:], windows, strict=True)
    ]
    y = np.zeros((len(x), groups, w.shape[2], *padded_sizes))
    for tap, pixels in _iterate_taps(windows, x.shape[3:]):
        y[pixels] += np.einsum("ngi...,gio->ngo...", x, w[tap])
    interior = (slice(window.pad, size - window.pad) for size, window in zip(padded_sizes, windows, strict=True))
    return _add_grouped_bias(y[:, :, :, *interior], bias)


@deconvolution.register_forward(capabilities=Capability.FULL_EPILOGUE)
def _lower_deconvolution(context: LoweringContext, algorithm: str | None = None) -> list[Step]:
    x = context.get_input_image("x")
    y = _get_epilogue_output(context, "y")
    descriptor = _create_descriptor(context, y, x)
    epilogue = _create_image_epilogue(context)
    return context.backend.convolution_backward_data(descriptor, _WeightOperand(context), epilogue, algorithm)


_register_bias_gradient(deconvolution)


@deconvolution.register_backward("dy x", "dw")
def _lower_deconvolution_dw(context: LoweringContext, algorithm: str | None = None) -> list[Step]:
    dy = _get_convolved_image(context, "dy")
    x = context.get_input_image("x")
    descriptor = _create_descriptor(context, dy, x)
    return context.backend.convolution_backward_weights(descriptor, context.output("dw"), algorithm)


@deconvolution.register_backward("dy w", "dx")
def _lower_deconvolution_dx(context: LoweringContext, algorithm: str | None = None) -> list[Step]:
    dy = _get_convolved_image(context, "dy")
    dx = context.get_output_image("dx")
    descriptor = _create_descriptor(context, dy, dx)
    return context.backend.convolution_forward(descriptor, _WeightOperand(context), Epilogue.none(dx.start), algorithm)


# Its attributes are those of `InnerProductAttributes`.
inner_product = Op("inner_product", "x w bias")


@inner_product.register_reference
def _compute_inner_product_reference(
    x: np.ndarray, w: np.ndarray, axis: int, transposed: bool, bias: np.ndarray | float = 0
) -> np.ndarray:
    return x.reshape(*x.shape[:axis], -1) @ (w if transposed else w.T) + bias


def _view_as_matrix(context: LoweringContext, name: str, start: Pointer) -> StridedMatrix:
    """The operand `name`, with the axes before `axis` flattened into rows, and the others into columns."""
    shape = context.shapes[name]
    row_count, column_count, _ = ChannelView.from_shape(shape, context.attributes["axis"], len(shape))
    return StridedMatrix.dense(start, row_count, column_count)


@inner_product.register_forward(capabilities=Capability.FULL_EPILOGUE)
def _lower_inner_product(context: LoweringContext) -> list[Step]:
    x = _view_as_matrix(context, "x", context.input("x"))
    y = _view_as_matrix(context, "y", context.output("y"))
    epilogue = _create_epilogue(context, None)
    return context.backend.multiply_by_weights(
        y, x, _WeightOperand(context), context.attributes["transposed"], epilogue
    )


_register_bias_gradient(inner_product)


@inner_product.register_backward("dy x", "dw", capabilities=Capability.RESIDUAL)
def _lower_inner_product_dw(context: LoweringContext) -> list[Step]:
    x = _view_as_matrix(context, "x", context.input("x"))
    dy = _view_as_matrix(context, "dy", context.input("dy"))
    a, b = (x, dy) if context.attributes["transposed"] else (dy, x)
    dw = StridedMatrix.dense(context.output("dw"), a.columns, b.columns)
    epilogue = _create_epilogue(context, None) if context.post_ops.has_residual else None
    return context.backend.multiply_matrices(dw, a.transposed(), b, epilogue)


_lower_inner_product_dw.may_overwrite_residual = True  # `dw` then accumulates in place


@inner_product.register_backward("dy w", "dx")
def _lower_inner_product_dx(context: LoweringContext) -> list[Step]:
    dy = _view_as_matrix(context, "dy", context.input("dy"))
    dx = _view_as_matrix(context, "dx", context.output("dx"))
    is_transposed = not context.attributes["transposed"]
    return context.backend.multiply_by_weights(dx, dy, _WeightOperand(context), is_transposed, Epilogue.none(dx.start))
