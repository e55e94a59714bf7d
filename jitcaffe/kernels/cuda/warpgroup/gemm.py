"""A persistent, warp-specialized GEMM: one producer warpgroup feeds up to three consumer warpgroups."""

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.operands import AccessPattern, GemmSize, Operand, OperandTables, get_gemm_size
from jitcaffe.kernels.cuda.runtime.async_copy import MBARRIER_WORDS, initialize_mbarrier
from jitcaffe.kernels.cuda.runtime.jit import REGISTER_FILE_SIZE, CudaKernel, Launch, LaunchConfig, Out, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import get_current_device
from jitcaffe.kernels.cuda.runtime.wgmma import STAGE_K, WARPGROUP_THREADS, create_register_limit
from jitcaffe.kernels.cuda.split_k import PartialSums, reduce_splits
from jitcaffe.kernels.cuda.warpgroup.consumer import create_consumer
from jitcaffe.kernels.cuda.warpgroup.cost_model import WarpgroupConfig, can_store_directly, get_a_access
from jitcaffe.kernels.cuda.warpgroup.packing import count_packed_words, pack_operand
from jitcaffe.kernels.cuda.warpgroup.pipeline import TABLE_OVERHANG, Ring, WarpgroupTile, WorkGrid
from jitcaffe.kernels.cuda.warpgroup.producer import create_producer
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import WeightSource
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide

_PRODUCER_REGISTERS = 56
_CONSUMER_SPARE_REGISTERS = 64  # beyond the totals and the stage's sums: fragments and addresses


def get_register_counts(tile: WarpgroupTile) -> tuple[int, int, int]:
    """For each thread: at launch, in the producer, and in a consumer."""
    initial = REGISTER_FILE_SIZE // tile.thread_count // 8 * 8
    if tile.columns + _CONSUMER_SPARE_REGISTERS <= initial:
        return initial, initial, initial
    released = initial - _PRODUCER_REGISTERS
    return initial, _PRODUCER_REGISTERS, initial + released // tile.consumer_count // 8 * 8


@kernel_template
def _create_gemm_kernel(tile: WarpgroupTile, access: AccessPattern, arithmetic: str) -> CudaKernel:
    ring = Ring.for_tile(tile, arithmetic)
    slot_count, full_barriers, empty_barriers = ring.slot_count, ring.full_barriers, ring.empty_barriers
    consumer_warps = 4 * tile.consumer_count
    produce = create_producer(tile, ring, access)
    consume = create_consumer(tile, ring, access.is_along_k, arithmetic)
    initial_registers, producer_registers, consumer_registers = get_register_counts(tile)
    release_registers = create_register_limit(producer_registers, initial_registers)
    acquire_registers = create_register_limit(consumer_registers, initial_registers)

    def warpgroup_gemm(
        a: OperandTables, packed_b: Pointer, c: Out[OperandTables], epilogue: Epilogue, size: GemmSize, grid: WorkGrid
    ) -> None:
        shared = cuda.shared.array(0, np.float32, alignment=1024)
        if cuda.threadIdx.x < slot_count:
            # Each producer thread arrives after its copies of A, and one more arrival brings B.
            initialize_mbarrier(shared, full_barriers + cuda.threadIdx.x * MBARRIER_WORDS, WARPGROUP_THREADS + 1)
            initialize_mbarrier(shared, empty_barriers + cuda.threadIdx.x * MBARRIER_WORDS, consumer_warps)
        cuda.syncthreads()
        if cuda.threadIdx.x < WARPGROUP_THREADS:
            release_registers()
            produce(shared, a, packed_b, grid)
        else:
            acquire_registers()
            consume(shared, c, epilogue, size, grid)

    # Without link-time optimization the code is relocatable, and ptxas ignores setmaxnreg.
    return CudaKernel(warpgroup_gemm, (tile.thread_count, 1), shared_bytes=ring.byte_count, lto=True)


def _pack_b(b: Operand, groups: int, tile_columns: int, weights: WeightSource | None) -> tuple[Pointer, list[Launch]]:
    arithmetic = get_current_device().arithmetic
    word_count = count_packed_words(b, groups, tile_columns, arithmetic)

    def pack(packed: Pointer, source: Pointer) -> list:
        return [pack_operand(packed, b._replace(start=source), groups, tile_columns, arithmetic)]

    if weights:
        key = "warpgroup", b.rows, b.columns, b.group_stride, tile_columns, arithmetic
        return weights.get_packed_weights(key, word_count, pack), []
    packed = allocate_scratch(word_count, np.float32)
    return packed, pack(packed, b.start)


def _launch_gemm(
    config: WarpgroupConfig, a: Operand, packed_b: Pointer, c: Operand, epilogue: Epilogue, size: GemmSize
) -> Launch:
    tile = config.tile
    row_tiles = ceil_divide(size.rows, tile.rows)
    column_tiles = ceil_divide(size.columns, tile.columns)
    item_count = config.split_count * size.groups * row_tiles * column_tiles
    stage_count = ceil_divide(size.k, STAGE_K)
    stages_per_split = ceil_divide(stage_count, config.split_count)
    grid = WorkGrid(item_count, size.groups, row_tiles, column_tiles, stage_count, stages_per_split)
    kernel = _create_gemm_kernel(tile, get_a_access(a), get_current_device().arithmetic)
    shape = LaunchConfig((min(item_count, get_current_device().multiprocessors),), (tile.thread_count,))
    return kernel(shape, a.get_tables(TABLE_OVERHANG), packed_b, c.get_tables(TABLE_OVERHANG), epilogue, size, grid)


def multiply_in_warpgroups(
    config: WarpgroupConfig,
    a: Operand,
    b: Operand,
    c: Operand,
    epilogue: Epilogue,
    groups: int = 1,
    weights: WeightSource | None = None,
) -> list[Launch]:
    """`c = epilogue(a @ b.T)` for each group. If `weights` are given, `b` is their layout, and its start is unused."""
    if config.is_transposed:
        a, b = b._replace(start=weights.plain()) if weights else b, a
        weights = None
    size = get_gemm_size(a, b, groups)
    packed_b, steps = _pack_b(b, groups, config.tile.columns, weights)
    if config.split_count == 1 and not config.is_transposed and can_store_directly(c, epilogue):
        return [*steps, _launch_gemm(config, a, packed_b, c, epilogue, size)]
    partial = PartialSums.allocate(config.split_count, size, c.start.dtype, config.is_transposed)
    steps.append(_launch_gemm(config, a, packed_b, partial.get_operand(), Epilogue.none(c.start), size))
    return [*steps, reduce_splits(partial, c, epilogue)]
