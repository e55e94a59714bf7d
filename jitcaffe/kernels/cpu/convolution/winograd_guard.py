"""Finding the results that Winograd's algorithm cannot compute accurately. `winograd_fallback` recomputes them.

The transforms mix all pixels of a tile, so every result's rounding error is proportional to the tile's peak: the
largest magnitude among its pixels. A pixel's magnitude is the largest absolute value among one group's channels.
"""

from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.convolution.winograd_transforms import ImageTiles, TransformedTiles, locate_tile
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.tiles import (
    get_index_range,
    keep_rows,
    max_magnitude,
    pack_mask,
    reduce_row_magnitudes,
    scale_indices,
)
from jitcaffe.kernels.cpu.runtime.vector import (
    at_least,
    get_lane_indices,
    greatest,
    load,
    load_first,
    store,
    store_first,
    total,
    where,
    zeros,
)
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch

MAX_RANGE = 16  # the largest accepted ratio of a tile's peak to the magnitudes that a result depends on
MASK_STRIDE = 8  # output (row, column) of a tile is bit `row * MASK_STRIDE + column` of a mask

_OVERFLOW_MARGIN = 2.0**-24  # the transforms may overflow above this fraction of the largest finite number
# A peak is an outlier if at most this fraction of the non-zero pixels are within `MAX_RANGE` of it. In dy the fraction
# is below a quarter, since batch normalization before a stride of 2 routinely leaves three pixels in four near zero.
_X_OUTLIER_FRACTION = 1 / 2
_DY_OUTLIER_FRACTION = 1 / 8
_DY_HALO = 1  # pixels around a dy tile that count too, as the smallest tile has only 2 x 2
_MAX_OUTPUT_ROWS = 7  # of a tile
_TILE_LANES = 16  # covers the columns of the widest tile
_STRIP_TILES = 16  # horizontally adjacent tiles are measured together, because they overlap
_STRIP_ROWS = 2 * _MAX_OUTPUT_ROWS
_STRIP_STRIDE = _STRIP_TILES * MASK_STRIDE + 2 * _TILE_LANES


class TileGeometry(NamedTuple):
    """The tiles of a convolution's input and output, which have the same indices."""

    x: ImageTiles
    y: ImageTiles
    kernel_h: int
    kernel_w: int
    group_count: int


class OutputMasks(NamedTuple):
    """Bit masks of the outputs to replace, at index `tile * group_count + group`."""

    zero: Pointer  # the window is all zeros, but the tile is not
    direct: Pointer  # the window is too small for the tile's peak, or the peak is out of range

    @classmethod
    def allocate(cls, count: int) -> "OutputMasks":
        return cls(allocate_scratch(count, np.int64), allocate_scratch(count, np.int64))


class GradientScales(NamedTuple):
    """What each tile adds to the weight gradient, at index `tile * group_count + group`."""

    is_excluded: Pointer  # from the Winograd sums; the two scales are then undefined
    error_scale: Pointer  # the product of the peaks of x and dy
    term_scales: Pointer  # for each tap, the sum of the products of the pixel magnitudes that the tap multiplies

    @classmethod
    def allocate(cls, count: int, tap_count: int, dtype: np.dtype) -> "GradientScales":
        return cls(
            allocate_scratch(count, np.int64),
            allocate_scratch(count, dtype),
            allocate_scratch(count * tap_count, dtype),
        )


