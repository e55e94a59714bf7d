"""The driver of rewrite rules, and the matching and merging that the rules share."""

from collections.abc import Callable

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.ops.attributes import ChannelAttributes, parse_attributes
from jitcaffe.ops.post_ops import PostOps
from jitcaffe.plan.ir import Graph, Node, Value, create_node

# Returns the nodes that replace a node, or None if it does not match. Merged producers are then removed as dead.
RewriteRule = Callable[[Node], list[Node] | None]


def apply_rule(graph: Graph, rule: RewriteRule, reverse: bool = False) -> None:
    """Apply `rule` once to each node. Values' `consumers` are updated only after the last node."""
    visit_order = reversed(graph.nodes) if reverse else graph.nodes
    replacements = {node: rule(node) for node in visit_order}
    if any(replacements.values()):
        graph.nodes = _sort_topologically([new for old in graph.nodes for new in replacements[old] or [old]])
        graph.eliminate_dead_nodes()


def _sort_topologically(nodes: list[Node]) -> list[Node]:
    """Keep the order of `nodes`, but delay each one until its inputs have been produced."""
    unproduced = {value for node in nodes for value in node.outputs.values()}
    ordered = []
    delayed = []
    for node in nodes:
        delayed.append(node)
        while ready := next((other for other in delayed if unproduced.isdisjoint(other.inputs.values())), None):
            delayed.remove(ready)
            ordered.append(ready)
            unproduced.difference_update(ready.outputs.values())
    return ordered


def find_single_use_producer(value: Value | None) -> Node | None:
    """The producer of `value`, if `value` has one consumer and is neither a graph output nor a constant."""
    if value is None or len(value.consumers) != 1 or value.output_storages or value.is_constant:
        return None
    return value.producer


def get_channel_view(node: Node) -> ChannelView:
    """The view that a per-channel op, such as `affine` or `prelu`, has of its input."""
    return parse_attributes(ChannelAttributes, node.attributes).view


def merge_nodes(producer: Node, consumer: Node, extra_inputs: dict[str, Value | None], post_ops: PostOps) -> Node:
    """A copy of `producer` with `extra_inputs` and `post_ops`, which produces the outputs of `consumer`."""
    extra_shapes = {name: (value.element_count,) for name, value in extra_inputs.items() if value}
    return create_node(
        producer.function,
        producer.inputs | extra_inputs,
        dict(zip(producer.outputs, consumer.outputs.values(), strict=True)),
        extra_shapes | producer.shapes,
        producer.attributes,
        producer.labels + [label for label in consumer.labels if label not in producer.labels],
        post_ops,
    )
