"""Channels-last 2-D pooling. Each thread reduces the window of one vector of channels of one output pixel."""

import math
from collections.abc import Sequence

from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32, is_non_null, load, store
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, Scalar, device_function, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import choose_image_lanes, get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.pooling import WindowIndices, WindowTable, create_window_tables
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer


@device_function
def unravel_output_index(index: int, y: ImageView, lanes: int) -> tuple[int, int, int, int]:
    """The image, row, column and first channel of the vector with this index."""
    pixel, vector = divmod_u32(index, y.channels // lanes)
    image_row, column = divmod_u32(pixel, y.sizes[1])
    image, row = divmod_u32(image_row, y.sizes[0])
    return image, row, column, vector * lanes


@device_function
def get_element_offset(x: ImageView, image: int, row: int, column: int, channel: int) -> int:
    return image * x.batch_stride + row * x.strides[0] + column * x.strides[1] + channel


@kernel_template
def _create_max_pool_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def max_pool_forward(
        x: ImageView, y: Out[ImageView], table_h: WindowTable, table_w: WindowTable, count: int, choices: Out[Pointer]
    ) -> None:
        maxima = cuda.local.array(lanes, scalar_type)
        choice = cuda.local.array(lanes, scalar_type)
        for index in grid_stride_range(count):
            image, row, column, channel = unravel_output_index(index, y, lanes)
            is_empty = (
                table_h.starts[row] == table_h.starts[row + 1] or table_w.starts[column] == table_w.starts[column + 1]
            )
            for lane in range(lanes):
                maxima[lane] = scalar_type(0) if is_empty else scalar_type(-math.inf)
                choice[lane] = scalar_type(-1)
            for i in range(table_h.starts[row], table_h.starts[row + 1]):
                for j in range(table_w.starts[column], table_w.starts[column + 1]):
                    input_offset = image * x.batch_stride + table_h.offsets[i] + table_w.offsets[j] + channel
                    values = load(x.start, input_offset, lanes)
                    for lane in range(lanes):
                        if values[lane] > maxima[lane]:
                            maxima[lane] = values[lane]
                            choice[lane] = table_h.values[i] + table_w.values[j]
            offset = get_element_offset(y, image, row, column, channel)
            store(y.start, offset, maxima, 0, lanes)
            if is_non_null(choices):
                store(choices, offset, choice, 0, lanes)

    return CudaKernel(max_pool_forward)


@kernel_template
def _create_window_sum_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def sum_weighted_windows(
        x: ImageView, y: Out[ImageView], table_h: WindowTable, table_w: WindowTable, count: int, choices: Pointer
    ) -> None:
        sums = cuda.local.array(lanes, scalar_type)
        for index in grid_stride_range(count):
            image, row, column, channel = unravel_output_index(index, y, lanes)
            for lane in range(lanes):
                sums[lane] = 0
            for i in range(table_h.starts[row], table_h.starts[row + 1]):
                for j in range(table_w.starts[column], table_w.starts[column + 1]):
                    offset = image * x.batch_stride + table_h.offsets[i] + table_w.offsets[j] + channel
                    values = load(x.start, offset, lanes)
                    if is_non_null(choices):
                        chosen_taps = load(choices, offset, lanes)
                        tap = table_h.values[i] + table_w.values[j]
                        for lane in range(lanes):
                            sums[lane] += values[lane] if chosen_taps[lane] == tap else scalar_type(0)
                    else:
                        for lane in range(lanes):
                            sums[lane] += values[lane] * (table_h.values[i] * table_w.values[j])
            store(y.start, get_element_offset(y, image, row, column, channel), sums, 0, lanes)

    return CudaKernel(sum_weighted_windows)


def _create_launch(
    is_maximum: bool, x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer
) -> Launch:
    lanes = choose_image_lanes(x, y, choices)
    create_kernel = _create_max_pool_kernel if is_maximum else _create_window_sum_kernel
    kernel = create_kernel(y.start.dtype.type, lanes)
    count = y.pixels * y.channels // lanes
    return kernel(get_1d_launch_config(count), x, y, *create_window_tables(x, y, window_indices), count, choices)


def max_pool_forward(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer) -> Launch:
    return _create_launch(True, x, y, window_indices, choices)


def sum_weighted_windows(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices]) -> Launch:
    return _create_launch(False, x, y, window_indices, get_null_pointer(y.start.dtype))


def max_pool_backward(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer) -> Launch:
    return _create_launch(False, x, y, window_indices, choices)
