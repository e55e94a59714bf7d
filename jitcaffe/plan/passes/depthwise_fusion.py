"""Fuses a depthwise convolution with the pointwise ones around it, if the feature maps between them are large."""

import numpy as np

from jitcaffe import ops
from jitcaffe.kernels.backend import DepthwiseFusion
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.ops.attributes import ConvolutionAttributes, parse_attributes
from jitcaffe.ops.linear import fused_depthwise_block
from jitcaffe.plan.ir import Graph, Node, Value, create_node


def _match_convolution(node: Node) -> ConvolutionAttributes | None:
    """The attributes of `node`, if it is a 2-D convolution of a variable image with constant weights."""
    if node.function is not ops.convolution.forward or len(node.shapes["x"]) != 4:
        return None
    if node.inputs["x"].is_constant or not node.inputs["w"].is_constant:
        return None
    attributes = parse_attributes(ConvolutionAttributes, node.attributes)
    return attributes if attributes.axis == 1 else None


def _is_pointwise(node: Node) -> bool:
    attributes = _match_convolution(node)
    return attributes is not None and attributes.groups == 1 and set(attributes.windows) == {Window(1)}


def _is_depthwise(node: Node, fusion: DepthwiseFusion) -> bool:
    attributes = _match_convolution(node)
    if attributes is None or not fusion.supports_windows(attributes.windows):
        return False
    return 1 < attributes.groups == node.shapes["x"][1] == node.shapes["y"][1]


def _can_fuse_pair(producer: Node, consumer: Node) -> bool:
    """Whether the output of `producer` is used only as the image of `consumer`."""
    value = producer.outputs["y"]
    if value.consumers != [consumer] or value.output_storages or producer.post_ops.has_residual:
        return False
    return consumer.inputs["x"] is value and consumer.shapes["x"] == producer.shapes["y"]


def _list_candidate_blocks(depthwise: Node, fused_nodes: set[Node]) -> list[list[Node]]:
    """The sequences of nodes around `depthwise` that can be fused, longest first."""
    block = [depthwise]
    candidates = []
    consumer = next(iter(depthwise.outputs["y"].consumers), None)
    if consumer and _is_pointwise(consumer) and _can_fuse_pair(depthwise, consumer):
        block.append(consumer)
        candidates.append(block)
    producer = depthwise.inputs["x"].producer
    if producer and producer not in fused_nodes and _is_pointwise(producer) and _can_fuse_pair(producer, depthwise):
        candidates.insert(0, [producer, *block])
    return candidates


def _create_block_node(block: list[Node], fusion: DepthwiseFusion, dtype: np.dtype) -> Node | None:
    """Return None if `fusion` finds that fusing `block` is not faster."""
    shapes = [block[0].shapes["x"], *(node.shapes["y"] for node in block)]
    row_windows = [parse_attributes(ConvolutionAttributes, node.attributes).windows[0] for node in block]
    tile_height = fusion.choose_tile_height(row_windows, shapes, dtype.itemsize)
    if not tile_height:
        return None
    inputs: dict[str, Value] = {"x": block[0].inputs["x"]}
    for index, node in enumerate(block):
        inputs |= {f"{name}[{index}]": value for name, value in node.inputs.items() if name != "x"}
    labels = [label for node in block for label in node.labels]
    outputs = dict(block[-1].outputs)
    block_node = create_node(fused_depthwise_block, inputs, outputs, {}, {"tile_height": tile_height}, labels)
    block_node.fused_nodes = tuple(block)
    return block_node


def fuse_depthwise_blocks(graph: Graph, fusion: DepthwiseFusion, dtype: np.dtype) -> None:
    fused_nodes: set[Node] = set()
    replacements: dict[Node, Node] = {}  # of the last node in each block
    for node in graph.nodes:
        if not _is_depthwise(node, fusion):
            continue
        for block in _list_candidate_blocks(node, fused_nodes):
            if block_node := _create_block_node(block, fusion, dtype):
                fused_nodes.update(block)
                replacements[block[-1]] = block_node
                break
    if replacements:
        removed_nodes = fused_nodes.difference(replacements)
        graph.nodes = [replacements.get(node, node) for node in graph.nodes if node not in removed_nodes]
        graph.eliminate_dead_nodes()
