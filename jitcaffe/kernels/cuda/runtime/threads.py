"""Launch configurations, grid-stride loops and block reductions. The loops are correct for any configuration.

A *reduction group* is the threads of a block that share `threadIdx.y`. They process one row together, and can reduce
their results.
"""

from collections.abc import Iterable
from typing import Any

from numba import cuda

from jitcaffe.kernels.cuda.runtime.device import CudaDevice
from jitcaffe.kernels.cuda.runtime.intrinsics import VECTOR_LANES, Memory, at_least
from jitcaffe.kernels.cuda.runtime.jit import MAX_BLOCK_THREADS, LaunchConfig, Scalar, device_function
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.runtime.device_context import current_device
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide

_MAX_WAVES = 4  # multiples of the resident block count; more than one evens out the tail


def get_current_device() -> CudaDevice:
    assert isinstance(current_device.gpu, CudaDevice), "GPU steps require the current device to be a GPU"
    return current_device.gpu


def get_resident_block_count() -> int:
    return get_current_device().multiprocessors * get_current_device().blocks_per_multiprocessor


def _clamp_block_count(block_count: int) -> int:
    return min(block_count, get_resident_block_count() * min(_MAX_WAVES, get_current_device().multiprocessors))


def round_up_to_power_of_two(value: int, limit: int) -> int:
    return min(limit, 1 << max(value - 1, 0).bit_length())


def choose_lanes(pointers: Iterable[Pointer], counts: Iterable[int]) -> int:
    """The vector width: `VECTOR_LANES` if it divides the offsets of all `pointers` and all `counts`, else 1."""
    offsets = [start.offset for start in pointers if start]
    return 1 if any(value % VECTOR_LANES for value in (*offsets, *counts)) else VECTOR_LANES


def choose_image_lanes(x: ImageView, y: ImageView, *others: Pointer) -> int:
    """The vector width for channels-last `x` and `y` with equal channels, and `others` with their indexing."""
    return choose_lanes(
        (x.start, y.start, *others), (y.channels, x.batch_stride, y.batch_stride, *x.strides, *y.strides)
    )


def get_1d_launch_config(count: int) -> LaunchConfig:
    """The configuration for a kernel that loops over `grid_stride_range(count)`."""
    max_threads = get_current_device().threads
    block_count = _clamp_block_count(ceil_divide(count, max_threads))
    return LaunchConfig((block_count,), (round_up_to_power_of_two(count, max_threads),))


