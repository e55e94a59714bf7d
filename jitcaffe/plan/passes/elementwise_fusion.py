"""Fuses element-wise nodes into one formula, such as the Sigmoid and the Eltwise of a swish."""

from typing import Any

from jitcaffe.kernels.formula.inline import get_input_names
from jitcaffe.ops.fused_elementwise import Assignment, formulas
from jitcaffe.plan.ir import Graph, Node, Value, create_node
from jitcaffe.plan.passes.rewriting import apply_rule

_MAX_GROUP_SIZE = 8  # a longer formula would spill registers


def _collect_group(root: Node) -> list[Node]:
    """The element-wise nodes whose outputs are used only to compute `root`, and then `root` itself."""
    group = [root]
    for node in group:
        for value in node.inputs.values():
            producer = value.producer
            if producer is None or not producer.function.select_formula or producer in group:
                continue
            is_internal = not value.output_storages and all(consumer in group for consumer in value.consumers)
            if is_internal and not value.is_constant:
                group.append(producer)
    return group[:_MAX_GROUP_SIZE][::-1]


def _merge_group(group: list[Node]) -> Node:
    variable_names: dict[Value, str] = {}
    inputs: dict[str, Value] = {}
    attributes: dict[str, Any] = {}
    assignments: list[Assignment] = []
    for index, node in enumerate(group):
        assert node.function.select_formula
        formula, derived_scalars = node.function.select_formula(node.attributes)
        scalars = {**node.attributes, **derived_scalars}
        intermediate_names = [assignment.result for assignment in assignments]
        arguments = []
        for parameter in get_input_names(formula):
            name = f"{parameter}_{index}"
            if parameter in scalars:
                attributes[name] = scalars[parameter]
            else:
                name = variable_names.setdefault(node.inputs[parameter], name)
                if name not in intermediate_names:
                    inputs[name] = node.inputs[parameter]
            arguments.append(name)
        result_name = variable_names.setdefault(node.outputs["y"], f"result{index}")
        assignments.append(Assignment(result_name, formula, tuple(arguments)))

    root = group[-1]
    attributes["assignments"] = tuple(assignments)
    shapes = dict.fromkeys([*inputs, "y"], root.shapes["y"])
    labels = list(dict.fromkeys(label for node in group for label in node.labels))
    return create_node(formulas.forward, inputs, dict(root.outputs), shapes, attributes, labels)


def fuse_elementwise_nodes(graph: Graph) -> None:
    grouped_nodes: set[Node] = set()

    def fuse_group(root: Node) -> list[Node] | None:
        if root in grouped_nodes or not root.function.select_formula or root.outputs["y"].is_constant:
            return None
        group = _collect_group(root)
        grouped_nodes.update(group)
        return [_merge_group(group)] if len(group) > 1 else None

    apply_rule(graph, fuse_group, reverse=True)
