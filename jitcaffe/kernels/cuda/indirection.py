"""Indirection tables, which give the address of each row and column of a matrix, so one kernel reads any operand.

An entry is an offset and a mask. An element's offset is the sum of its row's and its column's. If their masks share a
bit, the element is zero and is not loaded. This implements convolution padding and partial tiles.
"""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitcaffe.errors import ShapeError
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor
from jitcaffe.kernels.descriptors.strides import get_offset_table
from jitcaffe.kernels.runtime.memory import Buffer, Pointer, wrap_array

OUT_OF_RANGE_MASK = -1  # all bits set
_MAX_TAP_BITS = 29
# Every entry sets one of these, so that it shares a bit with `OUT_OF_RANGE_MASK`.
_ROW_BIT = 1 << 29
_COLUMN_BIT = 1 << 30
DEFAULT_OVERHANG = 128  # the masked entries after the last, which partial tiles read
_tables: weakref.WeakValueDictionary[tuple["IndirectionTable", bool, int], Buffer] = weakref.WeakValueDictionary()


class TableAxis(NamedTuple):
    """One axis of an indirection table. `masks` has one entry for each index, or is empty."""

    size: int
    stride: int
    masks: tuple[int, ...] = ()


class IndirectionTable(NamedTuple):
    """The entries are the row-major enumeration of `axes`, with `offset` added to each."""

    axes: tuple[TableAxis, ...]
    offset: int = 0

    @classmethod
    def from_axes(cls, *axes: tuple[int, int]) -> "IndirectionTable":
        """An unmasked table. Each of the `axes` is a (size, stride)."""
        return cls(tuple(TableAxis(*pair) for pair in axes))

    @property
    def total(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def contiguous(self) -> int:
        """The number of consecutive entries that are adjacent in memory and have the same mask."""
        contiguous_count = 1
        for axis in reversed([axis for axis in self.axes if axis.size > 1]):
            if axis.stride != contiguous_count or any(axis.masks):
                break
            contiguous_count *= axis.size
        return contiguous_count

    def get_outer_strides(self, contiguous_count: int) -> list[int]:
        """`offset`, and the strides of the axes outside the innermost `contiguous_count` entries."""
        strides = [self.offset]
        inner_count = 1
        for axis in reversed([axis for axis in self.axes if axis.size > 1]):
            if inner_count >= contiguous_count:
                strides.append(axis.stride)
            inner_count *= axis.size
        return strides

    def get_entries(self, is_column_table: bool, overhang: int = DEFAULT_OVERHANG) -> Pointer:
        """The cached (offset, mask) pairs as int32, followed by `overhang` masked entries."""
        key = self, is_column_table, overhang
        buffer = _tables.get(key)
        if buffer is None:
            buffer = _tables[key] = wrap_array(self._create_entries(is_column_table, overhang)).buffer
        return Pointer(buffer)

    def _create_entries(self, is_column_table: bool, overhang: int) -> np.ndarray:
        element_offsets = get_offset_table(*((axis.size, axis.stride) for axis in self.axes))[:] + self.offset
        masks = np.array(_COLUMN_BIT if is_column_table else _ROW_BIT, np.int32)
        for axis in self.axes:
            masks = np.bitwise_or.outer(masks, np.array(axis.masks or [0] * axis.size, np.int32))
        if element_offsets.size and abs(element_offsets).max() >= 2**31:
            raise ShapeError("an array is too large for the GPU's kernels: its element offsets exceed 32 bits")
        entries = np.full((self.total + overhang, 2), (0, OUT_OF_RANGE_MASK), np.int32)
        entries[: self.total, 0] = element_offsets
        entries[: self.total, 1] = masks.ravel()
        return entries


def _find_padded_axes(descriptor: ConvolutionDescriptor) -> list[bool]:
    axes = zip(descriptor.windows, descriptor.x.sizes, descriptor.y.sizes, strict=True)
    return [
        window.pad > 0 or window.get_input_end(output_size) > input_size for window, input_size, output_size in axes
    ]


def fits_tap_masks(descriptor: ConvolutionDescriptor) -> bool:
    """Whether a mask has enough bits for the taps of all padded axes."""
    axes = zip(descriptor.windows, _find_padded_axes(descriptor), strict=True)
    return sum(window.size for window, is_padded in axes if is_padded) <= _MAX_TAP_BITS


def create_window_indirection(
    descriptor: ConvolutionDescriptor, inner_axes: Sequence[TableAxis] = ()
) -> tuple[IndirectionTable, IndirectionTable]:
    """The im2col tables of `x`: a row for each pixel of `y`, and a column for each (tap, index of `inner_axes`).

    Each tap of each padded axis has a mask bit, which a row sets if that tap reads padding.
    """
    x = descriptor.x
    pixel_axes = [TableAxis(descriptor.x.batch, descriptor.x.batch_stride)]
    tap_axes = list[TableAxis]()
    first_bit = 0
    for window, input_size, output_size, stride, is_padded in zip(
        descriptor.windows, x.sizes, descriptor.y.sizes, x.strides, _find_padded_axes(descriptor), strict=True
    ):
        tap_bits = 1 << first_bit + np.arange(window.size) if is_padded else np.zeros(window.size, int)
        input_indices = np.add.outer(
            np.arange(output_size) * window.stride - window.pad, np.arange(window.size) * window.dilation
        )
        is_padding = (input_indices < 0) | (input_indices >= input_size)
        pixel_axes.append(TableAxis(output_size, window.stride * stride, tuple((is_padding @ tap_bits).tolist())))
        tap_axes.append(TableAxis(window.size, window.dilation * stride, tuple(tap_bits.tolist())))
        if is_padded:
            first_bit += window.size
    padding_offset = x.distance([window.pad for window in descriptor.windows])
    return IndirectionTable(tuple(pixel_axes), -padding_offset), IndirectionTable((*tap_axes, *inner_axes))
