"""Softmax along any axis, with one reduction group for each position."""

import math

from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import at_least, divmod_u32, exp
from jitcaffe.kernels.cuda.runtime.jit import (
    MAX_BLOCK_THREADS,
    CudaKernel,
    Launch,
    LaunchConfig,
    Out,
    Scalar,
    device_function,
    kernel_template,
)
from jitcaffe.kernels.cuda.runtime.threads import (
    block_stride_rows,
    get_row_reduction_config,
    group_stride_range,
    reduce_group_max,
    reduce_group_sum,
)
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.runtime.memory import Pointer


def get_class_reduction_config(view: ChannelView) -> LaunchConfig:
    """If the class axis is strided, groups have one thread, so that a warp's loads coalesce."""
    return get_row_reduction_config(view.pixels, view.channels if view.inner == 1 else 1)


@device_function
def locate_scores(position: int, view: ChannelView) -> tuple[int, int]:
    """The offset of the first score of `position`, and the class count, which is 0 if `position` is out of range."""
    outer, inner = divmod_u32(position, view.inner)
    return outer * view.channels * view.inner + inner, view.channels if outer < view.outer else 0


@kernel_template
def _create_softmax_kernel(scalar_type: Scalar) -> CudaKernel:
    def softmax_forward(x: Pointer, y: Out[Pointer], view: ChannelView) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        for first in block_stride_rows(view.outer * view.inner):
            start, classes = locate_scores(first + cuda.threadIdx.y, view)
            maximum = scalar_type(-math.inf)
            total = scalar_type(0)
            for class_index in group_stride_range(classes):
                maximum = at_least(maximum, x[start + class_index * view.inner])
            maximum = reduce_group_max(scratch, maximum)
            for class_index in group_stride_range(classes):
                y[start + class_index * view.inner] = exponential = exp(x[start + class_index * view.inner] - maximum)
                total += exponential
            total = reduce_group_sum(scratch, total)
            for class_index in group_stride_range(classes):
                y[start + class_index * view.inner] /= total

    return CudaKernel(softmax_forward)


def softmax_forward(x: Pointer, y: Pointer, outer: int, classes: int, inner: int) -> Launch:
    view = ChannelView(outer, classes, inner)
    return _create_softmax_kernel(y.dtype.type)(get_class_reduction_config(view), x, y, view)
