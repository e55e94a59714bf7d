"""Runs a range of layers in segments: consecutive op-based layers share a plan, and a Python layer runs alone."""

import bisect
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import add_error_context
from jitcaffe.kernels.backend import Backend
from jitcaffe.layer_types.data_layer import DataLayer
from jitcaffe.layer_types.layer import Layer, is_python_layer
from jitcaffe.net.aliases import AliasCorrections
from jitcaffe.net.graph import LayerNode
from jitcaffe.net_guard import NetGuard
from jitcaffe.plan.cache import Plan, PlanCache
from jitcaffe.plan.executable import Program

Hook = Callable[[int], object]
Inputs = Sequence[tuple[Blob, np.ndarray]]  # each array broadcasts to its blob's shape


def _write_inputs(inputs: Inputs) -> None:
    for blob, values in inputs:
        blob.write(values)


class _PythonSegment:
    """One layer that overrides `forward` or `backward`. `first` is its index in the net."""

    def __init__(self, node: LayerNode, first: int, guard: NetGuard) -> None:
        self.first = first
        self._node = node
        self._guard = guard
        has_backward = node.runs_backward and type(node.layer).backward is not Layer.backward
        self._overwritten_tops = set(node.layer._later_overwrites if has_backward else ())
        top_storages = {top.data_storage for top in node.tops if has_backward and top in node.bottoms}
        in_place_bottoms = (bottom for bottom in node.bottoms if bottom.data_storage in top_storages)
        self._overwritten_bottoms = self._overwritten_tops.union(in_place_bottoms)

    def reshape(self, backend: Backend) -> None:
        self._call_layer(self._node.reshape)

    def forward(self, backend: Backend, is_step: bool) -> None:
        self._call_layer(self._forward)

    def backward(self, backend: Backend, follows_whole_forward: bool, is_step: bool) -> None:
        if self._node.runs_backward:
            self._call_layer(self._backward)

    def _call_layer(self, function: Callable[[], object]) -> None:
        try:
            self._guard.is_in_python_layer = True
            function()
        finally:
            self._guard.is_in_python_layer = False

    def _forward(self) -> None:
        node = self._node
        node.reshape()
        with add_error_context(node.label):
            node.saved_bottoms.save(node.bottoms, self._overwritten_bottoms)
            self._forward_or_record_interrupt()
            node.saved_tops.save(node.tops, self._overwritten_tops)

    def _forward_or_record_interrupt(self) -> None:
        node = self._node
        if node.was_interrupted and isinstance(node.layer, DataLayer):
            node.layer.seek(node.layer.get_position())  # its cursor or its prefetch queue may be in mid-update
        try:
            node.was_interrupted = False
            node.layer.forward(node.bottoms, node.tops)
        except KeyboardInterrupt:
            node.was_interrupted = True
            raise

    def _backward(self) -> None:
        node = self._node
        bottoms = node.saved_bottoms.substitute(node.bottoms)
        tops = node.saved_tops.substitute(node.tops)
        with add_error_context(node.label):
            node.layer.backward(tops, list(node.bottom_needs), bottoms)


