"""The device selection of pycaffe, and its backend. As in Caffe, it is per thread, and starts as the CPU."""

import operator
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, cast

from jitcaffe.errors import DefinitionError, ResourceError
from jitcaffe.kernels.backend import Backend, GpuBackend
from jitcaffe.kernels.cpu.backend import CpuBackend
from jitcaffe.kernels.runtime.device_context import GpuDevice, current_device, use_device
from jitcaffe.logs import logger

if TYPE_CHECKING:
    from jitcaffe.kernels.cuda.runtime.device import CudaDevice

ARITHMETIC_MODES = "fma", "3xtf32", "tf32", "tf32+bf16"
_MIN_TF32_CAPABILITY = 8, 0
_CPU_ONLY_REASON = "JITCAFFE_CPU_ONLY is set"
_CPU_ONLY_HINT = "To run on the CPU instead, set JITCAFFE_CPU_ONLY=1"


class _DeviceSelection(threading.local):
    number = 0


_device_selection = _DeviceSelection()
_CPU_BACKEND = CpuBackend()


def _is_cpu_only() -> bool:
    return os.environ.get("JITCAFFE_CPU_ONLY", "0") not in ("", "0")


@cache  # so that it warns once
def warn_cpu_fallback(reason: str) -> None:
    logger.warning("GPU mode was asked for, but jitcaffe is running on the CPU: %s", reason)


def get_gpu_count() -> int:
    """The number of GPUs, at least 1. If there is none, a `ResourceError` names the missing component."""
    from jitcaffe.kernels.cuda.runtime.device import get_device_count  # which needs the `cuda` extra

    return get_device_count()


def get_gpu_unavailable_reason() -> str | None:
    """The reason why GPU mode is unavailable, or None if it is available."""
    if _is_cpu_only():
        return _CPU_ONLY_REASON
    try:
        get_gpu_count()
    except ResourceError as error:
        return str(error)
    return None


def get_backend() -> Backend:
    """The backend of the thread's device. The public API calls this, and passes the result down."""
    return get_gpu_backend(current_device.gpu) if current_device.gpu else _CPU_BACKEND


def find_gpu_backend() -> GpuBackend | None:
    """The backend of the thread's GPU, or None in CPU mode."""
    return get_gpu_backend(current_device.gpu) if current_device.gpu else None


def use_backend(backend: Backend) -> AbstractContextManager[None]:
    """Make the device of `backend` current within the block, as creating its steps requires.

    It is current already, unless a hook or a Python layer has changed the mode since the pass began.
    """
    return nullcontext() if current_device.gpu is backend.device else use_device(backend.device)


@cache
def get_gpu_backend(device: GpuDevice) -> GpuBackend:
    from jitcaffe.kernels.cuda.backend import CudaBackend  # which needs the `cuda` extra

    return CudaBackend(cast("CudaDevice", device), _CPU_BACKEND)


def open_selected_device(number: int | None = None) -> "CudaDevice":
    """Open the GPU with this `number`, by default the one from `set_device`, even in CPU mode."""
    from jitcaffe.kernels.cuda.runtime.device_registry import open_device

    device = open_device(_device_selection.number if number is None else number)
    arithmetic = os.environ.get("JITCAFFE_GPU_ARITHMETIC")
    if arithmetic and arithmetic not in ARITHMETIC_MODES:
        raise DefinitionError(
            f"JITCAFFE_GPU_ARITHMETIC must be one of {', '.join(ARITHMETIC_MODES)}, not {arithmetic!r}"
        )
    if arithmetic and arithmetic != "fma" and device.capability < _MIN_TF32_CAPABILITY:
        raise ResourceError(f"JITCAFFE_GPU_ARITHMETIC is {arithmetic}, but {device} has no tensor cores for TF32")
    if arithmetic == "tf32+bf16" and not device.has_wgmma:
        raise ResourceError(f"JITCAFFE_GPU_ARITHMETIC is {arithmetic}, but {device} is not of compute capability 9.0")
    device.arithmetic = arithmetic or "fma"
    return device


def _query_unless_cpu_only[T](query: Callable[[], T]) -> T | None:
    if _is_cpu_only():
        warn_cpu_fallback(_CPU_ONLY_REASON)
        return None
    try:
        return query()
    except ResourceError as error:
        error.args = (f"{error}. {_CPU_ONLY_HINT}",)
        raise


def list_gpu_ids() -> list[int]:
    """The IDs of all GPUs. The list is empty only if JITCAFFE_CPU_ONLY is set."""
    return list(range(_query_unless_cpu_only(get_gpu_count) or 0))


def set_mode_cpu() -> None:
    current_device.gpu = None


def set_mode_gpu() -> None:
    """Run this thread's nets and solvers on the GPU from their next pass on."""
    current_device.gpu = _query_unless_cpu_only(open_selected_device)


def set_device(device_id: int) -> None:
    """Choose the GPU. As in Caffe, that does not switch to GPU mode."""
    number = operator.index(device_id)
    if number < 0:
        raise DefinitionError(f"device_id cannot be negative, got {device_id}")
    device = _query_unless_cpu_only(lambda: open_selected_device(number))
    _device_selection.number = number
    if current_device.gpu:
        current_device.gpu = device
