"""The intermediate representation: instructions on storages, and their graph in static single assignment form."""

import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcaffe import ops
from jitcaffe.blob import Shape
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.post_ops import NO_POST_OPS, PostOps
from jitcaffe.storage import Storage

_MAX_CONSTANT_SIZE = 48  # limits the recursion that hashes and evaluates a constant expression

# Weak, because a storage with a deferred recomputation keeps the instructions alive.
StorageRef = weakref.ref[Storage]


def resolve_refs(refs: Iterable[StorageRef]) -> list[Storage]:
    """The storages in `refs` that are still alive."""
    return [storage for ref in refs if (storage := ref())]


class Instruction(NamedTuple):
    """One op function applied to storages, which it may overwrite in place."""

    function: OpFunction
    reads: dict[str, StorageRef]
    writes: dict[str, StorageRef]
    shapes: dict[str, Shape]
    attributes: dict[str, Any]
    label: str
    accumulated_writes: frozenset[str] = frozenset()
    continues_op: bool = False  # it reads the operands as they were before the op's previous backward function wrote


class ConcatSlice(NamedTuple):
    """The position of a value within the `output` of a concatenation along the channels."""

    output: "Value"
    layout: ChannelView
    first_channel: int


@dataclass(eq=False)
class Value:
    """An array that is written once."""

    element_count: int
    producer: "Node | None" = None
    input_storage: Storage | None = None  # holds a value without a producer before the run
    is_constant: bool = False
    constant_size: int = 0  # the number of nodes in a constant's expression tree
    consumers: "list[Node]" = field(default_factory=list)
    output_storages: list[Storage] = field(default_factory=list)  # must hold the value after the run
    concat_slice: ConcatSlice | None = None

    @property
    def is_used(self) -> bool:
        return bool(self.consumers or self.output_storages)


@dataclass(eq=False)
class Node:
    """An op function applied to values. `labels` identifies the layers whose work it does."""

    function: OpFunction
    inputs: dict[str, Value]
    outputs: MutableMapping[str, Value]
    shapes: dict[str, Shape]
    attributes: dict[str, Any]  # as the op declares them; passes add no keys
    labels: list[str]
    post_ops: PostOps = NO_POST_OPS
    fused_nodes: "tuple[Node, ...]" = ()  # the convolutions of a fused depthwise block


class Graph:
    """The nodes of `instructions` in execution order. Copies create no node.

    `zero_storages` are known to hold only zeros, so accumulating into one of them needs no addition.
    `initial_values` and `final_values` map storages to their contents before and after the run.
    """

    def __init__(self, instructions: Iterable[Instruction], zero_storages: Collection[StorageRef] = ()) -> None:
        self.nodes: list[Node] = []
        self.initial_values: dict[StorageRef, Value] = {}
        self.final_values: dict[StorageRef, Value] = {}
        op_inputs: dict[StorageRef, Value] = {}
        for instruction in instructions:
            if not instruction.continues_op:
                op_inputs = {}
            self._add_instruction(instruction, zero_storages, op_inputs)

    def _get_current_value(self, ref: StorageRef, shape: Shape) -> Value:
        if ref in self.final_values:
            return self.final_values[ref]
        if ref not in self.initial_values:
            self.initial_values[ref] = Value(math.prod(shape), input_storage=ref())
        return self.initial_values[ref]

    def _add_instruction(
        self, instruction: Instruction, zero_storages: Collection[StorageRef], op_inputs: dict[StorageRef, Value]
    ) -> None:
        """`op_inputs` holds the values that the op's earlier functions read, before an in-place `dx` replaced `dy`."""
        function, reads, writes, shapes, attributes, label, accumulated_writes, _ = instruction
        if function.is_copy and [*reads.values()] == [*writes.values()] and not accumulated_writes:
            return
        inputs = {}
        for name, ref in reads.items():
            inputs[name] = op_inputs.setdefault(ref, self._get_current_value(ref, shapes[name]))
        if function.is_copy:
            outputs = dict(zip(writes, inputs.values(), strict=True))
        else:
            outputs = {name: Value(math.prod(shapes[name])) for name in writes}
            self.nodes.append(create_node(function, inputs, outputs, shapes, attributes, [label]))
        for name, ref in writes.items():
            value = outputs[name]
            if name in accumulated_writes and (ref in self.final_values or ref not in zero_storages):
                value = self._add_accumulation(value, ref, shapes[name], label)
            self.final_values[ref] = value

    def _add_accumulation(self, increment: Value, ref: StorageRef, shape: Shape, label: str) -> Value:
        """Return the sum of `increment` and the current contents of `ref`."""
        inputs = {"a": increment, "b": self._get_current_value(ref, shape)}
        total = Value(increment.element_count)
        self.nodes.append(create_node(ops.add.forward, inputs, {"y": total}, dict.fromkeys("aby", shape), {}, [label]))
        return total

    def iterate_values(self) -> Iterator[Value]:
        """All values, with repetitions."""
        yield from self.initial_values.values()
        for node in self.nodes:
            yield from node.inputs.values()
            yield from node.outputs.values()

    def eliminate_dead_nodes(self) -> None:
        """Remove the nodes that no output depends on, and rebuild each value's `consumers`."""
        for value in self.iterate_values():
            value.consumers = []
        live_nodes = []
        for node in reversed(self.nodes):
            if any(value.is_used for value in node.outputs.values()):
                live_nodes.append(node)
                for value in node.inputs.values():
                    value.consumers.append(node)
        self.nodes = live_nodes[::-1]

    def release_storages(self) -> None:
        """Drop all references to storages, which the graph's cycles would keep until the next garbage collection."""
        for value in (*self.iterate_values(), *self.final_values.values()):
            value.input_storage = None
            value.output_storages = []

    def mark_constants(self, constant_storages: Collection[StorageRef]) -> None:
        """Mark the values that depend only on `constant_storages`, other than those that the graph overwrites."""
        for ref, value in self.initial_values.items():
            value.is_constant = ref in constant_storages and ref not in self.final_values
        for node in self.nodes:
            _propagate_constants(node)


def create_node(
    function: OpFunction,
    inputs: Mapping[str, Value | None],
    outputs: dict[str, Value],
    shapes: dict[str, Shape],
    attributes: dict[str, Any],
    labels: list[str],
    post_ops: PostOps = NO_POST_OPS,
) -> Node:
    """Create a node, and make it the producer of `outputs`. Inputs that are None are omitted."""
    present_inputs = {name: value for name, value in inputs.items() if value}
    node = Node(function, present_inputs, outputs, shapes, attributes, labels, post_ops)
    for value in outputs.values():
        value.producer = node
    _propagate_constants(node)
    return node


def _propagate_constants(node: Node) -> None:
    is_constant = node.function.is_pure and all(value.is_constant for value in node.inputs.values())
    size = 1 + sum(value.constant_size for value in node.inputs.values()) if is_constant else 0
    for value in node.outputs.values():
        value.is_constant = is_constant and not value.output_storages and size <= _MAX_CONSTANT_SIZE
        value.constant_size = size