def get_row_reduction_config(rows: int, row_length: int) -> LaunchConfig:
    """The configuration for a kernel that loops over `block_stride_rows(rows)`, with a reduction group per row."""
    max_group_size = (
        get_current_device().threads if rows < 4 * get_resident_block_count() else get_current_device().warp
    )
    group_size = round_up_to_power_of_two(ceil_divide(row_length, 2), max_group_size)
    groups_per_block = round_up_to_power_of_two(rows, get_current_device().threads // group_size)
    return LaunchConfig((_clamp_block_count(ceil_divide(rows, groups_per_block)),), (group_size, groups_per_block))


def get_2d_launch_config(rows: int, columns: int, rows_per_thread: int = 1) -> LaunchConfig:
    """A configuration with x along the columns and y along the rows.

    If `rows_per_thread` exceeds 1, the grid is limited to about the resident block count.
    """
    has_enough_rows = rows * get_current_device().warp >= get_current_device().threads
    block_width = round_up_to_power_of_two(
        columns, get_current_device().warp if has_enough_rows else get_current_device().threads
    )
    block_height = round_up_to_power_of_two(rows, get_current_device().threads // block_width)
    grid_width = _clamp_block_count(ceil_divide(columns, block_width))
    max_blocks = get_resident_block_count() if rows_per_thread > 1 else _clamp_block_count(rows * grid_width)
    grid_height = min(ceil_divide(rows, block_height * rows_per_thread), ceil_divide(max_blocks, max(grid_width, 1)))
    return LaunchConfig((grid_width, grid_height), (block_width, block_height))


def get_column_reduction_config(rows: int, columns: int) -> LaunchConfig:
    """A 2-D configuration with one row of blocks, so that each column is summed within one block.

    The fewer the `columns`, the more threads share each.
    """
    threads_per_column = ceil_divide(
        get_current_device().multiprocessors * 4 * get_current_device().threads, max(columns, 1)
    )
    block_height = round_up_to_power_of_two(
        min(ceil_divide(rows, 2), threads_per_column), get_current_device().threads // 2
    )
    block_width = round_up_to_power_of_two(columns, get_current_device().threads // block_height)
    return LaunchConfig((_clamp_block_count(ceil_divide(columns, block_width)), 1), (block_width, block_height))


@device_function
def grid_stride_range(count: int) -> range:
    """This thread's indices in `range(count)`."""
    return range(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, count, cuda.gridDim.x * cuda.blockDim.x)


@device_function
def grid_stride_rows(rows: int) -> range:
    """This thread's rows, along the grid's y axis."""
    return range(cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y, rows, cuda.gridDim.y * cuda.blockDim.y)


@device_function
def block_stride_columns(columns: int) -> range:
    """The block's first column in each iteration. A thread adds `threadIdx.x`, and must check the bound."""
    return range(cuda.blockIdx.x * cuda.blockDim.x, columns, cuda.gridDim.x * cuda.blockDim.x)


@device_function
def block_stride_rows(rows: int) -> range:
    """The block's first row in each iteration. A reduction group adds `threadIdx.y`, and must check the bound."""
    return range(cuda.blockIdx.x * cuda.blockDim.y, rows, cuda.gridDim.x * cuda.blockDim.y)


@device_function
def group_stride_range(row_length: int) -> range:
    """This thread's indices in the row of its reduction group."""
    return range(cuda.threadIdx.x, row_length, cuda.blockDim.x)


@device_function
def _reduce_group(scratch: Memory, value: Scalar, is_max: bool) -> Scalar:
    """Reduce `value` over the group, by a deterministic tree in `scratch`. Every thread of the block must call it."""
    rank = cuda.threadIdx.x
    group_size = cuda.blockDim.x
    if group_size == 1:
        return value
    thread_index = cuda.threadIdx.y * group_size + rank
    scratch[thread_index] = value
    cuda.syncthreads()
    stride = group_size >> 1
    while stride:
        if rank < stride:
            other = scratch[thread_index + stride]
            scratch[thread_index] = at_least(scratch[thread_index], other) if is_max else scratch[thread_index] + other
        cuda.syncthreads()
        stride >>= 1
    result = scratch[thread_index - rank]
    cuda.syncthreads()
    return result


@device_function
def reduce_group_sum(scratch: Memory, value: Scalar) -> Scalar:
    return _reduce_group(scratch, value, False)


@device_function
def reduce_group_max(scratch: Memory, value: Scalar) -> Scalar:
    return _reduce_group(scratch, value, True)


@device_function
def reduce_column_sums(scratch: Memory, sums: Any, first: int, count: int) -> None:
    """Sum `sums[first : first + count]` over the threads that share `threadIdx.x`, into those with y = 0.

    `scratch` has `count` elements per thread of the largest block. The order is deterministic, and every thread of the
    block must call it.
    """
    row = cuda.threadIdx.y
    thread_index = row * cuda.blockDim.x + cuda.threadIdx.x
    stride = cuda.blockDim.y >> 1
    while stride:
        if stride <= row < 2 * stride:
            for index in range(count):
                scratch[index * MAX_BLOCK_THREADS + thread_index] = sums[first + index]
        cuda.syncthreads()
        if row < stride:
            for index in range(count):
                sums[first + index] += scratch[index * MAX_BLOCK_THREADS + thread_index + stride * cuda.blockDim.x]
        stride >>= 1
    if cuda.blockDim.y > 1:
        cuda.syncthreads()
