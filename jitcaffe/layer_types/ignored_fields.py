"""Finds the transform fields that a layer ignores, as Caffe does, although they would change its output.

Each function yields descriptions that continue the sentence "The layer ignores ...".
"""

from collections.abc import Iterable, Iterator

from jitcaffe.proto.caffe_pb2 import LayerParameter, TransformationParameter


def find_misplaced_fields(
    param: LayerParameter, message_name: str, field_names: Iterable[str], effective_name: str = "transform_param"
) -> Iterator[str]:
    """Yield the fields that are set in `message_name` but that the layer reads from `effective_name`."""
    message = getattr(param, message_name)
    effective_message = getattr(param, effective_name)
    for name in field_names:
        value = getattr(message, name)
        default_value = message.DESCRIPTOR.fields_by_name[name].default_value
        if value not in (default_value, getattr(effective_message, name)):
            yield f"{name} in {message_name}; it belongs in {effective_name}"


def find_ignored_color_fields(param: TransformationParameter, channel_count: int, reason: str) -> Iterator[str]:
    """Yield the colour fields in `param` that conflict with a layer's fixed `channel_count`."""
    if param.force_color and channel_count != 3:
        yield f"force_color in transform_param; {reason}"
    if param.force_gray and channel_count != 1:
        yield f"force_gray in transform_param; {reason}"


def find_unsupported_transform_fields(param: LayerParameter) -> Iterator[str]:
    """Yield every non-default field of `transform_param`, for a layer type that never reads it."""
    for field, value in param.transform_param.ListFields():
        if value != field.default_value:
            yield f"{field.name} in transform_param; {param.type} layers do not transform their data"
