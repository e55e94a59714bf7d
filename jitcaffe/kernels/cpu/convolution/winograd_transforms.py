"""The Winograd transforms: `matrix_h @ tile @ matrix_w.T` for each channel of each tile."""

from typing import NamedTuple

from jitcaffe.kernels.cpu.epilogue import apply_epilogue
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.tiles import (
    Matrix,
    get_index_range,
    keep_rows,
    multiply_constant_matrix,
    reverse_indices,
    reverse_rows,
    scale_indices,
)
from jitcaffe.kernels.cpu.runtime.vector import load, load_first, store, store_first, zeros
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide

_CHANNEL_BLOCK = 64  # a half-transformed tile of so many channels stays in L1


class ImageTiles(NamedTuple):
    """A range of tiles of a 2-D channels-last image, indexed in (batch, row, column) order."""

    image: ImageView
    grid_h: int
    grid_w: int
    step_h: int
    step_w: int
    top: int  # of the first tile; negative where it starts in the padding
    left: int
    first_tile: Pointer  # an index, passed by pointer so that a pipeline can advance it
    tile_count: int


class TransformedTiles(NamedTuple):
    """Channel c of point p of tile i is `start[p * point_stride + i * tile_stride + c]`.

    The channels are padded to full vectors.
    """

    start: Pointer
    point_stride: int
    tile_stride: int


@inline
def locate_tile(tiles: ImageTiles, tile: int) -> tuple[int, int, int]:
    """The offset of the batch item that holds `tile`, and the tile's top row and left column in it."""
    grid_row, column = divmod(tile, tiles.grid_w)
    batch_index, row = divmod(grid_row, tiles.grid_h)
    top = tiles.top + row * tiles.step_h
    left = tiles.left + column * tiles.step_w
    return batch_index * tiles.image.batch_stride, top, left


