"""Lowers a graph to kernel steps, and assigns a buffer and a layout to each value."""

import math
import weakref
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.devices import use_backend
from jitcaffe.errors import add_error_context
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, allocate_zeros
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.kernels.runtime.workspace import Workspace
from jitcaffe.net_guard import NetGuard
from jitcaffe.ops.base import LoweringContext, OpFunction, PackFunction
from jitcaffe.ops.cost import count_flops
from jitcaffe.plan.constants import Constant, compute_expression_key
from jitcaffe.plan.ir import Graph, Node, Value
from jitcaffe.storage import Storage


class LoweredNode(NamedTuple):
    """The record of a lowered node, for reports and profiles."""

    function: OpFunction
    labels: list[str]
    flops: int
    elements: int  # in its inputs and outputs
    steps: slice  # of the program's steps


class Resources:
    """What the programs of one net share: the workspace, the folded constants, and the guard of both."""

    def __init__(self, dtype: np.dtype, guard: NetGuard) -> None:
        self.dtype = dtype
        self.guard = guard
        self.workspace = Workspace()
        self.constants: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()


class Lowering:
    """Collects the `steps` of a graph, and the layout in which they read and write each storage.

    If `folds_constants`, constant values create no steps; their buffers are listed in `constants`.
    """

    def __init__(self, backend: Backend, resources: Resources, folds_constants: bool = True) -> None:
        self.backend = backend
        self.resources = resources
        self.steps: list[Step] = []
        self.labels: list[list[str]] = []  # for each step, the layers that it belongs to
        self.lowered_nodes: list[LoweredNode] = []
        self.reads: dict[Storage, ChannelView | None] = {}
        self.writes: dict[Storage, ChannelView | None] = {}
        self.constants: dict[Constant, None] = {}  # an ordered set
        self._folds_constants = folds_constants
        self._views: dict[Value, list[TensorView]] = {}  # the first is the original, and the others are conversions
        self._packed_buffers: dict[tuple[Value, Hashable], Pointer] = {}
        self._finished_nodes: set[Node] = set()
        self._concat_outputs: set[Value] = set()  # their buffers also hold their inputs, which may still be live
        self._remaining_consumers: dict[Storage, set[Node | None]] = {}  # of each storage's initial contents

    def add_graph(self, graph: Graph) -> None:
        outputs = [value for value in dict.fromkeys(graph.final_values.values()) if value.output_storages]
        for value in graph.iterate_values():
            if value.input_storage:
                self._remaining_consumers[value.input_storage] = set(value.consumers)
        self._save_overwritten_inputs(outputs)
        for node in graph.nodes:
            is_folded = self._folds_constants and all(value.is_constant for value in node.outputs.values())
            if not is_folded:
                self._add_node(node)
        for value in outputs:
            self._copy_to_output_storages(value)

    def _save_overwritten_inputs(self, outputs: list[Value]) -> None:
        """Copy each of `outputs` that is a graph input, if the graph overwrites its storage."""
        overwritten = {storage for value in outputs for storage in value.output_storages}
        for value in outputs:
            if value.input_storage in overwritten:
                self._views[value] = [self._copy_value(value, self.get_value_layout(value), [])]

    def _copy_to_output_storages(self, value: Value) -> None:
        """Fill those output storages of `value` that its producer has not written directly."""
        layout = self.get_value_layout(value)
        for storage in value.output_storages:
            if storage not in self.writes:
                self.writes[storage] = layout
                src = self.get_input_tensor(value, layout, allows_stride=True)
                dst = TensorView(storage.pointer(layout), layout)
                self.add_steps(self.backend.convert_layout(dst, src, value.element_count), [])

    def add_steps(self, steps: Iterable[Step], labels: list[str]) -> None:
        for step in list(steps):  # a generator may add layout conversions while it runs, and those must come first
            if isinstance(step, PythonStep) and labels:
                step = PythonStep(_call_with_error_context, (labels[0], step.function, *step.arguments), step.role)
            self.steps.append(step)
            self.labels.append(labels)

    def _add_node(self, node: Node) -> None:
        first_step = len(self.steps)
        with add_error_context(node.labels[0]):
            self.add_steps(node.function.lower(_NodeContext(self, node)), node.labels)
        flop_count = sum(count_flops(member.function, member.shapes) for member in node.fused_nodes or [node])
        element_count = sum(value.element_count for value in (*node.inputs.values(), *node.outputs.values()))
        step_range = slice(first_step, len(self.steps))
        self.lowered_nodes.append(LoweredNode(node.function, node.labels, flop_count, element_count, step_range))
        self._finished_nodes.add(node)
        for value in node.inputs.values():
            if value.input_storage in self._remaining_consumers:
                self._remaining_consumers[value.input_storage].discard(node)

    def get_value_layout(self, value: Value) -> ChannelView | None:
        """The layout in which `value` can be read without a conversion."""
        if value in self._views:
            return self._views[value][0].layout
        layout = value.input_storage.last_written_layout if value.input_storage else None
        is_valid = layout and math.prod(layout) == value.element_count  # the layout may predate a reshape
        return layout if is_valid else None

    def get_input_tensor(
        self, value: Value, layout: ChannelView | None, allows_stride: bool, labels: list[str] | None = None
    ) -> TensorView:
        """A view of `value` in `layout`, valid for all later steps. A conversion is attributed to `labels`."""
        if value not in self._views:
            self._materialize_value(value)
        for view in self._views[value]:
            if view.layout == layout and (allows_stride or not view.row_stride):
                return view
        self._views[value].append(self._copy_value(value, layout, labels or []))
        return self._views[value][-1]

    def _materialize_value(self, value: Value) -> None:
        """Create the first view of a graph input or a constant."""
        if value.input_storage:
            layout = self.reads.setdefault(value.input_storage, self.get_value_layout(value))
            self._views[value] = [TensorView(value.input_storage.pointer(layout), layout)]
        elif self._folds_constants:
            copy_elements = partial(_copy_elements, self.backend, value.element_count)
            self._views[value] = [TensorView(self.pack_value(value, None, value.element_count, copy_elements), None)]
        elif value.producer:
            self._add_node(value.producer)

    def _copy_value(self, value: Value, layout: ChannelView | None, labels: list[str]) -> TensorView:
        src = self.get_input_tensor(value, self.get_value_layout(value), allows_stride=True)
        dst = TensorView(allocate_scratch(value.element_count, self.resources.dtype), layout)
        self.add_steps(self.backend.convert_layout(dst, src, value.element_count), labels)
        return dst

    def pack_value(
        self, value: Value, key: Hashable, element_count: int, pack: PackFunction, labels: list[str] | None = None
    ) -> Pointer:
        """A buffer of `element_count` elements that `pack` fills from `value`. `key` identifies the packed format."""
        if value.is_constant and self._folds_constants:
            return self._fold_constant(value, key, element_count, pack)
        if (value, key) not in self._packed_buffers:
            packed = allocate_scratch(element_count, self.resources.dtype)
            self._packed_buffers[value, key] = packed
            self.add_steps(pack(packed, self.get_input_tensor(value, None, allows_stride=False).start), labels or [])
        return self._packed_buffers[value, key]

    def _fold_constant(self, value: Value, key: Hashable, element_count: int, pack: PackFunction) -> Pointer:
        constant_key: tuple[object, ...] = compute_expression_key(value), key, element_count, self.backend
        constant = self.resources.constants.get(constant_key)
        if constant is None:
            pointer = allocate_zeros(element_count, self.resources.dtype)
            constant = Constant(value, pack, pointer, partial(_evaluate_constant, self.backend, self.resources))
            self.resources.constants[constant_key] = constant
        constant.pack = pack  # an earlier plan's closure may refer to that plan's workspace block and storages
        self.constants[constant] = None
        return constant.pointer

    def get_output_tensor(
        self, value: Value, layout: ChannelView | None, allows_stride: bool, in_place_producer: Node | None
    ) -> TensorView:
        """The view to write `value` to. `in_place_producer` is its producer, if that may overwrite its own inputs."""
        if value not in self._views:
            self._views[value] = [self._allocate_output(value, layout, allows_stride, in_place_producer)]
        return self._views[value][0]

    def _allocate_output(
        self, value: Value, layout: ChannelView | None, allows_stride: bool, in_place_producer: Node | None
    ) -> TensorView:
        """In order of preference: an output storage, a slice of a concatenation, a dead input, or new scratch."""
        for storage in value.output_storages:
            if self._remaining_consumers.get(storage, set()) <= {in_place_producer}:
                self.writes[storage] = layout
                return TensorView(storage.pointer(layout), layout)
        if value.concat_slice and layout and allows_stride:
            concat_output, concat_layout, first_channel = value.concat_slice
            if (layout.outer, layout.inner) == (concat_layout.outer, concat_layout.inner):
                self._concat_outputs.add(concat_output)
                start, _, row_stride = self.get_output_tensor(concat_output, concat_layout, True, None)
                return TensorView(start + first_channel, layout, row_stride or concat_layout.channels)
        if in_place_producer and in_place_producer.function.is_elementwise:
            for view in self._iterate_dead_inputs(in_place_producer, value):
                if view.layout == layout:
                    return view
        return TensorView(allocate_scratch(value.element_count, self.resources.dtype), layout)

    def _iterate_dead_inputs(self, node: Node, output: Value) -> Iterator[TensorView]:
        """The scratch buffers whose last consumer is `node`. Reusing one for `output` saves cache misses."""
        if output is not node.outputs.get(node.function.writes[0]):
            return
        for value in node.inputs.values():
            if value.output_storages or value in self._concat_outputs or value.element_count != output.element_count:
                continue
            if {*value.consumers} - self._finished_nodes == {node}:
                views = self._views.get(value, ())
                yield from (view for view in views if view.start.buffer.is_scratch and not view.row_stride)


