"""Fuses consecutive per-channel affine transforms, such as BatchNorm, Scale and Bias."""

from jitcaffe import ops
from jitcaffe.blob import Shape
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.ops.post_ops import NO_POST_OPS
from jitcaffe.plan.ir import Node, Value, create_node
from jitcaffe.plan.passes.rewriting import find_single_use_producer, get_channel_view, merge_nodes


class ParameterTransformer:
    """Applies the transform of `affine_node` to the parameters of its producer, and collects the new `nodes`."""

    def __init__(self, affine_node: Node) -> None:
        self.nodes: list[Node] = []
        self._gain = affine_node.inputs.get("gain")
        self._bias = affine_node.inputs.get("bias")
        self._labels = affine_node.labels

    def scale_rows(self, matrix: Value, row_count: int) -> Value:
        """`matrix[row] * gain[row]`."""
        view = ChannelView(1, row_count, matrix.element_count // max(row_count, 1))
        return self._add_affine(matrix, self._gain, None, view)

    def transform_gain(self, gain: Value | None) -> Value | None:
        if gain is None:
            return self._gain
        return self._add_affine(gain, self._gain, None, ChannelView(1, gain.element_count, 1))

    def transform_bias(self, bias: Value | None) -> Value | None:
        if bias is None:
            return self._bias
        return self._add_affine(bias, self._gain, self._bias, ChannelView(1, bias.element_count, 1))

    def _add_affine(self, x: Value, gain: Value | None, bias: Value | None, view: ChannelView) -> Value:
        if gain is None and bias is None:
            return x
        y = Value(x.element_count)
        shapes: dict[str, Shape] = dict.fromkeys(("x", "y"), (x.element_count,))
        shapes |= dict.fromkeys(("gain", "bias"), (view.channels,))
        inputs = {"x": x, "gain": gain, "bias": bias}
        self.nodes.append(create_node(ops.affine.forward, inputs, {"y": y}, shapes, {"view": view}, self._labels))
        return y


def fuse_affine_pair(node: Node) -> list[Node] | None:
    """Rewrite `(x * g1 + b1) * g2 + b2` as `x * (g1 * g2) + (b1 * g2 + b2)`."""
    if node.function is not ops.affine.forward:
        return None
    producer = find_single_use_producer(node.inputs.get("x"))
    if producer is None or producer.function is not ops.affine.forward or producer.post_ops != NO_POST_OPS:
        return None
    if get_channel_view(producer) != get_channel_view(node):
        return None
    transformer = ParameterTransformer(node)
    gain = transformer.transform_gain(producer.inputs.get("gain"))
    bias = transformer.transform_bias(producer.inputs.get("bias"))
    return [*transformer.nodes, merge_nodes(producer, node, {"gain": gain, "bias": bias}, NO_POST_OPS)]