class PlannedSegment:
    """Consecutive op-based layers, from index `first`, that run as one plan."""

    def __init__(self, nodes: Sequence[LayerNode], first: int, plan_cache: PlanCache) -> None:
        self.first = first
        self._nodes = nodes
        self._plan_cache = plan_cache
        self.gradient_flags = tuple(node.gradient_flags for node in nodes)
        self._runs_backward = any(self.gradient_flags)
        computed_blobs = {top for node in nodes for top in node.tops if node.bottoms and top not in node.bottoms}
        self._input_blobs = [
            blob for node in nodes for blob in (*node.bottoms, *node.tops) if blob not in computed_blobs
        ]
        self._input_blobs += [blob for node in nodes for blob in node.layer.blobs]
        self._has_loss = any(any(node.loss_weights) for node in nodes)
        self._plans_by_shapes = weakref.WeakValueDictionary[tuple[Shape, ...], Plan]()
        self._states = weakref.WeakKeyDictionary[Plan, tuple[tuple[Shape, ...], list[Any]]]()
        self._checked_change_count = -1
        self._backend: Backend | None = None
        self._blobs: list[Blob] = []
        self._state: list[Any] | None = None
        self.last_forward: Program | None = None
        self.last_backward: Program | None = None
        self._get_last_input_program: Callable[[], Program | None] = lambda: None

    def get_plan(self, backend: Backend) -> Plan:
        """The plan for the current shapes. The layers are reshaped only if a blob or `backend` has changed."""
        if self._backend is not backend:
            self._plans_by_shapes.clear()
            self._checked_change_count = -1
            self._state = None
            self._backend = backend
        if self._checked_change_count != (change_count := Blob.last_change):
            if self._state != self._get_current_state():
                self._reshape(backend)
            self._checked_change_count = change_count
        return self._plan

    reshape = get_plan

    def _get_current_state(self) -> list[Any]:
        return [(blob.shape, blob.data_storage, blob.diff_storage) for blob in self._blobs]

    def _reshape(self, backend: Backend) -> None:
        self._state = self.last_forward = self.last_backward = None
        input_shapes = tuple([blob.shape for blob in self._input_blobs])
        if (cached_plan := self._plans_by_shapes.get(input_shapes)) and self._restore_plan(cached_plan, input_shapes):
            return
        traces = [node.reshape() for node in self._nodes]
        self._plan = self._plan_cache.plan(backend, traces, (self.first, len(traces)))
        self._blobs = self._plan.blobs
        self._state = self._get_current_state()
        if not self._has_loss:  # restoring a plan does not rewrite the loss weights
            self._states[self._plan] = input_shapes, self._state
            self._plans_by_shapes[input_shapes] = self._plan

    def _restore_plan(self, plan: Plan, input_shapes: tuple[Shape, ...]) -> bool:
        """Restore the blob shapes of a cached `plan`. Returns False if a blob's storage has changed since."""
        cached_input_shapes, state = self._states[plan]
        if cached_input_shapes != input_shapes:  # plans are shared if only blobs without an op differ
            return False
        for blob, (shape, _, _) in zip(plan.blobs, state, strict=True):
            blob.reshape(shape)
        for node, trace in zip(self._nodes, plan.traces, strict=True):
            node.layer._restore_trace(trace)
        self._plan = plan
        self._blobs = plan.blobs
        self._state = state if self._get_current_state() == state else None
        return self._state is not None

    def get_forward_program(self, backend: Backend, is_step: bool = False) -> Program:
        plan = self.get_plan(backend)
        if self._runs_backward and self._plan_cache.is_training:
            plan.retain_backward_inputs(self.gradient_flags, is_step)
            if is_step:
                plan.discard_diffs()
        return plan.get_forward_program()

    def forward(self, backend: Backend, is_step: bool) -> None:
        self.last_forward = self.get_forward_program(backend, is_step)
        self.last_forward()

    def forward_with_inputs(self, backend: Backend, inputs: Inputs) -> None:
        """Write `inputs` and run, without the copy of the old inputs that recomputing elided blobs would need.

        The program is built first, so that a failure leaves the previous pass's elided blobs readable.
        """
        program = self.get_forward_program(backend)
        if previous_program := self._get_last_input_program():
            previous_program.release_inputs(program)
        _write_inputs(inputs)
        self.last_forward = program
        self._get_last_input_program = weakref.ref(program)
        program()

    def backward(self, backend: Backend, follows_whole_forward: bool, is_step: bool) -> None:
        if self._runs_backward:
            plan = self.get_plan(backend)
            self.last_backward = plan.get_backward_program(self.gradient_flags, follows_whole_forward, is_step)
            self.last_backward()


