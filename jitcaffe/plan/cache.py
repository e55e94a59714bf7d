"""Compiles a net's programs on demand, and caches them by segment, device, shapes and storages."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.blob import Blob
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.runtime.workspace import Workspace
from jitcaffe.net_guard import NetGuard
from jitcaffe.plan.autodiff import generate_backward_instructions
from jitcaffe.plan.compiler import GraphDefinition, create_graph
from jitcaffe.plan.executable import Program
from jitcaffe.plan.ir import Graph, Instruction, StorageRef, resolve_refs
from jitcaffe.plan.lowering import Resources
from jitcaffe.plan.passes.relu_mask_recomputation import attach_relu_shifts
from jitcaffe.plan.trace import GradientFlags, LayerTrace, generate_forward_instructions
from jitcaffe.storage import Storage

_MAX_PLANS_PER_SEGMENT = 32  # detectors cycle through input sizes
_MIN_ACTIVATIONS_PER_PARAMETER = 4  # below this ratio, a training net elides nothing
_FORWARD_KEY = None

# The gradient flags of each layer in a segment, or None for a layer that has no backward pass.
_SegmentFlags = tuple[GradientFlags | None, ...]


class _BackwardInstructions(NamedTuple):
    instructions: list[Instruction]
    accumulated_storages: list[Storage]  # the parameter diffs that the instructions add to


def _find_unconsumed_blobs(layers: Iterable[tuple[Sequence[Blob], Sequence[Blob]]]) -> set[Blob]:
    """The outputs that no later layer consumes. `layers` holds (inputs, outputs) pairs in execution order."""
    unconsumed: set[Blob] = set()
    for inputs, outputs in layers:
        unconsumed.difference_update(inputs)
        unconsumed.update(outputs)
    return unconsumed


def _find_segment_outputs(traces: Sequence[LayerTrace]) -> set[Storage]:
    """The data that the forward pass delivers, and the diffs that the backward pass delivers."""
    forward_outputs = _find_unconsumed_blobs((trace.bottoms, trace.tops) for trace in traces)
    backward_outputs = _find_unconsumed_blobs((trace.tops, trace.bottoms) for trace in reversed(traces))
    return {blob.data_storage for blob in forward_outputs} | {blob.diff_storage for blob in backward_outputs}


def _collect_storages(blobs: Iterable[Blob]) -> set[Storage]:
    return {storage for blob in blobs for storage in (blob.data_storage, blob.diff_storage)}


class Plan:
    """The forward and backward programs of a segment of consecutive layers, at their current shapes.

    Blobs that are not retained are elided where that is faster. In training, recomputing them needs a copy of the
    parameters before each update, so blobs are elided only if the parameters are few. Recomputing diffs needs the
    data too, so diffs are elided only if `discard_diffs` will be called before the data changes.
    """

    def __init__(
        self,
        backend: Backend,
        traces: Sequence[LayerTrace],
        cache: "PlanCache",
        segment_plans: "OrderedDict[Hashable, Plan]",
    ) -> None:
        """`segment_plans` holds the plans of the same layers at other shapes."""
        self.traces = traces
        self._backend = backend
        self._get_segment_plans = weakref.ref(segment_plans)
        self._resources = cache.resources
        self._is_training = cache.is_training
        self._is_optimized = cache.is_optimized

        named_blobs = [blob for trace in traces for blob in (*trace.bottoms, *trace.tops)]
        parameters = [blob for trace in traces for blob in trace.parameters]
        operands = (blob for trace in traces for blob in trace.iterate_operands())
        self._named_storages = _collect_storages(named_blobs)
        self._parameter_storages = _collect_storages(parameters)
        self._segment_outputs = _find_segment_outputs(traces)
        # Instructions hold weak references, and a blob that grows releases its storages.
        self._operand_storages = {blob: (blob.data_storage, blob.diff_storage) for blob in operands}
        self.blobs = list(dict.fromkeys([*named_blobs, *parameters, *self._operand_storages]))

        parameter_count = sum(blob.count for blob in parameters)
        activation_count = sum(blob.count for blob in set(named_blobs))
        has_few_parameters = _MIN_ACTIVATIONS_PER_PARAMETER * parameter_count < activation_count
        self._elides_data = not self._is_training or (self._is_optimized and has_few_parameters)

        self._forward_instructions = [
            instruction for trace in traces for instruction in generate_forward_instructions(trace)
        ]
        self._backward_instructions: dict[Hashable, _BackwardInstructions] = {}
        self._retained_backward_keys: set[Hashable] = set()
        self._programs: dict[Hashable, Program] = {}

    def is_stale(self) -> bool:
        """Whether a blob has been reallocated, so that this plan only keeps its old storages alive."""
        return any(pair != (blob.data_storage, blob.diff_storage) for blob, pair in self._operand_storages.items())

    def get_forward_program(self) -> Program:
        program = self._programs.get(_FORWARD_KEY)
        if program is None or program.is_outdated():
            definition = GraphDefinition(self._forward_instructions, (), self._is_optimized)
            program = self._compile_program(_FORWARD_KEY, definition, self._elides_data)
        return program

    def get_backward_program(self, flags: _SegmentFlags, follows_whole_forward: bool, is_step: bool = False) -> Program:
        """`is_step` means that the program runs within a solver's step, directly after the forward program."""
        instructions, accumulated = self._get_backward_instructions(flags, is_step)
        zero_flags = tuple([storage.is_zero for storage in accumulated])  # noqa: C409  (faster than a generator)
        key = flags, zero_flags, follows_whole_forward, is_step
        program = self._programs.get(key)
        if program is None or program.is_outdated():
            zero_storages = {weakref.ref(storage) for storage in accumulated if storage.is_zero}
            definition = GraphDefinition(instructions, zero_storages, self._is_optimized, follows_whole_forward)
            program = self._compile_program(key, definition, self._elides_diffs(is_step))
        return program

    def discard_diffs(self) -> None:
        """Cancel the recomputation of elided diffs, because another backward pass is about to replace them."""
        for key, program in self._programs.items():
            if key is _FORWARD_KEY:
                continue
            for storage in program.elided:
                if storage.deferred_compute:
                    storage.defer(None)

    def retain_backward_inputs(self, flags: _SegmentFlags, is_step: bool) -> None:
        """Retain the storages that this backward pass will read, so that the forward pass does not elide them."""
        if (flags, is_step) in self._retained_backward_keys:
            return
        instructions = self._get_backward_instructions(flags, is_step).instructions
        definition = GraphDefinition(instructions, (), self._is_optimized, follows_whole_forward=True)
        graph, _ = create_graph(definition, partial(self._select_outputs, self._elides_diffs(is_step)))
        for storage in resolve_refs(ref for ref, value in graph.initial_values.items() if value.consumers):
            storage.retain()
        graph.release_storages()
        self._retained_backward_keys.add((flags, is_step))

    def _elides_diffs(self, is_step: bool) -> bool:
        return is_step and self._is_training and self._elides_data

    def _get_backward_instructions(self, flags: _SegmentFlags, is_step: bool) -> _BackwardInstructions:
        if (flags, is_step) not in self._backward_instructions:
            self._backward_instructions[flags, is_step] = self._differentiate_traces(flags, is_step)
        return self._backward_instructions[flags, is_step]

    def _differentiate_traces(self, flags: _SegmentFlags, is_step: bool) -> _BackwardInstructions:
        instructions: list[Instruction] = []
        for trace, layer_flags in reversed(list(zip(self.traces, flags, strict=True))):
            if layer_flags:
                instructions += generate_backward_instructions(trace, layer_flags)
        if is_step:
            instructions = attach_relu_shifts(self._forward_instructions, instructions)
        accumulated_refs = dict.fromkeys(
            instruction.writes[name] for instruction in instructions for name in instruction.accumulated_writes
        )
        accumulated = [storage for storage in resolve_refs(accumulated_refs) if storage in self._parameter_storages]
        return _BackwardInstructions(instructions, accumulated)

    def _compile_program(self, key: Hashable, definition: GraphDefinition, elides_blobs: bool) -> Program:
        constant_storages = set()
        if not self._is_training:
            constant_storages = {weakref.ref(blob.data_storage) for trace in self.traces for blob in trace.parameters}
        select_outputs = partial(self._select_outputs, elides_blobs)
        program = Program(definition, self._resources, self._backend, select_outputs, constant_storages)
        self._programs[key] = program
        for plan in (self._get_segment_plans() or {}).values():
            if plan is not self:
                plan._drop_superseded_programs(program.workspace_size)
        return program

    def _drop_superseded_programs(self, workspace_size: int) -> None:
        """A program keeps the workspace block that it was linked to, even after a larger one has replaced it."""
        self._programs = {
            key: program for key, program in self._programs.items() if program.workspace_size == workspace_size
        }

    def _select_outputs(self, elides_blobs: bool, graph: Graph) -> None:
        """Select the storages that cannot be elided. Unless `elides_blobs`, also materialize all bottoms and tops."""
        written = [(ref, storage) for ref in graph.final_values if (storage := ref())]
        for ref, storage in written:
            if self._must_materialize(graph, ref, storage):
                graph.final_values[ref].output_storages.append(storage)
        if elides_blobs:
            return
        for ref, storage in written:
            value = graph.final_values[ref]
            # Of several storages with the same value, one suffices.
            if storage in self._named_storages and value.producer and not value.output_storages:
                value.output_storages.append(storage)

    def _must_materialize(self, graph: Graph, ref: StorageRef, storage: Storage) -> bool:
        if storage.is_retained or not self._is_optimized:
            return True
        if storage in self._parameter_storages or storage in self._segment_outputs or ref in graph.initial_values:
            return True
        producer = graph.final_values[ref].producer
        return producer is not None and not producer.function.is_pure


