"""Scattering values to the pixels that a max pooling chose, and gathering their gradients.

If pooling windows overlap, several elements can choose one pixel, and the parallel scatter stores any one of them. A
second kernel flags the maps in which that happened, and a third scatters those again in sequence. The result is
deterministic, and equal to the CPU's, except for the sign of a zero.
"""

from jitcaffe.kernels.cuda.copy import fill
from jitcaffe.kernels.cuda.forks.scalars import create_device_function
from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like, divmod_u32
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, device_function
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.formula import unpooling
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch

_get_chosen_offset = create_device_function(unpooling.get_chosen_offset)


@device_function
def _get_map(pooled: ImageView, index: int) -> tuple[int, int]:
    """The image and channel of the element with this flat `index`."""
    image, offset = divmod_u32(index, pooled.batch_stride)
    return image, divmod_u32(offset, pooled.channels)[1]


@CudaKernel
def _scatter_chosen(x: ImageView, choices: Pointer, y: Out[ImageView], count: int) -> None:
    for index in grid_stride_range(count):
        image, channel = _get_map(x, index)
        y.start[_get_chosen_offset(y, image, channel, choices[index])] = x.start[index]


@CudaKernel
def _flag_conflicts(x: ImageView, choices: Pointer, y: ImageView, conflicts: Out[Pointer], count: int) -> None:
    for index in grid_stride_range(count):
        image, channel = _get_map(x, index)
        if y.start[_get_chosen_offset(y, image, channel, choices[index])] != x.start[index]:
            conflicts[image * x.channels + channel] = cast_like(conflicts, 1)


@CudaKernel
def _resolve_conflicts(x: ImageView, choices: Pointer, y: Out[ImageView], conflicts: Pointer) -> None:
    for map_index in grid_stride_range(x.batch * x.channels):
        if conflicts[map_index] != cast_like(conflicts, 0):
            image, channel = divmod_u32(map_index, x.channels)
            for pixel in range(x.sizes[0] * x.sizes[1]):
                index = image * x.batch_stride + pixel * x.channels + channel
                y.start[_get_chosen_offset(y, image, channel, choices[index])] = x.start[index]


def unpool_forward(x: ImageView, choices: Pointer, y: ImageView) -> list[Launch]:
    count = x.pixels * x.channels
    map_count = x.batch * x.channels
    conflicts = allocate_scratch(map_count, choices.dtype)
    return [
        *fill(y.start, [(y.pixels * y.channels, 1)]),
        *fill(conflicts, [(map_count, 1)]),
        _scatter_chosen(get_1d_launch_config(count), x, choices, y, count),
        _flag_conflicts(get_1d_launch_config(count), x, choices, y, conflicts, count),
        _resolve_conflicts(get_1d_launch_config(map_count), x, choices, y, conflicts),
    ]


@CudaKernel
def _gather_chosen(dx: Out[ImageView], choices: Pointer, dy: ImageView, count: int) -> None:
    for index in grid_stride_range(count):
        image, channel = _get_map(dx, index)
        dx.start[index] = dy.start[_get_chosen_offset(dy, image, channel, choices[index])]


def unpool_backward(dx: ImageView, choices: Pointer, dy: ImageView) -> list[Launch]:
    count = dx.pixels * dx.channels
    return [_gather_chosen(get_1d_launch_config(count), dx, choices, dy, count)]
