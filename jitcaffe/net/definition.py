"""Reads a net definition, and reports all of its unknown layer types in one error."""

from collections.abc import Iterable

from jitcaffe.errors import DefinitionError, add_error_context, format_suggestion
from jitcaffe.formats import FilePath, UnknownFieldError, read_net
from jitcaffe.layer_types import layer_type_list
from jitcaffe.proto.caffe_pb2 import LayerParameter, NetParameter

_MAX_LISTED_NAMES = 3


def check_layer_types(
    layers: Iterable[LayerParameter], known_types: Iterable[str] | None = None, remark: str = ""
) -> None:
    """Raise unless every layer has one of the `known_types`, which are by default all that are registered."""
    known_types = set(layer_type_list() if known_types is None else known_types)
    names_by_type: dict[str, list[str]] = {}
    for layer in layers:
        if layer.type not in known_types:
            names_by_type.setdefault(layer.type, []).append(f"'{layer.name}'")
    if not names_by_type:
        return
    noun = "types" if len(names_by_type) > 1 else "type"
    lines = [f"unknown layer {noun} {', '.join(map(repr, names_by_type))}{remark}"]
    for layer_type, names in names_by_type.items():
        suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
        listed_names = ", ".join(names[:_MAX_LISTED_NAMES])
        lines.append(f"  {layer_type}: layer {listed_names}{suffix}{format_suggestion(layer_type, known_types)}")
    lines.append('To add a type, decorate a subclass of jitcaffe.Layer with @jitcaffe.register_layer("Type").')
    raise DefinitionError("\n".join(lines))


def read_definition(path: FilePath) -> NetParameter:
    """As `read_net`. An unknown layer type is reported in preference to the unknown fields that come with it."""
    try:
        return read_net(path)
    except UnknownFieldError:
        layers = read_net(path, skips_unknown_fields=True).layer
        with add_error_context(str(path)):
            check_layer_types(layers)
        raise
