"""Kernels on class scores, which are contiguous arrays of shape (outer, classes, inner), and on their labels."""

import math

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like, divmod_u32, trunc
from jitcaffe.kernels.cuda.runtime.jit import (
    MAX_BLOCK_THREADS,
    CudaKernel,
    Launch,
    Out,
    Scalar,
    device_function,
    kernel_template,
)
from jitcaffe.kernels.cuda.runtime.threads import (
    block_stride_rows,
    get_1d_launch_config,
    get_row_reduction_config,
    grid_stride_range,
    group_stride_range,
    reduce_group_sum,
)
from jitcaffe.kernels.cuda.softmax import get_class_reduction_config, locate_scores
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.runtime.memory import Pointer


@device_function
def _get_class_index(index: Pointer, position: int, classes: int) -> int:
    """`index[position]`, or -1 if it is out of range, as it can be when it predates a reshape."""
    return int(index[position]) if cast_like(index, 0) <= index[position] < cast_like(index, classes) else -1


@kernel_template
def _create_read_labels_kernel(scalar_type: Scalar) -> CudaKernel:
    def read_labels(
        labels: Pointer, index: Out[Pointer], count: Out[Pointer], size: int, classes: int, ignored: Scalar
    ) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        label_count = scalar_type(0)
        for offset in group_stride_range(size):
            label = trunc(labels[offset])
            is_class = scalar_type(0) <= label < scalar_type(classes)
            index[offset] = label if is_class and label != ignored else scalar_type(-1)
            if label != ignored:
                label_count += scalar_type(1) if is_class else scalar_type(math.nan)
        label_count = reduce_group_sum(scratch, label_count)
        if cuda.threadIdx.x == 0:
            count[0] = label_count

    return CudaKernel(read_labels)


def read_labels(labels: Pointer, index: Pointer, count: Pointer, size: int, classes: int, ignored: float) -> Launch:
    scalar_type = labels.dtype.type
    return _create_read_labels_kernel(scalar_type)(
        get_row_reduction_config(1, size), labels, index, count, size, classes, scalar_type(ignored)
    )


@CudaKernel
def _gather_class_scores(x: Pointer, index: Pointer, y: Out[Pointer], view: ChannelView) -> None:
    for position in grid_stride_range(view.outer * view.inner):
        label = _get_class_index(index, position, view.channels)
        y[position] = x[locate_scores(position, view)[0] + label * view.inner] if label >= 0 else cast_like(y, 1)


def gather_class_scores(x: Pointer, index: Pointer, y: Pointer, view: ChannelView) -> Launch:
    return _gather_class_scores(get_1d_launch_config(view.pixels), x, index, y, view)


@CudaKernel
def _scatter_class_scores(x: Pointer, index: Pointer, y: Out[Pointer], rows: int, classes: int) -> None:
    for offset in grid_stride_range(rows * classes):
        row, class_index = divmod_u32(offset, classes)
        y[offset] = x[row] if _get_class_index(index, row, classes) == class_index else cast_like(y, 0)


def scatter_class_scores(x: Pointer, index: Pointer, y: Pointer, rows: int, classes: int) -> Launch:
    return _scatter_class_scores(get_1d_launch_config(rows * classes), x, index, y, rows, classes)


@CudaKernel
def _gather_class_rows(matrix: Pointer, index: Pointer, y: Out[Pointer], rows: int, classes: int) -> None:
    for offset in grid_stride_range(rows * classes):
        row, class_index = divmod_u32(offset, classes)
        label = _get_class_index(index, row, classes)
        y[offset] = matrix[label * classes + class_index] if label >= 0 else cast_like(y, 0)


def gather_class_rows(matrix: Pointer, index: Pointer, y: Pointer, rows: int, classes: int) -> Launch:
    return _gather_class_rows(get_1d_launch_config(rows * classes), matrix, index, y, rows, classes)


