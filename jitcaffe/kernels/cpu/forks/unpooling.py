"""Scattering values to the pixels that a max pooling chose, and gathering their gradients.

All operands are contiguous and channels-last. `choices` has the shape of the pooled image, and holds valid pixel
indices into the unpooled one.
"""

from jitcaffe.kernels.cpu.copy import fill
from jitcaffe.kernels.cpu.forks.regions import CHANNELS_PER_TASK
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.formula.unpooling import get_chosen_offset
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide


@kernel
def _copy_chosen(
    task: int, pooled: ImageView, choices: Pointer, unpooled: ImageView, is_backward: Constexpr[int]
) -> None:
    image, chunk = divmod(task, -(-pooled.channels // CHANNELS_PER_TASK))
    for pixel in range(pooled.sizes[0] * pooled.sizes[1]):
        for channel in range(chunk * CHANNELS_PER_TASK, min((chunk + 1) * CHANNELS_PER_TASK, pooled.channels)):
            index = image * pooled.batch_stride + pixel * pooled.channels + channel
            chosen_offset = get_chosen_offset(unpooled, image, channel, choices[index])
            if is_backward:
                pooled.start[index] = unpooled.start[chosen_offset]
            else:
                unpooled.start[chosen_offset] = pooled.start[index]


def _count_tasks(pooled: ImageView) -> int:
    return pooled.batch * ceil_divide(pooled.channels, CHANNELS_PER_TASK)


def unpool_forward(x: ImageView, choices: Pointer, y: ImageView) -> list[KernelCall]:
    return [*fill(y.start, [(y.pixels * y.channels, 1)]), _copy_chosen(_count_tasks(x), x, choices, y, 0)]


def unpool_backward(dx: ImageView, choices: Pointer, dy: ImageView) -> list[KernelCall]:
    return [_copy_chosen(_count_tasks(dx), dx, choices, dy, 1)]
