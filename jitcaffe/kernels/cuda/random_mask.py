"""Random masks, with the same bits as the CPU's."""

from typing import Any

import numpy as np

from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, Scalar, device_function
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.formula import hashing
from jitcaffe.kernels.runtime.memory import Pointer

_mix_bits: Any = device_function(vars(hashing.mix_bits)["function"])


@CudaKernel
def _generate_random_mask(key: Pointer, y: Out[Pointer], count: int, threshold: int, value: Scalar) -> None:
    low = np.uint32(key[0] & np.uint64(0xFFFFFFFF))
    high = np.uint32(key[0] >> np.uint64(32))
    for index in grid_stride_range(count):
        bits = _mix_bits(np.uint32(_mix_bits(np.uint32(np.uint32(index) ^ low)) + high))
        y[index] = value if bits >= threshold else cast_like(y, 0)


def generate_random_mask(key: Pointer, y: Pointer, count: int, ratio: float, value: float) -> Launch:
    return _generate_random_mask(get_1d_launch_config(count), key, y, count, int(ratio * 2**32), y.dtype.type(value))
