"""Fuses the backward functions of ReLU, Scale and BatchNorm, which then traverse the data twice, not four times."""

from jitcaffe import ops
from jitcaffe.ops.attributes import ReluAttributes, parse_attributes
from jitcaffe.plan.ir import Node, create_node
from jitcaffe.plan.passes.rewriting import find_single_use_producer, get_channel_view

_STANDARDIZE_BACKWARD = ops.standardize.get_backward_function("dx")
_AFFINE_BACKWARD = ops.affine.get_backward_function("dx")
_RELU_BACKWARD = ops.relu.get_backward_function("dx")
# The names that the Scale's gradients have in the fused node.
_FUSED_GRADIENT_NAMES = {"dgain": "dscale", "dbias": "dshift"}


def _is_plain_relu_backward(node: Node) -> bool:
    return node.function is _RELU_BACKWARD and not parse_attributes(ReluAttributes, node.attributes).negative_slope


def fuse_batch_norm_backward(node: Node) -> list[Node] | None:
    """Valid only if the operands of all three functions come from the same forward pass."""
    if node.function is not _STANDARDIZE_BACKWARD or "scale" in node.inputs:
        return None
    scale_node = find_single_use_producer(node.inputs.get("dy"))
    if scale_node is None or scale_node.function is not _AFFINE_BACKWARD:
        return None
    if get_channel_view(scale_node) != get_channel_view(node) or "gain" not in scale_node.inputs:
        return None
    inputs = node.inputs | {"dy": scale_node.inputs["dy"], "scale": scale_node.inputs["gain"]}
    labels = scale_node.labels + node.labels

    relu_node = find_single_use_producer(scale_node.inputs["dy"])
    if relu_node and _is_plain_relu_backward(relu_node):
        inputs["dy"] = relu_node.inputs["dy"]
        if "shift" in relu_node.inputs:
            inputs["shift"] = relu_node.inputs["shift"]
        else:
            inputs["relu_output"] = relu_node.inputs["x"]
        labels = relu_node.labels + labels

    outputs = dict(node.outputs)
    for name, fused_name in _FUSED_GRADIENT_NAMES.items():
        if name in scale_node.outputs:
            outputs[fused_name] = scale_node.outputs.pop(name)
    shapes = node.shapes | dict.fromkeys(("scale", "shift", "dscale", "dshift"), node.shapes["gain"])
    return [create_node(node.function, inputs, outputs, shapes, node.attributes, labels)]