class Executor:
    """Divides layer ranges into segments, caches them, and runs them with the net's hooks."""

    def __init__(self, nodes: Sequence[LayerNode], plan_cache: PlanCache) -> None:
        self._nodes = nodes
        self._plan_cache = plan_cache
        self._guard = plan_cache.resources.guard
        self._seen_failure_count = self._guard.allocation_failure_count
        self._hooks: dict[str, list[Hook]] = {}
        self._segments: dict[tuple[int, int], list[_PythonSegment | PlannedSegment]] = {}
        self._corrections = AliasCorrections(nodes)
        self._losses = self._corrections.losses
        self.loss_blobs = [top for _, top in self._losses]
        self._follows_whole_forward = False
        self._segment_starts: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own segments."""
        return vars(self) | {"_segments": {}}

    def split_before(self, indices: Iterable[int]) -> None:
        """Start a segment at each of the layer `indices`, so that a backward pass reports its progress there."""
        self._segments.clear()
        self._segment_starts = sorted(indices)

    def _release_memory(self) -> None:
        """After a failed allocation, drop all that a pass can rebuild."""
        self._segments.clear()
        self._plan_cache.release_memory()
        self._seen_failure_count = self._guard.allocation_failure_count

    def add_hook(self, event: str, hook: Hook) -> None:
        """`event` is "before" or "after", a space, and "forward" or "backward". Layers then run one by one."""
        self._segments.clear()
        self._hooks.setdefault(event, []).append(hook)

    def remove_hook(self, event: str, hook: Hook) -> None:
        self._segments.clear()
        self._hooks[event].remove(hook)

    def get_segments(self, first: int, last: int) -> list[_PythonSegment | PlannedSegment]:
        if self._seen_failure_count != self._guard.allocation_failure_count:
            self._release_memory()
        if (first, last) not in self._segments:
            if first < 0 or last >= len(self._nodes):
                raise IndexError(f"layers {first} to {last} are not all among the net's {len(self._nodes)}")
            has_hooks = any(self._hooks.values())
            segments: list[_PythonSegment | PlannedSegment] = []

            def get_segment_key(index: int) -> tuple[int, int | None]:
                is_isolated = has_hooks or is_python_layer(self._nodes[index].layer)
                is_isolated = is_isolated or index in self._corrections.layer_indices
                return bisect.bisect(self._segment_starts, index), index if is_isolated else None

            for _, group in itertools.groupby(range(first, last + 1), get_segment_key):
                start, *rest = group
                nodes = self._nodes[start : start + 1 + len(rest)]
                if is_python_layer(nodes[0].layer):
                    segments.append(_PythonSegment(nodes[0], start, self._guard))
                else:
                    segments.append(PlannedSegment(nodes, start, self._plan_cache))
            self._segments[first, last] = segments
        return self._segments[first, last]

    def reshape(self, backend: Backend) -> None:
        self._corrections.restore_seed_diffs()
        for segment in self.get_segments(0, len(self._nodes) - 1):
            segment.reshape(backend)

    def forward(self, backend: Backend, first: int, last: int, is_step: bool = False, inputs: Inputs = ()) -> float:
        """Write `inputs`, run layers `first` to `last` on `backend`, and return their weighted loss.

        `is_step` marks a solver step, in which a backward pass follows.
        """
        self.run_forward(backend, first, last, is_step, inputs)
        loss = 0.0
        for index, top in self._losses:
            if first <= index <= last:
                loss += float(np.dot(top.data_storage.read()[: top.count], top.diff_storage.read()[: top.count]))
        return loss

    def run_forward(self, backend: Backend, first: int, last: int, is_step: bool = False, inputs: Inputs = ()) -> None:
        """As `forward`, without reading the loss, which would wait for a GPU."""
        self._follows_whole_forward = False
        segments = self.get_segments(first, last)
        is_stepwise = self._hooks or is_step or self._corrections.is_active
        if inputs and len(segments) == 1 and isinstance(segments[0], PlannedSegment) and not is_stepwise:
            segments[0].forward_with_inputs(backend, inputs)
        else:
            _write_inputs(inputs)
            self._corrections.restore_seed_diffs()
            before, after = self._hooks.get("before forward", ()), self._hooks.get("after forward", ())
            for segment in segments:
                for hook in before:
                    hook(segment.first)
                segment.forward(backend, is_step)
                self._corrections.copy_losses(segment.first)
                for hook in after:
                    hook(segment.first)
        self._follows_whole_forward = (first, last) == (0, len(self._nodes) - 1)

    def backward(
        self, backend: Backend, last: int, first: int, is_step: bool = False, on_progress: Hook | None = None
    ) -> None:
        """`on_progress(index)` reports that the layers from `index` on are done. Unlike a hook, it allows fusion."""
        before, after = self._hooks.get("before backward", ()), self._hooks.get("after backward", ())
        has_corrections = self._corrections.is_active  # most nets have none, and the calls would add 0.3 µs
        if has_corrections:
            self._corrections.begin_backward(last)
        for segment in reversed(self.get_segments(first, last)):
            for hook in before:
                hook(segment.first)
            if has_corrections:
                self._corrections.move_alias_diffs(segment.first)
            segment.backward(backend, self._follows_whole_forward, is_step)
            if has_corrections:
                self._corrections.clear_unpropagated_diffs(segment.first)
            for hook in after:
                hook(segment.first)
            if on_progress:
                on_progress(segment.first)
        if has_corrections:
            self._corrections.end_backward(first)
