"""How positions in one top of a NetSpec correspond to those in another, for aligning and cropping.

A map is (axis, scale, shift): position x in a layer's bottom lies at scale * x + shift in its top. The spatial
axes are those after `axis`, which is None for the identity map.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jitcaffe.errors import DefinitionError
from jitcaffe.net_spec import Function, Top, layers

CoordMap = tuple[Any, Any, Any]
_IDENTITY: CoordMap = (None, 1, 0)

PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "Sigmoid", "Swish", "TanH", "Threshold"),
    *("BatchNorm", "Bias", "Dropout", "Eltwise", "LRN", "MVN", "Scale", "Split"),
]


class UndefinedMapException(DefinitionError):
    """The layer's top has no spatial relation to its bottom."""


class AxisMismatchException(DefinitionError):
    """Two maps disagree on which axes are spatial."""


# These two also derive from the built-in types that pycaffe raises.
class _NoCommonAncestorError(DefinitionError, RuntimeError):
    pass


class _AlignmentError(DefinitionError, AssertionError):
    pass


def conv_params(fn: Function) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """A convolution or pooling layer's axis, stride, kernel extent with dilation, and padding."""
    fields = fn.params | fn.params.get("convolution_param", {}) | fn.params.get("pooling_param", {})
    if per_axis_names := [name for name in fields if name.endswith(("_h", "_w"))]:
        raise _AlignmentError(f"cannot map coordinates through {per_axis_names}: use kernel_size, stride and pad")
    stride = np.atleast_1d(fields.get("stride", 1))
    dilation = np.atleast_1d(fields.get("dilation", 1))
    pad = np.atleast_1d(fields.get("pad", 0))
    kernel_extent = dilation * (np.atleast_1d(fields["kernel_size"]) - 1) + 1
    return fields.get("axis", 1), stride, kernel_extent, pad


def crop_params(fn: Function) -> tuple[int, np.ndarray]:
    """A Crop layer's first cropped axis, and its offsets."""
    fields = fn.params | fn.params.get("crop_param", {})
    return fields.get("axis", 2), np.atleast_1d(fields.get("offset", 0))


def coord_map(fn: Function) -> CoordMap:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"{fn.type_name} layers have no coordinate map")
    axis, stride, kernel_extent, pad = conv_params(fn)
    upsampling_map = axis, stride, (kernel_extent - 1) / 2 - pad
    return upsampling_map if fn.type_name == "Deconvolution" else inverse(upsampling_map)


def compose(base_map: CoordMap, next_map: CoordMap) -> CoordMap:
    """The map that applies `next_map`, then `base_map`."""
    base_axis, base_scale, base_shift = base_map
    next_axis, next_scale, next_shift = next_map
    if None not in (base_axis, next_axis) and base_axis != next_axis:
        raise AxisMismatchException(f"one map is for the axes after {base_axis}, the other after {next_axis}")
    axis = next_axis if base_axis is None else base_axis
    return axis, base_scale * next_scale, base_scale * next_shift + base_shift


def inverse(coord_map: CoordMap) -> CoordMap:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordMap:
    """The map from `top_from` to `top_to`, through a common ancestor."""
    maps_to_source = dict(_iterate_ancestors(top_from))
    for ancestor, map_to_target in _iterate_ancestors(top_to):
        if ancestor in maps_to_source:
            return compose(map_to_target, inverse(maps_to_source[ancestor]))
    raise _NoCommonAncestorError("the two tops have no ancestor in common through spatial layers")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that extracts from `top_from` the region that aligns with `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    if np.any(scale != 1):
        raise _AlignmentError(f"cannot crop between tops whose scales differ by {scale}")
    if np.any(offset < 0) or np.any(offset % 1):
        raise _AlignmentError(f"cannot crop at offset {offset}: it must be whole and not negative")
    first_axis = 2 if axis is None else axis + 1
    return layers.Crop(top_from, top_to, crop_param={"axis": first_axis, "offset": offset.astype(int).tolist()})


def _iterate_ancestors(top: Top) -> Iterator[tuple[Top, CoordMap]]:
    """The top and each blob that it spatially derives from, nearest first, with the map from that blob to the top."""
    queue = [(top, _IDENTITY)]
    visited = {top}
    for blob, map_to_top in queue:
        yield blob, map_to_top
        # Crop's second bottom provides only a shape.
        bottoms = blob.fn.inputs[:1] if blob.fn.type_name == "Crop" else blob.fn.inputs
        try:
            bottom_map = compose(map_to_top, coord_map(blob.fn))
        except UndefinedMapException:
            continue
        queue += [(bottom, bottom_map) for bottom in bottoms if bottom not in visited]
        visited.update(bottoms)
