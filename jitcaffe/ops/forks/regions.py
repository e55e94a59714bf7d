"""Pooling over regions of interest. Each row of `regions` is (image index, left, top, right, bottom).

The attribute `bins` is the bin count per axis, and `scale` maps region coordinates to feature map coordinates.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.errors import DataError
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.layout import get_channels_last_layout
from jitcaffe.kernels.descriptors.regions import BinAxis, Bins
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.ops.base import LoweringContext, Op

# (first coordinates, last coordinates, scale, bin count) -> (bin starts, bin ends). These functions use float32, as the
# forks do, because a rounding error can move an edge by a whole pixel.
BinEdgeFunction = Callable[[np.ndarray, np.ndarray, float, int], tuple[np.ndarray, np.ndarray]]
_MAX_COORDINATE = 1e9


def _round_half_away_from_zero(x: np.ndarray) -> np.ndarray:
    """Round as C's `round` does."""
    return np.trunc(x + np.copysign(0.5, x, dtype=np.float64)).astype(np.float32)


def _compute_roi_edges(first: np.ndarray, last: np.ndarray, scale: float, bins: int) -> tuple[np.ndarray, np.ndarray]:
    first = _round_half_away_from_zero(first * scale)
    last = _round_half_away_from_zero(last * scale)
    boundaries = np.arange(bins + 1, dtype=np.float32) * (np.maximum(last - first + 1, 1) / bins)
    return first + np.floor(boundaries[:, :-1]), first + np.ceil(boundaries[:, 1:])


def _compute_psroi_edges(first: np.ndarray, last: np.ndarray, scale: float, bins: int) -> tuple[np.ndarray, np.ndarray]:
    start = _round_half_away_from_zero(first) * scale
    end = (_round_half_away_from_zero(last) + 1) * scale
    boundaries = np.arange(bins + 1, dtype=np.float32) * (np.maximum(end - start, 0.1) / bins) + start
    return np.floor(boundaries[:, :-1]), np.ceil(boundaries[:, 1:])


def _compute_bins(
    regions: np.ndarray, shape: Shape, bins: tuple[int, int], scale: float, compute_edges: BinEdgeFunction
) -> list[np.ndarray]:
    """The regions' image indices, then their row edges and their column edges, each (regions, bins, 2)."""
    regions = regions.reshape(-1, 5).astype(np.float32)
    has_valid_image = (regions[:, 0] >= 0) & (regions[:, 0] < shape[0])
    is_valid = has_valid_image & (abs(regions) < _MAX_COORDINATE / max(scale, 1)).all(1)
    if not is_valid.all():
        index = is_valid.argmin()
        expected = f"the index of one of the {shape[0]} images, and four coordinates of a sensible size"
        raise DataError(f"region {index} is {regions[index].tolist()}, but must be {expected}")
    row_edges = np.dstack(compute_edges(regions[:, 2:3], regions[:, 4:5], scale, bins[0])).clip(0, shape[2])
    column_edges = np.dstack(compute_edges(regions[:, 1:2], regions[:, 3:4], scale, bins[1])).clip(0, shape[3])
    return [values.astype(np.int64) for values in (regions[:, 0], row_edges, column_edges)]


def _create_bins(context: LoweringContext, compute_edges: BinEdgeFunction) -> tuple[Bins, Step]:
    """The bins, and the host step that checks the regions and computes the edges for either device."""
    bins = context.attributes["bins"]
    scale = context.attributes["scale"]
    shape = context.shapes["x"]
    region_count = context.shapes["y"][0]
    table_size = region_count * (1 + 2 * sum(bins))

    def write_table(table: Pointer, regions: Pointer) -> None:
        parts = _compute_bins(regions[: 5 * region_count], shape, bins, scale, compute_edges)
        table[:table_size] = np.concatenate(parts, axis=None)

    table = allocate_scratch(table_size, np.int64)
    rows = BinAxis(table + region_count, bins[0])
    columns = BinAxis(rows.edges + 2 * region_count * bins[0], bins[1])
    return Bins(table, region_count, rows, columns), PythonStep(write_table, (table, context.input("regions")))


def _iterate_bins(
    x: np.ndarray, regions: np.ndarray, bins: tuple[int, int], scale: float, compute_edges: BinEdgeFunction
) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """The region, row, column and pixels of each bin that is not empty."""
    images, row_edges, column_edges = _compute_bins(regions, x.shape, bins, scale, compute_edges)
    for region, row, column in np.ndindex(len(images), *bins):
        pixels = x[images[region], :, slice(*row_edges[region, row]), slice(*column_edges[region, column])]
        if pixels.size:
            yield region, row, column, pixels


# The maximum of each bin. `choices` holds its index within the feature map.
region_pool = Op("region_pool", "x regions", "y choices")


@region_pool.register_reference
def _region_pool_reference(x: np.ndarray, regions: np.ndarray, bins: tuple[int, int], scale: float) -> np.ndarray:
    y = np.zeros((len(regions), x.shape[1], *bins))
    for region, row, column, pixels in _iterate_bins(x, regions, bins, scale, _compute_roi_edges):
        y[region, :, row, column] = pixels.max((1, 2))
    return y


@region_pool.register_forward()
def _region_pool_forward(context: LoweringContext) -> list[Step]:
    layout = get_channels_last_layout(context.shapes["y"])
    x = context.get_input_image("x", may_be_strided=False)
    bins, write_bins = _create_bins(context, _compute_roi_edges)
    return [
        write_bins,
        *context.backend.roi_pool_forward(
            x, bins, context.output("y", layout), context.get_optional_output("choices", layout)
        ),
    ]


@region_pool.register_backward("dy regions choices", "dx")
def _region_pool_backward(context: LoweringContext) -> list[Step]:
    layout = get_channels_last_layout(context.shapes["y"])
    dy, choices = context.input("dy", layout), context.input("choices", layout)
    bins, write_bins = _create_bins(context, _compute_roi_edges)
    return [
        write_bins,
        *context.backend.roi_pool_backward(context.get_output_image("dx", may_be_strided=False), bins, dy, choices),
    ]


# The mean of each bin, over that bin's channels: the channels of `x` are ordered (output, bin row, bin column).
position_sensitive_pool = Op("position_sensitive_pool", "x regions")


@position_sensitive_pool.register_reference
def _psroi_reference(x: np.ndarray, regions: np.ndarray, bins: tuple[int, int], scale: float) -> np.ndarray:
    y = np.zeros((len(regions), x.shape[1] // (bins[0] * bins[1]), *bins))
    for region, row, column, pixels in _iterate_bins(x, regions, bins, scale, _compute_psroi_edges):
        y[region, :, row, column] = pixels.mean((1, 2)).reshape(y.shape[1:])[:, row, column]
    return y


@position_sensitive_pool.register_forward()
def _psroi_forward(context: LoweringContext) -> list[Step]:
    x = ImageView.plain(context.input("x"), context.shapes["x"])
    bins, write_bins = _create_bins(context, _compute_psroi_edges)
    return [write_bins, *context.backend.psroi_pool_forward(x, bins, context.output("y"))]


@position_sensitive_pool.register_backward("dy regions", "dx")
def _psroi_backward(context: LoweringContext) -> list[Step]:
    dy = context.input("dy")
    bins, write_bins = _create_bins(context, _compute_psroi_edges)
    return [
        write_bins,
        *context.backend.psroi_pool_backward(ImageView.plain(context.output("dx"), context.shapes["x"]), bins, dy),
    ]
