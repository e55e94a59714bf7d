"""Reads and validates the kernel size, stride, pad and dilation of convolution and pooling layers."""

from google.protobuf.message import Message

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.proto.caffe_pb2 import ConvolutionParameter


def read_spatial_field(param: Message, field: str, axis_count: int, default: int | None) -> list[int]:
    """Return one value of `field` per spatial axis.

    The field may be set once, once per axis, or as a pair ending in _h and _w. A `default` of None makes it required.
    """
    value = getattr(param, field)
    if not isinstance(value, int):  # a repeated field
        values = list(value)
    elif param.HasField(field):
        values = [value]
    else:
        values = []
    prefix = field.removesuffix("_size")
    pair_fields = [name for name in (f"{prefix}_h", f"{prefix}_w") if hasattr(param, name)]
    if any(map(param.HasField, pair_fields)):
        if values or axis_count != 2:
            raise DefinitionError(f"{' and '.join(pair_fields)} need two spatial axes, and cannot go with {field}")
        return [getattr(param, name) if param.HasField(name) else default or 0 for name in pair_fields]
    if not values and default is not None:
        return [default] * axis_count
    if len(values) not in (1, axis_count):
        raise DefinitionError(f"{field} must be specified once, or once for each of the {axis_count} spatial axes")
    return values * axis_count if len(values) == 1 else values


def validate_windows(windows: list[Window]) -> tuple[Window, ...]:
    if not all(window.size and window.stride and window.dilation for window in windows):
        raise DefinitionError("the kernel's size, stride and dilation must be above 0 on every axis")
    return tuple(windows)


def read_convolution_windows(param: ConvolutionParameter, axis_count: int) -> tuple[Window, ...]:
    kernel_sizes = read_spatial_field(param, "kernel_size", axis_count, None)
    strides = read_spatial_field(param, "stride", axis_count, 1)
    pads = read_spatial_field(param, "pad", axis_count, 0)
    dilations = read_spatial_field(param, "dilation", axis_count, 1)
    return validate_windows(list(map(Window, kernel_sizes, strides, pads, dilations)))


def compute_convolution_output_size(window: Window, input_size: int) -> int:
    """Return the number of positions of `window` along an axis of `input_size` elements before padding."""
    padded_size = input_size + 2 * window.pad
    if padded_size < window.extent:
        raise ShapeError(
            f"the kernel spans {window.extent}, but the padded input size is {padded_size} (input {input_size}, "
            f"pad {window.pad})"
        )
    return (padded_size - window.extent) // window.stride + 1


def get_spatial_shape(x: Blob) -> Shape:
    """Return the height and width of `x`, which must have exactly two spatial axes."""
    if len(x.shape) != 4:
        raise ShapeError(f"the input must have 4 axes (num, channels, height, width), but its shape is {x.shape}")
    return x.shape[2:]