def _copy_elements(backend: Backend, element_count: int, dst: Pointer, src: Pointer) -> list[Step]:
    return backend.convert_layout(TensorView(dst, None), TensorView(src, None), element_count)


def _evaluate_constant(backend: Backend, resources: Resources, value: Value, pack: PackFunction, dst: Pointer) -> None:
    """Compile and run the expression of `value`, and fill `dst` by applying `pack` to the result."""
    lowering = Lowering(backend, resources, folds_constants=False)
    with use_backend(backend):
        lowering.add_steps(pack(dst, lowering.get_input_tensor(value, None, allows_stride=False).start), [])
        for storage, layout in lowering.reads.items():
            storage.ensure_layout(layout)
        backend.build_executable(lowering.steps, resources.workspace)()


def _call_with_error_context(label: str, function: Any, *arguments: Any) -> None:
    with add_error_context(label):
        function(*arguments)


class _NodeContext(LoweringContext):
    def __init__(self, lowering: Lowering, node: Node) -> None:
        self._lowering = lowering
        self._node = node
        self.backend = lowering.backend
        self.dtype = lowering.resources.dtype
        self.shapes = node.shapes
        self.attributes = node.attributes
        self.post_ops = node.post_ops
        self.fused_contexts = [_NodeContext(lowering, member) for member in node.fused_nodes]

    def has_operand(self, name: str) -> bool:
        output = self._node.outputs.get(name)
        return name in self._node.inputs or (output is not None and (output.is_used or output.is_constant))

    def get_layout(self, name: str) -> ChannelView | None:
        return self._lowering.get_value_layout(self._node.inputs[name])

    def is_constant(self, name: str) -> bool:
        return self._node.inputs[name].is_constant

    def get_packed_weights(self, name: str, key: Hashable, element_count: int, pack: PackFunction) -> Pointer:
        return self._lowering.pack_value(self._node.inputs[name], key, element_count, pack, self._node.labels)

    def get_input_tensor(self, name: str, layout: ChannelView | None, allows_stride: bool) -> TensorView:
        return self._lowering.get_input_tensor(self._node.inputs[name], layout, allows_stride, self._node.labels)

    def get_output_tensor(self, name: str, layout: ChannelView | None, allows_stride: bool) -> TensorView:
        value = self._node.outputs.get(name)
        if value is None:
            return TensorView(allocate_scratch(self.count(name), self.dtype), layout)
        in_place_producer = self._node if self._can_write_in_place(value) else None
        return self._lowering.get_output_tensor(value, layout, allows_stride, in_place_producer)

    def _can_write_in_place(self, output: Value) -> bool:
        function = self._node.function
        if not function.may_overwrite_residual or function.is_elementwise:
            return function.is_elementwise
        inputs = self._node.inputs
        return [name for name, value in inputs.items() if value.input_storage in output.output_storages] == ["residual"]
