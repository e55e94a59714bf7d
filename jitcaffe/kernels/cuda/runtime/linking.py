"""Binds steps to a device. Consecutive launches form one segment of a CUDA graph."""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.kernels.cuda.runtime.commands import Command
from jitcaffe.kernels.cuda.runtime.dependencies import ALL_MEMORY, Operation, Region
from jitcaffe.kernels.cuda.runtime.device import CudaDevice, DeviceArray
from jitcaffe.kernels.cuda.runtime.device_buffer import get_device_buffer
from jitcaffe.kernels.cuda.runtime.jit import Launch
from jitcaffe.kernels.cuda.runtime.launch_queue import GraphSegment
from jitcaffe.kernels.cuda.runtime.user_kernels import UserKernelLaunch
from jitcaffe.kernels.runtime.arrays import Array, map_arrays
from jitcaffe.kernels.runtime.memory import Pointer, find_pointers
from jitcaffe.kernels.runtime.steps import Executable, PythonStep, StepRole
from jitcaffe.kernels.runtime.workspace import Workspace, plan_scratch_offsets

Locate = Callable[[Pointer], tuple[DeviceArray, int]]  # returns the device allocation and the byte offset in it
HostExecutableBuilder = Callable[[Iterable[Any]], Executable]

# Immediate reuse of memory serializes independent launches, so the lifetimes of small temporaries are extended.
_MAX_RETAINED_BYTES = 8 << 20
_RETAINED_STEPS = 24


class _BoundLaunch(NamedTuple):
    """A launch whose pointers have become addresses. One with an empty grid has no command."""

    command: Command | None
    used: list[Pointer]
    written: list[Pointer]


def _list_pointers(values: Iterable[Any]) -> list[Pointer]:
    return [pointer for pointer in find_pointers(list(values)) if pointer]


def _find_written_pointers(value: Any) -> Iterator[Pointer]:
    """The pointers written through `value`. For a view, that is its `start` and not its index tables."""
    value = getattr(value, "start", value)
    if isinstance(value, tuple):
        for item in value:
            yield from _find_written_pointers(item)
    elif isinstance(value, Pointer) and value:
        yield value


def _bind_user_kernel(launch: UserKernelLaunch, device: CudaDevice, locate: Locate) -> _BoundLaunch:
    written = list[Array]()

    def to_device_array(array: Array) -> DeviceArray:
        if array.is_written:
            written.append(array)
        return device.create_array_view(*locate(array.start), array.start.dtype, array.shape)

    arguments = tuple(map_arrays(argument, to_device_array) for argument in launch.arguments)
    return _BoundLaunch(
        launch.create_command(device, arguments), _list_pointers(launch.arguments), _list_pointers(written)
    )


def _resolve_pointers(value: Any, is_written: bool, device: CudaDevice, locate: Locate) -> Any:
    if isinstance(value, Pointer):
        return device.get_kernel_pointer(*locate(value), value, is_written)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_resolve_pointers(item, is_written, device, locate) for item in value])
    return int(value) if isinstance(value, int | np.integer) else value


def _bind_launch(launch: Launch | UserKernelLaunch, device: CudaDevice, locate: Locate) -> _BoundLaunch:
    if isinstance(launch, UserKernelLaunch):
        return _bind_user_kernel(launch, device, locate)

    kernel, config, arguments = launch
    if not all((*config.grid, *config.block)):
        return _BoundLaunch(None, [], [])
    values = tuple(_resolve_pointers(*pair, device, locate) for pair in zip(arguments, kernel.writes, strict=True))
    written = list(_find_written_pointers(tuple(itertools.compress(arguments, kernel.writes))))
    return _BoundLaunch(kernel.create_command(launch, device, values), _list_pointers(arguments), written)


class _LaunchSequence:
    """Consecutive launches with no host step between them."""

    def __init__(
        self, device: CudaDevice, steps: Sequence[Launch | UserKernelLaunch], locate: Locate, may_join_graph: bool
    ) -> None:
        self._device = device
        self._may_join_graph = may_join_graph
        self._launches = [_bind_launch(step, device, locate) for step in steps]
        used = [pointer for launch in self._launches for pointer in launch.used]
        written = [pointer for launch in self._launches for pointer in launch.written]
        self._used = {
            pointer.buffer: get_device_buffer(pointer.buffer, device)
            for pointer in used
            if not pointer.buffer.is_scratch
        }
        self._written = {
            pointer.buffer: self._used[pointer.buffer] for pointer in written if not pointer.buffer.is_scratch
        }

        def get_region(pointer: Pointer) -> Region:
            array, start = locate(Pointer(pointer.buffer))
            address = device.get_address(array) + start
            return address, address + pointer.buffer.count * pointer.dtype.itemsize

        operations = []
        for step, launch in zip(steps, self._launches, strict=True):
            # A user's kernel may use memory that is not among its arguments.
            writes = [ALL_MEMORY] if isinstance(step, UserKernelLaunch) else list(map(get_region, launch.written))
            if launch.command:
                operations.append(Operation(launch.command, list(map(get_region, launch.used)), writes))
        self._segment = GraphSegment(operations, [locate(pointer)[0] for pointer in used])

    def __call__(self) -> None:
        with self._device:
            self._upload()
            if self._may_join_graph:
                self._device.queue.submit(self._segment)
            else:
                self._device.queue.flush()
                self._device.start_commands([operation.command for operation in self._segment.operations])

    def _upload(self) -> None:
        for buffer, device_buffer in self._used.items():
            if not device_buffer.is_current:
                device_buffer.refresh(buffer)
        for buffer, device_buffer in self._written.items():
            if buffer.dirty_device_buffer is not device_buffer:
                buffer.mark_device_write(device_buffer)

    def measure_step_seconds(self) -> list[float]:
        with self._device:
            self._upload()
            commands = [operation.command for operation in self._segment.operations]
            seconds = iter(self._device.time_commands(commands, self._may_join_graph))
        return [next(seconds) if launch.command else 0.0 for launch in self._launches]


