"""A device backed by numba's CUDA simulator, for machines without a GPU."""

import ctypes
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import DTypeLike

from jitcaffe.kernels.cuda.runtime.commands import Command, CopyCommand, HostCommand
from jitcaffe.kernels.cuda.runtime.device import CudaDevice, DeviceArray
from jitcaffe.kernels.runtime.memory import Pointer

_BARRIER_TIMEOUT_SECONDS = 120  # a longer wait means that a thread exited without reaching the barrier
_WARP_SIZE = 32
_namespaces: dict[str, dict[str, Any]] = {}  # the globals of each module with device code, by module name


class _CheckedPointer:
    """A pointer that checks bounds and write access. `start` is its byte offset in the allocation, or -1 for null."""

    def __init__(self, buffer: np.ndarray, offset: int, start: int, is_written: bool) -> None:
        self._buffer = buffer
        self._offset = offset
        self._is_written = is_written
        self.start = start
        self.dtype = buffer.dtype

    def __getitem__(self, index: int) -> Any:
        if index + self._offset < 0:
            raise IndexError(f"index {index} precedes the buffer")
        return self._buffer[index + self._offset]

    def __setitem__(self, index: int, value: Any) -> None:
        if index + self._offset < 0 or not self._is_written:
            raise IndexError(f"index {index} precedes the buffer, or the parameter is not marked as `Out`")
        self._buffer[index + self._offset] = value


class SimulatedDevice(CudaDevice):
    """A device with very small blocks, since each of its threads is a Python thread."""

    threads = 4
    warp = 2
    blocks_per_multiprocessor = 2

    def _push_context(self) -> None:
        """The simulator has no contexts."""

    _pop_context = _push_context

    def _create_stream(self) -> Any:
        return cuda.stream()

    def create_event(self) -> Any:
        return cuda.event()

    def _read_properties(self) -> None:
        self.name = "numba's simulator"
        self.capability = (8, 0)
        self.multiprocessors = 1

    def allocate(self, count: int, dtype: DTypeLike) -> DeviceArray:
        array = super().allocate(count, dtype)
        array._ary.view(np.uint8)[:] = 0xFF  # uninitialized reads give NaN
        return array

    def get_address(self, array: DeviceArray) -> int:
        return array._ary.ctypes.data

    def get_kernel_pointer(self, array: DeviceArray, byte_offset: int, pointer: Pointer, is_written: bool) -> Any:
        if array is None:
            return _CheckedPointer(np.empty(0, pointer.dtype), 0, -1, False)
        buffer_offset = byte_offset - pointer.offset * pointer.dtype.itemsize
        buffer = self.create_array_view(array, buffer_offset, pointer.dtype, (pointer.buffer.count,))._ary
        return _CheckedPointer(buffer, pointer.offset, byte_offset, is_written)

    def create_array_view(
        self, array: DeviceArray, byte_offset: int, dtype: np.dtype, shape: tuple[int, ...]
    ) -> DeviceArray:
        return (
            array.view(np.uint8)[byte_offset : byte_offset + math.prod(shape) * dtype.itemsize]
            .view(dtype)
            .reshape(shape)
        )

    def start_commands(self, commands: Sequence[Command], stream: Any = None) -> None:
        for command in commands:
            if isinstance(command, CopyCommand):
                ctypes.memmove(*command)
            elif isinstance(command, HostCommand):
                command.function()

    def create_graph(self, commands: Sequence[Command], dependencies: Sequence[Sequence[int]]) -> Callable[[], None]:
        """The last command that is ready runs first, so that a missing dependency changes the result."""
        order: dict[int, None] = {}
        while len(order) < len(commands):
            pending = (index for index in reversed(range(len(commands))) if index not in order)
            ready = (index for index in pending if all(dependency in order for dependency in dependencies[index]))
            order[next(ready)] = None
        return lambda: self.start_commands([commands[index] for index in order])

    def time_commands(self, commands: Sequence[Command], may_join_graph: bool) -> list[float]:
        return super().time_commands(commands, may_join_graph=False)


def register_device_function(function: Any) -> Any:
    """Replaces `cuda.jit`: returns `function`, and has its module's `cuda` set to the simulator's during launches."""
    if "cuda" in function.__globals__:
        _namespaces[function.__module__] = function.__globals__
    return function


