"""Squared distances between two arrays."""

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import load_first, store_first, total, zeros
from jitcaffe.kernels.runtime.memory import Pointer


@kernel
def _compute_squared_distances(
    task: int,
    a: Pointer,
    b: Pointer,
    difference: Pointer,
    squares: Pointer,
    count: int,
    chunk_count: int,
    length: int,
    chunks_per_task: int,
    lanes: Constexpr[int],
) -> None:
    for chunk in range(task * chunks_per_task, min((task + 1) * chunks_per_task, chunk_count)):
        sums, end = zeros(a, 0, lanes), min((chunk + 1) * length, count)
        for offset in range(chunk * length, end, lanes):
            delta = load_first(a, offset, lanes, end - offset) - load_first(b, offset, lanes, end - offset)
            sums += delta * delta
            if difference:
                store_first(difference, offset, delta, end - offset)
        squares[chunk] = total(sums)


def compute_squared_distances(
    a: Pointer, b: Pointer, difference: Pointer, squares: Pointer, count: int, chunk_count: int, length: int
) -> KernelCall:
    task_count, chunks_per_task = partition_work(chunk_count, length)
    lanes = 2 * get_register_lanes(a.dtype)
    return _compute_squared_distances(
        task_count, a, b, difference, squares, count, chunk_count, length, chunks_per_task, lanes
    )
