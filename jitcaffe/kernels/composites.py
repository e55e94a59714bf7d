"""Operations that are built from other kernels in the same way on every device.

Each takes the backend's function that it builds on as its first argument.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, ImageView, Phase, WeightSource, Window
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, wrap_array
from jitcaffe.kernels.runtime.steps import Step, Steps

CopyStrided = Callable[[Pointer, Pointer, Iterable[tuple[int, int, int]]], Steps]
Convolve = Callable[[ConvolutionDescriptor, WeightSource, Epilogue, str | None], Steps]


def fill_strided(copy: CopyStrided, dst: Pointer, axes: Iterable[tuple[int, int]], value: float = 0) -> Steps:
    """Fill a strided view with `value`. Each of the `axes` is a (size, stride)."""
    return copy(dst, wrap_array(np.full(1, value, dst.dtype)), [(*axis, 0) for axis in axes])


def copy_matrix(copy: CopyStrided, dst: StridedMatrix, src: StridedMatrix) -> Steps:
    row_axis = dst.rows, dst.row_stride, src.row_stride
    column_axis = dst.columns, dst.column_stride, src.column_stride
    return copy(dst.start, src.start, (row_axis, column_axis))


def copy_image(copy: CopyStrided, dst: ImageView, src: ImageView) -> Steps:
    axis_pairs = zip(dst.axes(), src.axes(), strict=True)
    axes = [(size, dst_stride, src_stride) for (size, dst_stride), (_, src_stride) in axis_pairs]
    return copy(dst.start, src.start, axes)


def convert_layout(copy: CopyStrided, dst: TensorView, src: TensorView, count: int) -> Steps:
    """Copy `count` elements from `src` to `dst`, converting between their layouts."""
    if dst.layout and src.layout and dst.layout != src.layout:
        plain = TensorView(allocate_scratch(count, src.start.dtype), None)
        return convert_layout(copy, plain, src, count) + convert_layout(copy, dst, plain, count)
    view = dst.layout or src.layout or ChannelView(1, 1, count)
    return copy(dst.start, src.start, zip(view, dst.strides(view), src.strides(view), strict=True))


def pad_image(
    copy: CopyStrided, x: ImageView, pad_before: Sequence[int], ends: Sequence[int]
) -> tuple[ImageView, list[Step]]:
    """Zero-pad `x` to cover `-pad_before` to `ends` on each axis. Return the padded view and its steps."""
    if not any(pad_before) and all(end <= size for end, size in zip(ends, x.sizes, strict=True)):
        return x, []
    sizes = [pad + max(end, size) for pad, end, size in zip(pad_before, ends, x.sizes, strict=True)]
    shape = (x.batch, x.channels, *sizes)
    create_view = ImageView.channels_last if x.channel_stride == 1 else ImageView.plain
    padded = interior = create_view(allocate_scratch(math.prod(shape), x.start.dtype), shape)
    steps: list[Step] = []
    for axis, (pad, size) in enumerate(zip(pad_before, x.sizes, strict=True)):

        def slice_axis(first: int, count: int, view: ImageView = interior, axis: int = axis) -> ImageView:
            origin = [first if index == axis else 0 for index in range(len(sizes))]
            return view.part(origin, (*view.sizes[:axis], count, *view.sizes[axis + 1 :]))

        for border in slice_axis(0, pad), slice_axis(pad + size, padded.sizes[axis] - pad - size):
            steps += fill_strided(copy, border.start, border.axes())
        interior = slice_axis(pad, size)
    return padded, steps + copy_image(copy, interior, x)


def pad_convolution_input(copy: CopyStrided, descriptor: ConvolutionDescriptor) -> tuple[ImageView, list[Step]]:
    """Return `descriptor.x` with explicit zero padding, starting at the first window, and its steps."""
    pads = [max(0, window.pad) for window in descriptor.windows]
    input_ends = list(map(Window.get_input_end, descriptor.windows, descriptor.y.sizes))
    x, steps = pad_image(copy, descriptor.x, pads, input_ends)
    return x.part([max(0, -window.pad) for window in descriptor.windows], x.sizes), steps


def convolve_phases(
    convolve: Convolve,
    descriptor: ConvolutionDescriptor,
    phases: Iterable[Phase],
    weights: WeightSource,
    epilogue: Epilogue,
    algorithm: str | None,
) -> Steps:
    """Compute `descriptor.x` from `descriptor.y`, as one convolution of stride 1 for each of the `phases`."""
    strides = [window.stride for window in descriptor.windows]
    steps = []
    for phase in phases:
        outputs = descriptor.x.part(phase.corner, phase.sizes, strides)
        phase_descriptor = ConvolutionDescriptor(descriptor.y, outputs, phase.windows, phase.filters)
        phase_epilogue = epilogue._replace(residual=epilogue.residual + descriptor.x.distance(phase.corner))
        steps += convolve(phase_descriptor, weights, phase_epilogue, algorithm)
    return steps
