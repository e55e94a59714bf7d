"""Diagrams of nets, through pydot and Graphviz."""

import os
import re
from typing import Any

from jitcaffe.errors import DefinitionError, ResourceError, import_optional
from jitcaffe.formats import FilePath, atomic_write, upgrade_net
from jitcaffe.proto import caffe_pb2

LAYER_STYLE_DEFAULT = {"shape": "record", "fillcolor": "#6495ED", "style": "filled"}
NEURON_LAYER_STYLE = {"shape": "record", "fillcolor": "#90EE90", "style": "filled"}
BLOB_STYLE = {"shape": "octagon", "fillcolor": "#E0E0E0", "style": "filled"}

_COLORS = {"Convolution": "#FF5050", "Deconvolution": "#FF5050", "Pooling": "#FF9900", "InnerProduct": "#CC33FF"}
_CONVOLUTION_TYPES = ("Convolution", "Deconvolution")
_TYPES_WITH_WEIGHTS = (*_CONVOLUTION_TYPES, "InnerProduct")
_NO_LABEL = '""'


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in caffe_pb2.PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    return _COLORS.get(layertype, "#6495ED")


def get_edge_label(layer: caffe_pb2.LayerParameter) -> str:
    """The label on a layer's outgoing edges."""
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    if layer.type in _TYPES_WITH_WEIGHTS:
        param = layer.convolution_param if layer.type in _CONVOLUTION_TYPES else layer.inner_product_param
        return str(param.num_output)
    return _NO_LABEL


def get_layer_lr_mult(layer: caffe_pb2.LayerParameter) -> tuple[float, float]:
    """The learning-rate multipliers of a layer's weights and bias."""
    if layer.type not in _TYPES_WITH_WEIGHTS or len(layer.param) > 2:
        raise DefinitionError(f"{layer.type} layer '{layer.name}' does not have just weights and a bias")
    weights, bias, *_ = (*(spec.lr_mult for spec in layer.param), 1.0, 1.0)
    return weights, bias


def get_layer_label(layer: caffe_pb2.LayerParameter, rankdir: str, display_lrm: bool = False) -> str:
    """A layer's label in DOT syntax: on one line if the graph runs vertically, else on several."""
    type_label = layer.type
    details = []
    if type_label == "Pooling":
        pooling = layer.pooling_param
        type_label += f" {get_pooling_types_dict()[pooling.pool]}"
        details = _format_window(pooling.kernel_size, pooling.stride, pooling.pad)
    elif type_label in _CONVOLUTION_TYPES:
        convolution = layer.convolution_param
        kernel_size = next(iter(convolution.kernel_size), 1)
        stride = next(iter(convolution.stride), 1)
        pad = next(iter(convolution.pad), 0)
        details = _format_window(kernel_size, stride, pad)
    if display_lrm and type_label in _TYPES_WITH_WEIGHTS and any(lr_mults := get_layer_lr_mult(layer)):
        details.append(f"lr mult: {lr_mults[0]:.1f}, {lr_mults[1]:.1f}")
    separator = " " if rankdir in ("TB", "BT") else "\n"
    return _quote_label(separator.join([layer.name, f"({type_label})", *details]))


def get_pydot_graph(
    caffe_net: caffe_pb2.NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """The net as a `pydot.Dot` that runs "LR", "TB" or "BT", with the layers of one phase or of all."""
    pydot = import_optional("pydot", "drawing", "draw")
    graph = pydot.Dot(_quote_label(caffe_net.name or "Net"), graph_type="digraph", rankdir=rankdir)
    # Nodes are numbered, so that no name is ever read as DOT's own syntax.
    nodes: dict[tuple[str, ...], tuple[str, dict[str, str]]] = {}

    def register_node(key: tuple[str, ...], **attributes: str) -> str:
        identifier = nodes[key][0] if key in nodes else f"n{len(nodes)}"
        nodes[key] = identifier, attributes
        return identifier

    if caffe_net.layers:
        caffe_net = upgrade_net(caffe_net)
    for layer in caffe_net.layer:
        if phase is not None and not _is_in_phase(layer, phase):
            continue
        in_place = len(layer.top) == 1 and layer.top == layer.bottom
        layer_style = LAYER_STYLE_DEFAULT | {"fillcolor": choose_color_by_layertype(layer.type)}
        label = get_layer_label(layer, rankdir, display_lrm)
        layer_node = register_node(
            (layer.name, layer.type), label=label, **(NEURON_LAYER_STYLE if in_place else layer_style)
        )
        for bottom in layer.bottom:
            bottom_node = register_node((bottom,), label=_quote_label(bottom), **BLOB_STYLE)
            graph.add_edge(pydot.Edge(bottom_node, layer_node, label=_NO_LABEL))
        for top in layer.top:
            edge_label = get_edge_label(layer) if label_edges else _NO_LABEL
            top_node = register_node((top,), label=_quote_label(top))
            graph.add_edge(pydot.Edge(layer_node, top_node, label=edge_label))
    for identifier, attributes in nodes.values():
        graph.add_node(pydot.Node(identifier, **attributes))
    return graph


def draw_net(
    caffe_net: caffe_pb2.NetParameter,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The diagram in the Graphviz format `ext`. "raw" gives the DOT source, which needs no Graphviz."""
    return render_graph(get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm), ext)


def render_graph(graph: Any, ext: str) -> bytes:
    if ext == "raw":
        return graph.to_string().encode()
    try:
        return graph.create(format=ext, encoding="utf-8")
    except OSError as error:
        raise ResourceError(f"drawing needs Graphviz's `dot` ({error}): install the graphviz package") from error
    except AssertionError as error:  # How pydot reports that dot failed.
        raise DefinitionError(f"Graphviz cannot draw the net as '{ext}': {error}") from error


def draw_net_to_file(
    caffe_net: caffe_pb2.NetParameter,
    filename: FilePath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Save the diagram in the format that the extension of `filename` names."""
    content = draw_net(caffe_net, rankdir, os.fspath(filename).rpartition(".")[2], phase, display_lrm)
    with atomic_write(filename) as file:
        file.write(content)


def _format_window(kernel_size: int, stride: int, pad: int) -> list[str]:
    return [f"kernel size: {kernel_size}", f"stride: {stride}", f"pad: {pad}"]


def _is_in_phase(layer: caffe_pb2.LayerParameter, phase: int) -> bool:
    if layer.include and layer.exclude:
        raise DefinitionError(f"layer '{layer.name}' has both include and exclude rules")
    matches_rule = any(rule.phase == phase for rule in layer.include or layer.exclude)
    return matches_rule if layer.include else not matches_rule


def _quote_label(text: str) -> str:
    """`text` as a DOT string literal, with the characters that a record node interprets escaped."""
    escaped = re.sub(r'[\\"{}|<>]', r"\\\g<0>", text).replace("&", "&amp;").replace("\n", r"\n")
    return '"' + re.sub(r"[\x00-\x1f]", " ", escaped) + '"'
