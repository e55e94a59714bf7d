"""One GPU: its context, streams and memory. Every driver call is made inside `with device`."""

import gc
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.cudadrv import driver
from numpy.typing import DTypeLike

from jitcaffe.errors import OutOfMemoryError, ResourceError
from jitcaffe.kernels.cuda.runtime.commands import Command, EventCommand, call_driver, get_driver, instantiate_graph
from jitcaffe.kernels.cuda.runtime.launch_queue import LaunchQueue
from jitcaffe.kernels.runtime.memory import Pointer

DeviceArray = Any
_MIN_COMPUTE_CAPABILITY = 7, 5  # the oldest that CUDA 13 supports
_OUT_OF_MEMORY_CODE = 2  # CUDA_ERROR_OUT_OF_MEMORY
_HOPPER_CAPABILITY = 9, 0
_initializing_process: int | None = None  # the ID of the process that first asked the driver for its devices


def check_not_forked() -> None:
    if _initializing_process not in (None, os.getpid()):
        raise ResourceError(
            f"CUDA was initialized in process {_initializing_process}, and cannot be used in a process forked from it: "
            "start workers with multiprocessing's 'spawn' or 'forkserver' method, or fork before the first use of a GPU"
        )


class CudaDevice:
    """All work runs in order on one non-blocking stream, which does not synchronize with other libraries' streams."""

    threads = 256  # per block
    warp = 32  # threads per warp
    blocks_per_multiprocessor = 8
    arithmetic = "fma"  # of float32 GEMMs: one of `devices.ARITHMETIC_MODES`

    def __init__(self, number: int) -> None:
        self.number = number
        self._lock = threading.RLock()
        self._entry_count = 0
        self._gpu = cuda.gpus[number]
        self._read_properties()
        self.queue = LaunchQueue(self)
        with self:
            self.stream = self._create_stream()
            self.upload_stream = self._create_stream()

    def __repr__(self) -> str:
        return f"GPU {self.number} ({self.name})"

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has the warpgroup instructions: later architectures replace them."""
        return self.capability == _HOPPER_CAPABILITY

    def _create_stream(self) -> Any:
        flags = get_driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return cuda.external_stream(int(call_driver("cuStreamCreate", flags)))

    def create_event(self) -> Any:
        return cuda.event(timing=False)

    def _read_properties(self) -> None:
        name = self._gpu.name
        self.name: str = name.decode() if isinstance(name, bytes) else name
        self.capability: tuple[int, int] = tuple(self._gpu.compute_capability)
        self.multiprocessors: int = self._gpu.MULTIPROCESSOR_COUNT
        if self.capability < _MIN_COMPUTE_CAPABILITY:
            actual = "{}.{}".format(*self.capability)
            required = "{}.{}".format(*_MIN_COMPUTE_CAPABILITY)
            raise ResourceError(f"{self} has compute capability {actual}, but jitcaffe needs {required} or later")

    def __enter__(self) -> None:
        check_not_forked()  # before the lock, which a thread of the parent may have held
        self._lock.acquire()
        self._entry_count += 1
        if self._entry_count == 1:
            try:
                self._push_context()
            except BaseException as error:
                self._release_lock(error)
                raise

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._entry_count == 1:
                self._pop_context()
        finally:
            self._release_lock(error)

    @cached_property
    def _context(self) -> Any:
        """The primary context, which CuPy and PyTorch use too."""
        with self._gpu:
            return call_driver("cuCtxGetCurrent")

    def _push_context(self) -> None:
        call_driver("cuCtxPushCurrent", self._context)

    def _pop_context(self) -> None:
        call_driver("cuCtxPopCurrent")

    def _release_lock(self, error: BaseException | None) -> None:
        """Release the lock, and translate a driver or toolchain `error` into a `ResourceError`."""
        self._entry_count -= 1
        self._lock.release()
        # By name, as cuda.core keeps its class private and the simulator has none of them.
        if type(error).__name__ in ("CudaAPIError", "CudaDriverError", "CUDAError"):
            raise ResourceError(f"{self} failed: {str(error).rstrip('.')}") from error
        if type(error).__name__ in ("DynamicLibNotFoundError", "NvvmSupportError", "NvrtcSupportError"):
            raise ResourceError("CUDA's compiler libraries are missing: pip install 'jitcaffe[cuda]'") from error

    def allocate(self, count: int, dtype: DTypeLike) -> DeviceArray:
        """Allocate `count` uninitialized elements, or raise `OutOfMemoryError`."""
        array = self._try_allocate(count, dtype)
        if array is None:
            gc.collect()  # dropped nets may still hold memory
            array = self._try_allocate(count, dtype)
        if array is None:
            free_mib, total_mib = (byte_count / 2**20 for byte_count in cuda.current_context().get_memory_info())
            requested_mib = count * np.dtype(dtype).itemsize / 2**20
            details = f"{requested_mib:,.1f} MiB are needed, and {free_mib:,.1f} of {total_mib:,.0f} MiB are free"
            raise OutOfMemoryError(f"{self} is out of memory: {details}; try a smaller batch")
        return array

    def _try_allocate(self, count: int, dtype: DTypeLike) -> DeviceArray | None:
        try:
            return cuda.device_array(max(count, 1), dtype, stream=self.stream)
        except driver.CudaAPIError as error:
            if error.code != _OUT_OF_MEMORY_CODE:
                raise
            return None

    def clear(self, array: DeviceArray) -> None:
        driver.device_memset(array, 0, array.nbytes, stream=self.stream)

    def get_address(self, array: DeviceArray) -> int:
        return int(array.device_ctypes_pointer.value)

    def get_kernel_pointer(self, array: DeviceArray, byte_offset: int, pointer: Pointer, is_written: bool) -> Any:
        """The kernel argument for `pointer`, which is at `byte_offset` in `array`. For null, `array` is None."""
        return 0 if array is None else self.get_address(array) + byte_offset

    def create_array_view(
        self, array: DeviceArray, byte_offset: int, dtype: np.dtype, shape: tuple[int, ...]
    ) -> DeviceArray:
        """A view of `array` from `byte_offset`, which keeps its memory alive."""
        address = self.get_address(array) + byte_offset
        interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
        return cuda.from_cuda_array_interface(interface, owner=array, sync=False)

    def synchronize(self) -> None:
        with self:
            self.queue.flush()
            self.stream.synchronize()

    def start_commands(self, commands: Sequence[Command], stream: Any = None) -> None:
        """Enqueue `commands` on `stream`, or else on the main stream ahead of the launches in `queue`."""
        handle = int(stream or self.stream)
        for command in commands:
            command.start(handle)

    def create_graph(self, commands: Sequence[Command], dependencies: Sequence[Sequence[int]]) -> Callable[[], None]:
        """Return a function that launches `commands` as a CUDA graph. `dependencies[i]` precede `commands[i]`."""
        return instantiate_graph(commands, dependencies, int(self.stream))

    def time_commands(self, commands: Sequence[Command], may_join_graph: bool) -> list[float]:
        """Run `commands` in sequence and return the seconds of each, less host overhead if `may_join_graph`."""
        self.synchronize()
        if not may_join_graph:
            return [self._time_on_host(command) for command in commands]
        events = [cuda.event() for _ in range(len(commands) + 1)]
        sequence: list[Command] = [EventCommand(events[0])]
        for command, event in zip(commands, events[1:], strict=True):
            sequence += command, EventCommand(event)
        self.create_graph(sequence, [[], *([index] for index in range(len(sequence) - 1))])()
        self.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]

    def _time_on_host(self, command: Command) -> float:
        start = time.perf_counter()
        self.start_commands([command])
        self.synchronize()
        return time.perf_counter() - start


def get_device_count() -> int:
    """The number of GPUs. Raises `ResourceError` with the cause if there are none."""
    global _initializing_process
    check_not_forked()
    try:
        count = len(cuda.gpus)
    except Exception as error:  # each layer under numba has its own class for a missing driver
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ResourceError(f"no usable NVIDIA driver and GPU were found ({reason})") from error
    if not count:
        raise ResourceError("the NVIDIA driver detects no GPU; is CUDA_VISIBLE_DEVICES empty?")
    _initializing_process = os.getpid()
    return count
