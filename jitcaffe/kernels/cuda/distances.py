"""Squared distances between two arrays."""

from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import is_non_null
from jitcaffe.kernels.cuda.runtime.jit import MAX_BLOCK_THREADS, CudaKernel, Launch, Out, Scalar, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import (
    block_stride_rows,
    get_row_reduction_config,
    group_stride_range,
    reduce_group_sum,
)
from jitcaffe.kernels.runtime.memory import Pointer


@kernel_template
def _create_squared_distances_kernel(scalar_type: Scalar) -> CudaKernel:
    def compute_squared_distances(
        a: Pointer,
        b: Pointer,
        difference: Out[Pointer],
        squares: Out[Pointer],
        count: int,
        chunk_count: int,
        chunk_size: int,
    ) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, scalar_type)
        for first in block_stride_rows(chunk_count):
            chunk = first + cuda.threadIdx.y
            total = scalar_type(0)
            for index in group_stride_range(min(chunk_size, count - chunk * chunk_size)):
                offset = chunk * chunk_size + index
                delta = a[offset] - b[offset]
                total += delta * delta
                if is_non_null(difference):
                    difference[offset] = delta
            total = reduce_group_sum(scratch, total)
            if chunk < chunk_count and cuda.threadIdx.x == 0:
                squares[chunk] = total

    return CudaKernel(compute_squared_distances)


def compute_squared_distances(
    a: Pointer, b: Pointer, difference: Pointer, squares: Pointer, count: int, chunk_count: int, chunk_size: int
) -> Launch:
    return _create_squared_distances_kernel(a.dtype.type)(
        get_row_reduction_config(chunk_count, chunk_size), a, b, difference, squares, count, chunk_count, chunk_size
    )
