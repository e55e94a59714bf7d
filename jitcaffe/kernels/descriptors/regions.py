"""The bins of regions of interest."""

from typing import NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer


class BinAxis(NamedTuple):
    """`edges` is (regions, bin_count, 2): each bin's start and exclusive end, within the map and non-decreasing."""

    edges: Pointer
    bin_count: int


class Bins(NamedTuple):
    """A grid of bins for each region. `images` holds each region's index into the batch."""

    images: Pointer
    region_count: int
    rows: BinAxis
    columns: BinAxis
