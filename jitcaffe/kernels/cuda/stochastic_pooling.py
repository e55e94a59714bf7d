"""Stochastic pooling in two dimensions, channels-last."""

from jitcaffe.kernels.cuda.pooling import get_element_offset, unravel_output_index
from jitcaffe.kernels.cuda.runtime.intrinsics import cast_like
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.geometry import ImageView, Window
from jitcaffe.kernels.runtime.memory import Pointer


@CudaKernel
def _sample_windows(
    x: ImageView,
    y: Out[ImageView],
    window_h: Window,
    window_w: Window,
    random_values: Pointer,
    choices: Out[Pointer],
    count: int,
) -> None:
    zero = cast_like(random_values, 0)
    for index in grid_stride_range(count):
        image, row, column, channel = unravel_output_index(index, y, 1)
        top = row * window_h.stride
        left = column * window_w.stride
        height = min(window_h.size, x.sizes[0] - top)
        width = min(window_w.size, x.sizes[1] - left)
        remaining_mass = zero
        chosen_value = zero
        choice = -1
        for i in range(height):
            for j in range(width):
                remaining_mass += x.start[get_element_offset(x, image, top + i, left + j, channel)]
        remaining_mass *= cast_like(random_values, 1) - random_values[index]
        for i in range(height):
            for j in range(width):
                value = x.start[get_element_offset(x, image, top + i, left + j, channel)]
                if choice < 0 or (remaining_mass > zero and value > zero):
                    chosen_value = value
                    choice = i * window_w.size + j
                remaining_mass -= value
        y.start[index] = chosen_value
        choices[index] = cast_like(choices, choice)


def sample_windows(
    x: ImageView, y: ImageView, windows: tuple[Window, Window], random_values: Pointer, choices: Pointer
) -> Launch:
    count = y.pixels * y.channels
    return _sample_windows(get_1d_launch_config(count), x, y, *windows, random_values, choices, count)
