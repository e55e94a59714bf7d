"""A diagram of a net: a box for each layer, with the in-place layers that follow it, and shapes on the arrows."""

import html
from typing import Any

from jitcaffe.errors import import_optional
from jitcaffe.net.summary import LayerSummary, NetSummary
from jitcaffe.tables import escape_control_characters, format_shape

_SOURCE, _WEIGHTED, _JOINING, _OTHER, _ERROR = "#e2e8f0", "#bfdbfe", "#fde68a", "#d1fae5", "#fecaca"
_TABLE = 'border="0" cellborder="1" cellspacing="0" cellpadding="4" color="#64748b"'
_FONT = {"fontname": "Helvetica", "fontsize": 11}


def create_diagram(summary: NetSummary, rankdir: str) -> Any:
    """As a `pydot.Dot`. Nodes are numbered and labels escaped, so no name is ever read as Graphviz's syntax."""
    pydot = import_optional("pydot", "drawing", "draw")
    graph = pydot.Dot("net", graph_type="digraph", rankdir=rankdir, ranksep=0.25, pad=0.2)
    graph.set_node_defaults(shape="plain", **_FONT)
    graph.set_edge_defaults(color="#64748b", arrowsize=0.7, **_FONT | {"fontsize": 9})
    boxes: list[list[LayerSummary]] = []
    producers: dict[str, tuple[int, str]] = {}  # for each blob, its box and its label
    unconsumed: dict[str, None] = {}
    for row in summary.rows:
        bottoms, tops = list(row.param.bottom), list(row.param.top)
        is_in_place = bottoms == tops and len(tops) == 1
        if is_in_place and tops[0] in unconsumed and boxes[producers[tops[0]][0]][0].param.top == tops:
            box = producers[tops[0]][0]
        else:
            box = len(boxes)
            boxes.append([])
            for name in filter(producers.__contains__, bottoms):
                graph.add_edge(pydot.Edge(f"n{producers[name][0]}", f"n{box}", label=producers[name][1]))
                unconsumed.pop(name, None)
        boxes[box].append(row)
        for name, top in zip(tops, row.tops, strict=False):
            lines = [format_shape(top.shape) if top else "?"]
            if name != boxes[box][0].param.name:
                lines.insert(0, name)
            label = "<br/>".join(f" {_escape_label(line)} " for line in lines)
            producers[name] = box, f"<{label}>"
            unconsumed[name] = None
    for box, rows in enumerate(boxes):
        graph.add_node(pydot.Node(f"n{box}", label=f"<<table {_TABLE}>{''.join(map(_format_cell, rows))}</table>>"))
    for number, name in enumerate(unconsumed):
        graph.add_node(pydot.Node(f"end{number}", shape="point", width=0.08))
        graph.add_edge(pydot.Edge(f"n{producers[name][0]}", f"end{number}", label=producers[name][1]))
    return graph


def _select_color(row: LayerSummary) -> str:
    if row.error:
        return _ERROR
    if row.parameters:
        return _WEIGHTED
    return {0: _SOURCE, 1: _OTHER}.get(len(row.param.bottom), _JOINING)


def _format_cell(row: LayerSummary) -> str:
    color = _select_color(row)
    description = " ".join([row.param.type, *_describe_parameters(row)])
    return (
        f'<tr><td bgcolor="{color}"><b>{_escape_label(row.param.name)}</b><br/>{_escape_label(description)}</td></tr>'
    )


def _describe_parameters(row: LayerSummary) -> list[str]:
    param = row.param
    details = []
    if param.type == "Pooling":
        details.append(param.pooling_param.PoolMethod.Name(param.pooling_param.pool))
    if param.type == "Eltwise":
        details.append(param.eltwise_param.EltwiseOp.Name(param.eltwise_param.operation))
    if row.windows:
        details.append(format_shape([window.size for window in row.windows]))
        strides = [window.stride for window in row.windows]
        if max(strides) > 1:
            details.append(f"stride {format_shape(strides if len(set(strides)) > 1 else strides[:1])}")
    return details


def _escape_label(text: str) -> str:
    # Graphviz reads \N and its like even here, and refuses an empty element.
    return html.escape(escape_control_characters(text)).replace("\\", "\\\\") or " "
