"""The shapes and costs of a net's layers, from a built net or from only its definition."""

from collections.abc import Mapping

import numpy as np

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, Error, add_error_context
from jitcaffe.layer_types import create_layer
from jitcaffe.layer_types.forks.rcnn import convert_to_built_in_proposal, is_python_proposal
from jitcaffe.layer_types.layer import is_python_layer, trace_layer
from jitcaffe.net.graph import LayerNode, NetGraph
from jitcaffe.net.lookup import create_lookup_error
from jitcaffe.net.summary import LayerSummary, NetSummary
from jitcaffe.net.wiring import describe_missing_bottom, select_included_layers
from jitcaffe.proto.caffe_pb2 import LayerParameter, NetParameter

_DTYPE = np.dtype(np.float32)


def summarize_graph(graph: NetGraph) -> NetSummary:
    """Summarize a built net at its current input shapes."""
    for node in graph.nodes:
        if not is_python_layer(node.layer):  # its latest trace is stale if the net has returned to a cached plan
            node.reshape()
    return NetSummary(graph.name or graph.source, list(map(_summarize_layer, graph.nodes)))


def infer_shapes(net: NetParameter, source: str, shapes: Mapping[str, Shape]) -> NetSummary:
    """Summarize the layers of `net.state` without importing a Python layer or allocating weights.

    `shapes` overrides the shapes of the named blobs. A layer that cannot be set up gets a row with its error.
    """
    with add_error_context(source):
        layers = select_included_layers(net)
    names = [name for param in layers for name in param.top]
    for name in shapes.keys() - names:
        raise create_lookup_error(source, "blob", name, names)
    blobs: dict[str, Blob | None] = {}
    rows = []
    for param in layers:
        if not param.HasField("phase"):
            param.phase = net.state.phase
        try:
            row = _infer_layer(param, blobs)
        except Error as error:
            row = LayerSummary(param, [None] * len(param.top), error=str(error))
        row.tops = [
            Blob(shapes[name]) if name in shapes and name not in param.bottom else top
            for name, top in zip(param.top, row.tops, strict=False)
        ]
        blobs |= zip(param.top, row.tops, strict=True)
        rows.append(row)
    return NetSummary(net.name or source, rows)


def _summarize_layer(node: LayerNode) -> LayerSummary:
    return LayerSummary.from_layer(node.param, node.layer, node.bottoms, node.tops)


def _infer_layer(param: LayerParameter, blobs: Mapping[str, Blob | None]) -> LayerSummary:
    if param.type == "Python" and not is_python_proposal(param):
        class_name = f"{param.python_param.module}.{param.python_param.layer}"
        raise DefinitionError(f"its shapes are up to {class_name}, which is not imported here")
    layer = create_layer(convert_to_built_in_proposal(param) if param.type == "Python" else param, _DTYPE)
    for name in param.bottom:
        if name not in blobs:
            raise DefinitionError(describe_missing_bottom(name, blobs))
    bottoms = [blob for name in param.bottom if (blob := blobs[name])]
    if len(bottoms) < len(param.bottom):
        return LayerSummary(param, [None] * len(param.top))
    tops = [Blob((0,)) for _ in param.top or range(type(layer).is_loss)]
    node = LayerNode(param, layer, label="", bottoms=bottoms, tops=tops)
    node.set_up()
    trace_layer(layer, bottoms, tops)
    row = _summarize_layer(node)
    if param.top[:1] == param.bottom[:1]:
        row.memory = 0
    return row
