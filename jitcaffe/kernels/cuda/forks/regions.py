"""Pooling over the bins of regions of interest.

The backward kernels gather: a thread sums the gradient of its own input elements, in the CPU's order. They need no
atomics, and are deterministic.
"""

import math

from numba import cuda

from jitcaffe.kernels.cuda.forks.scalars import create_device_function
from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like, divmod_u32, is_non_null, load, store
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, Scalar, device_function, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import choose_lanes, get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.regions import BinAxis, Bins
from jitcaffe.kernels.formula import regions
from jitcaffe.kernels.runtime.memory import Pointer

_get_edges = create_device_function(regions.get_edges)
_compute_reciprocal_area = create_device_function(regions.compute_reciprocal_area)
_compute_bin_mean = create_device_function(regions.compute_bin_mean)


@device_function
def _unravel_index(index: int, middle_size: int, inner_size: int) -> tuple[int, int, int]:
    """The coordinates of a flat `index` in an array of shape (any, middle_size, inner_size)."""
    rest, inner = divmod_u32(index, inner_size)
    outer, middle = divmod_u32(rest, middle_size)
    return outer, middle, inner


@device_function
def _find_bins(axis: BinAxis, region: int, coordinate: int) -> tuple[int, int]:
    """The start and exclusive end of the range of bins that contain `coordinate`."""
    if not _get_edges(axis, region, 0)[0] <= coordinate < _get_edges(axis, region, axis.bin_count - 1)[1]:
        return 0, 0
    first_bin, end_bin = 0, 0
    for bin_index in range(axis.bin_count):
        start, end = _get_edges(axis, region, bin_index)
        first_bin += int(end <= coordinate)
        end_bin += int(start <= coordinate)
    return first_bin, end_bin


@kernel_template
def _create_max_pool_forward(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def region_max_pool_forward(x: ImageView, bins: Bins, y: Out[Pointer], choices: Out[Pointer], count: int) -> None:
        maxima = cuda.local.array(lanes, scalar_type)
        choice = cuda.local.array(lanes, scalar_type)
        for index in grid_stride_range(count):
            bin_index, channel = divmod_u32(index * lanes, x.channels)
            region, bin_row, bin_column = _unravel_index(bin_index, bins.rows.bin_count, bins.columns.bin_count)
            top, bottom = _get_edges(bins.rows, region, bin_row)
            left, right = _get_edges(bins.columns, region, bin_column)
            channel_offset = bins.images[region] * x.batch_stride + channel
            for lane in range(lanes):
                maxima[lane] = scalar_type(-math.inf) if bottom > top and right > left else scalar_type(0)
                choice[lane] = scalar_type(-1)
            for row in range(top, bottom):
                for pixel in range(row * x.sizes[1] + left, row * x.sizes[1] + right):
                    values = load(x.start, channel_offset + pixel * x.channels, lanes)
                    for lane in range(lanes):
                        if values[lane] > maxima[lane]:
                            maxima[lane] = values[lane]
                            choice[lane] = scalar_type(pixel)
            store(y, index * lanes, maxima, 0, lanes)
            if is_non_null(choices):
                store(choices, index * lanes, choice, 0, lanes)

    return CudaKernel(region_max_pool_forward)


def max_pool_forward(x: ImageView, bins: Bins, y: Pointer, choices: Pointer) -> list[Launch]:
    lanes = choose_lanes((x.start, y, choices), [x.channels])
    count = bins.region_count * bins.rows.bin_count * bins.columns.bin_count * x.channels // lanes
    return [_create_max_pool_forward(y.dtype.type, lanes)(get_1d_launch_config(count), x, bins, y, choices, count)]


@kernel_template
def _create_max_pool_backward(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def region_max_pool_backward(dx: Out[ImageView], bins: Bins, dy: Pointer, choices: Pointer, count: int) -> None:
        sums = cuda.local.array(lanes, scalar_type)
        for index in grid_stride_range(count):
            batch_pixel, channel = divmod_u32(index * lanes, dx.channels)
            image, row, column = _unravel_index(batch_pixel, dx.sizes[0], dx.sizes[1])
            pixel = scalar_type(row * dx.sizes[1] + column)
            for lane in range(lanes):
                sums[lane] = scalar_type(0)
            for region in range(bins.region_count):
                if bins.images[region] != image:
                    continue
                first_row, end_row = _find_bins(bins.rows, region, row)
                if first_row == end_row:
                    continue
                first_column, end_column = _find_bins(bins.columns, region, column)
                for bin_row in range(first_row, end_row):
                    row_index = (region * bins.rows.bin_count + bin_row) * bins.columns.bin_count
                    for bin_index in range(row_index + first_column, row_index + end_column):
                        chosen_pixels = load(choices, bin_index * dx.channels + channel, lanes)
                        gradients = load(dy, bin_index * dx.channels + channel, lanes)
                        for lane in range(lanes):
                            if chosen_pixels[lane] == pixel:
                                sums[lane] += gradients[lane]
            store(dx.start, index * lanes, sums, 0, lanes)

    return CudaKernel(region_max_pool_backward)


def max_pool_backward(dx: ImageView, bins: Bins, dy: Pointer, choices: Pointer) -> list[Launch]:
    lanes = choose_lanes((dx.start, dy, choices), [dx.channels])
    count = dx.pixels * dx.channels // lanes
    return [_create_max_pool_backward(dy.dtype.type, lanes)(get_1d_launch_config(count), dx, bins, dy, choices, count)]


@CudaKernel
def _sensitive_pool_forward(x: ImageView, bins: Bins, y: Out[Pointer], count: int) -> None:
    for index in grid_stride_range(count):
        region, channel = divmod_u32(index, x.channels)
        _, bin_row, bin_column = _unravel_index(channel, bins.rows.bin_count, bins.columns.bin_count)
        rows = _get_edges(bins.rows, region, bin_row)
        columns = _get_edges(bins.columns, region, bin_column)
        y[index] = _compute_bin_mean(x, bins.images[region], channel, rows, columns)


def sensitive_pool_forward(x: ImageView, bins: Bins, y: Pointer) -> list[Launch]:
    count = bins.region_count * x.channels
    return [_sensitive_pool_forward(get_1d_launch_config(count), x, bins, y, count)]


@CudaKernel
def _sensitive_pool_backward(dx: Out[ImageView], bins: Bins, dy: Pointer, count: int) -> None:
    for index in grid_stride_range(count):
        plane, row, column = _unravel_index(index, dx.sizes[0], dx.sizes[1])
        image, channel = divmod_u32(plane, dx.channels)
        _, bin_row, bin_column = _unravel_index(channel, bins.rows.bin_count, bins.columns.bin_count)
        total = cast_like(dy, 0)
        for region in range(bins.region_count):
            rows = _get_edges(bins.rows, region, bin_row)
            if bins.images[region] == image and rows[0] <= row < rows[1]:
                columns = _get_edges(bins.columns, region, bin_column)
                if columns[0] <= column < columns[1]:
                    total += dy[region * dx.channels + channel] * _compute_reciprocal_area(dy, rows, columns)
        dx.start[index] = total


def sensitive_pool_backward(dx: ImageView, bins: Bins, dy: Pointer) -> list[Launch]:
    count = dx.pixels * dx.channels
    return [_sensitive_pool_backward(get_1d_launch_config(count), dx, bins, dy, count)]
