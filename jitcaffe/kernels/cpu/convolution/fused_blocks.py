"""Fused pointwise and depthwise convolutions, computed in row tiles so that the intermediate maps stay in L2."""

import math
from collections.abc import Sequence

from jitcaffe.kernels.cpu.convolution import depthwise, direct
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, Pipeline, allocate_per_worker
from jitcaffe.kernels.cpu.runtime.machine import get_cache_size, get_thread_count
from jitcaffe.kernels.descriptors.fused_block import FusedConvolution
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, ImageView, Window
from jitcaffe.kernels.runtime.memory import ceil_divide, round_up

_L2_BUDGET = 1.25  # for a tile's maps, relative to L2; a few spilled lines cost less than smaller tiles
_MAX_RECOMPUTED_FRACTION = 0.3  # of a tile's rows, which an adjacent tile computes too

Shape = tuple[int, ...]


def _get_row_ranges(row_windows: Sequence[Window], shapes: Sequence[Shape], first: int, count: int) -> list[range]:
    """The rows of each map, from the input on, that some rows of the last one depend on."""
    ranges = [range(first, min(first + count, shapes[-1][2]))]
    for window, shape in zip(reversed(row_windows), reversed(shapes[:-1]), strict=True):
        start = max(0, ranges[0].start * window.stride - window.pad)
        ranges.insert(0, range(start, min(window.get_input_end(ranges[0].stop), shape[2])))
    return ranges


def _get_max_row_counts(row_windows: Sequence[Window], shapes: Sequence[Shape], count: int) -> list[int]:
    """How many rows of each map a tile of `count` output rows may need."""
    rows = [count]
    for window, shape in zip(reversed(row_windows), reversed(shapes[:-1]), strict=True):
        rows.insert(0, min(window.get_input_end(rows[0]) + window.pad, shape[2]))
    return rows


def _is_batch_parallel(batch: int) -> bool:
    """Whether each thread computes whole images instead of row tiles of one image."""
    return batch % get_thread_count() == 0 or batch >= 4 * get_thread_count()


def choose_tile_height(row_windows: Sequence[Window], shapes: Sequence[Shape], itemsize: int) -> int:
    """The output rows per tile, or 0 if fusion is slower. `shapes` has the input's and each result's."""
    batch, _, height, _ = shapes[-1]
    capacity, pad = int(get_cache_size(2) * _L2_BUDGET) // itemsize, max(window.pad for window in row_windows)
    threads_per_image = 1 if _is_batch_parallel(batch) else get_thread_count()
    intermediates = sum(math.prod(shape[1:]) for shape in shapes[1:-1])
    if 2 * batch * intermediates <= get_thread_count() * capacity or any(
        window.pad > window.extent // 2 for window in row_windows
    ):
        return 0
    for tile_count in range(
        round_up(max(intermediates // capacity, 2 * threads_per_image - 1), threads_per_image),
        height + 1,
        threads_per_image,
    ):
        count = ceil_divide(height, tile_count)
        rows = _get_max_row_counts(row_windows, shapes, count)
        tile_size = sum(n * shape[1] * shape[3] for n, shape in zip(rows[1:-1], shapes[1:-1], strict=True))
        if tile_size <= capacity and ceil_divide(height, count) % threads_per_image == 0:
            recomputed_fraction = rows[1] * height / (count * shapes[1][2]) - 1
            return count if recomputed_fraction <= _MAX_RECOMPUTED_FRACTION and (height - 1) % count + 1 >= pad else 0
    return 0


def lower_fused_block(
    x: ImageView, y: ImageView, convolutions: Sequence[FusedConvolution], shapes: Sequence[Shape], height: int
) -> list[Pipeline]:
    row_windows, tile_count = [convolution.windows[0] for convolution in convolutions], ceil_divide(y.sizes[0], height)
    max_shapes = zip(_get_max_row_counts(row_windows, shapes, height)[1:-1], shapes[1:-1], strict=True)
    intermediates = [allocate_per_worker(rows * shape[1] * shape[3], y.start.dtype) for rows, shape in max_shapes]
    is_batch_parallel = _is_batch_parallel(y.batch)
    x_step = (
        x.batch_stride
        if is_batch_parallel
        else height * math.prod(window.stride for window in row_windows) * x.strides[0]
    )
    y_step = y.batch_stride if is_batch_parallel else height * y.strides[0]

    def lower_stages(image: int, row_tile: int) -> list[KernelCall]:
        """The pointers are relative to block 0, and the pipeline advances them."""
        rows, block = (
            _get_row_ranges(row_windows, shapes, row_tile * height, height),
            image if is_batch_parallel else row_tile,
        )
        x_offset = image * x.batch_stride + rows[0].start * x.strides[0] - block * x_step
        y_offset = image * y.batch_stride + rows[-1].start * y.strides[0] - block * y_step
        inner = zip(intermediates, shapes[1:-1], rows[1:-1], strict=True)
        images = [
            x._replace(start=(x.start + x_offset).with_block_stride(x_step), batch=1, sizes=(len(rows[0]), x.sizes[1])),
            *(
                ImageView.channels_last(start, (1, shape[1], len(row_range), shape[3]))
                for start, shape, row_range in inner
            ),
            y._replace(
                start=(y.start + y_offset).with_block_stride(y_step), batch=1, sizes=(len(rows[-1]), y.sizes[1])
            ),
        ]
        calls: list[KernelCall] = []
        for index, ((window_h, window_w), filters, weights, epilogue) in enumerate(convolutions):
            window_h = window_h._replace(pad=window_h.pad + rows[index].start - rows[index + 1].start * window_h.stride)
            descriptor = ConvolutionDescriptor(images[index], images[index + 1], (window_h, window_w), filters)
            tile_epilogue = epilogue._replace(residual=(epilogue.residual + y_offset).with_block_stride(y_step))
            lower_forward = depthwise.lower_forward if filters.groups > 1 else direct.lower_forward
            calls += (
                step
                for step in lower_forward(descriptor, weights, tile_epilogue, threads=1)
                if isinstance(step, KernelCall)
            )
        return calls

    if is_batch_parallel:
        image_calls = [call for row_tile in range(tile_count) for call in lower_stages(0, row_tile)]
        return [Pipeline(y.batch, image_calls, image_calls)]
    return [
        Pipeline(tile_count, lower_stages(image, 1), lower_stages(image, tile_count - 1), lower_stages(image, 0))
        for image in range(y.batch)
    ]
