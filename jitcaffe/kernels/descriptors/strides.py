"""Strides, tables of offsets, and the canonical form of a strided copy."""

import weakref
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.runtime.memory import Pointer, wrap_array

_tables: weakref.WeakValueDictionary[tuple[tuple[int, int], ...], np.ndarray] = weakref.WeakValueDictionary()


class CopyAxis(NamedTuple):
    size: int
    dst_stride: int
    src_stride: int


def get_offset_table(*axes: tuple[int, int]) -> Pointer:
    """The offset of each element of a strided view, in row-major order. Each of the `axes` is a (size, stride)."""
    offset_table = _tables.get(axes)
    if offset_table is None:
        merged: list[tuple[int, int]] = []
        for size, stride in axes:
            if size == 1:
                continue
            if merged and merged[-1][1] == size * stride:  # contiguous with the previous axis
                size *= merged.pop()[0]
            merged.append((size, stride))
        axis_offsets = [_get_axis_offsets(*axis) for axis in merged or [(1, 0)]]
        offset_table = _tables[axes] = reduce(np.add.outer, axis_offsets)
    return wrap_array(offset_table)


def _get_axis_offsets(count: int, step: int) -> np.ndarray:
    return np.arange(0, count * step, step, dtype=np.int64) if step else np.zeros(count, np.int64)


def get_contiguous_strides(shape: Iterable[int], inner_stride: int = 1) -> tuple[int, ...]:
    """The strides of a row-major array whose last axis has stride `inner_stride`."""
    strides = []
    for size in reversed(tuple(shape)):
        strides.append(inner_stride)
        inner_stride *= size
    return tuple(reversed(strides))


def _merge_axes(axes: Iterable[CopyAxis]) -> list[CopyAxis]:
    """Drop axes of size 1, sort by descending destination stride, and merge contiguous axes."""
    merged: list[CopyAxis] = []
    for axis in sorted((axis for axis in axes if axis.size != 1), key=lambda axis: -abs(axis.dst_stride)):
        contiguous_strides = axis.size * axis.dst_stride, axis.size * axis.src_stride
        if merged and (merged[-1].dst_stride, merged[-1].src_stride) == contiguous_strides:
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


def canonicalize_copy(
    dst: Pointer, src: Pointer, axes: Iterable[tuple[int, int, int]]
) -> tuple[Pointer, Pointer, list[CopyAxis]]:
    """An equivalent copy with non-negative source strides and the fewest axes. An empty copy has no axes."""
    forward_axes = []
    for size, dst_stride, src_stride in axes:
        if size <= 0:
            return dst, src, []
        if src_stride < 0:
            dst = dst + (size - 1) * dst_stride
            src = src + (size - 1) * src_stride
            dst_stride = -dst_stride
            src_stride = -src_stride
        forward_axes.append(CopyAxis(size, dst_stride, src_stride))
    return dst, src, _merge_axes(forward_axes) or [CopyAxis(1, 1, 1)]
