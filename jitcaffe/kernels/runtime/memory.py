"""Buffers with host and device coherence, and the pointers into them that kernels receive."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe.errors import OutOfMemoryError

CACHE_LINE = 64
HUGE_PAGE = 2 << 20


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_divide(value: int, divisor: int) -> int:
    return -(-value // divisor)


def allocate(count: int, dtype: DTypeLike) -> np.ndarray:
    """`count` zeros, aligned to a cache line or a huge page. The OS commits their pages on first use."""
    size = count * np.dtype(dtype).itemsize
    alignment = HUGE_PAGE if size >= HUGE_PAGE else CACHE_LINE
    try:
        raw = np.zeros(size + alignment, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"out of memory: cannot allocate {size / 2**20:,.0f} MiB") from None
    padding = -raw.ctypes.data % alignment
    return raw[padding : padding + size].view(dtype)


class DeviceBuffer(Protocol):
    """A GPU's copy of a buffer."""

    is_current: bool

    def download(self, array: np.ndarray) -> None: ...

    def copy(self) -> "DeviceBuffer": ...


class Buffer:
    """A flat array, with a copy on each GPU that uses it. Without `array`, it is zero, and allocated on first use.

    A scratch buffer is assigned memory in a shared `Workspace` when its executable is built.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "address",
        "count",
        "device_buffers",
        "dirty_device_buffer",
        "dtype",
        "is_scratch",
    )
    any_has_device_buffers: ClassVar[bool] = False

    def __init__(self, count: int, dtype: DTypeLike, array: np.ndarray | None = None, is_scratch: bool = False) -> None:
        self.count = count
        self.dtype = np.dtype(dtype)
        self.is_scratch = is_scratch
        self._array = array
        self.address = 0 if array is None else array.ctypes.data
        self.device_buffers: tuple[DeviceBuffer, ...] = ()
        self.dirty_device_buffer: DeviceBuffer | None = None  # set while the host array is stale

    @property
    def is_unallocated(self) -> bool:
        return self._array is None and self.dirty_device_buffer is None

    def set_host_array(self, array: np.ndarray) -> np.ndarray:
        """Use `array` as the host memory."""
        self._array, self.address = array, array.ctypes.data
        return array

    def get_host_array(self) -> np.ndarray:
        """The host array, allocated if necessary. It may be stale."""
        return self.set_host_array(allocate(self.count, self.dtype)) if self._array is None else self._array

    def read(self) -> np.ndarray:
        """The host array, downloaded if it is stale. The caller must not write to it."""
        if self.dirty_device_buffer:
            self.dirty_device_buffer.download(self.get_host_array())
            self.dirty_device_buffer = None
        return self.get_host_array()

    def read_for_write(self) -> np.ndarray:
        """The host array, for reading and writing. The device copies become stale."""
        array = self.read()
        for device_buffer in self.device_buffers:
            device_buffer.is_current = False
        return array

    def overwrite(self) -> np.ndarray:
        """The host array, for overwriting without a download. The device copies become stale."""
        array = self.get_host_array()
        for device_buffer in self.device_buffers:
            device_buffer.is_current = False
        self.dirty_device_buffer = None
        return array

    def copy(self) -> "Buffer":
        """A copy, made on the device that holds the current value."""
        if not self.dirty_device_buffer:
            return Buffer(self.count, self.dtype, self.get_host_array().copy())
        duplicate = Buffer(self.count, self.dtype)
        duplicate.dirty_device_buffer = self.dirty_device_buffer.copy()
        duplicate.device_buffers = (duplicate.dirty_device_buffer,)
        return duplicate

    def mark_device_write(self, written: DeviceBuffer) -> None:
        for device_buffer in self.device_buffers:
            device_buffer.is_current = device_buffer is written
        self.dirty_device_buffer = written


class Pointer:
    """An element offset into a buffer. A kernel receives it as a raw pointer, which it may index and add to.

    `per_worker` is the stride in elements between threads, and `per_block` that between the blocks of a pipeline.
    """

    __slots__ = ("buffer", "offset", "per_block", "per_worker")

    def __init__(self, buffer: Buffer, offset: int = 0, per_worker: int = 0, per_block: int = 0) -> None:
        self.buffer = buffer
        self.offset = offset
        self.per_worker = per_worker
        self.per_block = per_block

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def __add__(self, count: int) -> "Pointer":
        return Pointer(self.buffer, self.offset + count, self.per_worker, self.per_block)

    def __bool__(self) -> bool:
        return self.buffer.count >= 0

    def __getitem__(self, index: Any) -> Any:
        """For reading only: a write must go through `view` or an assignment, or a GPU would miss it."""
        return self.buffer.read()[self.offset :][index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.buffer.read_for_write()[self.offset :][index] = value

    def view(self, count: int) -> np.ndarray:
        """The first `count` elements, for an immediate write on the host."""
        return self.buffer.read_for_write()[self.offset : self.offset + count]

    def with_block_stride(self, per_block: int) -> "Pointer":
        return Pointer(self.buffer, self.offset, self.per_worker, per_block)


def wrap_array(array: np.ndarray) -> Pointer:
    """A pointer to the memory of `array`, without a copy."""
    if not array.flags.c_contiguous:
        raise ValueError("kernels work on contiguous arrays only")
    return Pointer(Buffer(array.size, array.dtype, array.reshape(-1)))


def create_index_table(values: Sequence[int] | np.ndarray) -> Pointer:
    return wrap_array(np.ascontiguousarray(values, np.int64))


@cache
def get_null_pointer(dtype: DTypeLike) -> Pointer:
    """The pointer for an omitted operand. It is false, also inside a kernel."""
    return Pointer(Buffer(-1, dtype))


def allocate_zeros(count: int, dtype: DTypeLike) -> Pointer:
    """`count` zeros, allocated lazily on each device that uses them."""
    return Pointer(Buffer(count, dtype))


def allocate_scratch(count: int, dtype: DTypeLike) -> Pointer:
    """`count` uninitialized elements, which are valid from the first step that uses them to the last."""
    return Pointer(Buffer(count, dtype, is_scratch=True))


def find_pointers(value: Any) -> Iterator[Pointer]:
    """The pointers in `value`, which may be nested tuples and lists."""
    if isinstance(value, Pointer):
        yield value
    if isinstance(value, tuple | list):
        for item in value:
            yield from find_pointers(item)
