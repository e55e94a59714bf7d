"""Constant folding: buffers that are computed from parameters alone, such as packed weights."""

import weakref
from collections.abc import Callable, Hashable, Iterator

from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.ops.base import PackFunction
from jitcaffe.plan.ir import Node, Value
from jitcaffe.storage import Storage, StorageVersion

# Evaluates a constant value, and runs a pack function on the result to fill a buffer.
ConstantEvaluator = Callable[[Value, PackFunction, Pointer], None]


class Constant:
    """The buffer at `pointer`, which holds `pack` applied to `value`."""

    def __init__(
        self, value: Value, pack: PackFunction, pointer: Pointer, evaluate_constant: ConstantEvaluator
    ) -> None:
        self.pointer = pointer
        self.pack = pack
        self.input_storages = list(_iterate_input_storages(value))
        self._value = _clone_expression(value, {})
        self._evaluate_constant = evaluate_constant
        self._input_versions: list[StorageVersion] = []

    def refresh(self) -> None:
        """Fill the buffer again if any of `input_storages` has changed."""
        versions = [storage.capture_version() for storage in self.input_storages]
        if versions != self._input_versions or not versions:
            self._evaluate_constant(self._value, self.pack, self.pointer)
            self._input_versions = versions


def compute_expression_key(value: Value) -> Hashable:
    """A key that is equal for equal constant expressions, even in different graphs."""
    node = value.producer
    if node is None:
        return value.input_storage
    inputs = tuple((name, node.shapes[name], compute_expression_key(operand)) for name, operand in node.inputs.items())
    output_name = next(name for name, output in node.outputs.items() if output is value)
    return node.function, output_name, inputs, tuple(node.attributes.items()), node.post_ops


def _clone_expression(value: Value, clones: dict[Value, Value]) -> Value:
    """Copy `value` and its ancestors, without reference cycles or references to the rest of their graph."""
    if value in clones:
        return clones[value]
    node = value.producer
    if node is None:
        clones[value] = Value(value.element_count, input_storage=value.input_storage, is_constant=True)
        return clones[value]
    inputs = {name: _clone_expression(operand, clones) for name, operand in node.inputs.items()}
    clone = Node(node.function, inputs, {}, node.shapes, node.attributes, node.labels, node.post_ops)
    for output in node.outputs.values():
        clones[output] = Value(output.element_count, clone, is_constant=True)
    clone.outputs = weakref.WeakValueDictionary({name: clones[output] for name, output in node.outputs.items()})
    return clones[value]


def _iterate_input_storages(value: Value) -> Iterator[Storage]:
    if value.input_storage:
        yield value.input_storage
    if value.producer:
        for operand in value.producer.inputs.values():
            yield from _iterate_input_storages(operand)
