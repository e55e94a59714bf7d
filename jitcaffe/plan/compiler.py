"""The three phases that turn instructions into an executable.

| Phase | Function | Decides | Decisions depend on |
|---|---|---|---|
| create | `create_graph` | Outputs, constants, fusion | The ops, their attributes, the retained blobs |
| reshape | `lower_graph` | Layouts, algorithms, tiles, buffers | Also the shapes and the backend |
| setup | `link_steps` | Workspace offsets, argument tables | Also the addresses |

A graph records concrete shapes and storages, so a new input size repeats all three.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.runtime.steps import Executable
from jitcaffe.plan.ir import Graph, Instruction, StorageRef
from jitcaffe.plan.lowering import Lowering, Resources
from jitcaffe.plan.passes import run_create_passes, run_reshape_passes
from jitcaffe.plan.recompute import Elision, OutputSelector, analyze_elision


class GraphDefinition(NamedTuple):
    """The instructions of a graph, and the assumptions under which it may be optimized."""

    instructions: Sequence[Instruction]
    zero_storages: Collection[StorageRef] = ()
    enables_fusion: bool = True
    follows_whole_forward: bool = False  # all operands of the backward functions come from the same forward pass


def create_graph(
    definition: GraphDefinition, select_outputs: OutputSelector, constant_storages: Collection[StorageRef] = ()
) -> tuple[Graph, Elision]:
    """The create phase. The caller must call `release_storages` on the graph when it has finished with it."""
    graph = Graph(definition.instructions, definition.zero_storages)
    select_outputs(graph)
    graph.mark_constants(constant_storages)
    elision = analyze_elision(graph, constant_storages)
    graph.eliminate_dead_nodes()
    if definition.enables_fusion:
        run_create_passes(graph, definition.follows_whole_forward)
    return graph, elision


def lower_graph(graph: Graph, definition: GraphDefinition, backend: Backend, resources: Resources) -> Lowering:
    """The reshape phase."""
    if definition.enables_fusion:
        run_reshape_passes(graph, backend, resources.dtype)
    lowering = Lowering(backend, resources)
    lowering.add_graph(graph)
    return lowering


def link_steps(lowering: Lowering) -> Executable:
    """The setup phase."""
    return lowering.backend.build_executable(lowering.steps, lowering.resources.workspace)
