"""Convolution and its two gradients, as implicit GEMMs over indirection tables."""

from collections.abc import Sequence
from typing import Any

from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.composites import convolve_phases, pad_convolution_input
from jitcaffe.kernels.cuda import depthwise
from jitcaffe.kernels.cuda.copy import copy_strided
from jitcaffe.kernels.cuda.gemm import multiply, multiply_by_weights
from jitcaffe.kernels.cuda.indirection import IndirectionTable, TableAxis, create_window_indirection, fits_tap_masks
from jitcaffe.kernels.cuda.operands import Operand
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, FilterView, WeightSource, iterate_phases
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer


def _pad_if_needed(descriptor: ConvolutionDescriptor, algorithm: str | None) -> tuple[ConvolutionDescriptor, list[Any]]:
    """Pad the input explicitly if the padded taps outnumber the mask bits. Return the descriptor and the steps."""
    if algorithm == "winograd":
        raise DefinitionError("Winograd convolution runs only on the CPU")
    if fits_tap_masks(descriptor):
        return descriptor, []
    x, steps = pad_convolution_input(copy_strided, descriptor)
    return descriptor._replace(x=x, windows=tuple(window._replace(pad=0) for window in descriptor.windows)), steps


def _get_im2col_operand(descriptor: ConvolutionDescriptor) -> Operand:
    """`x` as a matrix with a row for each pixel of `y`, and a column for each (tap, input channel)."""
    x = descriptor.x
    input_count = descriptor.filters.inputs
    return Operand(
        x.start,
        *create_window_indirection(descriptor, [TableAxis(input_count, x.channel_stride)]),
        input_count * x.channel_stride,
    )


def _get_output_operand(descriptor: ConvolutionDescriptor) -> Operand:
    y = descriptor.y
    output_count = descriptor.filters.outputs
    return Operand(
        y.start,
        IndirectionTable.from_axes(*y.pixel_axes()),
        IndirectionTable.from_axes((output_count, 1)),
        output_count,
    )


def _get_unpacked_weight_operand(filters: FilterView, start: Pointer) -> Operand:
    """The weights as a matrix with a row for each output channel, and a column for each (tap, input channel)."""
    rows = IndirectionTable.from_axes((filters.outputs, filters.output_stride))
    k_axes = [*filters.get_tap_axes(), (filters.inputs, filters.input_stride)]
    return Operand(
        start, rows._replace(offset=filters.offset), IndirectionTable.from_axes(*k_axes), filters.group_stride
    )


def _get_packed_weight_operand(filters: FilterView, weights: WeightSource) -> Operand:
    """Pack the weights with the output channels innermost. Contiguous pointwise weights are used as they are."""
    is_contiguous_pointwise = filters.taps == 1 and 1 in (filters.input_stride, filters.output_stride)
    if not filters.taps or is_contiguous_pointwise:
        return _get_unpacked_weight_operand(filters, weights.plain())
    axes = [*filters.get_tap_axes(), (filters.inputs, filters.input_stride)]
    axes += (filters.groups, filters.group_stride), (filters.outputs, filters.output_stride)
    sizes, src_strides = zip(*axes, strict=True)

    def pack(dst: Pointer, src: Pointer) -> Sequence[Any]:
        return copy_strided(
            dst, src + filters.offset, zip(sizes, get_contiguous_strides(sizes), src_strides, strict=True)
        )

    k = filters.taps * filters.inputs
    output_channels = filters.groups * filters.outputs
    packed = weights.get_packed_weights(("outputs last", filters), k * output_channels, pack)
    return Operand(
        packed,
        IndirectionTable.from_axes((filters.outputs, 1)),
        IndirectionTable.from_axes((k, output_channels)),
        filters.outputs,
    )


def convolution_forward(
    descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, algorithm: str | None = None
) -> list[Any]:
    if not descriptor.y.pixels:
        return []
    descriptor, steps = _pad_if_needed(descriptor, algorithm)
    filters = descriptor.filters
    if algorithm is None and depthwise.supports(descriptor):
        return [
            *steps,
            depthwise.convolution_forward(descriptor, _get_packed_weight_operand(filters, weights).start, epilogue),
        ]
    layout = _get_unpacked_weight_operand(filters, get_null_pointer(descriptor.y.start.dtype))
    return steps + multiply_by_weights(
        _get_im2col_operand(descriptor),
        layout,
        weights,
        _get_output_operand(descriptor),
        epilogue,
        filters.groups,
        lambda: _get_packed_weight_operand(filters, weights),
    )


def convolution_backward_data(
    descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, algorithm: str | None = None
) -> list[Any]:
    output_phases = iterate_phases(descriptor.windows, descriptor.filters, descriptor.x.sizes)
    return convolve_phases(convolution_forward, descriptor, output_phases, weights, epilogue, algorithm)


def convolution_backward_weights(
    descriptor: ConvolutionDescriptor, gradient: Pointer, algorithm: str | None = None
) -> list[Any]:
    descriptor, steps = _pad_if_needed(descriptor, algorithm)
    if algorithm is None and descriptor.y.pixels and depthwise.supports(descriptor):
        return steps + depthwise.convolution_backward_weights(descriptor, gradient)
    operands = _get_output_operand(descriptor).transposed(), _get_im2col_operand(descriptor).transposed()
    result = _get_unpacked_weight_operand(descriptor.filters, gradient)
    return steps + multiply(*operands, result, Epilogue.none(gradient), descriptor.filters.groups)