class _CheckSequence:
    """Host steps that raise if the preceding launches detected invalid input."""

    def __init__(
        self, device: CudaDevice, steps: Sequence[PythonStep], build_host_executable: HostExecutableBuilder
    ) -> None:
        self._device = device
        self._steps = steps
        self._executable = build_host_executable(steps)
        self.measure_step_seconds = self._executable.measure_step_seconds

    def __call__(self) -> None:
        deferred_checks = self._device.queue.deferral.checks
        if deferred_checks is None:
            self._executable()
        else:
            deferred_checks.extend(self._steps)


class _Placement(enum.Enum):
    HOST = enum.auto()
    CHECK = enum.auto()
    GRAPH = enum.auto()
    DEVICE = enum.auto()  # but outside any graph


def _get_placement(step: Any) -> _Placement:
    if isinstance(step, UserKernelLaunch):
        return _Placement.GRAPH if step.may_join_graph else _Placement.DEVICE
    if isinstance(step, PythonStep) and step.role is StepRole.CHECK:
        return _Placement.CHECK
    return _Placement.GRAPH if isinstance(step, Launch) else _Placement.HOST


def _order_steps(steps: Sequence[Any]) -> list[int]:
    """The execution order of `steps`, as indices. Inputs move before launches and checks after, to split no graph."""
    order: list[int] = []
    launches: list[int] = []
    checks: list[int] = []
    for index, step in enumerate(steps):
        placement = _get_placement(step)
        if placement is _Placement.GRAPH:
            launches.append(index)
        elif placement is _Placement.CHECK:
            checks.append(index)
        elif isinstance(step, PythonStep) and step.role is StepRole.INPUT:
            order.append(index)
        else:
            order += [*launches, *checks, index]
            launches = []
            checks = []
    return order + launches + checks


def _list_live_pointers(steps: Sequence[Any]) -> list[list[Pointer]]:
    """For each step, the pointers whose buffers are live during it."""
    live: list[list[Pointer]] = [[] for _ in range(len(steps) + _RETAINED_STEPS)]
    for index, step in enumerate(steps):
        for pointer in find_pointers(step):
            live[index].append(pointer)
            if pointer.buffer.count * pointer.dtype.itemsize <= _MAX_RETAINED_BYTES:
                live[index + _RETAINED_STEPS].append(pointer)
    return live


class CudaExecutable:
    """Calling it runs the steps without waiting for the device. Steps other than launches run on the host."""

    def __init__(
        self,
        device: CudaDevice,
        steps: Iterable[Any],
        workspace: Workspace,
        build_host_executable: HostExecutableBuilder,
    ) -> None:
        self.steps = list(steps)
        self._device = device
        for pointer in find_pointers([step for step in self.steps if not isinstance(step, Launch | UserKernelLaunch)]):
            pointer.buffer.is_scratch = False  # host steps need both a host and a device copy
        self._order = _order_steps(self.steps)
        ordered_steps = [self.steps[index] for index in self._order]
        size, self._scratch_offsets = plan_scratch_offsets(_list_live_pointers(ordered_steps))
        with device:
            # Returned to the workspace only on success, so that an out-of-memory error releases it.
            self._scratch = workspace.device_blocks.pop(device, None)
            if self._scratch is None or self._scratch.size < size:
                self._scratch = device.allocate(size, np.uint8)
            groups = itertools.groupby(ordered_steps, _get_placement)
            self._sequences = [
                self._create_sequence(placement, group, build_host_executable) for placement, group in groups
            ]
            workspace.device_blocks[device] = self._scratch

    def __call__(self) -> None:
        for sequence in self._sequences:
            sequence()

    def measure_step_seconds(self) -> list[float]:
        seconds = [seconds for sequence in self._sequences for seconds in sequence.measure_step_seconds()]
        return [duration for _, duration in sorted(zip(self._order, seconds, strict=True))]

    def _create_sequence(
        self, placement: _Placement, steps: Iterable[Any], build_host_executable: HostExecutableBuilder
    ) -> _LaunchSequence | _CheckSequence | Executable:
        if placement is _Placement.HOST:
            return build_host_executable(steps)
        if placement is _Placement.CHECK:
            return _CheckSequence(self._device, list(steps), build_host_executable)
        return _LaunchSequence(self._device, list(steps), self._locate, placement is _Placement.GRAPH)

    def _locate(self, pointer: Pointer) -> tuple[DeviceArray, int]:
        buffer = pointer.buffer
        byte_offset = pointer.offset * pointer.dtype.itemsize
        if not pointer:
            return None, 0
        if buffer.is_scratch:
            return self._scratch, self._scratch_offsets[buffer] + byte_offset
        return get_device_buffer(buffer, self._device).array, byte_offset
