"""Upgrading V0 layers, which keep the parameters of all layer types in one message, to V1."""

import logging
from typing import Any

from google.protobuf.message import Message

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.proto.caffe_pb2 import NetParameter, V1LayerParameter

_RENAMED_TYPES = {"conv": "convolution", "images": "image_data", "innerproduct": "inner_product", "pool": "pooling"}
_RENAMED_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_LAYER_FIELDS = {"name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"}
TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


def merge_field(message: Message, name: str, value: Any) -> None:
    """Set a field of any type: scalar, repeated or message."""
    message.MergeFrom(type(message)(**{name: value}))


def upgrade_v0_layers(net: NetParameter) -> list[V1LayerParameter]:
    """`net.layers`, with V0 layers upgraded. Padding layers are folded into their consumers, which modifies `net`."""
    producers: dict[str, V1LayerParameter] = {}
    layers = []
    for layer in net.layers:
        for bottom in list(layer.bottom):
            if bottom in producers and producers[bottom].layer.type == "padding":
                _fold_padding(layer, producers[bottom])
        producers.update(dict.fromkeys(layer.top, layer))
        if layer.layer.type != "padding":
            layers.append(_upgrade_v0_layer(layer) if layer.HasField("layer") else layer)
    return layers


def _fold_padding(layer: V1LayerParameter, padding: V1LayerParameter) -> None:
    if layer.layer.type not in ("conv", "pool") or {len(layer.bottom), len(padding.bottom), len(padding.top)} != {1}:
        raise DefinitionError(
            f"padding layer '{padding.layer.name}' must pass one blob to a conv or pool layer, "
            f"but feeds the {layer.layer.type} layer '{layer.layer.name}'"
        )
    layer.layer.pad = padding.layer.pad
    layer.bottom[0] = padding.bottom[0]


def _upgrade_v0_layer(wrapper: V1LayerParameter) -> V1LayerParameter:
    v0_layer = wrapper.layer
    type_name = _RENAMED_TYPES.get(v0_layer.type, v0_layer.type)
    known_types = [name.lower() for name in V1LayerParameter.LayerType.DESCRIPTOR.values_by_name]
    if type_name not in known_types:
        hint = format_suggestion(v0_layer.type, known_types)
        raise DefinitionError(f"layer '{v0_layer.name}' has the unknown type '{v0_layer.type}'{hint}")
    layer = V1LayerParameter(bottom=wrapper.bottom, top=wrapper.top, type=type_name.upper())
    type_param = getattr(layer, f"{type_name}_param", None)
    for field, value in v0_layer.ListFields():
        name = _RENAMED_FIELDS.get(field.name, field.name.removeprefix("det_"))
        if name in _LAYER_FIELDS:
            merge_field(layer, name, value)
        elif name in TRANSFORM_FIELDS:
            merge_field(layer.transform_param, name, value)
        elif type_param is not None and hasattr(type_param, name):
            became_repeated = hasattr(getattr(type_param, name), "append")
            merge_field(type_param, name, [value] if became_repeated else value)
        elif name != "type":
            logging.getLogger(__name__).warning(
                "Layer '%s': %s layers ignore %s", v0_layer.name, v0_layer.type, field.name
            )
    return layer
