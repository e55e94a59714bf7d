"""The current device of each thread: the CPU, or the GPU that the thread has selected."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol


class GpuDevice(Hashable, Protocol):
    """What code outside its backend may use of a GPU. Entering it makes its context current."""

    number: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # in a block
    arithmetic: str

    def __enter__(self) -> None: ...

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None: ...

    def synchronize(self) -> None: ...


class _CurrentDevice(threading.local):
    gpu: GpuDevice | None = None  # as in Caffe, each thread starts on the CPU


current_device = _CurrentDevice()


@contextmanager
def use_device(device: GpuDevice | None) -> Iterator[None]:
    """Make `device` current within the block. None selects the CPU."""
    previous_device = current_device.gpu
    current_device.gpu = device
    try:
        yield
    finally:
        current_device.gpu = previous_device


def synchronize() -> None:
    """In GPU mode, wait until all enqueued work has completed."""
    if current_device.gpu:
        current_device.gpu.synchronize()