@inline
def _measure_strip(
    magnitudes: Pointer,
    tiles: ImageTiles,
    tile: int,
    tile_count: int,
    overlap: tuple[int, int],
    halo: int,
    first_channel: int,
    channel_count: int,
    limit: float,
    pixel_lanes: int,
    lanes: int,
) -> None:
    """Write the pixel magnitudes of `tile_count` tiles of one row, from `tile` on, with zeros around them.

    A tile exceeds its step by `overlap` rows and columns, and `halo` more pixels are measured on each side.
    NaN and magnitudes above `limit` are stored as `2 * limit`, so all stored values are finite.
    """
    image = tiles.image
    origin, top, left = locate_tile(tiles, tile)
    top -= halo
    left -= halo
    height = tiles.step_h + overlap[0] + 2 * halo
    width = tile_count * tiles.step_w + overlap[1] + 2 * halo
    for row in range(height + _MAX_OUTPUT_ROWS - tiles.step_h):
        for column in range(0, width + _TILE_LANES, _TILE_LANES):
            store(magnitudes, row * _STRIP_STRIDE + column, zeros(magnitudes, 0, _TILE_LANES))
    end_column = min(width, image.sizes[1] - left)
    for column in range(max(0, -left), end_column, pixel_lanes):
        pixels = scale_indices(get_index_range(left + column, left + end_column - 1, pixel_lanes), image.strides[1])
        for row in range(max(0, -top), min(height, image.sizes[0] - top)):
            source = image.start + (origin + (top + row) * image.strides[0] + first_channel)
            maxima = zeros(source, pixels, lanes)
            for channel in range(0, channel_count, lanes):
                maxima = max_magnitude(maxima, load_first(source + channel, pixels, lanes, channel_count - channel))
            result = reduce_row_magnitudes(maxima)
            result = where(result <= limit, result, 2 * limit)
            store(magnitudes, row * _STRIP_STRIDE + column, _keep_columns(result, end_column - column))


@inline
def _keep_columns(values: Vector, count: int) -> Vector:
    return where(get_lane_indices(values) < count, values, 0)


@inline
def _load_output_magnitudes(magnitudes: Pointer) -> Vector:
    """A magnitude for each output of the largest tile, in the order of a mask's bits."""
    return load(
        magnitudes, scale_indices(get_index_range(0, _MAX_OUTPUT_ROWS, _MAX_OUTPUT_ROWS), _STRIP_STRIDE), MASK_STRIDE
    )


@inline
def _find_peak(magnitudes: Pointer, height: int, width: int) -> float:
    maxima = zeros(magnitudes, 0, _TILE_LANES)
    for row in range(height):
        maxima = at_least(load(magnitudes, row * _STRIP_STRIDE, _TILE_LANES), maxima)
    return greatest(_keep_columns(maxima, width))


@inline
def _has_outlier(magnitudes: Pointer, height: int, width: int, peak: float, fraction: float) -> bool:
    """Whether at most `fraction` of the non-zero pixels are within a factor of `MAX_RANGE` of `peak`."""
    balance = zeros(magnitudes, 0, _TILE_LANES)
    for row in range(height):
        values = load(magnitudes, row * _STRIP_STRIDE, _TILE_LANES)
        balance += where(values > 0, where(values < peak / MAX_RANGE, fraction, fraction - 1), 0)
    return total(_keep_columns(balance, width)) >= 0


@inline
def _count_strip_tiles(tiles: ImageTiles, tile: int, end_tile: int) -> int:
    return min(_STRIP_TILES, end_tile - tile, tiles.grid_w - tile % tiles.grid_w)


@inline
def _mask_valid_outputs(y: ImageTiles, top: int, left: int) -> int:
    """The mask of the outputs that lie inside the image, for the tile with this corner."""
    row_mask = (1 << min(y.step_w, y.image.sizes[1] - left)) - 1
    mask = 0
    for row in range(min(y.step_h, y.image.sizes[0] - top)):
        mask |= row_mask << (row * MASK_STRIDE)
    return mask


@inline
def _classify_outputs(magnitudes: Pointer, geometry: TileGeometry, limit: float) -> tuple[int, int]:
    """The `zero` and `direct` masks of one tile, including outputs beyond the image."""
    x = geometry.x
    peak = _find_peak(magnitudes, x.step_h + geometry.kernel_h - 1, x.step_w + geometry.kernel_w - 1)
    if peak == 0:
        return 0, 0
    windows = _load_output_magnitudes(magnitudes)
    for row in range(geometry.kernel_h):
        for column in range(geometry.kernel_w):
            windows = at_least(_load_output_magnitudes(magnitudes + (row * _STRIP_STRIDE + column)), windows)
    zero = pack_mask(windows == 0)
    if peak > limit:
        return zero, ~zero
    return zero, pack_mask(windows < peak / MAX_RANGE) & ~zero