class SimulatedLaunch:
    """One launch, whose threads run one at a time from barrier to barrier.

    By default numba's simulator starves its threads by polling them, lets two threads each allocate the same shared
    array, and swaps a module's `cuda` at every call.
    """

    def __init__(self, kernel: Callable[..., None], threads: int, shared_bytes: int) -> None:
        self._kernel = register_device_function(kernel)
        self.failures = list[Exception]()
        self._run_lock = threading.Lock()
        self._barrier = threading.Barrier(threads, timeout=_BARRIER_TIMEOUT_SECONDS)
        self._changed = threading.Condition(self._run_lock)
        self._warp_barriers = [
            threading.Barrier(_WARP_SIZE, timeout=_BARRIER_TIMEOUT_SECONDS) for _ in range(threads // _WARP_SIZE)
        ]
        self._shared: dict[tuple[Any, int], np.ndarray] = {}
        self._dynamic_shared = _allocate_poisoned(shared_bytes)
        self.block_state: dict[Any, Any] = {}  # for intrinsics; blocks run one after another

    def run_thread(self, simulated_cuda: Any, arguments: tuple[Any, ...]) -> None:
        thread = threading.current_thread()
        vars(thread).update(syncthreads=lambda: self._wait_at(self._barrier), is_alive=thread.join, launch=self)
        with self._run_lock, np.errstate(all="ignore"):  # a GPU does not signal overflow
            simulated_cuda.shared.array = self._get_shared_array
            _set_cuda_module(simulated_cuda)
            try:
                if not self.failures:
                    self._kernel(*arguments)
            except Exception as error:
                self.failures.append(error)
                self.notify_waiters()
                for barrier in self._barrier, *self._warp_barriers:
                    barrier.abort()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Let other threads run until one makes `condition` true, and calls `notify_waiters`."""
        if not self._changed.wait_for(lambda: condition() or self.failures, _BARRIER_TIMEOUT_SECONDS) or self.failures:
            raise TimeoutError("a simulated thread waits for a condition that no other thread fulfils")

    def notify_waiters(self) -> None:
        self._changed.notify_all()

    def gather_in_warp(self, value: Any) -> tuple[int, list[Any]]:
        """This thread's lane, and the values of all lanes of its warp. Each of them must call this."""
        warp, lane = divmod(vars(threading.current_thread())["thread_id"], _WARP_SIZE)
        values = self.block_state.setdefault(("warp", warp), [None] * _WARP_SIZE)
        values[lane] = value
        self._wait_at(self._warp_barriers[warp])
        gathered = values.copy()
        self._wait_at(self._warp_barriers[warp])
        return lane, gathered

    def _wait_at(self, barrier: threading.Barrier) -> None:
        self._run_lock.release()
        try:
            barrier.wait()
        finally:
            self._run_lock.acquire()

    def _get_shared_array(self, size: int, dtype: DTypeLike, alignment: int = 0) -> np.ndarray:
        if not size:
            return self._dynamic_shared.view(dtype)
        caller = sys._getframe(1)
        array = _allocate_poisoned(size * np.dtype(dtype).itemsize).view(dtype)
        return self._shared.setdefault((caller.f_code, caller.f_lasti), array)


def _allocate_poisoned(byte_count: int) -> np.ndarray:
    return np.full(byte_count, 0xFF, np.uint8)


def get_simulated_launch() -> SimulatedLaunch:
    """The launch that the calling thread belongs to."""
    return vars(threading.current_thread())["launch"]


def _set_cuda_module(module: Any) -> None:
    for namespace in _namespaces.values():
        namespace["cuda"] = module


def simulate(
    kernel: Callable[..., None], grid: tuple[int, ...], block: tuple[int, ...], arguments: Any, shared_bytes: int
) -> None:
    launch = SimulatedLaunch(kernel, math.prod(block), shared_bytes)
    try:
        cuda.jit(lambda: launch.run_thread(cuda, arguments))[grid, block]()
    finally:
        _set_cuda_module(cuda)
    if launch.failures:
        raise launch.failures[0]
