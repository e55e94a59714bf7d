"""Direct convolution and its weight gradient, for any number of axes, as one implicit GEMM each."""

from jitcaffe.kernels.composites import pad_convolution_input
from jitcaffe.kernels.cpu.copy import copy_strided
from jitcaffe.kernels.cpu.gemm.blocking import GemmShape, choose_tile, estimate_cycles_per_k
from jitcaffe.kernels.cpu.gemm.driver import lower_gemm
from jitcaffe.kernels.cpu.gemm.matrices import lower_split_k_gemm
from jitcaffe.kernels.cpu.gemm.operands import MatrixA, MatrixB, MatrixC, PanelLayout, pack_filters
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, ImageView, WeightSource
from jitcaffe.kernels.descriptors.strides import get_offset_table
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import Step


def _create_patch_tables(descriptor: ConvolutionDescriptor, x: ImageView) -> tuple[Pointer, Pointer]:
    """The offset in `x` of each output pixel's input patch, and the offset of each (tap, channel) within a patch."""
    corners = x.part([0] * len(x.sizes), descriptor.y.sizes, [window.stride for window in descriptor.windows])
    taps = [
        (window.size, window.dilation * stride) for window, stride in zip(descriptor.windows, x.strides, strict=True)
    ]
    return corners.get_pixel_offsets(), get_offset_table(*taps, (descriptor.filters.inputs, x.channel_stride))


def estimate_cycles(descriptor: ConvolutionDescriptor) -> float:
    filters = descriptor.filters
    rows = descriptor.y.pixels
    dtype = descriptor.y.start.dtype
    k_steps = filters.groups * filters.taps * filters.inputs
    return k_steps * estimate_cycles_per_k(choose_tile(rows, filters.outputs, dtype), rows, filters.outputs, dtype)


def lower_forward(
    descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, threads: int | None = None
) -> list[Step]:
    """A has a row per output pixel, B holds the packed filters, and each group is one matrix of the batch."""
    _, y, _, filters = descriptor
    shape = GemmShape(y.pixels, filters.outputs, filters.taps * filters.inputs, filters.groups)
    tile = choose_tile(shape.rows, shape.columns, y.start.dtype)
    layout = PanelLayout(shape.k, shape.columns, tile.lanes, filters.groups)
    packed = weights.get_packed_weights(
        (filters, layout), layout.element_count, lambda dst, src: pack_filters(filters, layout, dst, src)
    )
    x, padding_steps = pad_convolution_input(copy_strided, descriptor) if shape.k else (descriptor.x, [])
    a = MatrixA(x.start, *_create_patch_tables(descriptor, x), filters.inputs * x.channel_stride)
    c = MatrixC(y.start, y.get_pixel_offsets(), filters.outputs)
    return [*padding_steps, lower_gemm(a, layout.create_view(packed), c, shape, tile, epilogue, threads=threads)]


def lower_backward_weights(descriptor: ConvolutionDescriptor, gradient: Pointer) -> list[Step]:
    """`descriptor.y` holds the output gradient, and k runs over its pixels. `gradient` is in Caffe's layout."""
    _, dy, windows, filters = descriptor
    x, padding_steps = pad_convolution_input(copy_strided, descriptor)
    dtype = gradient.dtype
    patch_size = filters.taps * filters.inputs
    is_pointwise = all((window.size, window.stride, window.pad) == (1, 1, 0) for window in windows)
    if x.channel_stride == 1 and is_pointwise:
        # With `x` as B, the result is already in Caffe's layout.
        shape = GemmShape(filters.outputs, patch_size, dy.pixels, filters.groups)
        tile = choose_tile(shape.rows, shape.columns, dtype)
        a = MatrixA(dy.start, get_offset_table((filters.outputs, 1)), dy.get_pixel_offsets(), filters.outputs)
        b = MatrixB(x.start, x.strides[-1], tile.lanes, patch_size)
        return lower_split_k_gemm(a, b, gradient, shape, tile)
    shape = GemmShape(patch_size, filters.outputs, dy.pixels, filters.groups)
    tile = choose_tile(shape.rows, shape.columns, dtype)
    patch_offsets, tap_offsets = _create_patch_tables(descriptor, x)
    a = MatrixA(x.start, tap_offsets, patch_offsets, filters.inputs * x.channel_stride)
    b = MatrixB(dy.start, dy.strides[-1], tile.lanes, filters.outputs)
    c = allocate_scratch(filters.groups * filters.group_stride, dtype)
    to_caffe_layout = [
        (filters.groups, filters.group_stride, filters.group_stride),
        (filters.outputs, patch_size, 1),
        (filters.inputs, filters.taps, filters.outputs),
        (filters.taps, 1, filters.inputs * filters.outputs),
    ]
    return [*padding_steps, *lower_split_k_gemm(a, b, c, shape, tile), *copy_strided(gradient, c, to_caffe_layout)]
