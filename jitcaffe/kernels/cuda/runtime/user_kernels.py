"""Launches of user kernels: a `@cuda.jit` kernel on device arrays, or a Python function that launches its own."""

from typing import Any, NamedTuple

from numba import cuda
from numba.core.errors import NumbaError

from jitcaffe.errors import KernelError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.commands import Command, HostCommand, KernelCommand
from jitcaffe.kernels.cuda.runtime.device import CudaDevice


class UserLaunchConfig(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int = 0


class UserKernelLaunch(NamedTuple):
    """A step. If `configuration` is None, `function` is plain Python. `name` appears in error messages."""

    name: str
    function: Any
    configuration: UserLaunchConfig | None
    arguments: tuple[Any, ...]

    @property
    def may_join_graph(self) -> bool:
        """With `debug=True`, numba waits for a kernel to see whether it has raised."""
        return self.configuration is not None and not getattr(self.function, "targetoptions", {}).get("debug")

    def create_command(self, device: CudaDevice, arguments: tuple[Any, ...]) -> Command | None:
        """`arguments` are the step's, with device arrays among them. An empty grid has no command."""
        if self.configuration is None:
            return HostCommand(lambda: self._call_synchronously(device, arguments))
        grid, block, shared_bytes = self.configuration
        if not all(grid):
            return None
        if IS_SIMULATED:
            return HostCommand(lambda: self.function[grid, block, 0, shared_bytes](*arguments))
        compiled = self._compile(arguments)
        if any(argument is None for argument in arguments) and _NoneAsNull not in compiled.extensions:
            compiled.extensions = [*compiled.extensions, _NoneAsNull]
        if self.may_join_graph:
            return KernelCommand(compiled, arguments, grid, block, shared_bytes)
        stream = cuda.cudadrv.driver._to_core_stream(device.stream)
        return HostCommand(lambda: compiled.launch(arguments, grid, block, stream, shared_bytes))

    def _call_synchronously(self, device: CudaDevice, arguments: tuple[Any, ...]) -> None:
        """Synchronize before and after the call, so that `function` may use any stream."""
        device.synchronize()
        try:
            self.function(*arguments)
        except NumbaError as error:
            raise KernelError(f"{self.name} does not compile for these arguments: {error}") from error
        cuda.synchronize()

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        try:
            argument_types = tuple(map(self.function.typeof_pyval, arguments))
            if self.function._can_compile:
                return self.function.compile(argument_types)
        except (NumbaError, ValueError) as error:  # the second for an attribute that numba has no type for
            raise KernelError(f"{self.name} does not compile for these arguments: {error}") from error
        # It was declared with signatures. numba would launch it on arrays of any type.
        for signature, compiled in self.function.overloads.items():
            if all(map(self.function.typingctx.can_convert, argument_types, signature)):
                return compiled
        raise KernelError(f"{self.name} has no signature for {argument_types}; say which `dtypes` it supports")


class _NoneAsNull:
    """numba compiles a kernel for an argument that is None, but cannot pass one."""

    @staticmethod
    def prepare_args(argument_type: Any, value: Any, **_: Any) -> tuple[Any, Any]:
        return (cuda.types.uintp, 0) if value is None else (argument_type, value)
