"""numba-cuda policy: how a `@cuda.jit` kernel is declared, compiled, cached and launched.

A kernel takes pointers, numbers and tuples of these. Pointers that it writes through are annotated with `Out`.
It is compiled once for each combination of argument types, and never for a size.
"""

import pickle
from collections.abc import Callable
from functools import cache, wraps
from importlib.metadata import version
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.commands import Command, HostCommand, KernelCommand
from jitcaffe.kernels.cuda.runtime.device import CudaDevice
from jitcaffe.kernels.cuda.runtime.simulator import register_device_function, simulate
from jitcaffe.kernels.runtime import disk_cache
from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.logs import compile_listeners

T = TypeVar("T")
Out = Annotated[T, "written by the kernel"]
Scalar = Any  # np.float32 or np.float64, or a number of that type
MAX_BLOCK_THREADS = CudaDevice.threads
REGISTER_FILE_SIZE = 65536  # 32-bit registers per multiprocessor


class LaunchConfig(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]


def device_function[Function](function: Function) -> Function:
    """Decorate a function that kernels call. It is always inlined."""
    return register_device_function(function) if IS_SIMULATED else cuda.jit(device=True, forceinline=True)(function)


def unroll(body: Callable[..., None], count: int) -> Callable[..., None]:
    """Return `f(first, *arguments)`, which calls `body(index, *arguments)` for `count` indices from `first`.

    `count` is a power of two. NVVM has no unroll pragma, and a local array stays in registers only if every index into
    it is a constant.
    """
    if count == 1:
        return body
    middle = count // 2
    run_half = unroll(body, middle)

    @device_function
    def run_both_halves(first: int, *arguments: Any) -> None:
        run_half(first, *arguments)
        run_half(first + middle, *arguments)

    return run_both_halves


class CudaKernel:
    """A CUDA kernel. Calling it with a `LaunchConfig` and its arguments returns a `Launch`."""

    def __init__(
        self,
        function: Callable[..., None],
        launch_bounds: tuple[int, int] | None = None,
        shared_bytes: int = 0,
        lto: bool = False,
    ) -> None:
        """`launch_bounds` is (maximum threads per block, minimum resident blocks per multiprocessor).

        `shared_bytes` is the size of the dynamic shared memory. `lto` enables link-time optimization.
        """
        self.shared_bytes = shared_bytes
        self.function = function
        self.name = function.__name__
        self.key = f"{function.__module__}.{function.__qualname__}"
        self.options = {"lto": lto, "launch_bounds": launch_bounds or (MAX_BLOCK_THREADS, 1)}
        parameter_names = function.__code__.co_varnames[: function.__code__.co_argcount]
        out_marker = get_args(Out)[1]
        self.writes = [out_marker in get_args(function.__annotations__[name]) for name in parameter_names]
        self._compiled: dict[tuple[CudaDevice, tuple[Any, ...]], Any] = {}

    def __call__(self, config: LaunchConfig, *arguments: Any) -> "Launch":
        return Launch(self, config, arguments)

    def create_command(self, launch: "Launch", device: CudaDevice, arguments: tuple[Any, ...]) -> Command:
        """`arguments` are those of the launch, with addresses in place of pointers."""
        if IS_SIMULATED:
            return HostCommand(lambda: simulate(self.function, *launch.config, arguments, self.shared_bytes))
        key = device, launch.signature()
        if key not in self._compiled:
            self._compiled[key] = self._load_or_compile(*key)
        return KernelCommand(self._compiled[key], arguments, *launch.config, self.shared_bytes)

    def _load_or_compile(self, device: CudaDevice, signature: tuple[Any, ...]) -> Any:
        key = f"{self.key}{signature}{device.capability}{_get_toolchain_versions()}"
        if cached_bytes := disk_cache.load(key):
            compiled = pickle.loads(cached_bytes)
            compiled.bind()
            return compiled
        for listener in compile_listeners:
            listener(self.name)
        compiled = cuda.jit(**self.options)(self.function).compile(signature)
        disk_cache.save(key, pickle.dumps(compiled))
        return compiled


class Launch(NamedTuple):
    """A step: a kernel bound to its arguments."""

    kernel: CudaKernel
    config: LaunchConfig
    arguments: tuple[Any, ...]

    def signature(self) -> tuple[Any, ...]:
        return tuple(map(_get_numba_type, self.arguments))


def kernel_template(factory: Callable[..., CudaKernel]) -> Callable[..., CudaKernel]:
    """Cache a `factory` that specializes a kernel on compile-time constants, whose `repr` joins the cache key."""

    @wraps(factory)
    @cache
    def instantiate(*constants: Any) -> CudaKernel:
        kernel = factory(*constants)
        kernel.key += repr(constants)
        return kernel

    return instantiate


def _get_numba_type(value: Any) -> Any:
    types = cuda.types
    if isinstance(value, Pointer):
        return types.CPointer(getattr(types, value.dtype.name))
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_get_numba_type(item) for item in value], type(value))
    if isinstance(value, np.floating):
        return getattr(types, value.dtype.name)
    if isinstance(value, int | np.integer):
        return types.int64
    raise TypeError(f"a kernel cannot take a {type(value).__name__}; give floats in the dtype of the data")


@cache
def _get_toolchain_versions() -> tuple[Any, ...]:
    return version("numba-cuda"), cuda.cudadrv.driver.driver.get_version()
