"""A user's `@cuda.jit` kernel, or Python function of device arrays, as the kernel of a pass."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from numba.extending import is_jitted

from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.kernels.runtime.arrays import Arrays, map_arrays
from jitcaffe.kernels.runtime.memory import ceil_divide
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.custom.array_kernel import ArrayKernel, get_parameter_names, is_cuda_kernel

# CUDA's launch limits, which are the same on every device.
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS_PER_BLOCK = 1024
_MAX_SHARED_BYTES = 48 << 10


class CudaArrayKernel(ArrayKernel):
    """Takes the options of `ArrayKernel`, and `launch` for a `@cuda.jit` kernel.

    `launch` receives attributes and the shapes of the kernel's arrays. It returns the grid, the block and optionally
    the bytes of dynamic shared memory. By default there is at least one thread per element of the first output.
    """

    device = "cuda"

    def __init__(
        self,
        replaced: OpFunction,
        function: Callable[..., Any],
        *,
        launch: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(replaced, function, **options)
        self._launch = launch
        if not is_cuda_kernel(function) and is_jitted(function):
            raise DefinitionError(f"{self} is compiled for the CPU, so it must be declared with device='cpu'")
        if launch and not is_cuda_kernel(function):
            raise DefinitionError(f"{self} is no @cuda.jit kernel, so it has no use for `launch`")

    def _create_step(self, values: Mapping[str, Any]) -> Any:
        gpu = self.get_gpu()
        assert gpu
        from jitcaffe.kernels.cuda.runtime.user_kernels import (  # which needs the `cuda` extra
            UserKernelLaunch,
            UserLaunchConfig,
        )

        configuration = None
        if self._launch:
            shapes = {name: map_arrays(value, lambda array: array.shape) for name, value in values.items()}
            launch_config = self._launch(*self._select_arguments(get_parameter_names(self._launch), shapes))
            configuration = UserLaunchConfig(*self._validate_launch_config(launch_config))
        elif is_cuda_kernel(self.function):
            block_count = ceil_divide(self._get_first_output_size(values), gpu.threads)
            configuration = UserLaunchConfig((block_count, 1, 1), (gpu.threads, 1, 1))
        return UserKernelLaunch(
            repr(self), self.function, configuration, tuple(values[name] for name in self._parameter_names)
        )

    def _get_first_output_size(self, values: Mapping[str, Any]) -> int:
        first_output = next(filter(None, map(values.get, self.replaced_function.writes)), Arrays())
        return sum(
            math.prod(array.shape) for array in (first_output if isinstance(first_output, Arrays) else [first_output])
        )

    def _validate_launch_config(self, launch_config: Any) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        if isinstance(launch_config, tuple | list) and len(launch_config) in (2, 3):
            grid = _parse_dimensions(launch_config[0], 0, _MAX_GRID)
            block = _parse_dimensions(launch_config[1], 1, _MAX_BLOCK)
            shared = _parse_dimensions(launch_config[2:] or 0, 0, (_MAX_SHARED_BYTES,))
            if grid and block and shared and math.prod(block) <= _MAX_THREADS_PER_BLOCK:
                return grid, block, shared[0]
        limits = (
            f"a block of 1 to {_MAX_THREADS_PER_BLOCK} threads, and optionally up to {_MAX_SHARED_BYTES} shared bytes"
        )
        raise KernelError(f"{self}: launch must return a grid that CUDA allows, {limits}, not {launch_config!r}")


def _parse_dimensions(value: Any, min_size: int, max_sizes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return `value`, an integer or a sequence, padded with 1s to the length of `max_sizes`; None if it is invalid."""
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not (0 < len(sizes) <= len(max_sizes) and all(isinstance(size, Integral) for size in sizes)):
        return None
    sizes = (*map(int, sizes), 1, 1)[: len(max_sizes)]
    return sizes if all(min_size <= size <= limit for size, limit in zip(sizes, max_sizes, strict=True)) else None
