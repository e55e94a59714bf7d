"""Direct computation of the results that `winograd_guard` rejects. Which ones they are is known only at run time."""

from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.convolution.winograd_guard import (
    MASK_STRIDE,
    MAX_RANGE,
    GradientScales,
    OutputMasks,
    TileGeometry,
)
from jitcaffe.kernels.cpu.convolution.winograd_transforms import locate_tile
from jitcaffe.kernels.cpu.epilogue import apply_epilogue
from jitcaffe.kernels.cpu.gemm.operands import MatrixB
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes, get_thread_count
from jitcaffe.kernels.cpu.runtime.tiles import gather_offsets, get_index_range, scale_indices
from jitcaffe.kernels.cpu.runtime.vector import load, load_first, spread, store_first, zeros
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer

_GEMM_ROWS = 8
_WINDOW_CAPACITY = 4 * _GEMM_ROWS  # windows that share one pass over the weights
_PAIR_CAPACITY = 256  # pixel pairs that share one pass over a tap's gradient; at least the outputs of a tile


class _WindowBatch(NamedTuple):
    """Gathered windows, each ordered by (tap, channel), and the offsets of their output pixels."""

    values: Pointer
    output_offsets: Pointer


class _PixelPairs(NamedTuple):
    """The offsets of the pixels that one tap multiplies."""

    x_offsets: Pointer
    dy_offsets: Pointer


@inline
def _gather_window(dst: Pointer, geometry: TileGeometry, origin: int, top: int, left: int, lanes: int) -> None:
    """Copy one group's window with corner (`top`, `left`), with zeros for the padding."""
    x = geometry.x.image
    channel_count = x.channels // geometry.group_count
    for row in range(top, top + geometry.kernel_h):
        for column in range(left, left + geometry.kernel_w):
            is_inside = 0 <= row < x.sizes[0] and 0 <= column < x.sizes[1]
            source = x.start + (origin + row * x.strides[0] + column * x.strides[1])
            for channel in range(0, channel_count, lanes):
                values = zeros(dst, 0, lanes)
                if is_inside:
                    values = load_first(source, channel, lanes, channel_count - channel)
                store_first(dst, channel, values, channel_count - channel)
            dst += channel_count


@inline
def _store_zero_sums(geometry: TileGeometry, group: int, pixel_offset: int, epilogue: Epilogue, lanes: int) -> None:
    y = geometry.y.image
    output_count = y.channels // geometry.group_count
    end_channel = (group + 1) * output_count
    for channel in range(group * output_count, end_channel, lanes):
        offset = pixel_offset + channel
        result = apply_epilogue(zeros(y.start, 0, lanes), epilogue, offset, 0, channel, lanes, end_channel - channel)
        store_first(y.start, offset, result, end_channel - channel)


