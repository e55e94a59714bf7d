"""Measures the machine's peak arithmetic rate and memory bandwidth, and a pass's fraction of that roofline."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.devices import get_backend
from jitcaffe.kernels.cpu.runtime.executable import CpuExecutable, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes, get_thread_count
from jitcaffe.kernels.cpu.runtime.vector import load, spread, store
from jitcaffe.kernels.runtime.device_context import current_device
from jitcaffe.kernels.runtime.memory import Pointer, allocate, wrap_array
from jitcaffe.kernels.runtime.steps import Executable
from jitcaffe.timer import get_synchronized_time

_ACCUMULATOR_COUNT = 12  # enough independent sums to hide the latency of two FMA units, while fitting in registers
_REPEAT_COUNT = 1 << 16
_MIN_BYTES = 1 << 16
_MAX_BYTES = 1 << 28
_MEASUREMENT_SECONDS = 0.05


@kernel
def _run_fma_loop(task: int, values: Pointer, repeat_count: int, width: Constexpr[int]) -> None:
    task_values = values + task * width
    sums = load(task_values, 0, width)
    factor = spread(task_values, 0, width)
    for _ in range(repeat_count):
        sums = sums * factor + factor
    store(task_values, 0, sums)


@kernel
def _stream_reads(task: int, x: Pointer, y: Pointer, elements_per_task: int, lanes: Constexpr[int]) -> None:
    sums = load(x, task * elements_per_task, lanes)
    for index in range(task * elements_per_task + lanes, (task + 1) * elements_per_task, lanes):
        sums += load(x, index, lanes)
    store(y, task * lanes, sums)


def _measure_best_seconds(executable: Executable) -> float:
    times = list[float]()
    executable()
    while len(times) < 5 or sum(times) < _MEASUREMENT_SECONDS:
        start = get_synchronized_time()
        executable()
        times.append(get_synchronized_time() - start)
    return min(times)


@cache
def _measure_cpu_flops(dtype: np.dtype) -> float:
    task_count = 8 * get_thread_count()
    width = _ACCUMULATOR_COUNT * get_register_lanes(dtype)
    kernel_call = _run_fma_loop(task_count, wrap_array(allocate(task_count * width, dtype)), _REPEAT_COUNT, width)
    return 2 * task_count * width * _REPEAT_COUNT / _measure_best_seconds(CpuExecutable([kernel_call]))


@cache
def _measure_cpu_bandwidth(byte_count: int) -> float:
    """Return the bytes per second at which all threads repeatedly read `byte_count` bytes, from cache if they fit."""
    lanes = 8 * get_register_lanes(np.float32)
    task_count, elements_per_task = partition_work(byte_count // 4, multiple=lanes)
    x = allocate(task_count * elements_per_task, np.float32)
    y = allocate(task_count * lanes, np.float32)
    x[:] = 1  # untouched pages would all map to the zero page
    repeat_count = max(1, (1 << 24) // byte_count)
    kernel_call = _stream_reads(task_count, wrap_array(x), wrap_array(y), elements_per_task, lanes)
    return repeat_count * x.nbytes / _measure_best_seconds(CpuExecutable([kernel_call] * repeat_count))


@cache
def _measure_gpu_peaks(device: object, dtype: np.dtype) -> list[float]:
    """Return the peak FLOP/s and bytes per second of the thread's GPU. `device` is only the cache key."""
    from jitcaffe.lab.gpu_peak import create_copy_workload, create_fma_workload  # which needs the `cuda` extra

    workloads: list[tuple[Any, int]] = [create_fma_workload(dtype), create_copy_workload()]
    return [amount / _measure_best_seconds(get_backend().build_executable(steps)) for steps, amount in workloads]


class Throughput(NamedTuple):
    """A rate in the unit of the pass's bound, compute or memory, and its fraction of that bound's peak."""

    rate: float
    unit: str
    share: float

    @classmethod
    def of(cls, flops: int, elements: int, dtype: np.dtype, seconds: float) -> "Throughput":
        """`elements` counts what the pass reads and writes. The peaks are those of the thread's device."""
        byte_count = elements * dtype.itemsize
        if current_device.gpu:
            peak_flops, peak_bandwidth = _measure_gpu_peaks(current_device.gpu, dtype)
            compute_seconds = flops / peak_flops
            memory_seconds = byte_count / peak_bandwidth
        else:
            power_of_two_bytes = 1 << byte_count.bit_length() >> 1
            working_set_bytes = min(max(power_of_two_bytes, _MIN_BYTES), _MAX_BYTES)
            memory_seconds = byte_count / _measure_cpu_bandwidth(working_set_bytes)
            compute_seconds = flops / _measure_cpu_flops(dtype) if flops else 0
        amount, unit = (flops, "GFLOP/s") if compute_seconds > memory_seconds else (byte_count, "GB/s")
        return cls(amount / seconds / 1e9, unit, max(compute_seconds, memory_seconds) / seconds)

    def cells(self) -> tuple[str, str]:
        return f"{self.rate:.1f} {self.unit}", f"{self.share:.0%}"
