"""The flags that choose a net's layers and the shapes of its inputs."""

import argparse
import re

from jitcaffe.blob import Shape
from jitcaffe.cli.shared_flags import add_flag, apply_state_flags
from jitcaffe.errors import add_error_context
from jitcaffe.formats import UnknownFieldError, read_net
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_blob, get_graph
from jitcaffe.net.definition import read_definition
from jitcaffe.net.weights import require_learned_weights
from jitcaffe.net.wiring import select_included_layers
from jitcaffe.proto.caffe_pb2 import TEST, LayerParameter, NetParameter, Phase


def _parse_named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"[1-9][0-9]{0,8}([,x][1-9][0-9]{0,8})*", sizes):
        raise argparse.ArgumentTypeError(f"must be like 1,3,224,224 or data=1,3,224,224, not '{text}'")
    return name, tuple(map(int, re.split("[,x]", sizes)))


def add_net_flags(parser: argparse.ArgumentParser, has_phase: bool = False) -> None:
    help_text = "the shape of the first input, or of a named blob; may be repeated"
    parser.add_argument(
        "--shape", metavar="[BLOB=]N,C,H,W", type=_parse_named_shape, action="append", default=[], help=help_text
    )
    add_flag(parser, "level", default=0)
    add_flag(parser, "stage")
    if has_phase:
        add_flag(parser, "phase", help="the net's phase (default: TEST)")
    parser.set_defaults(phase="TEST")


def add_trained_net_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "model", required=True)
    add_flag(parser, "weights", help="its weights, separated by commas")
    add_net_flags(parser)


def _read_known_fields(path: str) -> NetParameter:
    try:
        return read_net(path)
    except UnknownFieldError as error:
        logger.warning("%s. This and any other unknown field is skipped, so shapes may be wrong", error)
        return read_net(path, skips_unknown_fields=True)


def read_flagged_definition(
    arguments: argparse.Namespace, is_strict: bool = False
) -> tuple[NetParameter, dict[str, Shape]]:
    """The net in the chosen state and with its inputs resized, and the given shapes by blob."""
    net = read_definition(arguments.model) if is_strict else _read_known_fields(arguments.model)
    net.state.phase = Phase.Value(arguments.phase)
    apply_state_flags(arguments, net.state)
    with add_error_context(arguments.model):
        layers = select_included_layers(net)
    first_blob_name = next((name for layer in layers for name in layer.top), "")
    shapes = {name or first_blob_name: shape for name, shape in arguments.shape}
    for layer in layers:
        if layer.type == "Input" and not shapes.keys().isdisjoint(layer.top):
            declared_shapes = [tuple(shape.dim) for shape in layer.input_param.shape] or [(0,)]
            layer.input_param.ClearField("shape")
            for index, name in enumerate(layer.top):
                layer.input_param.shape.add(dim=shapes.get(name, declared_shapes[index % len(declared_shapes)]))
    return net, shapes


def _replace_by_input(layer: LayerParameter, shapes: dict[str, Shape]) -> None:
    """Make a data layer an Input, so that no database is needed. Tops without a shape are taken as labels."""
    if layer.HasField("transform_param"):
        logger.warning("Layer '%s' becomes an input, so its transform_param is not applied", layer.name)
    layer.type = "Input"
    for name in layer.top:
        layer.input_param.shape.add(dim=shapes.get(name, shapes[layer.top[0]][:1]))


def load_trained_net(arguments: argparse.Namespace, outputs: list[str] | None) -> tuple[Net, dict[str, Shape]]:
    """The net, with all the weights that the blobs `outputs` need, and the given shapes. None stands for all blobs."""
    param, shapes = read_flagged_definition(arguments, is_strict=True)
    for layer in select_included_layers(param):
        if not layer.bottom and layer.type != "Input" and layer.top and layer.top[0] in shapes:
            _replace_by_input(layer, shapes)
    net = Net(param, TEST, arguments.level, source=arguments.model)
    for name in *shapes, *(outputs or ()):
        get_blob(net, name)
    net.copy_from(*arguments.weights)
    require_learned_weights(get_graph(net), ", ".join(arguments.weights), outputs)
    return net, shapes
