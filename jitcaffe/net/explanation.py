"""Says what a net's plan fuses, and which kernel runs each layer."""

from collections.abc import Sequence

from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.runtime.steps import PythonStep
from jitcaffe.net.executor import Executor, PlannedSegment
from jitcaffe.net.graph import LayerNode
from jitcaffe.ops.linear import fused_depthwise_block
from jitcaffe.plan.executable import Program
from jitcaffe.plan.lowering import LoweredNode
from jitcaffe.tables import Table, escape_control_characters


def format_layer_names(lowered_node: LoweredNode, nodes: Sequence[LayerNode]) -> str:
    names = {node.label: node.param.name for node in nodes}
    return " + ".join(names[label] for label in dict.fromkeys(lowered_node.labels))


def is_on_host(lowered_node: LoweredNode, program: Program) -> bool:
    """Beside launches, a step in Python only draws a seed or checks labels, and does not count."""
    steps = program.executable.steps[lowered_node.steps]
    requested_kernel = lowered_node.function.kernel
    is_all_python = bool(steps) and all(isinstance(step, PythonStep) for step in steps)
    is_user_cpu_kernel = requested_kernel is not None and requested_kernel.device == "cpu"
    return (
        not program.backend.device
        or is_user_cpu_kernel
        or is_all_python
        or program.backend.host.has_kernel_steps(steps)
    )


def describe_kernel(lowered_node: LoweredNode, program: Program) -> tuple[str, str]:
    """The kernel's name, and why it runs."""
    if lowered_node.function.kernel:
        return lowered_node.function.kernel.name, "asked for"
    if lowered_node.function is fused_depthwise_block:
        return "band by band", "keeps large maps in cache"
    if program.backend.device and is_on_host(lowered_node, program):
        return "built-in", "has no GPU kernel"
    op, steps = lowered_node.function.op, program.executable.steps[lowered_node.steps]
    if not any(kernel.replaced_function.writes == lowered_node.function.writes for kernel in op.named_kernels):
        return "built-in", ""
    return program.backend.get_convolution_algorithm(steps), "" if program.backend.device else "estimated quickest"


def explain(nodes: Sequence[LayerNode], executor: Executor, backend: Backend) -> str:
    executor.reshape(backend)
    segments = executor.get_segments(0, len(nodes) - 1)
    rows, seen = list[Sequence[str]](), set[str]()

    def get_device_cells(on_host: bool) -> list[str]:
        """In CPU mode there is no such column."""
        return ["host" if on_host else "GPU"] if backend.device else []

    def add_rows(program: Program) -> None:
        for lowered_node in program.lowered_nodes:
            layers, name = format_layer_names(lowered_node, nodes), repr(lowered_node.function).removeprefix("ops.")
            rows.append(
                (
                    layers,
                    name,
                    *get_device_cells(is_on_host(lowered_node, program)),
                    *describe_kernel(lowered_node, program),
                )
            )
            seen.update(lowered_node.labels)

    for segment in segments:
        if isinstance(segment, PlannedSegment):
            add_rows(segment.last_forward or segment.get_forward_program(backend))
        else:
            node = nodes[segment.first]
            rows.append(
                (node.param.name, "forward", *get_device_cells(True), type(node.layer).__name__, "runs in Python")
            )
            seen.add(node.label)
    idle = [node.param.name for node in nodes if node.label not in seen]
    for segment in reversed(segments):
        if isinstance(segment, PlannedSegment) and segment.last_backward:
            add_rows(segment.last_backward)
    note = f"\nNo work of their own in a forward pass: {escape_control_characters(', '.join(idle))}" if idle else ""
    headings = "Layers", "Pass", *(["Runs on"] if backend.device else []), "Kernel", "Why"
    return Table(headings, rows).text() + note
