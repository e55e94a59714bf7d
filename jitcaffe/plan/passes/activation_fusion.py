"""Fuses an activation of the ReLU family into the epilogue of the node that produces its input."""

from dataclasses import replace

from jitcaffe import ops
from jitcaffe.ops.attributes import ClipAttributes, ReluAttributes, parse_attributes
from jitcaffe.ops.forks import relu6
from jitcaffe.ops.linear import get_output_view
from jitcaffe.ops.post_ops import Activation, BoundedRelu, Capability, ParametricRelu, Relu
from jitcaffe.plan.ir import Node
from jitcaffe.plan.passes.rewriting import find_single_use_producer, get_channel_view, merge_nodes


def fuse_relu(node: Node) -> list[Node] | None:
    """Fuse ReLU, leaky ReLU or PReLU."""
    if node.function is ops.relu.forward:
        negative_slope = parse_attributes(ReluAttributes, node.attributes).negative_slope
        capability = Capability.PARAMETRIC_ACTIVATION if negative_slope else Capability.RELU
        return _fuse_activation(node, Relu(negative_slope), capability)
    if node.function is ops.prelu.forward:
        return _fuse_activation(node, ParametricRelu(), Capability.PARAMETRIC_ACTIVATION)
    return None


def fuse_bounded_relu(node: Node) -> list[Node] | None:
    """Fuse ReLU6 or Clip(0, high)."""
    if node.function is relu6.forward and not parse_attributes(ReluAttributes, node.attributes).negative_slope:
        return _fuse_activation(node, BoundedRelu(upper_bound=6), Capability.PARAMETRIC_ACTIVATION)
    if node.function is ops.clip.forward:
        bounds = parse_attributes(ClipAttributes, node.attributes)
        if bounds.low == 0 and bounds.high > 0:
            return _fuse_activation(node, BoundedRelu(bounds.high), Capability.PARAMETRIC_ACTIVATION)
    return None


def _fuse_activation(node: Node, activation: Activation, capability: Capability) -> list[Node] | None:
    producer = find_single_use_producer(node.inputs.get("x"))
    if producer is None or not producer.function.has_capability(capability):
        return None
    if producer.post_ops.activation is not None:
        return None
    post_ops = replace(producer.post_ops, activation=activation)
    if not isinstance(activation, ParametricRelu):
        return [merge_nodes(producer, node, {}, post_ops)]
    if get_output_view(producer.shapes, producer.attributes) != get_channel_view(node):
        return None
    return [merge_nodes(producer, node, {"slopes": node.inputs["slopes"]}, post_ops)]
