"""Rules for convolution, pooling and the other ops that slide a window, and for the inner product."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jitcaffe import ops
from jitcaffe.blob import Shape
from jitcaffe.export.dynamic_sizes import multiply_sizes, require_static
from jitcaffe.export.graph import FLOAT, Tensor, as_int64
from jitcaffe.export.rules import register_rule
from jitcaffe.kernels.descriptors.geometry import Window


def _get_window_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    sizes, strides, pads, dilations = (require_static(*values) for values in zip(*windows, strict=True))
    return {"kernel_shape": sizes, "strides": strides, "pads": pads * 2, "dilations": dilations}


def _convolve(
    op_type: str, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, axis: int, bias: Tensor | None
) -> Tensor:
    batch_shape = multiply_sizes(x.sizes[:axis]), *x.sizes[axis:]
    if windows:
        batch = x.reshape(*batch_shape)
    else:  # ONNX needs at least one spatial axis
        batch = x.reshape(*batch_shape, 1)
        w = w.reshape(*w.sizes, 1)
    parameters = [w, bias] if bias else [w]
    y = batch.apply(op_type, *parameters, group=groups, **_get_window_attributes(windows or [Window(1)]))
    return y if axis != 1 or not windows else y.as_declared()


@register_rule(ops.convolution)
def _convolution(
    x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, axis: int, bias: Tensor | None = None
) -> Tensor:
    return _convolve("Conv", x, w, windows, groups, axis, bias)


@register_rule(ops.deconvolution)
def _deconvolution(
    x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, axis: int, bias: Tensor | None = None
) -> Tensor:
    return _convolve("ConvTranspose", x, w, windows, groups, axis, bias)


@register_rule(ops.inner_product)
def _inner_product(x: Tensor, w: Tensor, axis: int, transposed: bool, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(multiply_sizes(x.sizes[:axis]), *require_static(multiply_sizes(x.sizes[axis:])))
    parameters = [w, bias] if bias else [w]
    y = rows.apply("Gemm", *parameters, transB=int(not transposed))
    return y.with_shape((rows.sizes[0], w.sizes[transposed]))


@register_rule(ops.im2col)
def _im2col(x: Tensor, windows: Sequence[Window], axis: int, shapes: Mapping[str, Shape]) -> Tensor:
    pads = [0] * (axis + 1) + [window.pad for window in windows]
    whole, taps = x.apply("Pad", as_int64(pads * 2)), []
    axes, strides = as_int64(range(axis + 1, len(pads))), as_int64([window.stride for window in windows])
    for tap in np.ndindex(*(window.size for window in windows)):
        starts = as_int64(tap) * [window.dilation for window in windows]
        ends = starts + (as_int64(require_static(*shapes["y"][axis + 1 :])) - 1) * strides + 1
        taps.append(whole.apply("Slice", starts, ends, axes, strides).unsqueeze(axis + 1))
    return x.graph.add("Concat", *taps, axis=axis + 1)


class _Pooling:
    """Caffe's windows as explicit padding, since runtimes disagree on `ceil_mode`."""

    def __init__(self, x: Tensor, windows: Sequence[Window], outputs: Sequence[int]) -> None:
        self.sizes = require_static(*x.sizes[2:])
        self.windows = windows
        self.outputs = require_static(*outputs)
        self.is_global = all(w.size == size and not w.pad for w, size in zip(windows, self.sizes, strict=True))
        # With a stride above the kernel's size, the last window may lie wholly outside the map.
        self.counts = [min(n, math.ceil((size + w.pad) / w.stride)) for w, size, n in self._axes(outputs)]
        ends = [max(w.get_input_end(count) - size, 0) for w, size, count in self._axes(self.counts)]
        self.geometry = _get_window_attributes(windows) | {"pads": [window.pad for window in windows] + ends}
        del self.geometry["dilations"]

    def _axes(self, counts: Sequence[int]) -> list[tuple[Window, int, int]]:
        return list(zip(self.windows, self.sizes, counts, strict=True))

    def corrections(self) -> np.ndarray:
        """Caffe's divisor counts the padding, but not what lies past it."""
        spans = (
            np.minimum(w.size, size + 2 * w.pad - np.arange(n) * w.stride) for w, size, n in self._axes(self.counts)
        )
        return np.outer(*(window.size / span for window, span in zip(self.windows, spans, strict=True)))

    def pad_to_output(self, y: Tensor, fill_value: float = 0) -> Tensor:
        missing = as_int64(self.outputs) - self.counts
        return (y.apply("Pad", as_int64([0] * 6 + [*missing]), fill_value) if missing.any() else y).as_declared()


@register_rule(ops.max_pool)
def _max_pool(x: Tensor, windows: Sequence[Window], outputs: Shape, shows_choices: bool) -> Tensor | dict[str, Tensor]:
    pooling = _Pooling(x, windows, outputs)
    if not shows_choices:
        return pooling.pad_to_output(
            x.apply("GlobalMaxPool") if pooling.is_global else x.apply("MaxPool", **pooling.geometry)
        )
    y, positions = x.graph.add_multi_output("MaxPool", 2, x, **pooling.geometry)
    choices = (positions % as_int64(math.prod(pooling.sizes))).cast(FLOAT)  # ONNX counts through the whole batch
    return {"y": pooling.pad_to_output(y), "choices": pooling.pad_to_output(choices, -1)}


@register_rule(ops.average_pool)
def _average_pool(x: Tensor, windows: Sequence[Window], outputs: Shape) -> Tensor:
    pooling = _Pooling(x, windows, outputs)
    if pooling.is_global:
        return pooling.pad_to_output(x.apply("GlobalAveragePool"))
    y, corrections = x.apply("AveragePool", count_include_pad=1, **pooling.geometry), pooling.corrections()
    return pooling.pad_to_output(y if (corrections == 1).all() else y * corrections)


@register_rule(ops.local_response)
def _local_response(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    if alpha > 0 and beta > 0:  # ONNX Runtime's LRN takes no others
        return x.apply("LRN", size=size, alpha=float(alpha), beta=float(beta), bias=float(k)).as_declared()
    squares = (x * x).apply("Pad", as_int64([0, size // 2, 0, 0] * 2))
    first, *others = (squares.slice(1, start, start + x.sizes[1]) for start in range(size))
    return x * first.apply("Sum", *others).linear(alpha / size, k) ** -beta
