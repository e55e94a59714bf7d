"""Selectable kernels that replace a pass's default lowering, and lowering outside a plan."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.errors import KernelError
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView
from jitcaffe.kernels.runtime.device_context import GpuDevice, current_device
from jitcaffe.kernels.runtime.memory import Pointer, allocate, allocate_scratch, wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LowerFunction, LoweringContext, OpFunction, PackFunction

# (shapes, attributes, dtype) -> the reason why a kernel cannot run, or None if it can.
SupportCheck = Callable[[Mapping[str, Shape], Mapping[str, Any], np.dtype], str | None]


class Implementation:
    """A kernel for the pass `replaced_function`. `slack` multiplies the default tolerance for its rounding error."""

    # The outputs that `lower_accumulating` adds to.
    accumulated: Collection[str] = ()
    # "cpu" or "cuda" for a user's kernel. None for a built-in one, which runs on the thread's device.
    device: str | None = None

    def __init__(
        self,
        replaced: OpFunction,
        name: str,
        lower: LowerFunction,
        unsupported_reason: SupportCheck = lambda *_: None,
        slack: float = 1,
    ) -> None:
        self.replaced_function = replaced
        self.name = name
        self.lower = lower
        self.unsupported_reason = unsupported_reason
        self.slack = slack
        self.compile_seconds: dict[np.dtype, float] = {}  # spent so far in `check` and `compare`

    def __repr__(self) -> str:
        return f"kernel '{self.name}' for {self.replaced_function}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Implementation":
        """A copied net shares the compiled code."""
        return self

    def lower_accumulating(self, context: LoweringContext) -> Iterable[Step]:
        """Like `lower`, but without first zeroing the `accumulated` outputs."""
        return self.lower(context)

    def card(self) -> GpuDevice | None:
        """Return the GPU on which this kernel runs in the current thread, or None for the host."""
        if self.device == "cuda" and not current_device.gpu:
            raise KernelError(f"{self} needs a GPU, but this is CPU mode: call set_mode_gpu() first, or give -gpu")
        return None if self.device == "cpu" else current_device.gpu

    def can_write(self, output: str) -> bool:
        return True

    def to_op_function(self) -> OpFunction:
        """Return a new pass that uses this kernel. Fusion matches passes by identity, so it never fuses that one."""
        return replace(
            self.replaced_function,
            lower=self.lower,
            is_elementwise=False,
            is_copy=False,
            may_overwrite_residual=False,
            select_formula=None,
            kernel=self,
        )


class StandaloneLoweringContext(LoweringContext):
    """Lowers a pass outside a graph. `locate_operand(name, layout)` returns the memory of each of the `operands`.

    Weight-packing steps accumulate in `preparation`, and must run first.
    """

    def __init__(
        self,
        backend: Backend,
        dtype: np.dtype,
        shapes: Mapping[str, Shape],
        settings: Mapping[str, Any],
        operands: Collection[str],
        locate_operand: Callable[[str, ChannelView | None], Pointer],
        constants: Collection[str] = (),
    ) -> None:
        self.backend = backend
        self.dtype = dtype
        self.shapes = shapes
        self.attributes = settings
        self._operands = operands
        self._locate_operand = locate_operand
        self._constants = constants
        self.preparation: list[Step] = []

    def has_operand(self, name: str) -> bool:
        return name in self._operands

    def get_layout(self, name: str) -> ChannelView | None:
        return None

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def get_packed_weights(self, name: str, key: Hashable, count: int, build: PackFunction) -> Pointer:
        packed = wrap_array(allocate(count, self.dtype))
        self.preparation += build(packed, self.input(name))
        return packed

    def resolve_input(self, name: str, layout: ChannelView | None, may_be_strided: bool) -> TensorView:
        return TensorView(self._locate_operand(name, layout), layout)

    def resolve_output(self, name: str, layout: ChannelView | None, may_be_strided: bool) -> TensorView:
        return TensorView(
            self._locate_operand(name, layout)
            if self.has_operand(name)
            else allocate_scratch(self.count(name), self.dtype),
            layout,
        )


def lower_nested(
    lower: LowerFunction, parent: LoweringContext, settings: Mapping[str, Any], **operands: tuple[Pointer, Shape]
) -> list[Step]:
    """Return the steps of `lower` nested in the pass that `parent` lowers, on `operands` in the plain layout."""
    shapes = {name: shape for name, (_, shape) in operands.items()}
    shapes |= {name[1:]: shape for name, shape in shapes.items() if name.startswith("d")}
    context = StandaloneLoweringContext(
        parent.backend, parent.dtype, shapes, settings, operands, lambda name, layout: operands[name][0]
    )
    steps = list(lower(context))
    return context.preparation + steps
