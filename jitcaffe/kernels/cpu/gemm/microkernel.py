"""The GEMM micro-kernel: accumulate one register tile of C from rows of A and a panel of B, and store it.

Step `i` of a k loop also prefetches the cache line at `prefetch_at + i * prefetch_stride`.
"""

from jitcaffe.kernels.cpu.epilogue import apply_epilogue
from jitcaffe.kernels.cpu.runtime.tiles import gather_offsets, get_index_range
from jitcaffe.kernels.cpu.runtime.vector import Offsets, load, prefetch, spread, store_first, zeros
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector
from jitcaffe.kernels.runtime.memory import Pointer


@inline
def load_tile_offsets(row_offsets: Pointer, row: int, row_count: int, tile_rows: int) -> Offsets:
    """The `tile_rows` entries of `row_offsets` from `row` on. Rows past `row_count` repeat the last entry."""
    if row + tile_rows <= row_count:
        return gather_offsets(get_index_range(0, tile_rows, tile_rows), row_offsets + row)
    return gather_offsets(get_index_range(row, row_count - 1, tile_rows), row_offsets)


@inline
def add_outer_product(sums: Vector, a_column: Pointer, a_rows: Offsets, b_row: Pointer, lanes: int) -> Vector:
    """One rank-1 update of the tile."""
    return sums + spread(a_column, a_rows, lanes) * load(b_row, 0, lanes)


@inline
def accumulate_dense(
    a: Pointer,
    a_rows: Offsets,
    k_offsets: Pointer,
    k_count: int,
    panel: Pointer,
    prefetch_at: Pointer,
    prefetch_stride: int,
    lanes: int,
) -> Vector:
    """The sum of the rank-1 updates for every k below `k_count`."""
    sums = zeros(panel, a_rows, lanes)
    for k in range(k_count):
        a_column = a + k_offsets[k]
        prefetch(prefetch_at + k * prefetch_stride, 0)
        sums = add_outer_product(sums, a_column, a_rows, panel + k * lanes, lanes)
    return sums


@inline
def store_tile(
    sums: Vector, c: Pointer, c_rows: Offsets, epilogue: Epilogue, offset: int, channel: int, lanes: int, count: int
) -> None:
    """Apply `epilogue`, and store the first `count` columns of each row at `c + offset`."""
    store_first(c + offset, c_rows, apply_epilogue(sums, epilogue, offset, c_rows, channel, lanes, count), count)
