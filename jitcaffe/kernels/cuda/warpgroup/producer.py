"""The producer warpgroup: it gathers A through its tables, and copies packed B, into the ring."""

from collections.abc import Callable

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.operands import AccessPattern, OperandTables
from jitcaffe.kernels.cuda.runtime.async_copy import (
    MBARRIER_WORDS,
    arrive_after_copies,
    copy_bulk_and_arrive,
    create_async_copy,
    prefetch,
    wait_for_copies,
    wait_for_phase,
)
from jitcaffe.kernels.cuda.runtime.intrinsics import Memory, int32, load
from jitcaffe.kernels.cuda.runtime.jit import device_function
from jitcaffe.kernels.cuda.runtime.wgmma import STAGE_K
from jitcaffe.kernels.cuda.warpgroup.pipeline import (
    Ring,
    WarpgroupTile,
    WorkGrid,
    advance_slot,
    get_a_index,
    locate_item,
)
from jitcaffe.kernels.runtime.memory import Pointer

_FAST_THREADS, _SLOW_THREADS = 8, 16  # along and across the direction in which A is contiguous
_PREFETCH_DISTANCE = 4 * STAGE_K  # ahead in the table of K, which is long in a weight gradient


def create_producer(tile: WarpgroupTile, ring: Ring, access: AccessPattern) -> Callable[..., None]:
    """A thread copies A at a few rows and a few values of k, whose table entries it keeps in registers."""
    is_along_k, lanes = access
    tile_rows = tile.rows
    a_words, b_words, slot_words, slot_count, full_barriers, empty_barriers, _ = ring
    row_step = _SLOW_THREADS if is_along_k else _FAST_THREADS * lanes
    k_step = _FAST_THREADS * lanes if is_along_k else _SLOW_THREADS
    row_count = tile_rows // row_step
    k_count = STAGE_K // k_step
    row_stride = STAGE_K if is_along_k else 1
    row_words, k_words = 2 * row_count, 2 * k_count
    copy_async = create_async_copy(lanes)

    @device_function
    def load_entries(entries: Memory, table: Pointer, first: int, step: int, count: int) -> None:
        for index in range(count):
            entries[2 * index], entries[2 * index + 1] = load(table, 2 * (first + index * step), 2)

    @device_function
    def produce(shared: Memory, a: OperandTables, packed_b: Pointer, grid: WorkGrid) -> None:
        rows = cuda.local.array(row_words, np.int32)
        k_entries = cuda.local.array(k_words, np.int32)
        slow, fast = cuda.threadIdx.x >> 3 & 15, (cuda.threadIdx.x & 7) * lanes
        thread_row, thread_k = (slow, fast) if is_along_k else (fast, slow)
        slot, parity = int32(0), int32(1)
        item = int32(cuda.blockIdx.x)
        while item < int32(grid.item_count):
            _, group, row_tile, column_tile, stage, end_stage = locate_item(grid, item)
            load_entries(rows, a.rows, row_tile * tile_rows + thread_row, row_step, row_count)
            group_offset = int32(group * a.group_stride)
            first_b_stage = int32((group * grid.column_tiles + column_tile) * grid.stages)
            while stage < end_stage:
                k = int32(stage * STAGE_K + thread_k)
                load_entries(k_entries, a.columns, k, k_step, k_count)
                prefetch(a.columns, 2 * (k + _PREFETCH_DISTANCE))
                slot_start = slot * slot_words
                full = full_barriers + slot * MBARRIER_WORDS
                wait_for_phase(shared, empty_barriers + slot * MBARRIER_WORDS, parity)
                if cuda.threadIdx.x == 0:
                    b_index = int32(first_b_stage + stage) * b_words
                    copy_bulk_and_arrive(shared, slot_start + a_words, packed_b, b_index, 4 * b_words, shared, full)
                for j in range(k_count):
                    dst_index = slot_start + get_a_index(thread_row, thread_k + j * k_step, tile_rows, is_along_k)
                    for i in range(row_count):
                        src_index = int32(group_offset + rows[2 * i] + k_entries[2 * j])
                        zero_mask = rows[2 * i + 1] & k_entries[2 * j + 1]
                        copy_async(shared, dst_index + i * row_step * row_stride, a.start, src_index, zero_mask)
                arrive_after_copies(shared, full)
                stage = int32(stage + 1)
                slot, parity = advance_slot(slot, parity, slot_count)
            item = int32(item + cuda.gridDim.x)
        wait_for_copies()

    return produce
