"""Work for a stream, with its arguments resolved. A command can be started at once, or become a node of a graph.

Graphs are built node by node. Stream capture is never used, as it makes other threads' CUDA calls fail.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba.cuda.cudadrv.driver import CudaAPIError


@cache
def get_driver() -> Any:
    from cuda.bindings import driver  # the simulator runs without it

    return driver


def call_driver(name: str, *arguments: Any) -> Any:
    """Return the call's last result, or raise its error."""
    results = getattr(get_driver(), name)(*arguments)
    if results[0]:
        raise CudaAPIError(results[0], f"{name} returned {results[0].name}")
    return results[-1]


class Command(Protocol):
    def start(self, stream: int) -> None: ...

    def add_to_graph(self, graph: Any, dependencies: Sequence[Any]) -> Any:
        """Return the new node."""


class HostCommand(NamedTuple):
    """A Python function in place of a launch: a user's own launching code, or a simulated kernel."""

    function: Callable[[], None]

    def start(self, stream: int) -> None:
        self.function()

    def add_to_graph(self, graph: Any, dependencies: Sequence[Any]) -> Any:
        raise TypeError("a Python function cannot be a node of a CUDA graph")


def _pack_parameters(compiled: Any, arguments: Sequence[Any]) -> np.ndarray:
    """An array of pointers to the kernel's parameters, followed by the parameters in 8 bytes each."""
    parameters: list[Any] = []
    for argument_type, argument in zip(compiled.argument_types, arguments, strict=True):
        compiled._prepare_args(argument_type, argument, 0, [], parameters)
    words = [
        int.from_bytes(bytes(parameter), "little")
        if isinstance(parameter, ctypes._SimpleCData)
        else int(parameter) % 2**64
        for parameter in parameters
    ]
    packed = np.array(words + words, np.uint64)
    packed[: len(words)] = packed.ctypes.data + 8 * np.arange(len(words), 2 * len(words))
    return packed


class KernelCommand:
    """`compiled` is one of numba-cuda's kernel objects."""

    def __init__(
        self, compiled: Any, arguments: Sequence[Any], grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int
    ) -> None:
        self._is_cooperative = compiled.cooperative
        self._owners = compiled, arguments
        self._parameters = _pack_parameters(compiled, arguments)
        self._configuration = (*grid, 1, 1)[:3] + (*block, 1, 1)[:3] + (shared_bytes,)
        driver = get_driver()
        self._function = call_driver("cuKernelGetFunction", driver.CUkernel(int(compiled.library.get_cufunc().handle)))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes and shared_bytes > call_driver("cuFuncGetAttribute", attribute, self._function):
            call_driver("cuFuncSetAttribute", self._function, attribute, shared_bytes)

    def start(self, stream: int) -> None:
        arguments = self._function, *self._configuration, stream, self._parameters.ctypes.data
        if self._is_cooperative:
            call_driver("cuLaunchCooperativeKernel", *arguments)
        else:
            call_driver("cuLaunchKernel", *arguments, 0)

    def add_to_graph(self, graph: Any, dependencies: Sequence[Any]) -> Any:
        driver = get_driver()
        parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = self._function
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = self._configuration[:3]
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = self._configuration[3:6]
        parameters.sharedMemBytes = self._configuration[6]
        parameters.kernelParams = self._parameters.ctypes.data
        node = call_driver("cuGraphAddKernelNode", graph, dependencies, len(dependencies), parameters)
        if self._is_cooperative:
            value = driver.CUkernelNodeAttrValue()
            value.cooperative = 1
            attribute = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            call_driver("cuGraphKernelNodeSetAttribute", node, attribute, value)
        return node


class CopyCommand(NamedTuple):
    """Between any two addresses. In a graph, host memory must be pinned."""

    dst_address: int
    src_address: int
    byte_count: int

    def start(self, stream: int) -> None:
        call_driver("cuMemcpyAsync", *self, stream)

    def add_to_graph(self, graph: Any, dependencies: Sequence[Any]) -> Any:
        driver = get_driver()
        node = driver.CUDA_MEMCPY3D()
        node.dstMemoryType = node.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        node.dstDevice, node.srcDevice, node.WidthInBytes = self
        node.Height = node.Depth = 1
        context = call_driver("cuCtxGetCurrent")
        return call_driver("cuGraphAddMemcpyNode", graph, dependencies, len(dependencies), node, context)


class EventCommand(NamedTuple):
    """Records one of numba's events."""

    event: Any

    def start(self, stream: int) -> None:
        call_driver("cuEventRecord", self.event.handle, stream)

    def add_to_graph(self, graph: Any, dependencies: Sequence[Any]) -> Any:
        return call_driver("cuGraphAddEventRecordNode", graph, dependencies, len(dependencies), self.event.handle)


def instantiate_graph(commands: Sequence[Command], dependencies: Sequence[Sequence[int]], stream: int) -> Any:
    """A function that launches the graph. Command `index` waits for the commands at `dependencies[index]`."""
    graph = call_driver("cuGraphCreate", 0)
    try:
        nodes: list[Any] = []
        for command, indices in zip(commands, dependencies, strict=True):
            nodes.append(command.add_to_graph(graph, [nodes[index] for index in indices]))
        executable = call_driver("cuGraphInstantiate", graph, 0)
    finally:
        get_driver().cuGraphDestroy(graph)

    def launch_graph() -> None:
        call_driver("cuGraphLaunch", executable, stream)

    weakref.finalize(launch_graph, get_driver().cuGraphExecDestroy, executable).atexit = False
    return launch_graph
