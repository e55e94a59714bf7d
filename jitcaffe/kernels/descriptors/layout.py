"""The two memory layouts of a tensor: Caffe's row-major order, and channels-last."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer


class ChannelView(NamedTuple):
    """A tensor's shape collapsed to three axes. As a layout, it denotes the memory order (outer, inner, channels)."""

    outer: int
    channels: int
    inner: int

    @classmethod
    def from_shape(cls, shape: Sequence[int], axis: int = 1, axes: int = 1) -> "ChannelView":
        """Collapse `shape`, with the `axes` axes that start at `axis` as the channels."""
        return cls(math.prod(shape[:axis]), math.prod(shape[axis : axis + axes]), math.prod(shape[axis + axes :]))

    @property
    def pixels(self) -> int:
        return self.outer * self.inner

    @property
    def layout(self) -> "ChannelView | None":
        """This view as a layout, or None if its memory order equals Caffe's."""
        return self if self.channels > 1 and self.inner > 1 and self.outer else None


def get_channels_last_layout(shape: Sequence[int]) -> ChannelView | None:
    return ChannelView.from_shape(shape).layout


class TensorView(NamedTuple):
    """A pointer to a tensor, with its layout. A `layout` of None means Caffe's order."""

    start: Pointer
    layout: ChannelView | None
    row_stride: int | None = None  # between pixels, if this is a channel slice of a wider channels-last tensor

    def strides(self, view: ChannelView) -> tuple[int, int, int]:
        """The element strides of the outer, channel and inner axes of `view`."""
        if self.layout is None:
            return view.channels * view.inner, view.inner, 1
        pixel_stride = self.row_stride or view.channels
        return view.inner * pixel_stride, 1, pixel_stride
