"""Convolution with one channel in each group. It is memory-bound, so threads share no data."""

from typing import NamedTuple

from numba import cuda

from jitcaffe.kernels.cuda.copy import copy_strided
from jitcaffe.kernels.cuda.elementwise import sum_columns
from jitcaffe.kernels.cuda.epilogue import apply_epilogue
from jitcaffe.kernels.cuda.indirection import IndirectionTable, create_window_indirection
from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32, load, store
from jitcaffe.kernels.cuda.runtime.jit import MAX_BLOCK_THREADS, CudaKernel, Launch, Out, Scalar, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import (
    block_stride_columns,
    choose_image_lanes,
    get_1d_launch_config,
    get_2d_launch_config,
    grid_stride_range,
    grid_stride_rows,
    reduce_column_sums,
)
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch

_PIXELS_PER_THREAD = 16  # the minimum, in the weight gradient


class _WindowTables(NamedTuple):
    """The indirection tables of a convolution, and their sizes."""

    x_pixels: Pointer
    x_taps: Pointer
    y_pixels: Pointer
    pixels: int
    taps: int
    channels: int


def supports(descriptor: ConvolutionDescriptor) -> bool:
    filters = descriptor.filters
    return filters.inputs == filters.outputs == descriptor.x.channel_stride == 1 and filters.groups > 1


def _create_window_tables(descriptor: ConvolutionDescriptor, *others: Pointer) -> tuple[_WindowTables, int]:
    """Return the tables, and the vector width that `descriptor` and `others` allow."""
    x = descriptor.x
    y = descriptor.y
    pixels, taps = create_window_indirection(descriptor)
    output_pixels = IndirectionTable.from_axes(*y.pixel_axes())
    lanes = choose_image_lanes(x, y, *others)
    tables = pixels.get_entries(False), taps.get_entries(True), output_pixels.get_entries(False)
    return _WindowTables(*tables, y.pixels, taps.total, y.channels), lanes


@kernel_template
def _create_forward_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def depthwise_forward(x: Pointer, w: Pointer, y: Out[Pointer], windows: _WindowTables, epilogue: Epilogue) -> None:
        sums = cuda.local.array(lanes, scalar_type)
        vector_count = windows.channels // lanes
        for index in grid_stride_range(windows.pixels * vector_count):
            pixel, vector = divmod_u32(index, vector_count)
            channel = vector * lanes
            pixel_offset, padding_mask = load(windows.x_pixels, 2 * pixel, 2)
            for lane in range(lanes):
                sums[lane] = 0
            for tap in range(windows.taps):
                tap_offset, tap_mask = load(windows.x_taps, 2 * tap, 2)
                if not padding_mask & tap_mask:
                    inputs = load(x, channel + pixel_offset + tap_offset, lanes)
                    weights = load(w, tap * windows.channels + channel, lanes)
                    for lane in range(lanes):
                        sums[lane] += inputs[lane] * weights[lane]
            output_offset = windows.y_pixels[2 * pixel] + channel
            apply_epilogue(sums, 0, lanes, epilogue, output_offset, channel)
            store(y, output_offset, sums, 0, lanes)

    return CudaKernel(depthwise_forward)


def convolution_forward(descriptor: ConvolutionDescriptor, weights: Pointer, epilogue: Epilogue) -> Launch:
    """`weights` has a row for each tap."""
    windows, lanes = _create_window_tables(descriptor, weights)
    config = get_1d_launch_config(windows.pixels * windows.channels // lanes)
    return _create_forward_kernel(weights.dtype.type, lanes)(
        config, descriptor.x.start, weights, descriptor.y.start, windows, epilogue
    )


@kernel_template
def _create_backward_weights_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    scratch_size = MAX_BLOCK_THREADS * lanes

    def depthwise_backward_weights(x: Pointer, dy: Pointer, partial: Out[Pointer], windows: _WindowTables) -> None:
        """The columns are the (tap, channel). Each row of blocks gives a row of partial sums."""
        scratch = cuda.shared.array(scratch_size, scalar_type)
        sums = cuda.local.array(lanes, scalar_type)
        columns = windows.taps * windows.channels
        for first_vector in block_stride_columns(columns // lanes):
            column = (first_vector + cuda.threadIdx.x) * lanes
            tap, channel = divmod_u32(min(column, columns - lanes), windows.channels)
            tap_offset, tap_mask = load(windows.x_taps, 2 * tap, 2)
            for lane in range(lanes):
                sums[lane] = 0
            for pixel in grid_stride_rows(windows.pixels if column < columns else 0):
                pixel_offset, padding_mask = load(windows.x_pixels, 2 * pixel, 2)
                if not padding_mask & tap_mask:
                    inputs = load(x, channel + pixel_offset + tap_offset, lanes)
                    gradients = load(dy, channel + windows.y_pixels[2 * pixel], lanes)
                    for lane in range(lanes):
                        sums[lane] += inputs[lane] * gradients[lane]
            reduce_column_sums(scratch, sums, 0, lanes)
            if column < columns and cuda.threadIdx.y == 0:
                store(partial, cuda.blockIdx.y * columns + column, sums, 0, lanes)

    return CudaKernel(depthwise_backward_weights)


def convolution_backward_weights(descriptor: ConvolutionDescriptor, gradient: Pointer) -> list[Launch]:
    windows, lanes = _create_window_tables(descriptor)
    taps = windows.taps
    channels = windows.channels
    dtype = gradient.dtype
    config = get_2d_launch_config(windows.pixels, taps * channels // lanes, _PIXELS_PER_THREAD)
    partial = allocate_scratch(config.grid[1] * taps * channels, dtype)
    tap_major = allocate_scratch(taps * channels, dtype)
    return [
        _create_backward_weights_kernel(dtype.type, lanes)(
            config, descriptor.x.start, descriptor.y.start, partial, windows
        ),
        *sum_columns(tap_major, MatrixView(partial, taps * channels), config.grid[1], taps * channels),
        *copy_strided(gradient, tap_major, [(channels, taps, 1), (taps, 1, channels)]),
    ]
