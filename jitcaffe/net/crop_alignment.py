"""Offsets for the Crop layers of nets from the forks of HED and FCN, whose Crop computes its own.

Such nets pad their input by more than a kernel, so that every upsampled map covers the image, and give their Crop
layers no `crop_param`. Caffe's default offset of 0 would shift their output by tens of pixels.
"""

import logging
from collections.abc import Sequence
from typing import Any

from jitcaffe import coord_map
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.layer_types.windows import read_convolution_windows, read_spatial_field
from jitcaffe.net.graph import LayerNode
from jitcaffe.net_spec import Function, Top

_CONVOLUTION_TYPES = {"Convolution", "ConvolutionDepthwise", "DepthwiseConvolution"}
# Further types that keep positions, if their top has the spatial shape of their bottoms.
_POSITION_PRESERVING_TYPES = {"Concat", "Normalize", "ReLU6", "Slice", "Softmax"}


def align_crops(nodes: Sequence[LayerNode]) -> None:
    """Set the offsets of each Crop without a `crop_param` that follows a pad larger than its kernel.

    Any other Crop without offsets keeps Caffe's 0, with a warning if its bottoms align elsewhere.
    """
    if not any(map(_lacks_offsets, nodes)):
        return
    tops: dict[int, Top] = {}
    overpadded_ids: set[int] = set()  # the blobs that derive from such a pad
    for node in nodes:
        inputs = [tops[index] for index in node.bottom_ids]
        is_overpadded = _has_oversized_pad(node) or not overpadded_ids.isdisjoint(node.bottom_ids)
        if is_overpadded:
            overpadded_ids.update(node.top_ids)
        if _lacks_offsets(node):
            _align_crop(node, inputs, is_overpadded)
        type_name, params = _describe_geometry(node)
        function = Function(type_name, inputs, {"ntop": len(node.tops), **params})
        tops.update(zip(node.top_ids, function.tops, strict=True))


def _align_crop(node: LayerNode, inputs: list[Top], is_overpadded: bool) -> None:
    try:
        aligned = coord_map.crop(*inputs).fn.params["crop_param"]
    except DefinitionError:  # no integer offset aligns the bottoms
        return
    axis, offsets = aligned["axis"], aligned["offset"]
    if not any(offsets):
        return
    if len(set(offsets)) == 1:
        offsets = offsets[:1]
    aligned_param = f"crop_param {{ axis: {axis} offset: {offsets} }}"
    logger = logging.getLogger(__name__)
    if is_overpadded and not node.param.HasField("crop_param"):
        logger.info("%s aligns its bottoms with %s", node.label, aligned_param)
        node.param.crop_param.axis = axis
        node.param.crop_param.offset.extend(offsets)
        node.reshape()
    else:
        logger.warning("%s has no offset, so it crops at 0. Its bottoms align at %s", node.label, aligned_param)


def _lacks_offsets(node: LayerNode) -> bool:
    return node.param.type == "Crop" and not node.param.crop_param.offset


def _has_oversized_pad(node: LayerNode) -> bool:
    if node.param.type not in _CONVOLUTION_TYPES:
        return False
    return any(window.pad > window.extent for window in _get_convolution_windows(node))


def _get_convolution_windows(node: LayerNode) -> tuple[Window, ...]:
    param = node.param.convolution_param
    bottom = node.bottoms[0]
    return read_convolution_windows(param, len(bottom.shape) - bottom.axis(param.axis) - 1)


def _describe_geometry(node: LayerNode) -> tuple[str, dict[str, Any]]:
    """The layer's type and parameters as `coord_map` takes them, which is without `_h` and `_w` fields."""
    param = node.param
    if param.type in _CONVOLUTION_TYPES or param.type in ("Deconvolution", "Im2col"):
        windows = _get_convolution_windows(node)
        return "Deconvolution" if param.type == "Deconvolution" else "Convolution", {
            "axis": node.bottoms[0].axis(param.convolution_param.axis),
            "kernel_size": [window.extent for window in windows],
            "stride": [window.stride for window in windows],
            "pad": [window.pad for window in windows],
        }
    if param.type == "Pooling" and not param.pooling_param.global_pooling:
        defaults = {"kernel_size": None, "stride": 1, "pad": 0}
        return "Pooling", {
            name: read_spatial_field(param.pooling_param, name, 2, default) for name, default in defaults.items()
        }
    if param.type == "Crop":
        axis = node.bottoms[0].axis(param.crop_param.axis)
        return "Crop", {"axis": axis, "offset": list(param.crop_param.offset) or 0}
    if param.type in coord_map.PASS_THROUGH_LAYERS:
        return param.type, {}
    if param.type in _POSITION_PRESERVING_TYPES and node.tops[0].shape[2:] == node.bottoms[0].shape[2:]:
        return "Split", {}
    return "", {}
