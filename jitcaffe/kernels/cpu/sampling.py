"""Stochastic pooling in two dimensions, channels-last."""

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import filled, load_first, store_first, where, zeros
from jitcaffe.kernels.descriptors.geometry import ImageView, Window
from jitcaffe.kernels.runtime.memory import Pointer


@kernel
def _sample_windows(
    task: int,
    x: ImageView,
    y: ImageView,
    windows: tuple[Window, Window],
    draws: Pointer,
    choices: Pointer,
    pixels_per_task: int,
    lanes: Constexpr[int],
) -> None:
    window_h, window_w = windows
    for pixel in range(task * pixels_per_task, min((task + 1) * pixels_per_task, y.batch * y.sizes[0] * y.sizes[1])):
        batch_row, column = divmod(pixel, y.sizes[1])
        index, row = divmod(batch_row, y.sizes[0])
        top, left = row * window_h.stride, column * window_w.stride
        height, width = min(window_h.size, x.sizes[0] - top), min(window_w.size, x.sizes[1] - left)
        for c in range(0, y.channels, lanes):
            source = x.start + (index * x.batch_stride + top * x.strides[0] + left * x.strides[1] + c)
            offset, count = pixel * y.channels + c, y.channels - c
            remaining_mass = chosen = zeros(source, 0, lanes)
            for i in range(height):
                for j in range(width):
                    remaining_mass += load_first(source, i * x.strides[0] + j * x.strides[1], lanes, count)
            # Scaling by a draw in (0, 1] never leaves zero, which would choose a leading zero over other values.
            remaining_mass *= 1 - load_first(draws, offset, lanes, count)
            choice = filled(chosen, -1)
            for i in range(height):
                for j in range(width):
                    value = load_first(source, i * x.strides[0] + j * x.strides[1], lanes, count)
                    is_taken = (choice < 0) | ((remaining_mass > 0) & (value > 0))
                    chosen, choice = where(is_taken, value, chosen), where(is_taken, i * window_w.size + j, choice)
                    remaining_mass -= value
            store_first(y.start, offset, chosen, count)
            store_first(choices, offset, choice, count)


def sample_windows(
    x: ImageView, y: ImageView, windows: tuple[Window, Window], draws: Pointer, choices: Pointer
) -> KernelCall:
    task_count, pixels_per_task = partition_work(y.pixels, y.channels * windows[0].size * windows[1].size)
    return _sample_windows(
        task_count, x, y, windows, draws, choices, pixels_per_task, 2 * get_register_lanes(draws.dtype)
    )