@inline
def _multiply_windows(
    geometry: TileGeometry,
    group: int,
    batch: _WindowBatch,
    window_count: int,
    weights: MatrixB,
    epilogue: Epilogue,
    lanes: int,
) -> None:
    y = geometry.y.image
    output_count = y.channels // geometry.group_count
    window_size = geometry.kernel_h * geometry.kernel_w * (geometry.x.image.channels // geometry.group_count)
    for output in range(0, output_count, lanes):
        panel, lane = divmod(output, weights.k_stride)
        columns = weights.start + (group * weights.batch_stride + panel * weights.panel_stride + lane)
        channel = group * output_count + output
        for first_window in range(0, window_count, _GEMM_ROWS):
            windows = get_index_range(first_window, window_count - 1, _GEMM_ROWS)
            rows = scale_indices(windows, window_size)
            sums = zeros(columns, rows, lanes)
            for step in range(window_size):
                sums += spread(batch.values + step, rows, lanes) * load(columns, step * weights.k_stride, lanes)
            dst_offsets = gather_offsets(windows, batch.output_offsets)
            result = apply_epilogue(sums, epilogue, channel, dst_offsets, channel, lanes, output_count - output)
            store_first(y.start + channel, dst_offsets, result, output_count - output)


@kernel
def _recompute_outputs(
    task: int,
    geometry: TileGeometry,
    masks: OutputMasks,
    weights: MatrixB,
    epilogue: Epilogue,
    batch: _WindowBatch,
    task_count: int,
    lanes: Constexpr[int],
) -> None:
    x, y, kernel_h, kernel_w, group_count = geometry
    input_count = x.image.channels // group_count
    for group in range(group_count):
        window_count = 0
        for tile in range(task, x.tile_count, task_count):  # interleaved, since rejected tiles are often adjacent
            zero_mask = masks.zero[tile * group_count + group]
            direct_mask = masks.direct[tile * group_count + group]
            if not zero_mask | direct_mask:
                continue
            x_origin, x_top, x_left = locate_tile(x, tile)
            y_origin, y_top, y_left = locate_tile(y, tile)
            for bit in range(y.step_h * MASK_STRIDE):
                row, column = divmod(bit, MASK_STRIDE)
                offset = y_origin + (y_top + row) * y.image.strides[0] + (y_left + column) * y.image.strides[1]
                if zero_mask >> bit & 1:
                    _store_zero_sums(geometry, group, offset, epilogue, lanes)
                elif direct_mask >> bit & 1:
                    window = batch.values + window_count * kernel_h * kernel_w * input_count
                    _gather_window(
                        window, geometry, x_origin + group * input_count, x_top + row, x_left + column, lanes
                    )
                    batch.output_offsets[window_count] = offset
                    window_count += 1
                    if window_count == _WINDOW_CAPACITY:
                        _multiply_windows(geometry, group, batch, window_count, weights, epilogue, lanes)
                        window_count = 0
        if window_count:
            _multiply_windows(geometry, group, batch, window_count, weights, epilogue, lanes)


def recompute_outputs(geometry: TileGeometry, masks: OutputMasks, weights: MatrixB, epilogue: Epilogue) -> KernelCall:
    """Overwrite the outputs in `masks`. `weights` is packed as for direct convolution.

    `geometry` covers all tiles. The outputs have been stored once already, so `epilogue.residual` must not alias them.
    """
    x, y = geometry.x, geometry.y
    dtype = y.image.start.dtype
    window_size = geometry.kernel_h * geometry.kernel_w * x.image.channels // geometry.group_count
    batch = _WindowBatch(
        allocate_per_worker(_WINDOW_CAPACITY * window_size, dtype), allocate_per_worker(_WINDOW_CAPACITY, np.int64)
    )
    # One task per thread at most, because each task with a rejected output reads all the weights.
    task_count = min(get_thread_count(), partition_work(y.tile_count, y.step_h * y.step_w * y.image.channels)[0])
    return _recompute_outputs(
        task_count, geometry, masks, weights, epilogue, batch, task_count, get_register_lanes(dtype)
    )


@inline
def _is_tap_accurate(geometry: TileGeometry, scales: GradientScales, group: int, tap: int) -> bool:
    """Whether the error of the Winograd sums is in proportion to the terms of this tap."""
    error_scale = 0.0
    term_scale = 0.0
    for index in range(group, geometry.x.tile_count * geometry.group_count, geometry.group_count):
        if not scales.is_excluded[index]:
            error_scale += scales.error_scale[index]
            term_scale += scales.term_scales[index * geometry.kernel_h * geometry.kernel_w + tap]
    return error_scale / MAX_RANGE <= term_scale


@inline
def _append_pairs(pairs: _PixelPairs, pair_count: int, geometry: TileGeometry, tile: int, tap: int) -> int:
    """Append the pairs of `tile` that lie inside both images, and return the new `pair_count`."""
    x, dy = geometry.x.image, geometry.y.image
    x_origin, x_top, x_left = locate_tile(geometry.x, tile)
    dy_origin, dy_top, dy_left = locate_tile(geometry.y, tile)
    x_top += tap // geometry.kernel_w
    x_left += tap % geometry.kernel_w
    end_row = min(geometry.y.step_h, dy.sizes[0] - dy_top, x.sizes[0] - x_top)
    end_column = min(geometry.y.step_w, dy.sizes[1] - dy_left, x.sizes[1] - x_left)
    for row in range(max(0, -x_top), end_row):
        x_row = x_origin + (x_top + row) * x.strides[0]
        dy_row = dy_origin + (dy_top + row) * dy.strides[0]
        for column in range(max(0, -x_left), end_column):
            pairs.x_offsets[pair_count] = x_row + (x_left + column) * x.strides[1]
            pairs.dy_offsets[pair_count] = dy_row + (dy_left + column) * dy.strides[1]
            pair_count += 1
    return pair_count


@inline
def _accumulate_pairs(
    gradient: Pointer, geometry: TileGeometry, group: int, pairs: _PixelPairs, pair_count: int, lanes: int
) -> None:
    """Add the outer product of each pair to `gradient`, an (outputs, inputs) matrix."""
    input_count = geometry.x.image.channels // geometry.group_count
    output_count = geometry.y.image.channels // geometry.group_count
    x = geometry.x.image.start + group * input_count
    dy = geometry.y.image.start + group * output_count
    for channel in range(0, input_count, lanes):
        count = input_count - channel
        for first_output in range(0, output_count, _GEMM_ROWS):
            outputs = get_index_range(first_output, output_count - 1, _GEMM_ROWS)
            sums = zeros(gradient, outputs, lanes)
            for pair in range(pair_count):
                x_values = load_first(x + channel, pairs.x_offsets[pair], lanes, count)
                sums += spread(dy + pairs.dy_offsets[pair], outputs, lanes) * x_values
            rows = scale_indices(outputs, input_count)
            store_first(gradient + channel, rows, sums + load_first(gradient + channel, rows, lanes, count), count)


@kernel
def _complete_weight_gradient(
    task: int,
    geometry: TileGeometry,
    scales: GradientScales,
    by_tap: Pointer,
    pairs: _PixelPairs,
    lanes: Constexpr[int],
) -> None:
    x, dy, _, _, group_count = geometry
    tap, group = divmod(task, group_count)
    weight_count = (x.image.channels // group_count) * (dy.image.channels // group_count)
    gradient = by_tap + task * weight_count
    is_accurate = _is_tap_accurate(geometry, scales, group, tap)
    if not is_accurate:
        for index in range(weight_count):
            gradient[index] = 0
    pair_count = 0
    for tile in range(x.tile_count):
        if not is_accurate or scales.is_excluded[tile * group_count + group]:
            pair_count = _append_pairs(pairs, pair_count, geometry, tile, tap)
        is_full = pair_count + dy.step_h * dy.step_w > _PAIR_CAPACITY
        if is_full or (pair_count and tile == x.tile_count - 1):
            _accumulate_pairs(gradient, geometry, group, pairs, pair_count, lanes)
            pair_count = 0


def complete_weight_gradient(geometry: TileGeometry, scales: GradientScales, by_tap: Pointer) -> KernelCall:
    """Add the excluded tiles to `by_tap`, and recompute each tap whose terms are too small for the rounding error.

    `geometry` covers all tiles. `by_tap` holds the Winograd sums, with shape (taps, groups, outputs, inputs).
    """
    pairs = _PixelPairs(allocate_per_worker(_PAIR_CAPACITY, np.int64), allocate_per_worker(_PAIR_CAPACITY, np.int64))
    task_count = geometry.kernel_h * geometry.kernel_w * geometry.group_count
    return _complete_weight_gradient(task_count, geometry, scales, by_tap, pairs, get_register_lanes(by_tap.dtype))