@kernel
def _inspect_windows(
    task: int,
    geometry: TileGeometry,
    masks: OutputMasks,
    magnitudes: Pointer,
    tiles_per_task: int,
    limit: float,
    pixel_lanes: Constexpr[int],
    lanes: Constexpr[int],
) -> None:
    x, y, kernel_h, kernel_w, group_count = geometry
    overlap = (kernel_h - 1, kernel_w - 1)
    channels = x.image.channels // group_count
    tile = x.first_tile[0] + task * tiles_per_task
    end_tile = min(tile + tiles_per_task, x.first_tile[0] + x.tile_count)
    while tile < end_tile:
        count = _count_strip_tiles(x, tile, end_tile)
        _, top, left = locate_tile(y, tile)
        for group in range(group_count):
            first = group * channels
            _measure_strip(magnitudes, x, tile, count, overlap, 0, first, channels, limit, pixel_lanes, lanes)
            for index in range(count):
                column = index * x.step_w
                zero, direct = _classify_outputs(magnitudes + column, geometry, limit)
                valid = _mask_valid_outputs(y, top, left + column) if zero | direct else 0
                masks.zero[(tile + index) * group_count + group] = zero & valid
                masks.direct[(tile + index) * group_count + group] = direct & valid
        tile += count


@inline
def _record_scales(
    x: Pointer, dy_with_halo: Pointer, geometry: TileGeometry, scales: GradientScales, index: int, limit: float
) -> bool:
    """Record a tile's scales from its pixel magnitudes. Return whether Winograd is accurate for it."""
    dy = dy_with_halo + _DY_HALO * (_STRIP_STRIDE + 1)
    dy_h, dy_w = geometry.y.step_h, geometry.y.step_w
    x_h, x_w = dy_h + geometry.kernel_h - 1, dy_w + geometry.kernel_w - 1
    x_peak = _find_peak(x, x_h, x_w)
    dy_peak = _find_peak(dy, dy_h, dy_w)
    error_scale = x_peak * dy_peak
    if max(x_peak, dy_peak, error_scale) > limit:
        return False
    # An outlier may meet zeros in some channels of the other operand, which pixel magnitudes do not show.
    if error_scale > 0:
        if _has_outlier(x, x_h, x_w, x_peak, _X_OUTLIER_FRACTION):
            return False
        if _has_outlier(dy_with_halo, dy_h + 2 * _DY_HALO, dy_w + 2 * _DY_HALO, dy_peak, _DY_OUTLIER_FRACTION):
            return False
    scales.error_scale[index] = error_scale
    term_scales = scales.term_scales + index * geometry.kernel_h * geometry.kernel_w
    dy_tile = keep_rows(_keep_columns(_load_output_magnitudes(dy), dy_w), 0, dy_h)
    max_term_scale = 0.0
    for row in range(geometry.kernel_h):
        for column in range(geometry.kernel_w):
            term_scale = total(dy_tile * _load_output_magnitudes(x + (row * _STRIP_STRIDE + column)))
            term_scales[row * geometry.kernel_w + column] = term_scale
            max_term_scale = max(max_term_scale, term_scale)
    return error_scale <= MAX_RANGE * max_term_scale


@inline
def _clear_transformed_tile(
    transformed: TransformedTiles, point_count: int, tile: int, first: int, channel_count: int, lanes: int
) -> None:
    for point in range(point_count):
        start = transformed.start + (point * transformed.point_stride + tile * transformed.tile_stride + first)
        for channel in range(0, channel_count, lanes):
            store_first(start, channel, zeros(start, 0, lanes), channel_count - channel)


