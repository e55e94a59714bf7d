"""Chooses the tile shape and the split-K factor of the tiled GEMM, by a cost model."""

from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cuda.operands import GemmSize
from jitcaffe.kernels.cuda.runtime.threads import get_current_device
from jitcaffe.kernels.runtime.memory import ceil_divide, round_up

# Costs are in units of one multiply-add on one multiprocessor.
_LAUNCH_COST = 400_000
_PARTIAL_SUM_COST = 40  # to store one partial sum and load it again
_TILE_OVERHEAD = 32  # a tile's prologue and epilogue, in steps of k
_SATURATING_THREADS = 384  # with fewer resident threads, memory latency is exposed
_MIN_K_PER_SPLIT = 64
_MAX_K_PER_SPLIT = 32768  # bounds the rounding error of sequential accumulation
_MAX_PARTIAL_SUMS = 1 << 26


class GemmTile(NamedTuple):
    """A block computes `rows` x `columns` of C, `k` values of k at a time; a thread computes a sub-tile."""

    rows: int
    columns: int
    k: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)

    @property
    def efficiency(self) -> float:
        """The fraction of instructions that are multiply-adds, rather than loads from shared or global memory."""
        shared_loads = 1 / self.thread_rows + 1 / self.thread_columns
        return 1 / (1 + shared_loads / 2 + 8 / self.rows + 8 / self.columns)


TILES = (
    GemmTile(128, 128, 8, 8, 8),
    GemmTile(128, 64, 8, 8, 8),
    GemmTile(64, 128, 8, 8, 8),
    GemmTile(64, 64, 16, 4, 4),
    GemmTile(32, 64, 16, 4, 4),
    GemmTile(32, 16, 8, 4, 4),
)


class SplitKConfig(NamedTuple):
    """K is divided into `split_count` chunks of `k_per_split`, whose results a second kernel adds."""

    tile: GemmTile
    split_count: int
    k_per_split: int


def _estimate_cost(size: GemmSize, config: SplitKConfig) -> float:
    tile = config.tile
    multiprocessors = get_current_device().multiprocessors
    block_count = (
        ceil_divide(size.rows, tile.rows) * ceil_divide(size.columns, tile.columns) * size.groups * config.split_count
    )
    blocks_per_multiprocessor = ceil_divide(block_count, multiprocessors)
    throughput = tile.efficiency * min(1, blocks_per_multiprocessor * tile.threads / _SATURATING_THREADS) ** 0.5
    reduction_cost = (
        _LAUNCH_COST + _PARTIAL_SUM_COST * config.split_count * size.rows * size.columns * size.groups / multiprocessors
    )
    gemm_cost = (
        blocks_per_multiprocessor * tile.rows * tile.columns * (config.k_per_split + _TILE_OVERHEAD) / throughput
    )
    return gemm_cost + reduction_cost if config.split_count > 1 else gemm_cost


def choose_split_k_config(size: GemmSize, dtype: np.dtype) -> SplitKConfig:
    # In float64, 64 accumulators would use all of a thread's registers.
    feasible_tiles = [
        tile
        for tile in TILES
        if tile.threads <= get_current_device().threads
        and tile.thread_rows * tile.thread_columns * dtype.itemsize <= 256
    ]
    tiles = feasible_tiles or TILES[-1:]
    max_split_count = max(1, min(size.k // _MIN_K_PER_SPLIT, _MAX_PARTIAL_SUMS // size.result_count))
    split_count = max(1, min(max_split_count, ceil_divide(size.k, _MAX_K_PER_SPLIT)))
    candidates = []
    while split_count <= max_split_count:
        for tile in tiles:
            k_per_split = round_up(max(1, ceil_divide(size.k, split_count)), tile.k)
            candidates.append(SplitKConfig(tile, max(1, ceil_divide(size.k, k_per_split)), k_per_split))
        split_count += ceil_divide(split_count, 4)
    return min(candidates, key=lambda config: _estimate_cost(size, config))
