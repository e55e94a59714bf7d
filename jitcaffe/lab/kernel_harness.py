"""Runs one kernel on one case, with each operand in the requested layout and between guard zones."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numba.core.event import install_timer

from jitcaffe.devices import get_backend
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.kernels.runtime.memory import Pointer, allocate, wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.lab.op_cases import OpCase
from jitcaffe.ops.base import LoweringContext, OpFunction
from jitcaffe.ops.custom.implementation import Implementation, StandaloneLoweringContext

_GUARD_SIZE = 1 << 14  # elements on each side
_CANARY = (
    2.0**-20
)  # fills the guard zones of outputs; a stray addition to NaN or to a large value would be undetectable


def _lower_copy(function: OpFunction, context: LoweringContext) -> list[Step]:
    [src_name] = function.reads
    [dst_name] = function.writes
    dst = TensorView(context.output(dst_name), None)
    src = TensorView(context.input(src_name), None)
    return [*context.backend.convert_layout(dst, src, context.count(dst_name))]


def create_default_kernel(function: OpFunction) -> Implementation:
    return Implementation(function, "default", partial(_lower_copy, function) if function.is_copy else function.lower)


def list_built_in_kernels(function: OpFunction) -> list[Implementation]:
    named = [
        candidate for candidate in function.op.named_kernels if candidate.replaced_function.writes == function.writes
    ]
    return [create_default_kernel(function), *named]


def as_kernel(kernel: Implementation | OpFunction) -> Implementation:
    if not isinstance(kernel, Implementation | OpFunction):
        raise DefinitionError(
            f"{kernel!r} is no kernel; declare it with @ops.<op>.<pass>.implementation(), above any @njit"
        )
    return create_default_kernel(kernel) if isinstance(kernel, OpFunction) else kernel


class _GuardedOperand(NamedTuple):
    allocation: np.ndarray
    before: np.ndarray  # a copy from before the run
    logical: np.ndarray  # a view of the values, in Caffe's order
    start: Pointer

    def download(self) -> None:
        """Copy the operand from the GPU, even if it is an input: a faulty kernel may have written to it."""
        for device_buffer in self.start.buffer.device_buffers:
            if device_buffer.is_current:
                device_buffer.download(self.allocation)

    def find_changed_offsets(self) -> np.ndarray:
        """The offsets, from the operand's start, of the elements whose bits have changed."""
        bits = f"u{self.allocation.itemsize}"
        return np.flatnonzero(self.allocation.view(bits) != self.before.view(bits)) - _GUARD_SIZE


class KernelHarness:
    """The constructor runs the kernel once, on its device.

    Outputs start with their values in `initial_outputs`, or else as NaN.
    """

    def __init__(
        self,
        kernel: Implementation,
        case: OpCase,
        dtype: np.dtype,
        initial_outputs: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._case = case
        self._dtype = dtype
        self._values = case.inputs | dict(initial_outputs or {})
        self._operands: dict[tuple[str, ChannelView | None], _GuardedOperand] = {}
        self.outputs = [name for name in case.outputs if kernel.can_write(name)]
        # Inference packs the weights once. A backward pass implies training, which repacks them in every run.
        constants = ["w"] if case.function.is_forward else []
        operands = [*case.inputs, *self.outputs]

        def add_compile_time(seconds: float) -> None:
            kernel.compile_seconds[dtype] = kernel.compile_seconds.get(dtype, 0) + seconds

        device = kernel.get_gpu()
        with use_device(device), install_timer("numba:compile", add_compile_time):
            backend = get_backend()
            context = StandaloneLoweringContext(
                backend, dtype, case.shapes, case.attributes, operands, self._locate_operand, constants
            )
            steps = list(kernel.lower_accumulating(context) if initial_outputs else kernel.lower(context))
            build_start = time.perf_counter()
            prepare = backend.build_executable(context.preparation if constants else [])
            self.executable = backend.build_executable(steps if constants else context.preparation + steps)
            if device:  # building the executable compiles the GPU kernels, and numba has no event for that
                add_compile_time(time.perf_counter() - build_start)
            prepare()
            self.executable()
        for operand in self._operands.values():
            operand.download()

    def _locate_operand(self, name: str, layout: ChannelView | None) -> Pointer:
        shape = self._case.shapes[name]
        count = int(np.prod(shape))
        if (name, layout) not in self._operands:
            allocation = allocate(count + 2 * _GUARD_SIZE, self._dtype)
            allocation[:] = np.nan if name in self._case.inputs else _CANARY
            interior = allocation[_GUARD_SIZE : _GUARD_SIZE + count]
            logical = (
                interior.reshape(layout.outer, layout.inner, layout.channels).swapaxes(1, 2) if layout else interior
            )
            logical[...] = self._values[name].reshape(logical.shape) if name in self._values else np.nan
            self._operands[name, layout] = _GuardedOperand(
                allocation, allocation.copy(), logical, wrap_array(allocation) + _GUARD_SIZE
            )
        return self._operands[name, layout].start

    def get_outputs(self) -> dict[str, np.ndarray]:
        written = {name: operand.logical for (name, _), operand in self._operands.items() if name in self.outputs}
        return {name: values.reshape(self._case.shapes[name]) for name, values in written.items()}

    def find_invalid_writes(self) -> Iterator[str]:
        for (name, _), operand in self._operands.items():
            changes = operand.find_changed_offsets()
            count = operand.logical.size
            if changes.size and changes[-1] >= count:
                yield f"it writes past the end of {name}, at element {changes[changes >= count][0]} of {count}"
            elif changes.size and changes[0] < 0:
                yield f"it writes before the start of {name}"
            elif changes.size and name in self._case.inputs:
                yield f"it changes its input {name}"
