"""The net to export: a copy of the user's, so that reshaping and running it leaves theirs as it was."""

from collections.abc import Mapping, Sequence

from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.export.translation import get_unsupported_reason
from jitcaffe.layer_types.memory_data import MemoryData
from jitcaffe.net import Net, get_blob, get_graph
from jitcaffe.net.graph import LayerNode
from jitcaffe.net.wiring import find_dependencies
from jitcaffe.proto.caffe_pb2 import TEST, NetParameter


def _is_input(node: LayerNode) -> bool:
    return node.param.type == "Input" or isinstance(node.layer, MemoryData)


def _find_required_nodes(
    net: Net, outputs: Sequence[str], shapes: Mapping[str, object]
) -> tuple[list[LayerNode], list[str]]:
    """The layers that lead to the outputs, and the blobs that they start from."""
    graph = get_graph(net)

    def is_input(index: int, required_tops: list[str]) -> bool:
        node = graph.nodes[index]
        is_in_place = not set(node.param.top).isdisjoint(node.param.bottom)
        return _is_input(node) or (not is_in_place and all(name in shapes for name in required_tops))

    layer_indices, input_names = find_dependencies(graph.get_connections(), outputs, is_input)
    return [graph.nodes[index] for index in layer_indices], input_names


def get_default_outputs(net: Net) -> list[str]:
    """The net's outputs, without the inputs that no layer reads, such as MemoryData's labels."""
    unused_inputs = {top for node in get_graph(net).nodes if _is_input(node) for top in node.tops}
    unused_inputs.difference_update(*(node.bottoms for node in get_graph(net).nodes))
    return [name for name in net.outputs if net.blobs[name] not in unused_inputs]


def create_exportable_copy(net: Net, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str]) -> Net:
    source = get_graph(net).source
    for name in (*shapes, *outputs):
        get_blob(net, name)
    if not outputs:
        raise DefinitionError(f"{source}: the net has no outputs")
    nodes, inputs = _find_required_nodes(net, outputs, shapes)
    errors = [
        f"layer '{node.param.name}' ({node.param.type}): {reason}"
        for node in nodes
        if (reason := get_unsupported_reason(node))
    ]
    if errors:
        advice = "To export the part before them, name its last blobs as the outputs."
        raise DefinitionError("\n  ".join([f"{source}: these layers cannot be exported:", *errors]) + f"\n{advice}")
    if unused := [name for name in shapes if name not in inputs]:
        raise DefinitionError(f"{source}: a shape is specified for {unused}, but the inputs are {inputs}")

    param = NetParameter(name=get_graph(net).name)
    for name in inputs:
        shape = tuple(shapes.get(name, net.blobs[name].shape))
        if min(shape, default=1) < 1:
            raise ShapeError(f"{source}: input '{name}' needs a shape without empty axes, not {shape}")
        param.layer.add(name=name, type="Input", top=[name]).input_param.shape.add(dim=shape)
    for node in nodes:
        param.layer.append(node.param)
        for field in "include", "exclude", "loss_weight", "param":
            param.layer[-1].ClearField(field)
    copy = Net(param, TEST, source=source)
    copies = {(node.param.name, *node.param.top): node for node in get_graph(copy).nodes}
    for node in (node for node in nodes if node.layer.blobs):
        pairs = zip(copies[node.param.name, *node.param.top].layer.blobs, node.layer.blobs, strict=True)
        for copied, original in pairs:
            if copied.shape != original.shape:
                raise ShapeError(
                    f"{node.label}: at this input shape it needs weights of {copied.shape}, not {original.shape}"
                )
            if type(node.layer).keeps_statistics or copied.dtype != original.dtype:
                copied.write(original.read())
            else:
                copied.share_data(original)
    return copy
