"""Chooses the warpgroup GEMM's tile, its split of K, and which operand to pack, from an estimated time."""

from collections.abc import Iterator
from typing import NamedTuple

from jitcaffe.kernels.cuda.operands import AccessPattern, GemmSize, Operand, get_gemm_size
from jitcaffe.kernels.cuda.runtime.intrinsics import VECTOR_LANES
from jitcaffe.kernels.cuda.runtime.threads import get_current_device
from jitcaffe.kernels.cuda.runtime.wgmma import STAGE_K, TERMS
from jitcaffe.kernels.cuda.warpgroup.pipeline import WarpgroupTile
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.runtime.memory import ceil_divide, round_up

TILES = tuple(
    WarpgroupTile(*shape) for shape in [(128, 128), (128, 96), (192, 96), (128, 64), (192, 64), (192, 32), (64, 64)]
)
_MIN_MULTIPLY_ADDS = 1 << 21  # a smaller GEMM is bound by its launches, and takes the FMA kernel
_MIN_K = 8
_MAX_STAGES_PER_SPLIT = 2048  # rounding errors grow with the terms that are added in sequence
_MAX_PARTIAL_SUMS = 1 << 26


class Costs(NamedTuple):
    """In microseconds. `bench/gpu_gemm_fit.py` fits them to measurements."""

    gemm_launch: float = 4.0
    tensor_column: float = 1.3e-3  # of a stage, for each term and consumer, while the tensor cores are the limit
    latency_column: float = 1.2e-3  # of a stage, for each term, while one consumer's sequence of steps is the limit
    stage_latency: float = 0.23
    vector_row: float = 1.9e-3  # copying a stage, for each row of A and of B's planes
    scalar_row: float = 6e-3  # copying a stage, for each row of A
    column_major_factor: float = 1.05
    item_start: float = 0.3
    item_element: float = 7e-5
    pack_launch: float = 3.0
    pack_vector_element: float = 5e-6
    pack_scalar_element: float = 1e-5
    reduction_launch: float = 3.0
    reduction_term: float = 2e-6
    reduction_dense_element: float = 3e-6
    reduction_scattered_element: float = 1.2e-5


COSTS = Costs()


class WarpgroupConfig(NamedTuple):
    """If `is_transposed`, the kernel computes `b @ a.T`, and so packs A."""

    tile: WarpgroupTile
    split_count: int = 1
    is_transposed: bool = False


class Workload(NamedTuple):
    """What the time depends on, with the operands in the kernel's order."""

    size: GemmSize
    a_access: AccessPattern
    b_access: AccessPattern
    is_b_constant: bool
    can_store_directly: bool
    is_transposed: bool
    term_count: int
    multiprocessors: int


def get_a_access(a: Operand) -> AccessPattern:
    """Scalar copies always go along K, as a thread cannot hold the table entries of the other direction."""
    access = a.choose_access_pattern()
    return access if access.lanes == VECTOR_LANES else AccessPattern(True, 1)


def can_store_directly(c: Operand, epilogue: Epilogue) -> bool:
    """The kernel stores whole vectors, along contiguous rows."""
    is_contiguous = c.columns.contiguous() == c.columns.total and not c.columns.offset
    return is_contiguous and c.count_row_lanes() == VECTOR_LANES and epilogue.residual.offset % VECTOR_LANES == 0


def list_workloads(
    a: Operand, b: Operand, c: Operand, epilogue: Epilogue, groups: int, is_b_constant: bool
) -> list[Workload]:
    size = get_gemm_size(a, b, groups)
    device = len(TERMS[get_current_device().arithmetic]), get_current_device().multiprocessors
    is_dense = can_store_directly(c, epilogue)
    return [
        Workload(size, get_a_access(a), b.choose_access_pattern(), is_b_constant, is_dense, False, *device),
        Workload(size.transposed(), get_a_access(b), a.choose_access_pattern(), False, False, True, *device),
    ]


