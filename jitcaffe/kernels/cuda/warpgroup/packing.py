"""Packs operand B into the bytes that each pipeline stage needs in shared memory, so that one bulk copy loads them.

The result is (group, column tile, stage, plane, column, word). Two permutations let the GEMM's threads move whole
vectors: within 16 columns, a lane's four accumulators are neighbours; and within a stage, word
`8 * step + 4 * h + t` holds k = `16 * h + 4 * t + step`.
"""

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.operands import AccessPattern, Operand, OperandTables
from jitcaffe.kernels.cuda.runtime.intrinsics import VECTOR_LANES, divmod_u32, load, store
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, LaunchConfig, Out, kernel_template
from jitcaffe.kernels.cuda.runtime.wgmma import STAGE_K, count_planes, create_operand_split
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide, round_up

_BLOCK_COLUMNS = 32  # that a block packs, over one stage; every tile's width is a multiple
_THREADS = _BLOCK_COLUMNS * STAGE_K // VECTOR_LANES
_ROW_STRIDE = STAGE_K + 1  # so that neither direction has bank conflicts
_SCRATCH_SIZE = _BLOCK_COLUMNS * _ROW_STRIDE
_THREAD_WORDS = 2 * VECTOR_LANES  # a vector in each plane


@kernel_template
def _create_packing_kernel(access: AccessPattern, arithmetic: str) -> CudaKernel:
    is_along_k, lanes = access
    split_operand = create_operand_split(arithmetic, False)
    plane_count = count_planes(arithmetic)
    load_count = VECTOR_LANES // lanes

    def pack_operand(b: OperandTables, packed: Out[Pointer], tile_columns: int, tile_count: int, stages: int) -> None:
        scratch = cuda.shared.array(_SCRATCH_SIZE, np.float32)
        words = cuda.local.array(_THREAD_WORDS, np.float32)
        rest, block_in_tile = divmod_u32(cuda.blockIdx.x, tile_columns // _BLOCK_COLUMNS)
        rest, tile = divmod_u32(rest, tile_count)
        group, stage = divmod_u32(rest, stages)
        first_column = tile * tile_columns + block_in_tile * _BLOCK_COLUMNS

        for index in range(load_count):
            slow, fast = divmod_u32((index * _THREADS + cuda.threadIdx.x) * lanes, STAGE_K)
            column, k = (slow, fast) if is_along_k else (fast, slow)
            column_offset, column_mask = load(b.rows, 2 * (first_column + column), 2)
            k_offset, k_mask = load(b.columns, 2 * (stage * STAGE_K + k), 2)
            for lane in range(lanes):
                words[lane] = 0
            if not column_mask & k_mask:
                values = load(b.start, group * b.group_stride + column_offset + k_offset, lanes)
                for lane in range(lanes):
                    words[lane] = values[lane]
            for lane in range(lanes):
                scratch[column * _ROW_STRIDE + k + lane * (1 if is_along_k else _ROW_STRIDE)] = words[lane]
        cuda.syncthreads()

        row, vector = divmod_u32(cuda.threadIdx.x, STAGE_K // VECTOR_LANES)
        column = (row & 17) | (row & 6) << 1 | (row & 8) >> 2
        first_k = 16 * (vector & 1) + (vector >> 1)
        for lane in range(VECTOR_LANES):
            words[lane], words[VECTOR_LANES + lane] = split_operand(scratch[column * _ROW_STRIDE + first_k + 4 * lane])
        first_plane = ((group * tile_count + tile) * stages + stage) * plane_count
        for plane in range(plane_count):
            packed_row = (first_plane + plane) * tile_columns + block_in_tile * _BLOCK_COLUMNS + row
            store(
                packed,
                packed_row * STAGE_K + (vector ^ row & 7) * VECTOR_LANES,
                words,
                plane * VECTOR_LANES,
                VECTOR_LANES,
            )

    return CudaKernel(pack_operand)


def count_packed_words(b: Operand, groups: int, tile_columns: int, arithmetic: str) -> int:
    padded_count = round_up(b.rows.total, tile_columns) * round_up(b.columns.total, STAGE_K)
    return groups * count_planes(arithmetic) * padded_count


def pack_operand(packed: Pointer, b: Operand, groups: int, tile_columns: int, arithmetic: str) -> Launch:
    tile_count = ceil_divide(b.rows.total, tile_columns)
    stage_count = ceil_divide(b.columns.total, STAGE_K)
    block_count = groups * stage_count * tile_count * tile_columns // _BLOCK_COLUMNS
    kernel = _create_packing_kernel(b.choose_access_pattern(), arithmetic)
    return kernel(
        LaunchConfig((block_count,), (_THREADS,)), b.get_tables(), packed, tile_columns, tile_count, stage_count
    )
