"""Typed views of the attributes that the graph passes read.

Layers and users' kernels pass attributes by keyword, so an op call stores them in a dictionary.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.kernels.descriptors.layout import ChannelView


class ConvolutionAttributes(NamedTuple):
    windows: tuple[Window, ...]  # one for each spatial axis
    groups: int
    axis: int  # of the channels


class InnerProductAttributes(NamedTuple):
    axis: int  # the axes of `x` from this one on are flattened into the input features
    transposed: bool  # `w` has a row for each input feature, instead of each output feature


class AxisAttributes(NamedTuple):
    axis: int


class ChannelAttributes(NamedTuple):
    view: ChannelView


class ReluAttributes(NamedTuple):
    negative_slope: float


class ClipAttributes(NamedTuple):
    low: float
    high: float


def parse_attributes[T: NamedTuple](attribute_class: type[T], attributes: Mapping[str, Any]) -> T:
    """Fill the fields of `attribute_class` from the `attributes` of the same names."""
    return attribute_class._make([attributes[name] for name in attribute_class._fields])
