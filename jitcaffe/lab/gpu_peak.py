"""Workloads that measure the peak arithmetic rate and memory bandwidth of the thread's GPU."""

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.copy import copy_strided
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, LaunchConfig, Out, Scalar, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import get_current_device, get_resident_block_count
from jitcaffe.kernels.runtime.memory import Pointer, allocate_zeros

_ACCUMULATOR_COUNT = 8  # independent sums per thread
_REPEAT_COUNT = 1 if IS_SIMULATED else 1 << 13
_COPY_BYTES = 1 << (10 if IS_SIMULATED else 27)  # read, and as many written; larger than any GPU's cache


@kernel_template
def _create_fma_kernel(scalar_dtype: Scalar) -> CudaKernel:
    def run_fma_loop(values: Out[Pointer], repeat_count: int) -> None:
        offset = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * _ACCUMULATOR_COUNT
        sums = cuda.local.array(_ACCUMULATOR_COUNT, scalar_dtype)
        factor = values[offset]
        for accumulator in range(_ACCUMULATOR_COUNT):
            sums[accumulator] = values[offset + accumulator]
        for _ in range(repeat_count):
            for step in range(_ACCUMULATOR_COUNT * _ACCUMULATOR_COUNT):
                sums[step % _ACCUMULATOR_COUNT] = sums[step % _ACCUMULATOR_COUNT] * factor + factor
        for accumulator in range(_ACCUMULATOR_COUNT):
            values[offset + accumulator] = sums[accumulator]

    return CudaKernel(run_fma_loop)


def create_fma_workload(dtype: np.dtype) -> tuple[list[Launch], int]:
    """Return launches that only multiply and add, without tensor cores, and their FLOP count."""
    sum_count = get_resident_block_count() * get_current_device().threads * _ACCUMULATOR_COUNT
    launch_config = LaunchConfig((get_resident_block_count(),), (get_current_device().threads,))
    launch = _create_fma_kernel(dtype.type)(launch_config, allocate_zeros(sum_count, dtype), _REPEAT_COUNT)
    return [launch], 2 * sum_count * _ACCUMULATOR_COUNT * _REPEAT_COUNT


def create_copy_workload() -> tuple[list[Launch], int]:
    """Return launches that only copy, and the number of bytes that they read and write."""
    count = _COPY_BYTES // 4
    return copy_strided(
        allocate_zeros(count, np.float32), allocate_zeros(count, np.float32), [(count, 1, 1)]
    ) * 4, 8 * _COPY_BYTES
