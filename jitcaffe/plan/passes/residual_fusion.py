"""Fuses an addition, such as a residual connection or a gradient accumulation, into the producer of one term."""

from jitcaffe import ops
from jitcaffe.ops.post_ops import NO_POST_OPS, Capability, PostOps
from jitcaffe.plan.ir import Node
from jitcaffe.plan.passes.rewriting import find_single_use_producer, merge_nodes


def _supports_residual(node: Node) -> bool:
    return node.function.has_capability(Capability.RESIDUAL) or node.function.may_overwrite_residual


def fuse_residual(node: Node) -> list[Node] | None:
    if node.function is not ops.add.forward or node.attributes or node.post_ops != NO_POST_OPS:
        return None
    for produced_name, residual_name in ("b", "a"), ("a", "b"):
        producer = find_single_use_producer(node.inputs.get(produced_name))
        if producer and _supports_residual(producer) and producer.post_ops == NO_POST_OPS:
            return [merge_nodes(producer, node, {"residual": node.inputs[residual_name]}, PostOps(has_residual=True))]
    return None
