"""A consumer warpgroup: it splits its 64 rows of A, multiplies them on the tensor cores, and stores the result.

Lane `4 * g + t` of a warp owns rows `2 * g` and `2 * g + 1` of the warp's 16, and columns `4 * t` to `4 * t + 3`
of every 16. Its totals are (row, column).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.epilogue import create_activation
from jitcaffe.kernels.cuda.operands import GemmSize, OperandTables
from jitcaffe.kernels.cuda.runtime.async_copy import MBARRIER_WORDS, arrive_as_warp, wait_for_phase
from jitcaffe.kernels.cuda.runtime.intrinsics import VECTOR_LANES, Memory, int32, is_non_null, load, store
from jitcaffe.kernels.cuda.runtime.jit import device_function
from jitcaffe.kernels.cuda.runtime.wgmma import (
    FRAGMENT_WORDS,
    WARPGROUP_THREADS,
    create_operand_split,
    create_warpgroup_multiply,
)
from jitcaffe.kernels.cuda.warpgroup.pipeline import (
    Ring,
    WarpgroupTile,
    WorkGrid,
    advance_slot,
    get_a_index,
    locate_item,
)
from jitcaffe.kernels.descriptors.epilogue import Epilogue

_VECTOR_STRIDE = 16  # columns between a thread's vectors
_FRAGMENTS_SIZE = 2 * FRAGMENT_WORDS


def _create_fragment_load(tile_rows: int, is_along_k: bool, arithmetic: str) -> Callable[..., None]:
    split_operand = create_operand_split(arithmetic, True)

    @device_function
    def set_fragment(fragments: Any, step: int, half: int, row: int, value: np.float32) -> None:
        index = 4 * step + 2 * half + row
        fragments[index], fragments[FRAGMENT_WORDS + index] = split_operand(value)

    @device_function
    def load_row_major(fragments: Any, shared: Memory, slot_start: int, first_row: int, first_k: int) -> None:
        for half in range(2):
            index = int32(slot_start + get_a_index(first_row, first_k + 16 * half, tile_rows, True))
            for row in range(2):
                values = load(shared, index + get_a_index(row, 0, tile_rows, True), VECTOR_LANES)
                for step in range(VECTOR_LANES):
                    set_fragment(fragments, step, half, row, values[step])

    @device_function
    def load_column_major(fragments: Any, shared: Memory, slot_start: int, first_row: int, first_k: int) -> None:
        index = int32(slot_start + get_a_index(first_row, first_k, tile_rows, False))
        for half in range(2):
            for step in range(VECTOR_LANES):
                values = load(shared, index + get_a_index(0, 16 * half + step, tile_rows, False), 2)
                for row in range(2):
                    set_fragment(fragments, step, half, row, values[row])

    return load_row_major if is_along_k else load_column_major


def _create_result_access(vector_count: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Functions that start a thread's totals at the residual, and that finish and store them."""
    row_size = vector_count * VECTOR_LANES
    total_count = 2 * row_size

    @device_function
    def get_channel(index: int, first_channel: int, last_vector: int) -> int:
        vector_start = min(int32(first_channel + index // VECTOR_LANES * _VECTOR_STRIDE), int32(last_vector))
        return vector_start + index % VECTOR_LANES

    activate = create_activation(get_channel)

    @device_function
    def initialize_totals(totals: Any, residual: Memory, offsets: tuple[int, int], column: int, columns: int) -> None:
        for index in range(total_count):
            totals[index] = 0
        if not is_non_null(residual):
            return
        for row in range(2):
            for vector in range(vector_count):
                if int32(column + vector * _VECTOR_STRIDE) < int32(columns):
                    values = load(residual, offsets[row] + vector * _VECTOR_STRIDE, VECTOR_LANES)
                    for lane in range(VECTOR_LANES):
                        totals[row * row_size + vector * VECTOR_LANES + lane] = values[lane]

    @device_function
    def store_totals(
        totals: Any,
        c: Memory,
        epilogue: Epilogue,
        offsets: tuple[int, int],
        corner: tuple[int, int, int],
        size: GemmSize,
    ) -> None:
        group, first_row, column = corner
        channels = group * size.columns + column, (group + 1) * size.columns - VECTOR_LANES
        activate(totals, 0, row_size, epilogue, *channels)
        activate(totals, row_size, row_size, epilogue, *channels)
        for row in range(2):
            end_column = int32(size.columns if first_row + row < size.rows else 0)
            for vector in range(vector_count):
                if int32(column + vector * _VECTOR_STRIDE) < end_column:
                    store(
                        c,
                        offsets[row] + vector * _VECTOR_STRIDE,
                        totals,
                        row * row_size + vector * VECTOR_LANES,
                        VECTOR_LANES,
                    )

    return initialize_totals, store_totals


def create_consumer(tile: WarpgroupTile, ring: Ring, is_along_k: bool, arithmetic: str) -> Callable[..., None]:
    tile_rows, tile_columns = tile
    a_words, _, slot_words, slot_count, full_barriers, empty_barriers, _ = ring
    total_count = tile_columns // 2
    row_size = total_count // 2
    load_fragments = _create_fragment_load(tile_rows, is_along_k, arithmetic)
    multiply_in_warpgroup = create_warpgroup_multiply(arithmetic, tile_columns)
    initialize_totals, store_totals = _create_result_access(tile_columns // _VECTOR_STRIDE)

    @device_function
    def consume(shared: Memory, c: OperandTables, epilogue: Epilogue, size: GemmSize, grid: WorkGrid) -> None:
        totals = cuda.local.array(total_count, np.float32)
        stage_sums = cuda.local.array(total_count, np.float32)
        fragments = cuda.local.array(_FRAGMENTS_SIZE, np.float32)
        thread = (cuda.threadIdx.x - WARPGROUP_THREADS) & 511
        thread_row = (thread >> 2) * 2
        thread_column = (thread & 3) * VECTOR_LANES
        slot, parity = int32(0), int32(0)
        item = int32(cuda.blockIdx.x)
        while item < int32(grid.item_count):
            result, group, row_tile, column_tile, stage, end_stage = locate_item(grid, item)
            row = int32(row_tile * tile_rows + thread_row)
            column = int32(column_tile * tile_columns + thread_column)
            entries = load(c.rows, 2 * row, 4)
            first_offset = result * c.group_stride + column
            offsets = int32(first_offset + entries[0]), int32(first_offset + entries[2])
            initialize_totals(totals, epilogue.residual, offsets, column, size.columns)
            while stage < end_stage:
                slot_start = slot * slot_words
                wait_for_phase(shared, full_barriers + slot * MBARRIER_WORDS, parity)
                load_fragments(fragments, shared, slot_start, thread_row, thread_column)
                multiply_in_warpgroup(stage_sums, fragments, shared, slot_start + a_words)
                arrive_as_warp(shared, empty_barriers + slot * MBARRIER_WORDS, thread & 31)
                # Tensor cores truncate as they accumulate, so their sums stay one stage long.
                for index in range(total_count):
                    totals[(index >> 1 & 1) * row_size + (index >> 2) * 2 + (index & 1)] += stage_sums[index]
                stage = int32(stage + 1)
                slot, parity = advance_slot(slot, parity, slot_count)
            store_totals(totals, c.start, epilogue, offsets, (group, row, column), size)
            item = int32(item + cuda.gridDim.x)

    return consume
