"""The op calls that a layer declares, and their translation into forward instructions."""

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcaffe import ops
from jitcaffe.blob import Blob, Shape
from jitcaffe.ops.base import Op
from jitcaffe.plan.ir import Instruction, StorageRef

# For each bottom, then for each parameter, whether its gradient is required.
GradientFlags = tuple[tuple[bool, ...], tuple[bool, ...]]


class OpCall(NamedTuple):
    """An op with its operands, their shapes at the time of the call, and its attributes."""

    op: Op
    blobs: dict[str, Blob]
    shapes: dict[str, Shape]
    attributes: dict[str, Any]

    @classmethod
    def from_arguments(cls, op: Op, arguments: Mapping[str, Any]) -> "OpCall":
        """Split `arguments` into operands and attributes. A list operand `x` becomes `x[0]`, `x[1]` and so on."""
        blobs = {}
        attributes = {}
        for name, value in arguments.items():
            if name not in op.inputs and name not in op.outputs:
                attributes[name] = value
            elif isinstance(value, Blob):
                blobs[name] = value
            elif value is not None:
                blobs.update({f"{name}[{index}]": blob for index, blob in enumerate(value)})
        return cls(op, blobs, {name: blob.shape for name, blob in blobs.items()}, attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OpCall":
        """Copy only `blobs`, as the other fields are immutable."""
        return self._replace(blobs=copy.deepcopy(self.blobs, memo))

    def select_operands(self, names: Sequence[str], prefix: str = "") -> dict[str, Blob]:
        """The operands listed in `names`. With `prefix="d"`, those whose gradients are listed, by gradient name."""
        return {prefix + name: blob for name, blob in self.blobs.items() if prefix + name.partition("[")[0] in names}


class SavedOperand(NamedTuple):
    """A copy of the operand `source_name`, made in the forward pass for the backward pass."""

    source_name: str
    blob: Blob


@dataclass(eq=False)
class LayerTrace:
    """The op calls of one layer at its current shapes. `label` identifies the layer in errors and reports."""

    bottoms: Sequence[Blob] = ()
    tops: Sequence[Blob] = ()
    parameters: Sequence[Blob] = ()
    label: str = ""
    op_calls: list[OpCall] = field(default_factory=list)
    # By the index of an op call, then by the name of the operand that its backward functions read from the copy.
    saved_operands: dict[int, dict[str, SavedOperand]] = field(default_factory=dict)

    def iterate_operands(self) -> Iterator[Blob]:
        """The operands of all op calls, and their saved copies."""
        for op_call in self.op_calls:
            yield from op_call.blobs.values()
        for operands in self.saved_operands.values():
            yield from (operand.blob for operand in operands.values())

    def compute_cache_key(self) -> tuple[Any, ...]:
        """Traces with equal keys yield equal instructions."""
        op_calls = [(op, *shapes.items(), *attributes.items()) for op, _, shapes, attributes in self.op_calls]
        storages = [(blob.data_storage, blob.diff_storage) for blob in self.iterate_operands()]
        return (*op_calls, *storages)


def get_data_refs(blobs: Mapping[str, Blob]) -> dict[str, StorageRef]:
    return {name: weakref.ref(blob.data_storage) for name, blob in blobs.items()}


def get_diff_refs(blobs: Mapping[str, Blob]) -> dict[str, StorageRef]:
    return {name: weakref.ref(blob.diff_storage) for name, blob in blobs.items()}


def generate_forward_instructions(trace: LayerTrace) -> Iterator[Instruction]:
    for index, op_call in enumerate(trace.op_calls):
        reads = get_data_refs(op_call.select_operands(op_call.op.inputs))
        writes = get_data_refs(op_call.select_operands(op_call.op.outputs))
        yield from _save_operands(trace, index, reads)
        yield Instruction(op_call.op.forward, reads, writes, op_call.shapes, op_call.attributes, trace.label)
        yield from _save_operands(trace, index, writes)


def _save_operands(trace: LayerTrace, index: int, operands: Mapping[str, StorageRef]) -> Iterator[Instruction]:
    """A copy instruction for each of the `operands` of op call `index` that is saved."""
    for source_name, blob in trace.saved_operands.get(index, {}).values():
        if source_name in operands:
            shapes = dict.fromkeys("xy", trace.op_calls[index].shapes[source_name])
            reads = {"x": operands[source_name]}
            yield Instruction(ops.copy.forward, reads, get_data_refs({"y": blob}), shapes, {}, trace.label)