@inline
def _locate_item(tiles: ImageTiles, item: int) -> tuple[int, int, int, int, int, int]:
    """A work item's tile, first channel and number of channels, its offset in the image, and its corner."""
    tile, channel_block = divmod(item, -(-tiles.image.channels // _CHANNEL_BLOCK))
    origin, top, left = locate_tile(tiles, tiles.first_tile[0] + tile)
    channel = channel_block * _CHANNEL_BLOCK
    channels = min(_CHANNEL_BLOCK, tiles.image.channels - channel)
    return tile, channel, channels, origin + channel, top, left


@kernel
def _transform_tiles(
    task: int,
    tiles: ImageTiles,
    transformed: TransformedTiles,
    intermediate: Pointer,
    item_count: int,
    items_per_task: int,
    matrix_h: Constexpr[Matrix],
    matrix_w: Constexpr[Matrix],
    height: Constexpr[int],
    width: Constexpr[int],
    point_rows: Constexpr[int],
    point_columns: Constexpr[int],
    lanes: Constexpr[int],
) -> None:
    image = tiles.image
    column_offsets = scale_indices(get_index_range(0, point_rows, point_rows), width * _CHANNEL_BLOCK)
    row_offsets = scale_indices(get_index_range(0, width, width), _CHANNEL_BLOCK)
    dst_offsets = scale_indices(get_index_range(0, point_columns, point_columns), transformed.point_stride)
    for item in range(task * items_per_task, min((task + 1) * items_per_task, item_count)):
        tile, channel, channels, origin, top, left = _locate_item(tiles, item)
        rows = scale_indices(get_index_range(top, image.sizes[0] - 1, height), image.strides[0])
        is_inside = top >= 0 and top + height <= image.sizes[0]
        for j in range(width):
            x, y = image.start + (origin + (left + j) * image.strides[1]), intermediate + j * _CHANNEL_BLOCK
            if not 0 <= left + j < image.sizes[1]:
                for c in range(0, channels, lanes):
                    store(y + c, column_offsets, zeros(y, column_offsets, lanes))
                continue
            for c in range(0, channels, lanes):
                column = load_first(x + c, rows, lanes, channels - c)
                if not is_inside:
                    column = keep_rows(column, -top, image.sizes[0] - top)
                store(y + c, column_offsets, multiply_constant_matrix(matrix_h, column))
        for i in range(point_rows):
            x = intermediate + i * width * _CHANNEL_BLOCK
            y = transformed.start + (
                i * point_columns * transformed.point_stride + tile * transformed.tile_stride + channel
            )
            for c in range(0, channels, lanes):
                store(y + c, dst_offsets, multiply_constant_matrix(matrix_w, load(x + c, row_offsets, lanes)))


@kernel
def _inverse_transform_tiles(
    task: int,
    tiles: ImageTiles,
    transformed: TransformedTiles,
    intermediate: Pointer,
    item_count: int,
    items_per_task: int,
    matrix_h: Constexpr[Matrix],
    matrix_w: Constexpr[Matrix],
    height: Constexpr[int],
    width: Constexpr[int],
    point_rows: Constexpr[int],
    point_columns: Constexpr[int],
    lanes: Constexpr[int],
    epilogue: Epilogue,
) -> None:
    image = tiles.image
    src_offsets = scale_indices(get_index_range(0, point_columns, point_columns), transformed.point_stride)
    row_offsets = scale_indices(get_index_range(0, width, width), _CHANNEL_BLOCK)
    column_offsets = scale_indices(get_index_range(0, point_rows, point_rows), width * _CHANNEL_BLOCK)
    for item in range(task * items_per_task, min((task + 1) * items_per_task, item_count)):
        tile, channel, channels, origin, top, left = _locate_item(tiles, item)
        for i in range(point_rows):
            x = transformed.start + (
                i * point_columns * transformed.point_stride + tile * transformed.tile_stride + channel
            )
            y = intermediate + i * width * _CHANNEL_BLOCK
            for c in range(0, channels, lanes):
                store(y + c, row_offsets, multiply_constant_matrix(matrix_w, load(x + c, src_offsets, lanes)))
        # Rows below the image are clamped to its last row. The reverse order stores the valid row last.
        rows = reverse_indices(scale_indices(get_index_range(top, image.sizes[0] - 1, height), image.strides[0]))
        for j in range(min(width, image.sizes[1] - left)):
            x, offset = intermediate + j * _CHANNEL_BLOCK, origin + (left + j) * image.strides[1]
            for c in range(0, channels, lanes):
                column = reverse_rows(multiply_constant_matrix(matrix_h, load(x + c, column_offsets, lanes)))
                column = apply_epilogue(column, epilogue, offset + c, rows, channel + c, lanes, channels - c)
                store_first(image.start + (offset + c), rows, column, channels - c)


def _build_arguments(
    tiles: ImageTiles, transformed: TransformedTiles, shape: tuple[int, int], is_shared: bool
) -> tuple[object, ...]:
    item_count = tiles.tile_count * ceil_divide(tiles.image.channels, _CHANNEL_BLOCK)
    item_size = 2 * shape[0] * shape[1] * min(tiles.image.channels, _CHANNEL_BLOCK)
    task_count, items_per_task = partition_work(item_count, item_size) if is_shared else (1, item_count)
    intermediate = allocate_per_worker(shape[0] * shape[1] * _CHANNEL_BLOCK, transformed.start.dtype)
    return task_count, tiles, transformed, intermediate, item_count, items_per_task


def transform_tiles(
    tiles: ImageTiles, transformed: TransformedTiles, matrix_h: Matrix, matrix_w: Matrix, is_shared: bool = True
) -> KernelCall:
    """Pixels outside the image are read as zero. Threads share the work if `is_shared`."""
    shape, lanes = (len(matrix_h), len(matrix_w)), get_register_lanes(transformed.start.dtype)
    return _transform_tiles(
        *_build_arguments(tiles, transformed, shape, is_shared),
        matrix_h,
        matrix_w,
        len(matrix_h[0]),
        len(matrix_w[0]),
        *shape,
        lanes,
    )


def inverse_transform_tiles(
    tiles: ImageTiles,
    transformed: TransformedTiles,
    matrix_h: Matrix,
    matrix_w: Matrix,
    epilogue: Epilogue,
    is_shared: bool = True,
) -> KernelCall:
    """Apply `epilogue` and store the tiles, except for pixels outside the image."""
    shape, lanes = (len(matrix_h[0]), len(matrix_w[0])), get_register_lanes(transformed.start.dtype)
    arguments = _build_arguments(tiles, transformed, shape, is_shared)
    return _inverse_transform_tiles(
        *arguments, matrix_h, matrix_w, len(matrix_h), len(matrix_w), *shape, lanes, epilogue
    )