@kernel
def _inspect_gradient_tiles(
    task: int,
    geometry: TileGeometry,
    scales: GradientScales,
    x_transformed: TransformedTiles,
    dy_transformed: TransformedTiles,
    x_magnitudes: Pointer,
    dy_magnitudes: Pointer,
    tiles_per_task: int,
    limit: float,
    pixel_lanes: Constexpr[int],
    lanes: Constexpr[int],
) -> None:
    x, dy, kernel_h, kernel_w, group_count = geometry
    overlap = (kernel_h - 1, kernel_w - 1)
    inputs = x.image.channels // group_count
    outputs = dy.image.channels // group_count
    point_count = (x.step_h + kernel_h - 1) * (x.step_w + kernel_w - 1)
    tile = x.first_tile[0] + task * tiles_per_task
    end_tile = min(tile + tiles_per_task, x.first_tile[0] + x.tile_count)
    while tile < end_tile:
        count = _count_strip_tiles(x, tile, end_tile)
        for group in range(group_count):
            first_input, first_output = group * inputs, group * outputs
            _measure_strip(x_magnitudes, x, tile, count, overlap, 0, first_input, inputs, limit, pixel_lanes, lanes)
            _measure_strip(
                dy_magnitudes, dy, tile, count, (0, 0), _DY_HALO, first_output, outputs, limit, pixel_lanes, lanes
            )
            for offset in range(count):
                column = offset * x.step_w
                index = (tile + offset) * group_count + group
                is_accurate = _record_scales(
                    x_magnitudes + column, dy_magnitudes + column, geometry, scales, index, limit
                )
                scales.is_excluded[index] = not is_accurate
                if not is_accurate:
                    _clear_transformed_tile(
                        x_transformed, point_count, tile + offset - x.first_tile[0], first_input, inputs, lanes
                    )
                    _clear_transformed_tile(
                        dy_transformed, point_count, tile + offset - x.first_tile[0], first_output, outputs, lanes
                    )
        tile += count


def _allocate_strip(dtype: np.dtype) -> Pointer:
    return allocate_per_worker(_STRIP_ROWS * _STRIP_STRIDE, dtype)


def _get_type_parameters(dtype: np.dtype) -> tuple[float, int, int]:
    """The kernels' `limit`, `pixel_lanes` and `lanes`."""
    lanes = get_register_lanes(dtype)
    return float(np.finfo(dtype).max) * _OVERFLOW_MARGIN, min(lanes, 8), lanes


def _partition_tiles(tiles: ImageTiles, channel_count: int) -> tuple[int, int]:
    return partition_work(tiles.tile_count, tiles.step_h * tiles.step_w * channel_count)


def inspect_windows(geometry: TileGeometry, masks: OutputMasks, is_shared: bool) -> KernelCall:
    """Fill `masks` for the tiles of `geometry`. Threads share the work if `is_shared`."""
    x = geometry.x
    dtype = x.image.start.dtype
    task_count, tiles_per_task = _partition_tiles(x, x.image.channels) if is_shared else (1, x.tile_count)
    strip = _allocate_strip(dtype)
    return _inspect_windows(task_count, geometry, masks, strip, tiles_per_task, *_get_type_parameters(dtype))


def inspect_gradient_tiles(
    geometry: TileGeometry, scales: GradientScales, x_transformed: TransformedTiles, dy_transformed: TransformedTiles
) -> KernelCall:
    """Fill `scales` for the tiles of `geometry`, and zero the transformed points of the excluded ones."""
    x, dy = geometry.x, geometry.y
    dtype = x.image.start.dtype
    task_count, tiles_per_task = _partition_tiles(x, x.image.channels + dy.image.channels)
    strips = _allocate_strip(dtype), _allocate_strip(dtype)
    return _inspect_gradient_tiles(
        task_count,
        geometry,
        scales,
        x_transformed,
        dy_transformed,
        *strips,
        tiles_per_task,
        *_get_type_parameters(dtype),
    )
