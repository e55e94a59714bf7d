"""Depthwise convolution and its weight gradient, in two dimensions, with a vector across the channels."""

from collections.abc import Sequence

from jitcaffe.kernels.cpu.copy import copy_strided, fill
from jitcaffe.kernels.cpu.elementwise import add_rows
from jitcaffe.kernels.cpu.epilogue import apply_epilogue
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import PREFETCH_THRESHOLD_BYTES, get_instruction_set, get_thread_count
from jitcaffe.kernels.cpu.runtime.tiles import (
    accumulate_window,
    clamp_indices,
    get_index_range,
    keep_rows,
    reverse_indices,
    reverse_rows,
    scale_indices,
)
from jitcaffe.kernels.cpu.runtime.vector import load, prefetch, store, zeros
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, ImageView, WeightSource, Window
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import CACHE_LINE, Pointer, allocate_scratch, ceil_divide, round_up
from jitcaffe.kernels.runtime.steps import Step

_MAX_INPUT_SPAN = 80  # input pixels in one tile


def _choose_lanes(image: ImageView) -> int:
    """A whole cache line of channels, so that no line is fetched twice."""
    return min(CACHE_LINE // image.start.dtype.itemsize, 1 << image.channels.bit_length() - 1)


def _choose_tile_width(window: Window) -> int:
    return 7 if get_instruction_set().register_bytes == CACHE_LINE and window.stride == 1 else 4


def _get_input_span(window: Window) -> int:
    return (_choose_tile_width(window) - 1) * window.stride + window.extent


def _get_constexpr_arguments(window_w: Window) -> tuple[int, ...]:
    """The kernels' `taps`, `stride`, `dilation`, `pixels` and `span`."""
    return window_w.size, window_w.stride, window_w.dilation, _choose_tile_width(window_w), _get_input_span(window_w)


def supports_windows(windows: Sequence[Window]) -> bool:
    return len(windows) == 2 and _get_input_span(windows[1]) <= _MAX_INPUT_SPAN


def supports_descriptor(descriptor: ConvolutionDescriptor) -> bool:
    filters = descriptor.filters
    is_depthwise = filters.inputs == filters.outputs == 1 < filters.groups and descriptor.x.channel_stride == 1
    return is_depthwise and filters.taps > 0 and supports_windows(descriptor.windows)


@inline
def _get_valid_range(first: int, step: int, count: int, size: int) -> tuple[int, int]:
    """The range of `i` below `count` for which `first + i * step` lies within `size`."""
    return max(0, -(first // step)), min(count, -((first - size) // step))


@kernel
def _depthwise_forward(
    task: int,
    x: ImageView,
    y: ImageView,
    weights: Pointer,
    window_h: Window,
    pad_left: int,
    epilogue: Epilogue,
    rows_per_task: int,
    channels: int,
    should_prefetch: bool,
    taps: Constexpr[int],
    stride: Constexpr[int],
    dilation: Constexpr[int],
    pixels: Constexpr[int],
    span: Constexpr[int],
    lanes: Constexpr[int],
) -> None:
    tap_offsets, extent = (
        scale_indices(get_index_range(0, taps, taps), lanes),
        (window_h.size - 1) * window_h.dilation + 1,
    )
    task, channel_block = divmod(task, -(-y.channels // channels))
    for batch_row in range(task * rows_per_task, min((task + 1) * rows_per_task, y.batch * y.sizes[0])):
        image, row = divmod(batch_row, y.sizes[0])
        top = row * window_h.stride - window_h.pad
        first_tap, end_tap = _get_valid_range(top, window_h.dilation, window_h.size, x.sizes[0])
        src = x.start + (image * x.batch_stride + top * x.strides[0])
        y_offset = image * y.batch_stride + row * y.strides[0]
        for column in range(0, y.sizes[1], pixels):
            left = column * stride - pad_left
            is_inside = left >= 0 and left + span <= x.sizes[1]
            inputs = scale_indices(get_index_range(left, x.sizes[1] - 1, span), x.strides[1])
            # Pixels past the edge are clamped to the last one. The reverse order stores the valid pixel last.
            dst_offsets = reverse_indices(scale_indices(get_index_range(column, y.sizes[1] - 1, pixels), y.strides[1]))
            for start in range(channel_block * channels, min((channel_block + 1) * channels, y.channels), lanes):
                c = min(start, y.channels - lanes)  # a partial last vector overlaps the previous one
                sums = zeros(src, dst_offsets, lanes)
                if should_prefetch:  # the input rows that the next output row adds
                    for lookahead in range(extent, extent + window_h.stride):
                        prefetch(src + (lookahead * x.strides[0] + c), inputs)
                    prefetch(y.start + (y_offset + y.strides[0] + c), dst_offsets)
                for tap in range(first_tap, end_tap):
                    row_start = src + (tap * window_h.dilation * x.strides[0] + c)
                    tap_weights = load(weights + (start * window_h.size + tap * lanes) * taps, tap_offsets, lanes)
                    if is_inside:
                        sums = accumulate_window(sums, load(row_start, inputs, lanes), tap_weights, stride, dilation)
                    else:
                        window = keep_rows(load(row_start, inputs, lanes), -left, x.sizes[1] - left)
                        sums = accumulate_window(sums, window, tap_weights, stride, dilation)
                store(
                    y.start + (y_offset + c),
                    dst_offsets,
                    apply_epilogue(reverse_rows(sums), epilogue, y_offset + c, dst_offsets, c, lanes, lanes),
                )


def lower_forward(
    descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, threads: int | None = None
) -> list[Step]:
    x, y, (window_h, window_w), filters = descriptor
    lanes = _choose_lanes(y)
    full_count, vector = y.channels // lanes, filters.taps * lanes

    def pack_weights(dst: Pointer, src: Pointer) -> list[Step]:
        """Pack as (channel vector, tap, lane)."""
        taps = zip(filters.sizes, get_contiguous_strides(filters.sizes, lanes), filters.strides, strict=True)
        axes, step = [*taps, (lanes, 1, filters.group_stride)], filters.group_stride
        src += filters.offset
        last = copy_strided(dst + full_count * vector, src + (y.channels - lanes) * step, axes)
        return [*copy_strided(dst, src, [(full_count, vector, lanes * step), *axes]), *last[: y.channels % lanes]]

    packed = weights.get_packed_weights((filters, "by vector", lanes), (full_count + 1) * vector, pack_weights)
    row_count = y.batch * y.sizes[0]
    task_count, rows_per_task = (
        (1, row_count) if threads == 1 else partition_work(row_count, 4 * y.sizes[1] * y.channels)
    )
    # An image with few rows is also partitioned by channels.
    min_tasks = min(4 * get_thread_count(), partition_work(y.pixels * y.channels, 4)[0]) if threads != 1 else 1
    channels = round_up(ceil_divide(y.channels, ceil_divide(min_tasks, task_count)), lanes)
    task_count *= ceil_divide(y.channels, channels)
    should_prefetch = x.pixels * x.channels * x.start.dtype.itemsize > PREFETCH_THRESHOLD_BYTES
    return [
        _depthwise_forward(
            task_count,
            x,
            y,
            packed,
            window_h,
            window_w.pad,
            epilogue,
            rows_per_task,
            channels,
            should_prefetch,
            *_get_constexpr_arguments(window_w),
            lanes,
        )
    ]


@kernel
def _depthwise_backward_weights(
    task: int,
    x: ImageView,
    dy: ImageView,
    partial_sums: MatrixView,
    window_h: Window,
    pad_left: int,
    rows_per_task: int,
    taps: Constexpr[int],
    stride: Constexpr[int],
    dilation: Constexpr[int],
    pixels: Constexpr[int],
    span: Constexpr[int],
    lanes: Constexpr[int],
) -> None:
    """A row of taps at a time. A partial last vector overlaps the previous one, and has separate sums."""
    tap_offsets = scale_indices(get_index_range(0, taps, taps), partial_sums.row_stride)
    window_offsets = scale_indices(get_index_range(0, taps, taps), dilation * x.strides[1])
    span_offsets = scale_indices(get_index_range(0, span, span), x.strides[1])
    x_pixels = scale_indices(get_index_range(0, pixels, pixels), stride * x.strides[1])
    dy_pixels = scale_indices(get_index_range(0, pixels, pixels), dy.strides[1])
    extent = (window_h.size - 1) * window_h.dilation + 1
    for batch_row in range(task * rows_per_task, min((task + 1) * rows_per_task, dy.batch * dy.sizes[0])):
        image, row = divmod(batch_row, dy.sizes[0])
        top = row * window_h.stride - window_h.pad
        first_tap, end_tap = _get_valid_range(top, window_h.dilation, window_h.size, x.sizes[0])
        for start in range(0, dy.channels, lanes):
            c = min(start, dy.channels - lanes)
            dy_row = dy.start + (image * dy.batch_stride + row * dy.strides[0] + c)
            src = x.start + (image * x.batch_stride + top * x.strides[0] + c)
            for tap in range(first_tap, end_tap):
                inputs = src + tap * window_h.dilation * x.strides[0]
                # Each row of taps prefetches one of the input rows that the next output row adds.
                prefetch_row = src + (extent + min(tap, window_h.stride - 1)) * x.strides[0]
                sums, column = zeros(inputs, window_offsets, lanes), 0
                while column < dy.sizes[1]:
                    left, dy_pixel = column * stride - pad_left, dy_row + column * dy.strides[1]
                    lookahead = prefetch_row + (column * stride + tap % stride) * x.strides[1]
                    if left >= 0 and left + span <= x.sizes[1] and column + pixels <= dy.sizes[1]:
                        prefetch(lookahead, x_pixels)
                        prefetch(dy_pixel + dy.strides[0], dy_pixels)
                        window = load(inputs + left * x.strides[1], span_offsets, lanes)
                        sums = accumulate_window(sums, window, load(dy_pixel, dy_pixels, lanes), dilation, stride)
                        column += pixels
                        continue
                    prefetch(lookahead, 0)
                    prefetch(dy_pixel, dy.strides[0])
                    if x.sizes[1]:
                        first, end = _get_valid_range(left, dilation, taps, x.sizes[1])
                        clamped_offsets = clamp_indices(
                            window_offsets, left * x.strides[1], (x.sizes[1] - 1) * x.strides[1]
                        )
                        sums += keep_rows(load(inputs, clamped_offsets, lanes), first, end) * load(dy_pixel, 0, lanes)
                    column += 1
                dst = partial_sums.start + ((task * window_h.size + tap) * taps * partial_sums.row_stride + start)
                store(dst, tap_offsets, load(dst, tap_offsets, lanes) + sums)


def lower_backward_weights(descriptor: ConvolutionDescriptor, gradient: Pointer) -> list[Step]:
    x, dy, (window_h, window_w), filters = descriptor
    lanes = _choose_lanes(dy)
    tap_stride, full_count = round_up(dy.channels, lanes), dy.channels // lanes * lanes
    task_count, rows_per_task = partition_work(dy.batch * dy.sizes[0], 2 * dy.sizes[1] * dy.channels)
    size = filters.taps * tap_stride
    partial_sums, by_tap = allocate_scratch(task_count * size, gradient.dtype), allocate_scratch(size, gradient.dtype)

    def copy_to_caffe_layout(first: int, count: int, src_offset: int) -> list[KernelCall]:
        axes = [(count, filters.taps, 1), (filters.taps, 1, tap_stride)]
        return copy_strided(gradient + first * filters.taps, by_tap + src_offset, axes)

    tail_count = dy.channels - full_count
    return [
        *fill(partial_sums, [(task_count * size, 1)]),
        _depthwise_backward_weights(
            task_count,
            x,
            dy,
            MatrixView(partial_sums, tap_stride),
            window_h,
            window_w.pad,
            rows_per_task,
            *_get_constexpr_arguments(window_w),
            lanes,
        ),
        *add_rows(by_tap, MatrixView(partial_sums, size), task_count, size),
        *copy_to_caffe_layout(0, full_count, 0),
        *copy_to_caffe_layout(full_count, tail_count, tap_stride - tail_count),
    ]
