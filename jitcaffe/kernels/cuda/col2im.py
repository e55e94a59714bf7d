"""N-dimensional col2im. Each thread gathers the contributions to one element of a map."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like, divmod_u32
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, device_function
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.geometry import ImageView, Window
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.runtime.memory import Pointer


class _SpatialAxis(NamedTuple):
    window: Window
    size: int
    stride: int
    window_count: int
    window_stride: int  # in the column buffer


@device_function
def _find_window(element: int, tap: int, axes: tuple[_SpatialAxis, ...]) -> int:
    """The flat index of the window whose `tap` reads `element`, or -1 if there is none."""
    window_index = 0
    for axis_index in range(len(axes)):
        axis = axes[axis_index]
        element, position = divmod_u32(element, axis.size)
        tap, axis_tap = divmod_u32(tap, axis.window.size)
        window_start = position + axis.window.pad - axis_tap * axis.window.dilation
        window, remainder = divmod_u32(max(window_start, 0), axis.window.stride)
        if window_start < 0 or remainder or window >= axis.window_count:
            return -1
        window_index += window * axis.window_stride
    return window_index


@CudaKernel
def _col2im(
    maps: Out[ImageView], columns: Pointer, axes: tuple[_SpatialAxis, ...], area: int, tap_count: int, window_count: int
) -> None:
    """`axes` starts with the innermost axis."""
    for index in grid_stride_range(maps.batch * area):
        image, element = divmod_u32(index, area)
        total = cast_like(columns, 0)
        for tap in range(tap_count):
            window = _find_window(element, tap, axes)
            if window >= 0:
                total += columns[(image * tap_count + tap) * window_count + window]
        offset = image * maps.batch_stride
        for axis_index in range(len(axes)):
            element, position = divmod_u32(element, axes[axis_index].size)
            offset += position * axes[axis_index].stride
        maps.start[offset] = total


def col2im(maps: ImageView, columns: Pointer, windows: Sequence[Window], counts: Sequence[int]) -> list[Launch]:
    axes = tuple(map(_SpatialAxis, windows, maps.sizes, maps.strides, counts, get_contiguous_strides(counts)))[::-1]
    tap_count = math.prod(window.size for window in windows)
    return [
        _col2im(
            get_1d_launch_config(maps.pixels), maps, columns, axes, math.prod(maps.sizes), tap_count, math.prod(counts)
        )
    ]