def _count_tiles(size: GemmSize, tile: WarpgroupTile) -> int:
    return size.groups * ceil_divide(size.rows, tile.rows) * ceil_divide(size.columns, tile.columns)


def list_configs(workload: Workload) -> Iterator[WarpgroupConfig]:
    """For each tile, the splits that fill one to four waves of blocks, and the fewest splits."""
    size = workload.size
    stage_count = ceil_divide(size.k, STAGE_K)
    max_splits = max(1, min(stage_count, _MAX_PARTIAL_SUMS // size.result_count))
    min_splits = min(max_splits, ceil_divide(stage_count, _MAX_STAGES_PER_SPLIT))
    for tile in TILES:
        tile_count = _count_tiles(size, tile)
        split_counts = set()
        for waves in 0, 0.5, 1, 2, 3, 4:
            splits = min(max(int(waves * workload.multiprocessors / tile_count), min_splits), max_splits)
            split_counts.add(ceil_divide(stage_count, ceil_divide(stage_count, splits)))
        yield from (WarpgroupConfig(tile, splits, workload.is_transposed) for splits in sorted(split_counts))


def _estimate_stage_time(workload: Workload, tile: WarpgroupTile, costs: Costs) -> float:
    tensor_time = costs.tensor_column * tile.columns * workload.term_count * tile.consumer_count
    latency = costs.stage_latency + costs.latency_column * tile.columns * workload.term_count
    if workload.a_access.lanes == VECTOR_LANES:
        copy_time = costs.vector_row * (tile.rows + 2 * tile.columns)
    else:
        copy_time = costs.scalar_row * tile.rows
    return max(tensor_time, latency, copy_time) * (1 if workload.a_access.is_along_k else costs.column_major_factor)


def estimate_launch_times(workload: Workload, config: WarpgroupConfig, costs: Costs) -> tuple[float, float, float]:
    """Of packing B, of the GEMM, and of the reduction of its splits, which is 0 if there is none."""
    size, tile = workload.size, config.tile
    packed_count = size.groups * round_up(size.columns, tile.columns) * size.k
    pack_element = costs.pack_vector_element if workload.b_access.lanes == VECTOR_LANES else costs.pack_scalar_element
    pack_time = costs.pack_launch + pack_element * packed_count

    waves = ceil_divide(_count_tiles(size, tile) * config.split_count, workload.multiprocessors)
    stages = ceil_divide(size.k, STAGE_K * config.split_count)
    item_overhead = costs.item_start + costs.item_element * tile.rows * tile.columns
    gemm_time = costs.gemm_launch + waves * (stages * _estimate_stage_time(workload, tile, costs) + item_overhead)

    if workload.can_store_directly and config.split_count == 1:
        return pack_time, gemm_time, 0
    element = costs.reduction_dense_element if workload.can_store_directly else costs.reduction_scattered_element
    element += costs.reduction_term * config.split_count
    return pack_time, gemm_time, costs.reduction_launch + element * size.result_count


def estimate_time(workload: Workload, config: WarpgroupConfig, costs: Costs = COSTS) -> float:
    times = estimate_launch_times(workload, config, costs)
    return sum(times[1:] if workload.is_b_constant else times)


def choose_warpgroup_config(
    a: Operand, b: Operand, c: Operand, epilogue: Epilogue, groups: int = 1, is_b_constant: bool = False
) -> WarpgroupConfig | None:
    """None where the device, the arithmetic, the dtype or the size calls for the other GEMM kernel."""
    if (
        not get_current_device().has_wgmma
        or get_current_device().arithmetic not in TERMS
        or c.start.dtype.itemsize != 4
    ):
        return None
    size = get_gemm_size(a, b, groups)
    if size.rows * size.columns * size.k < _MIN_MULTIPLY_ADDS or size.k < _MIN_K:
        return None
    workloads = list_workloads(a, b, c, epilogue, groups, is_b_constant)
    candidates = [(workload, config) for workload in workloads for config in list_configs(workload)]
    return min(candidates, key=lambda candidate: estimate_time(*candidate))[1]
