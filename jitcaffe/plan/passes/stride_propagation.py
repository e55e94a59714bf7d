"""Moves the stride of 1x1 convolutions into the convolution before them, which then skips the unread pixels."""

import math
from collections.abc import Iterable

from jitcaffe import ops
from jitcaffe.blob import Shape
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.kernels.runtime.memory import ceil_divide
from jitcaffe.ops.attributes import ConvolutionAttributes, parse_attributes
from jitcaffe.plan.ir import Node, Value, create_node


def _get_sampling_strides(consumer: Node, value: Value) -> tuple[int, ...] | None:
    """The strides of `consumer`, if it is an unpadded 1x1 convolution that reads `value` as its image only."""
    if consumer.function is not ops.convolution.forward or [*consumer.inputs.values()].count(value) > 1:
        return None
    if consumer.inputs["x"] is not value or not value.producer or consumer.shapes["x"] != value.producer.shapes["y"]:
        return None
    attributes = parse_attributes(ConvolutionAttributes, consumer.attributes)
    if attributes.axis != 1 or any(window.size != 1 or window.pad for window in attributes.windows):
        return None
    return tuple(window.stride for window in attributes.windows)


def _set_strides(node: Node, strides: Iterable[int], new_shapes: dict[str, Shape]) -> None:
    windows = parse_attributes(ConvolutionAttributes, node.attributes).windows
    new_windows = tuple(window._replace(stride=stride) for window, stride in zip(windows, strides, strict=True))
    # New dictionaries, because the old ones belong to the op call.
    node.attributes = node.attributes | {"windows": new_windows}
    node.shapes = node.shapes | new_shapes


def _subsample_residual(node: Node, strides: tuple[int, ...], full_shape: Shape) -> Node:
    """Create the 1x1 pooling that reduces the residual of `node` from `full_shape` to the node's output shape."""
    residual = node.inputs["residual"]
    subsampled = Value(node.outputs["y"].element_count)
    node.inputs["residual"] = subsampled
    shapes = {"x": full_shape, "y": node.shapes["y"]}
    attributes = {"windows": tuple(Window(1, stride) for stride in strides), "outputs": node.shapes["y"][2:]}
    return create_node(ops.average_pool.forward, {"x": residual}, {"y": subsampled}, shapes, attributes, node.labels)


def propagate_stride(node: Node) -> list[Node] | None:
    """Matches a 2-D convolution whose consumers all sample its output with the same strides."""
    if node.function is not ops.convolution.forward or len(node.shapes["y"]) != 4:
        return None
    attributes = parse_attributes(ConvolutionAttributes, node.attributes)
    y = node.outputs["y"]
    if attributes.axis != 1 or y.output_storages or y.is_constant:
        return None
    consumer_strides = {_get_sampling_strides(consumer, y) for consumer in y.consumers}
    strides = consumer_strides.pop() if len(consumer_strides) == 1 else None
    if not strides or max(strides) == 1:
        return None

    full_shape = node.shapes["y"]
    sampled_shape = (*full_shape[:2], *map(ceil_divide, full_shape[2:], strides))
    y.element_count = math.prod(sampled_shape)
    for consumer in y.consumers:
        _set_strides(consumer, (1, 1), {"x": sampled_shape})
    combined_strides = [window.stride * stride for window, stride in zip(attributes.windows, strides, strict=True)]
    _set_strides(node, combined_strides, {"y": sampled_shape})
    if node.post_ops.has_residual:
        return [_subsample_residual(node, strides, full_shape), node]
    return [node]
