"""The arithmetic for one bin of a region of interest. It follows the rule in `scalars.py`."""

from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.regions import BinAxis
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.scalars import cast_like
from jitcaffe.kernels.runtime.memory import Pointer


@inline
def get_edges(axis: BinAxis, region: int, bin_index: int) -> tuple[int, int]:
    index = 2 * (region * axis.bin_count + bin_index)
    return axis.edges[index], axis.edges[index + 1]


@inline
def compute_reciprocal_area(data: Pointer, rows: tuple[int, int], columns: tuple[int, int]) -> float:
    """The weight of each pixel in the mean of the bin with these edges. `data` only gives the dtype."""
    area = (rows[1] - rows[0]) * (columns[1] - columns[0])
    return cast_like(data, 1) / cast_like(data, max(area, 1))


@inline
def compute_bin_mean(x: ImageView, image: int, channel: int, rows: tuple[int, int], columns: tuple[int, int]) -> float:
    """`x` is in Caffe's order. An empty bin gives 0."""
    plane_offset = image * x.batch_stride + channel * x.channel_stride
    total = cast_like(x.start, 0)
    for row in range(rows[0], rows[1]):
        for column in range(columns[0], columns[1]):
            total += x.start[plane_offset + row * x.sizes[1] + column]
    return total * compute_reciprocal_area(x.start, rows, columns)
