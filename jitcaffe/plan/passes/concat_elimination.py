"""Lets the producers of a concatenation's inputs write directly into its output."""

from jitcaffe import ops
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.ops.attributes import AxisAttributes, parse_attributes
from jitcaffe.plan.ir import ConcatSlice, Graph, Node


def assign_concat_slices(graph: Graph) -> None:
    """Set `concat_slice` on the inputs of each concatenation along the channels. Lowering decides whether to use it."""
    for node in graph.nodes:
        if node.function is ops.concatenate.forward and parse_attributes(AxisAttributes, node.attributes).axis == 1:
            _assign_slices(node)


def _assign_slices(node: Node) -> None:
    layout = ChannelView.from_shape(node.shapes["y"]).layout
    if not layout:
        return
    first_channel = 0
    for name, value in node.inputs.items():
        if not value.concat_slice and not value.output_storages and not value.is_constant:
            value.concat_slice = ConcatSlice(node.outputs["y"], layout, first_channel)
        first_channel += node.shapes[name][1]
