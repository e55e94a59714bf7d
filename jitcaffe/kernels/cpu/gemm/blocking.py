"""GEMM blocking: the register tile, and the cache blocks that tasks compute."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.gemm.zero_skipping import SCAN_WIDTH
from jitcaffe.kernels.cpu.runtime.machine import (
    PREFETCH_THRESHOLD_BYTES,
    get_cache_size,
    get_instruction_set,
    get_register_lanes,
)
from jitcaffe.kernels.runtime.memory import ceil_divide, round_up

_MIN_MULTIPLY_ADDS_PER_TASK = 60_000


class TileShape(NamedTuple):
    """The accumulator tile: MR and NR in BLIS's terms."""

    rows: int
    lanes: int


class GemmShape(NamedTuple):
    """`batch` multiplications of a (rows, k) matrix by a (k, columns) matrix."""

    rows: int
    columns: int
    k: int
    batch: int = 1


class Blocking(NamedTuple):
    """The `rows`, `columns` and `k` of one task, which reduces `k_block` at a time: KC in BLIS's terms."""

    rows: int
    columns: int
    k: int
    k_block: int
    streams_a: bool = False  # all of B stays in L2, so the kernel prefetches the next task's rows of A
    interleaves_batch: bool = False  # the matrix index varies faster than the row block from task to task

    def count_tasks(self, shape: GemmShape, split_count: int) -> int:
        block_count = ceil_divide(shape.rows, self.rows) * ceil_divide(shape.columns, self.columns)
        return shape.batch * split_count * block_count


def _estimate_tile_cycles(tile: TileShape, lanes: int) -> float:
    """The cycles of one k step of one tile, on a core that issues two FMAs and two loads per cycle."""
    registers_per_row = tile.lanes // lanes
    fma_cycles = tile.rows * registers_per_row / 2
    load_cycles = (tile.rows + registers_per_row + 2) / 2
    return max(fma_cycles, load_cycles, 4.5) + 0.25


def estimate_cycles_per_k(tile: TileShape, rows: int, columns: int, dtype: np.dtype) -> float:
    """The cycles of one k step for a whole C of `rows` by `columns`."""
    tile_count = ceil_divide(rows, tile.rows) * ceil_divide(columns, tile.lanes)
    return tile_count * _estimate_tile_cycles(tile, get_register_lanes(dtype))


@cache
def _list_tile_costs(dtype: np.dtype) -> list[tuple[TileShape, float]]:
    lanes = get_register_lanes(dtype)
    tiles = [TileShape(rows, registers * lanes) for rows, registers in get_instruction_set().tiles]
    return [(tile, _estimate_tile_cycles(tile, lanes)) for tile in tiles]


@lru_cache(256)
def choose_tile(rows: int, columns: int, dtype: np.dtype) -> TileShape:
    """The cheapest tile for a C of `rows` by `columns`. The first wins near ties, as each tile is a compilation."""
    candidates = _list_tile_costs(dtype)
    costs = [ceil_divide(rows, tile.rows) * ceil_divide(columns, tile.lanes) * cycles for tile, cycles in candidates]
    best_index = costs.index(min(costs)) if min(costs) < 0.97 * costs[0] else 0
    return candidates[best_index][0]


def _balance_block_size(extent: int, max_size: int, alignment: int = 1) -> int:
    """The size of the fewest equal blocks of at most `max_size` that cover `extent`, rounded up to `alignment`."""
    extent = max(extent, 1)
    block_count = ceil_divide(extent, max(max_size, 1))
    return round_up(ceil_divide(extent, block_count), alignment)


def _halve_block(blocking: Blocking, shape: GemmShape, tile: TileShape) -> Blocking:
    """Halve the longer side of the block, which adds the least memory traffic."""
    if blocking.columns > tile.lanes and (2 * blocking.columns > blocking.rows or blocking.rows == tile.rows):
        max_columns = ceil_divide(blocking.columns // tile.lanes, 2) * tile.lanes
        return blocking._replace(columns=_balance_block_size(shape.columns, max_columns, tile.lanes))
    max_rows = ceil_divide(blocking.rows // tile.rows, 2) * tile.rows
    return blocking._replace(rows=_balance_block_size(shape.rows, max_rows, tile.rows))


def choose_blocking(
    shape: GemmShape, tile: TileShape, itemsize: int, split_count: int, is_b_packed: bool, threads: int
) -> Blocking:
    """Blocks that fit the caches, and that give each of `threads` threads several tasks."""
    l2_elements = get_cache_size(2) // itemsize
    k = ceil_divide(max(shape.k, 1), split_count)
    columns = round_up(shape.columns, tile.lanes)
    max_panel_elements = l2_elements // 8 if is_b_packed else get_cache_size(1) // 2 // itemsize
    k_block = _balance_block_size(k, max(128, max_panel_elements // tile.lanes), SCAN_WIDTH)

    b_fits_l2 = is_b_packed and shape.batch == 1 and k <= k_block and k * columns <= l2_elements // 3
    if b_fits_l2:
        rows = _balance_block_size(shape.rows, max(l2_elements // 8 // (k + columns), 4 * tile.rows), tile.rows)
        if shape.rows * (k + columns) * itemsize > PREFETCH_THRESHOLD_BYTES and shape.rows >= 8 * threads * rows:
            return Blocking(rows, columns, k, k_block, streams_a=True)

    # A task's block of A stays in L2 while the panels of B stream through.
    max_rows = max(l2_elements // (2 if is_b_packed else 3) // k_block, 16 * tile.rows)
    if is_b_packed:
        max_rows = min(max_rows, max(l2_elements // 4 // shape.columns, 32 * tile.rows))
    blocking = Blocking(_balance_block_size(shape.rows, max_rows, tile.rows), columns, k, k_block)

    tasks_per_thread = 8 if is_b_packed else 4
    min_tasks = min(tasks_per_thread * threads, math.prod(shape) // _MIN_MULTIPLY_ADDS_PER_TASK) if threads > 1 else 1
    while blocking.count_tasks(shape, split_count) < min_tasks:
        if blocking.rows <= tile.rows and blocking.columns <= tile.lanes:
            break
        blocking = _halve_block(blocking, shape, tile)
    return blocking


def choose_interleaved_blocking(shape: GemmShape, tile: TileShape, itemsize: int) -> Blocking:
    """For a batch of narrow matrices whose rows share cache lines, as in a convolution with many groups."""
    max_rows = max(get_cache_size(2) // itemsize // 8 // (shape.batch * shape.columns), 8 * tile.rows)
    blocking = choose_blocking(shape, tile, itemsize, split_count=1, is_b_packed=True, threads=1)
    return blocking._replace(rows=_balance_block_size(shape.rows, max_rows, tile.rows), interleaves_batch=True)
