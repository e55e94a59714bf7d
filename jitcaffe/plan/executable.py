"""Runs a compiled graph under the storages' coherence protocol, and defers the values that it elides."""

import weakref
from collections.abc import Callable, Collection
from functools import partial

from jitcaffe.devices import use_backend
from jitcaffe.kernels.backend import Backend
from jitcaffe.plan.compiler import GraphDefinition, create_graph, link_steps, lower_graph
from jitcaffe.plan.ir import StorageRef
from jitcaffe.plan.lowering import Resources
from jitcaffe.plan.recompute import OutputSelector, Recomputation, StorageVersions
from jitcaffe.storage import Storage, StorageVersion, execute


class Program:
    """One direction of a plan, compiled for `backend`.

    `select_outputs` chooses the storages that each run writes; the others are recomputed if they are read.
    Expressions of `constant_storages` alone are evaluated only when one of those storages has changed.
    """

    def __init__(
        self,
        definition: GraphDefinition,
        resources: Resources,
        backend: Backend,
        select_outputs: OutputSelector,
        constant_storages: Collection[StorageRef],
    ) -> None:
        self._definition = definition
        self._resources = resources
        self.backend = backend

        graph, self._elision = create_graph(definition, select_outputs, constant_storages)
        with use_backend(backend):
            lowering = lower_graph(graph, definition, backend, resources)
            self.executable = link_steps(lowering)
        graph.release_storages()

        self.labels = lowering.labels
        self.lowered_nodes = lowering.lowered_nodes
        # Identifies the block that `executable` holds.
        self.workspace_size = resources.workspace.get_size(backend.device)
        self._reads = list(lowering.reads.items())
        self._writes = list(lowering.writes.items())

        self._constants = list(lowering.constants)
        folded_inputs = [storage for constant in self._constants for storage in constant.input_storages]
        self._constant_inputs = list(dict.fromkeys([*self._elision.constant_inputs, *folded_inputs]))
        self._constant_version_numbers: list[int] | None = None
        self._constant_versions: StorageVersions = {}

        self.elided = self._elision.elided
        # The storages do not know of these versions, so a write copies nothing.
        self._untracked_versions = {storage: StorageVersion(storage) for storage in self._elision.inputs}
        self._get_recomputation: Callable[[], Recomputation | None] = lambda: None
        self._last_seen_event = -1
        for storage in (*self._constant_inputs, *self.elided):
            storage.is_tracked = True

    def is_outdated(self) -> bool:
        """Whether a storage that this program elides has been retained since it was compiled."""
        return self._last_seen_event != Storage.last_tracked_change and any(
            storage.is_retained for storage in self.elided
        )

    def __call__(self, is_recomputation: bool = False) -> None:
        for storage, layout in self._reads:
            storage.ensure_layout(layout, retain_if_deferred=not is_recomputation)
        current_event = Storage.last_tracked_change
        is_unchanged = current_event == self._last_seen_event
        if not is_unchanged:
            self._refresh_constants()
        recomputation = self._defer_elided(is_unchanged) if self.elided else None
        self._last_seen_event = current_event
        if is_recomputation:
            self.executable()
            for storage, layout in self._writes:  # only now, so that an interrupted recomputation remains deferred
                storage.mark_materialized(layout)
            return
        try:
            execute(self.executable, (), self._writes)  # the reads are current already
        finally:
            if recomputation and self._elision.outputs:
                recomputation.output_versions = _capture_versions(self._elision.outputs)

    def release_inputs(self, successor: "Program") -> None:
        """Let the last run's inputs be overwritten without a copy, because `successor` is about to replace that run."""
        recomputation = self._get_recomputation()
        if recomputation is None:
            return
        if successor is not self:
            for storage in (*successor.elided, *dict(successor._writes)):
                if storage.deferred_compute is recomputation:
                    storage.defer(None)
        elif self._can_reuse(recomputation, self._last_seen_event == Storage.last_tracked_change):
            recomputation.input_versions = self._untracked_versions, self._constant_versions

    def _refresh_constants(self) -> None:
        version_numbers = [storage.version for storage in self._constant_inputs]
        if version_numbers != self._constant_version_numbers:
            for constant in self._constants:
                constant.refresh()
            self._constant_versions = _capture_versions(self._constant_inputs)
            self._constant_version_numbers = version_numbers  # last, so that an interrupted refresh is repeated

    def _can_reuse(self, recomputation: Recomputation, is_unchanged: bool) -> bool:
        """Whether all elided storages are still deferred to `recomputation`, and no saved version depends on it."""
        if is_unchanged:
            return True
        return all(
            storage.deferred_compute is recomputation and not storage.has_captured_version for storage in self.elided
        )

    def _defer_elided(self, is_unchanged: bool) -> Recomputation:
        """Defer the elided storages to a recomputation of the coming run. Usually the last run's object is reused."""
        recomputation = self._get_recomputation()
        input_versions = _capture_versions(self._elision.inputs), self._constant_versions
        if recomputation is None or not self._can_reuse(recomputation, is_unchanged):
            run_program = partial(_run_recomputation, self._definition, self._resources)
            recomputation = Recomputation(self._resources.guard, run_program, input_versions)
            self._get_recomputation = weakref.ref(recomputation)
            for storage in self.elided:
                storage.defer(recomputation)
        # One line, so that an interrupt cannot pair this run's inputs with the last run's outputs.
        recomputation.input_versions, recomputation.output_versions = input_versions, {}
        return recomputation


def _capture_versions(storages: list[Storage]) -> StorageVersions:
    return {storage: storage.capture_version() for storage in storages}


def _run_recomputation(
    definition: GraphDefinition, resources: Resources, backend: Backend, select_outputs: OutputSelector
) -> None:
    Program(definition, resources, backend, select_outputs, ())(is_recomputation=True)
