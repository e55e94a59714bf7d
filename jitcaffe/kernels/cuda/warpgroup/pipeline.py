"""What the producer and the consumers of the warpgroup GEMM share: its tile, its work items and its ring of stages."""

from typing import NamedTuple

from jitcaffe.kernels.cuda.runtime.async_copy import MBARRIER_WORDS
from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32, int32
from jitcaffe.kernels.cuda.runtime.jit import device_function
from jitcaffe.kernels.cuda.runtime.wgmma import STAGE_K, WARPGROUP_ROWS, WARPGROUP_THREADS, count_planes

TABLE_OVERHANG = 192  # entries that the kernel may read past a table's end: the tallest tile, or a prefetch
_SHARED_WORDS = 200 * 256  # of a multiprocessor's 256 KiB; the rest is L1, which holds the tables
_MAX_SLOTS = 8


class WarpgroupTile(NamedTuple):
    """A block's share of the result. Each `WARPGROUP_ROWS` rows have a consumer warpgroup."""

    rows: int
    columns: int

    @property
    def consumer_count(self) -> int:
        return self.rows // WARPGROUP_ROWS

    @property
    def thread_count(self) -> int:
        return (1 + self.consumer_count) * WARPGROUP_THREADS


class Ring(NamedTuple):
    """Shared memory, in words: slots that each hold a stage of A and then of B, and two mbarriers for each slot."""

    a_words: int
    b_words: int
    slot_words: int
    slot_count: int
    full_barriers: int
    empty_barriers: int
    byte_count: int

    @classmethod
    def for_tile(cls, tile: WarpgroupTile, arithmetic: str) -> "Ring":
        a_words = tile.rows * STAGE_K
        b_words = tile.columns * STAGE_K * count_planes(arithmetic)
        slot_words = a_words + b_words
        slot_count = min(_MAX_SLOTS, _SHARED_WORDS // slot_words)
        full_barriers = slot_count * slot_words
        empty_barriers = full_barriers + slot_count * MBARRIER_WORDS
        byte_count = 4 * (empty_barriers + slot_count * MBARRIER_WORDS)
        return cls(a_words, b_words, slot_words, slot_count, full_barriers, empty_barriers, byte_count)


class WorkGrid(NamedTuple):
    """Work items are (split, group, row tile, column tile). Blocks take them in turn."""

    item_count: int
    groups: int
    row_tiles: int
    column_tiles: int
    stages: int
    stages_per_split: int


@device_function
def locate_item(grid: WorkGrid, item: int) -> tuple[int, int, int, int, int, int]:
    """Its result (split and group together), group, row tile, column tile, first stage and end stage."""
    rest, column_tile = divmod_u32(item, grid.column_tiles)
    result, row_tile = divmod_u32(rest, grid.row_tiles)
    part, group = divmod_u32(result, grid.groups)
    first_stage = int32(part * grid.stages_per_split)
    end_stage = min(int32(first_stage + grid.stages_per_split), int32(grid.stages))
    return result, group, row_tile, column_tile, first_stage, end_stage


@device_function
def advance_slot(slot: int, parity: int, slot_count: int) -> tuple[int, int]:
    if int32(slot + 1) == slot_count:
        return int32(0), int32(parity ^ 1)
    return int32(slot + 1), int32(parity)


@device_function
def get_a_index(row: int, k: int, tile_rows: int, is_along_k: bool) -> int:
    """Where an element of A lies in a slot. The XOR keeps the consumers' vector loads free of bank conflicts."""
    if is_along_k:
        return row * STAGE_K + (k ^ (row & 2) << 3)
    return k * tile_rows + (row ^ (k & 12) << 1)
