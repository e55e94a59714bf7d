"""Top-k along an axis. Among equal values, the higher index ranks first."""

import math
from typing import Any

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32
from jitcaffe.kernels.cuda.runtime.jit import (
    MAX_BLOCK_THREADS,
    CudaKernel,
    Launch,
    Out,
    Scalar,
    device_function,
    kernel_template,
)
from jitcaffe.kernels.cuda.runtime.threads import block_stride_rows, group_stride_range, reduce_group_max
from jitcaffe.kernels.cuda.softmax import get_class_reduction_config
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.formula import ordering
from jitcaffe.kernels.runtime.memory import Pointer

_is_below: Any = device_function(vars(ordering.is_below)["function"])


@kernel_template
def _create_top_k_kernel(scalar_type: Scalar) -> CudaKernel:
    def find_top_k(x: MatrixView, view: ChannelView, k: int, indices: Out[MatrixView], values: Out[MatrixView]) -> None:
        """Each reduction group scans its row `k` times, each time for the largest value below the previous one."""
        value_scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        index_scratch = cuda.shared.array(MAX_BLOCK_THREADS, np.int64)
        for first in block_stride_rows(view.outer * view.inner):
            position = first + cuda.threadIdx.y
            last_value = scalar_type(math.inf)
            last_index = view.channels
            outer, inner = divmod_u32(position, view.inner)
            for rank in range(k):
                local_value = scalar_type(-math.inf)
                local_index = -1
                for channel in group_stride_range(view.channels if outer < view.outer else 0):
                    value = x.start[outer * x.row_stride + channel * view.inner + inner]
                    if _is_below(local_value, local_index, value, channel) and _is_below(
                        value, channel, last_value, last_index
                    ):
                        local_value = value
                        local_index = channel
                last_value = reduce_group_max(value_scratch, local_value)
                last_index = reduce_group_max(index_scratch, local_index if local_value == last_value else -1)
                if outer < view.outer and cuda.threadIdx.x == 0:  # only NaNs are left if no index was found
                    indices.start[position * indices.row_stride + rank] = scalar_type(max(last_index, 0))
                    values.start[position * values.row_stride + rank] = (
                        last_value if last_index >= 0 else scalar_type(math.nan)
                    )

    return CudaKernel(find_top_k)


def find_column_maxima(x: Pointer, view: ChannelView, indices: Pointer, values: Pointer) -> Launch:
    matrix = MatrixView(x, view.channels * view.inner)
    return _create_top_k_kernel(x.dtype.type)(
        get_class_reduction_config(view), matrix, view, 1, MatrixView(indices, 1), MatrixView(values, 1)
    )


def find_row_top_k(x: MatrixView, rows: int, columns: int, k: int, indices: MatrixView, values: MatrixView) -> Launch:
    view = ChannelView(rows, columns, 1)
    return _create_top_k_kernel(x.start.dtype.type)(get_class_reduction_config(view), x, view, k, indices, values)
