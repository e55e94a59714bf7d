"""Recomputes elided values on demand. A value is elided if a program does not write it to its storage."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from jitcaffe.kernels.backend import Backend
from jitcaffe.net_guard import NetGuard
from jitcaffe.plan.ir import Graph, StorageRef, Value, resolve_refs
from jitcaffe.storage import Storage, StorageVersion

# Fills in the `output_storages` of a graph's values.
OutputSelector = Callable[[Graph], None]
StorageVersions = dict[Storage, StorageVersion]


class Elision(NamedTuple):
    """The storages that a program elides, and those from which their values can be recomputed."""

    elided: list[Storage]
    inputs: list[Storage]  # read by the program, and not constant
    constant_inputs: list[Storage]
    outputs: list[Storage]  # written by the program


def analyze_elision(graph: Graph, constant_storages: Collection[StorageRef]) -> Elision:
    """`graph` must have its outputs selected, and must not have been rewritten yet."""
    elided_values = {ref: value for ref, value in graph.final_values.items() if ref() not in value.output_storages}
    elision = Elision(resolve_refs(elided_values), [], [], [])
    for value in _find_materialized_ancestors(elided_values.values()):
        if value.output_storages:
            elision.outputs.append(value.output_storages[0])
        elif value.input_storage and weakref.ref(value.input_storage) in constant_storages:
            elision.constant_inputs.append(value.input_storage)
        elif value.input_storage:
            elision.inputs.append(value.input_storage)
    return elision


def _find_materialized_ancestors(values: Iterable[Value]) -> list[Value]:
    """The nearest graph inputs and outputs from which `values` can be recomputed."""
    visited: set[Value] = set()
    ancestors = []
    stack = list(values)
    while stack:
        value = stack.pop()
        if value in visited:
            continue
        visited.add(value)
        if value.producer and not value.output_storages:
            stack += value.producer.inputs.values()
        else:
            ancestors.append(value)
    return ancestors


class Recomputation:
    """Computes the values that one run elided, from the versions of its inputs and outputs at that time.

    `run_program` compiles and runs the same instructions with another selection of outputs, while `guard` is held.
    """

    def __init__(
        self,
        guard: NetGuard,
        run_program: Callable[[Backend, OutputSelector], None],
        input_versions: tuple[StorageVersions, ...],
    ) -> None:
        self._guard = guard
        self._run_program = run_program
        self.input_versions = input_versions
        self.output_versions: StorageVersions = {}

    def __call__(self, backend: Backend) -> None:
        self._guard.run(self._run_program, backend, self._select_outputs)

    def _select_outputs(self, graph: Graph) -> None:
        """Cut `graph` at the saved versions, and select the storages that are still deferred to this object."""
        for versions in self.input_versions:
            _substitute_versions(graph.initial_values, versions)
        _substitute_versions(graph.final_values, self.output_versions)
        deferred = [storage for storage in resolve_refs(graph.final_values) if storage.deferred_compute is self]
        graph.final_values = {weakref.ref(storage): graph.final_values[weakref.ref(storage)] for storage in deferred}
        for storage in deferred:
            graph.final_values[weakref.ref(storage)].output_storages.append(storage)


def _substitute_versions(values: dict[StorageRef, Value], versions: StorageVersions) -> None:
    """Turn the value of each storage in `versions` into a graph input that is read from its saved version."""
    for storage, version in versions.items():
        value = values[weakref.ref(storage)]
        if producer := value.producer:
            producer.outputs = {name: output for name, output in producer.outputs.items() if output is not value}
        value.input_storage = version.storage
        value.producer = None
