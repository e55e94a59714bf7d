"""Strided views of images and filters, and the windows that slide over them."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jitcaffe.kernels.descriptors.strides import get_contiguous_strides, get_offset_table
from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.kernels.runtime.steps import Step


class Window(NamedTuple):
    """A sliding window along one axis.

    Output `o` reads the inputs `o * stride - pad + tap * dilation`, for each `tap` in `range(size)`.
    """

    size: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def get_input_end(self, output_count: int) -> int:
        """The exclusive end of the input range that the first `output_count` outputs read."""
        return (output_count - 1) * self.stride - self.pad + self.extent


class ImageView(NamedTuple):
    """A strided view of a batch of feature maps, with any number of spatial axes. Strides are in elements."""

    start: Pointer
    batch: int
    channels: int
    sizes: tuple[int, ...]
    batch_stride: int
    channel_stride: int
    strides: tuple[int, ...]

    @classmethod
    def channels_last(cls, start: Pointer, shape: Sequence[int], pixel_stride: int | None = None) -> "ImageView":
        """`shape` is (N, C, ...). `pixel_stride` defaults to C, and is larger for a channel slice of a wider tensor."""
        batch, channels, *sizes = shape
        batch_stride, *strides = get_contiguous_strides(
            (batch, *sizes), channels if pixel_stride is None else pixel_stride
        )
        return cls(start, batch, channels, tuple(sizes), batch_stride, 1, tuple(strides))

    @classmethod
    def plain(cls, start: Pointer, shape: Sequence[int]) -> "ImageView":
        """A contiguous view in Caffe's (N, C, ...) order."""
        batch_stride, channel_stride, *strides = get_contiguous_strides(shape)
        return cls(start, shape[0], shape[1], tuple(shape[2:]), batch_stride, channel_stride, tuple(strides))

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.sizes)

    def pixel_axes(self) -> list[tuple[int, int]]:
        """The (size, stride) of the batch axis and of each spatial axis."""
        return [(self.batch, self.batch_stride), *zip(self.sizes, self.strides, strict=True)]

    def axes(self) -> list[tuple[int, int]]:
        return [*self.pixel_axes(), (self.channels, self.channel_stride)]

    def get_pixel_offsets(self) -> Pointer:
        return get_offset_table(*self.pixel_axes())

    def distance(self, origin: Sequence[int]) -> int:
        """The element offset of the spatial position `origin`."""
        return sum(index * stride for index, stride in zip(origin, self.strides, strict=True))

    def part(self, origin: Sequence[int], sizes: Sequence[int], steps: Sequence[int] | None = None) -> "ImageView":
        """The spatial slice of `sizes` positions, `steps` apart, that starts at `origin`."""
        strides = tuple(map(math.prod, zip(self.strides, steps, strict=True))) if steps else self.strides
        return self._replace(start=self.start + self.distance(origin), sizes=tuple(sizes), strides=strides)

    def subsample(self, origin: Sequence[int], steps: Sequence[int]) -> "ImageView":
        """The slice `origin::steps` of the spatial axes."""
        slices = zip(origin, self.sizes, steps, strict=True)
        sizes = [len(range(start, stop, step)) for start, stop, step in slices]
        return self.part(origin, sizes, steps)


class WeightSource(Protocol):
    """A layer's weights, which each kernel may pack into a layout of its own."""

    @property
    def is_constant(self) -> bool:
        """Whether packed weights persist between runs, so that the cost of packing is amortized."""

    def plain(self) -> Pointer:
        """The weights in Caffe's order."""

    def get_packed_weights(
        self, key: Hashable, count: int, build: Callable[[Pointer, Pointer], Sequence[Step]]
    ) -> Pointer:
        """A buffer of `count` elements, filled by the steps of `build(dst, weights)`. `key` identifies the layout."""


class FilterView(NamedTuple):
    """A view of weights as (groups, outputs per group, inputs per group, taps along each axis)."""

    groups: int
    outputs: int
    inputs: int
    sizes: tuple[int, ...]
    group_stride: int
    output_stride: int
    input_stride: int
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def from_shape(cls, shape: Sequence[int], groups: int) -> "FilterView":
        """A view of contiguous convolution weights of `shape`, in Caffe's order."""
        outputs = shape[0] // groups
        group_stride, output_stride, input_stride, *strides = get_contiguous_strides((groups, outputs, *shape[1:]))
        return cls(
            groups, outputs, shape[1], tuple(shape[2:]), group_stride, output_stride, input_stride, tuple(strides)
        )

    @property
    def taps(self) -> int:
        return math.prod(self.sizes)

    def get_tap_axes(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, self.strides, strict=True))


class Phase(NamedTuple):
    """The outputs of a transposed convolution that use the same taps. They start at `corner`, `stride` apart."""

    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    windows: tuple[Window, ...]
    filters: FilterView


class _AxisPhase(NamedTuple):
    first_output: int
    output_count: int
    window: Window
    last_tap: int
    tap_step: int


def _iterate_axis_phases(window: Window, size: int) -> Iterator[_AxisPhase]:
    divisor = math.gcd(window.stride, window.dilation)
    for first_output in range(min(window.stride, size)):
        padded_index = first_output + window.pad
        taps = [tap for tap in range(window.size) if (padded_index - tap * window.dilation) % window.stride == 0]
        last_tap = taps[-1] if taps else 0
        pad = (last_tap * window.dilation - padded_index) // window.stride if taps else 0
        output_count = len(range(first_output, size, window.stride))
        phase_window = Window(len(taps), 1, pad, window.dilation // divisor)
        yield _AxisPhase(first_output, output_count, phase_window, last_tap, tap_step=-window.stride // divisor)


def iterate_phases(windows: Sequence[Window], filters: FilterView, sizes: Sequence[int]) -> Iterator[Phase]:
    """Decompose a transposed convolution with output `sizes` into stride-1 convolutions with no inserted zeros."""
    for axis_phases in itertools.product(*map(_iterate_axis_phases, windows, sizes)):
        origin, output_counts, phase_windows, last_taps, tap_steps = zip(*axis_phases, strict=True)
        phase_filters = filters._replace(
            outputs=filters.inputs,
            inputs=filters.outputs,
            output_stride=filters.input_stride,
            input_stride=filters.output_stride,
            sizes=tuple(window.size for window in phase_windows),
            strides=tuple(map(math.prod, zip(filters.strides, tap_steps, strict=True))),
            offset=filters.offset + sum(map(math.prod, zip(filters.strides, last_taps, strict=True))),
        )
        yield Phase(origin, output_counts, phase_windows, phase_filters)


class ConvolutionDescriptor(NamedTuple):
    """A convolution (strictly, a cross-correlation) with input `x` and channels-last output `y`."""

    x: ImageView
    y: ImageView
    windows: tuple[Window, ...]
    filters: FilterView

    def split_by_dilation(self) -> Iterator["ConvolutionDescriptor"]:
        """Decompose a dilated convolution of stride 1 into undilated ones, on views subsampled by the dilation."""
        steps = [window.dilation for window in self.windows]
        for origin in itertools.product(*map(range, map(min, steps, self.y.sizes))):
            margins, input_origin = zip(
                *(
                    divmod(index - window.pad, window.dilation)
                    for index, window in zip(origin, self.windows, strict=True)
                ),
                strict=True,
            )
            windows = tuple(
                Window(window.size, 1, -margin) for window, margin in zip(self.windows, margins, strict=True)
            )
            yield ConvolutionDescriptor(
                self.x.subsample(input_origin, steps), self.y.subsample(origin, steps), windows, self.filters
            )