@CudaKernel
def _find_top_k_hits(x: Pointer, hits: Out[Pointer], view: ChannelView, top_k: int) -> None:
    """On entry, `hits` holds the score of each position's own class."""
    scratch = cuda.shared.array(MAX_BLOCK_THREADS, np.int64)
    for first in block_stride_rows(view.outer * view.inner):
        position = first + cuda.threadIdx.y
        rank = 0
        start, classes = locate_scores(position, view)
        for class_index in group_stride_range(classes):
            rank += 1 if x[start + class_index * view.inner] >= hits[position] else 0
        rank = reduce_group_sum(scratch, rank)
        if classes and cuda.threadIdx.x == 0:
            hits[position] = cast_like(hits, 1 if rank <= top_k else 0)


def find_top_k_hits(x: Pointer, index: Pointer, hits: Pointer, view: ChannelView, top_k: int) -> list[Launch]:
    return [
        gather_class_scores(x, index, hits, view),
        _find_top_k_hits(get_class_reduction_config(view), x, hits, view, top_k),
    ]


@kernel_template
def _create_class_means_kernel(scalar_type: Scalar) -> CudaKernel:
    def compute_class_means(x: Pointer, index: Pointer, means: Out[Pointer], size: int, classes: int) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        for first in block_stride_rows(classes):
            class_index = first + cuda.threadIdx.y
            total = scalar_type(0)
            count = scalar_type(0)
            for offset in group_stride_range(size):
                if _get_class_index(index, offset, classes) == class_index:
                    total = total + x[offset]
                    count = count + scalar_type(1)
            total = reduce_group_sum(scratch, total)
            count = reduce_group_sum(scratch, count)
            if class_index < classes and cuda.threadIdx.x == 0:
                means[class_index] = total / max(count, scalar_type(1))

    return CudaKernel(compute_class_means)


def compute_class_means(x: Pointer, index: Pointer, means: Pointer, size: int, classes: int) -> Launch:
    return _create_class_means_kernel(x.dtype.type)(
        get_row_reduction_config(classes, size), x, index, means, size, classes
    )


@kernel_template
def _create_softmax_backward_kernel(scalar_type: Scalar) -> CudaKernel:
    def softmax_backward(dy: Pointer, y: Pointer, dx: Out[Pointer], view: ChannelView) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        for first in block_stride_rows(view.outer * view.inner):
            start, classes = locate_scores(first + cuda.threadIdx.y, view)
            dot = scalar_type(0)
            for class_index in group_stride_range(classes):
                dot += dy[start + class_index * view.inner] * y[start + class_index * view.inner]
            dot = reduce_group_sum(scratch, dot)
            for class_index in group_stride_range(classes):
                offset = start + class_index * view.inner
                dx[offset] = (dy[offset] - dot) * y[offset]

    return CudaKernel(softmax_backward)


def softmax_backward(dy: Pointer, y: Pointer, dx: Pointer, view: ChannelView) -> Launch:
    return _create_softmax_backward_kernel(y.dtype.type)(get_class_reduction_config(view), dy, y, dx, view)


@CudaKernel
def _softmax_loss_backward(
    probabilities: Pointer, index: Pointer, dy: Pointer, divisor: Pointer, dx: Out[Pointer], view: ChannelView
) -> None:
    factor = dy[0] / divisor[0]
    for offset in grid_stride_range(view.outer * view.channels * view.inner):
        row, inner = divmod_u32(offset, view.inner)
        outer, class_index = divmod_u32(row, view.channels)
        label = _get_class_index(index, outer * view.inner + inner, view.channels)
        dx[offset] = (
            (probabilities[offset] - cast_like(dx, 1 if class_index == label else 0)) * factor
            if label >= 0
            else cast_like(dx, 0)
        )


def softmax_loss_backward(
    probabilities: Pointer, index: Pointer, dy: Pointer, divisor: Pointer, dx: Pointer, view: ChannelView
) -> Launch:
    return _softmax_loss_backward(get_1d_launch_config(math.prod(view)), probabilities, index, dy, divisor, dx, view)
