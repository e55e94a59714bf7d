"""Random masks. Each element is a hash of a key and of its index, so no thread count changes it."""

import numpy as np

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.formula.hashing import mix_bits
from jitcaffe.kernels.runtime.memory import Pointer


@kernel
def _generate_random_mask(
    task: int, key: Pointer, y: Pointer, count: int, threshold: int, value: float, elements_per_task: int
) -> None:
    low, high, limit = np.uint32(key[0]), np.uint32(key[0] >> np.uint64(32)), np.uint32(threshold)
    first = task * elements_per_task
    counter, dst = np.uint32(first), y + first
    for index in range(min(elements_per_task, count - first)):
        bits = mix_bits(np.uint32(mix_bits(np.uint32(counter ^ low)) + high))
        dst[index] = value if bits >= limit else 0.0
        counter = np.uint32(counter + np.uint32(1))


def generate_random_mask(key: Pointer, y: Pointer, count: int, ratio: float, value: float) -> KernelCall:
    task_count, elements_per_task = partition_work(count, 2, 64)
    return _generate_random_mask(task_count, key, y, count, int(ratio * 2**32), float(value), elements_per_task)
