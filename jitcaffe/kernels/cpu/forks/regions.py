"""Pooling over the bins of regions of interest."""

import numpy as np

from jitcaffe.kernels.cpu.copy import fill
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import filled, load_first, store_first, where, zeros
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.regions import Bins
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.regions import compute_bin_mean, compute_reciprocal_area, get_edges
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide

CHANNELS_PER_TASK = 16  # in a scatter, each task owns this many channels of every pixel


@kernel
def _max_pool_forward(
    region: int, x: ImageView, bins: Bins, y: Pointer, choices: Pointer, lanes: Constexpr[int]
) -> None:
    for bin_row in range(bins.rows.bin_count):
        top, bottom = get_edges(bins.rows, region, bin_row)
        for bin_column in range(bins.columns.bin_count):
            left, right = get_edges(bins.columns, region, bin_column)
            bin_offset = ((region * bins.rows.bin_count + bin_row) * bins.columns.bin_count + bin_column) * x.channels
            for channel in range(0, x.channels, lanes):
                source = x.start + (bins.images[region] * x.batch_stride + channel)
                best = filled(zeros(source, 0, lanes), -np.inf if bottom > top and right > left else 0)
                choice = filled(best, -1)
                for row in range(top, bottom):
                    for pixel in range(row * x.sizes[1] + left, row * x.sizes[1] + right):
                        value = load_first(source, pixel * x.channels, lanes, x.channels - channel)
                        choice, best = where(value > best, pixel, choice), where(value > best, value, best)
                store_first(y, bin_offset + channel, best, x.channels - channel)
                if choices:
                    store_first(choices, bin_offset + channel, choice, x.channels - channel)


def max_pool_forward(x: ImageView, bins: Bins, y: Pointer, choices: Pointer) -> list[KernelCall]:
    return [_max_pool_forward(bins.region_count, x, bins, y, choices, 4 * get_register_lanes(y.dtype))]


@kernel
def _max_pool_backward(task: int, dx: ImageView, bins: Bins, dy: Pointer, choices: Pointer) -> None:
    pixel_count = dx.sizes[0] * dx.sizes[1]
    bins_per_region = bins.rows.bin_count * bins.columns.bin_count
    for region in range(bins.region_count):
        image_gradient = dx.start + bins.images[region] * dx.batch_stride
        for index in range(region * bins_per_region, (region + 1) * bins_per_region):
            for channel in range(task * CHANNELS_PER_TASK, min((task + 1) * CHANNELS_PER_TASK, dx.channels)):
                choice = choices[index * dx.channels + channel]
                if 0 <= choice < pixel_count:
                    image_gradient[int(choice) * dx.channels + channel] += dy[index * dx.channels + channel]


def max_pool_backward(dx: ImageView, bins: Bins, dy: Pointer, choices: Pointer) -> list[KernelCall]:
    scatter = _max_pool_backward(ceil_divide(dx.channels, CHANNELS_PER_TASK), dx, bins, dy, choices)
    return [*fill(dx.start, [(dx.pixels * dx.channels, 1)]), scatter]


@inline
def _get_channel_bin(bins: Bins, channel: int) -> tuple[int, int]:
    """The row and column of the one bin that reads `channel`."""
    return divmod(channel % (bins.rows.bin_count * bins.columns.bin_count), bins.columns.bin_count)


@kernel
def _sensitive_pool_forward(channel: int, x: ImageView, bins: Bins, y: Pointer) -> None:
    bin_row, bin_column = _get_channel_bin(bins, channel)
    for region in range(bins.region_count):
        rows = get_edges(bins.rows, region, bin_row)
        columns = get_edges(bins.columns, region, bin_column)
        y[region * x.channels + channel] = compute_bin_mean(x, bins.images[region], channel, rows, columns)


def sensitive_pool_forward(x: ImageView, bins: Bins, y: Pointer) -> list[KernelCall]:
    return [_sensitive_pool_forward(x.channels, x, bins, y)]


@kernel
def _sensitive_pool_backward(channel: int, dx: ImageView, bins: Bins, dy: Pointer) -> None:
    bin_row, bin_column = _get_channel_bin(bins, channel)
    for region in range(bins.region_count):
        rows = get_edges(bins.rows, region, bin_row)
        columns = get_edges(bins.columns, region, bin_column)
        plane = dx.start + (bins.images[region] * dx.batch_stride + channel * dx.channel_stride)
        gradient = dy[region * dx.channels + channel] * compute_reciprocal_area(dy, rows, columns)
        for row in range(rows[0], rows[1]):
            for column in range(columns[0], columns[1]):
                plane[row * dx.sizes[1] + column] += gradient


def sensitive_pool_backward(dx: ImageView, bins: Bins, dy: Pointer) -> list[KernelCall]:
    return [*fill(dx.start, [(dx.pixels * dx.channels, 1)]), _sensitive_pool_backward(dx.channels, dx, bins, dy)]