class PlanCache:
    """The least recently used plans of each segment of one net, and the resources that they share."""

    def __init__(
        self, dtype: np.dtype, is_training: bool, is_optimized: bool = True, guard: NetGuard | None = None
    ) -> None:
        """`guard` is the net's, and is held while an elided blob is recomputed."""
        self.resources = Resources(dtype, guard or NetGuard())
        self.is_training = is_training
        self.is_optimized = is_optimized
        self._plans: dict[tuple[Hashable, Backend], OrderedDict[Hashable, Plan]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlanCache":
        """A copy starts without plans, as their programs hold the addresses of the original's memory."""
        guard = copy.deepcopy(self.resources.guard, memo)
        return PlanCache(self.resources.dtype, self.is_training, self.is_optimized, guard)

    def release_memory(self) -> None:
        """Drop all plans, and with them the workspace and the packed weights."""
        self._plans.clear()
        self.resources.workspace = Workspace()

    def plan(self, backend: Backend, traces: Sequence[LayerTrace], segment_key: Hashable = None) -> Plan:
        """Find or create the plan for `traces` on `backend`. `segment_key` identifies their segment in the net."""
        segment_plans = self._plans.setdefault((segment_key, backend), OrderedDict())
        key = tuple(trace.compute_cache_key() for trace in traces)
        plan = segment_plans.pop(key, None)
        if plan is None:
            plan = Plan(backend, traces, self, segment_plans)
            if segment_plans and next(reversed(segment_plans.values())).is_stale():
                segment_plans.clear()
        segment_plans[key] = plan
        if len(segment_plans) > _MAX_PLANS_PER_SEGMENT:
            segment_plans.popitem(last=False)
        return plan
