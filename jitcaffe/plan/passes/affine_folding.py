"""Folds a per-channel affine transform into the weights and the bias of a convolution or an inner product."""

from jitcaffe import ops
from jitcaffe.ops.attributes import InnerProductAttributes, parse_attributes
from jitcaffe.ops.linear import get_output_view
from jitcaffe.ops.post_ops import NO_POST_OPS, Capability
from jitcaffe.plan.ir import Node
from jitcaffe.plan.passes.affine_fusion import ParameterTransformer
from jitcaffe.plan.passes.rewriting import find_single_use_producer, get_channel_view, merge_nodes


def _has_weight_row_per_output_channel(node: Node) -> bool:
    if node.function is ops.inner_product.forward:
        return not parse_attributes(InnerProductAttributes, node.attributes).transposed
    return node.function is ops.convolution.forward


def fold_affine_into_weights(node: Node) -> list[Node] | None:
    """A bias always folds. A gain folds only if it and the weights are constant, so that they are multiplied once."""
    if node.function is not ops.affine.forward:
        return None
    producer = find_single_use_producer(node.inputs.get("x"))
    if producer is None or not producer.function.has_capability(Capability.AFFINE_FOLDING):
        return None
    view = get_channel_view(node)
    if producer.post_ops != NO_POST_OPS or get_output_view(producer.shapes, producer.attributes) != view:
        return None
    weights = producer.inputs["w"]
    if gain := node.inputs.get("gain"):
        are_constant = weights.is_constant and gain.is_constant
        if not (are_constant and view.channels and _has_weight_row_per_output_channel(producer)):
            return None

    transformer = ParameterTransformer(node)
    weights = transformer.scale_rows(weights, view.channels)
    bias = transformer.transform_bias(producer.inputs.get("bias"))
    return [*transformer.nodes, merge_nodes(producer, node, {"w": weights, "bias": bias}, NO_POST_OPS)]
