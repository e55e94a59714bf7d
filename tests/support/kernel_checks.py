"""Checks GEMM and convolution kernels against float64 NumPy, with NaN padding to detect out-of-bounds accesses."""

import math
from unittest import mock

import numpy as np
from layer_harness import assert_close

from jitcaffe.devices import get_backend
from jitcaffe.kernels.cpu.convolution import dispatch, winograd
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, FilterView, ImageView, Window
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.runtime.memory import get_null_pointer, wrap_array
from jitcaffe.kernels.runtime.workspace import Workspace

_MARGIN = 256
# Relative to the largest expected magnitude.
_DIRECT_TOLERANCES = {np.float32: 1e-5, np.float64: 1e-13}
_WINOGRAD_TOLERANCES = {np.float32: 1e-4, np.float64: 1e-12}


def _run_steps(steps):
    workspace = Workspace()
    executable = get_backend().build_executable(steps, workspace)
    workspace._bytes[:] = 0xFF  # NaN, in every temporary
    executable()


class _PaddedArray:
    """An array with NaN padding before it, after it, and in `gap` elements after each row."""

    def __init__(self, values, dtype, gap=0):
        self.row_stride = values.shape[-1] + gap
        self._memory = np.full(math.prod(values.shape[:-1]) * self.row_stride + 2 * _MARGIN, np.nan, dtype)
        self._array = self._memory[_MARGIN:-_MARGIN].reshape(*values.shape[:-1], self.row_stride)[
            ..., : values.shape[-1]
        ]
        self._array[...] = values
        self.start = wrap_array(self._memory) + _MARGIN

    def read(self):
        self.start.buffer.read()
        assert np.count_nonzero(~np.isnan(self._memory)) == np.count_nonzero(~np.isnan(self._array)), "out of bounds"
        return self._array.copy()

    def check(self, expected, tolerance, description):
        self.start.buffer.read()
        assert_close(self._array, expected, tolerance, description)
        assert np.count_nonzero(~np.isnan(self._memory)) == expected.size, f"{description} was written out of bounds"


class _MockWeights:
    def __init__(self, values, dtype, is_constant):
        self._start = _PaddedArray(values, dtype).start
        self.is_constant = is_constant

    def plain(self):
        return self._start

    def get_packed_weights(self, key, count, build):
        packed = wrap_array(np.full(count, np.nan, self._start.dtype))
        _run_steps(build(packed, self._start))
        return packed


def _create_random_epilogue(sums, dtype, gap, random):
    """Return a random epilogue for a channels-last output, and its expected result on `sums`."""
    has_bias, has_residual, has_relu, is_leaky = random.random(4) < 0.5
    bias, slopes = random.normal(size=(2, sums.shape[-1])) * [[has_bias], [has_relu and is_leaky]]
    residual = random.normal(size=sums.shape) * has_residual
    operands = (bias, 0, has_bias), (residual, gap, has_residual), (slopes, 0, has_relu and is_leaky)
    starts = [
        _PaddedArray(values, dtype, row_gap).start if is_used else get_null_pointer(dtype)
        for values, row_gap, is_used in operands
    ]
    total = sums + bias + residual
    expected = np.where(total > 0, total, slopes * total) if has_relu else total
    return Epilogue(starts[0], starts[1], bool(has_relu), starts[2]), expected


def _generate_sparse(shape, zeros, random):
    """Return normal values of `shape` in which the fraction `zeros` of the last axis is zero in most rows."""
    is_kept = (random.random(shape[-1]) >= zeros) | (random.random(shape) < 0.01)
    return random.normal(size=shape) * is_kept


def _create_matrix(values, dtype, is_transposed, gap):
    padded_array = _PaddedArray(values.T if is_transposed else values, dtype, gap)
    return StridedMatrix(
        padded_array.start,
        *values.shape,
        *((1, padded_array.row_stride) if is_transposed else (padded_array.row_stride, 1)),
    )


def check_gemm(rows, columns, k, zeros=0.0, dtype=np.float32):
    """Check a GEMM in every operand layout. `zeros` is the fraction of A's columns that are zero."""
    random = np.random.default_rng([rows, columns, k])
    a = _generate_sparse((rows, k), zeros, random)
    b = random.normal(size=(k, columns))
    sums = a @ b
    for is_plain, first, second in np.ndindex(2, 2, 2):
        gap = int(random.choice([0, 3]))
        epilogue, expected = _create_random_epilogue(sums, dtype, gap, random)
        result = _PaddedArray(np.full(sums.shape, np.nan), dtype, gap)
        c = StridedMatrix(result.start, rows, columns, result.row_stride)
        if is_plain:
            _run_steps(
                get_backend().multiply_matrices(
                    c, _create_matrix(a, dtype, first, gap), _create_matrix(b, dtype, second, gap), epilogue
                )
            )
        else:
            weights = _MockWeights(b if second else b.T, dtype, is_constant=first)
            _run_steps(
                get_backend().multiply_by_weights(c, _create_matrix(a, dtype, False, gap), weights, second, epilogue)
            )
        result.check(expected, _DIRECT_TOLERANCES[dtype], f"GEMM {rows, columns, k}, variant {is_plain, first, second}")


def compute_references(x, w, dy, windows, groups):
    """y, dx and dw, for images with their channels last."""
    margins = [(0, 0), *((window.pad, window.pad) for window in windows), (0, 0)]
    padded = np.pad(x, margins)
    y = np.zeros_like(dy)
    dw = np.zeros_like(w)
    dx = np.zeros_like(padded)
    inputs = w.shape[1]
    outputs = len(w) // groups
    for group, *tap in np.ndindex(groups, *w.shape[2:]):
        axes = zip(tap, windows, dy.shape[1:-1], strict=True)
        spatial_slices = [
            slice(i * window.dilation, i * window.dilation + n * window.stride, window.stride) for i, window, n in axes
        ]
        input_slice = (slice(None), *spatial_slices, slice(group * inputs, (group + 1) * inputs))
        group_outputs = slice(group * outputs, (group + 1) * outputs)
        patch = padded[input_slice].reshape(-1, inputs)
        output_diffs = dy[..., group_outputs].reshape(-1, outputs)
        taps = w[group_outputs, :, *tap]
        y[..., group_outputs] += (patch @ taps.T).reshape(y[..., group_outputs].shape)
        dx[input_slice] += (output_diffs @ taps).reshape(dx[input_slice].shape)
        dw[group_outputs, :, *tap] = output_diffs.T @ patch
    return y, dx[tuple(slice(before, before + size) for (before, _), size in zip(margins, x.shape, strict=True))], dw


def _create_image(values, dtype, gap):
    padded_array = _PaddedArray(values, dtype, gap)
    shape = (len(values), values.shape[-1], *values.shape[1:-1])
    return padded_array, ImageView.channels_last(padded_array.start, shape, padded_array.row_stride)


def run_convolution_passes(x, w, dy, windows, groups, bias=None, residual=None):
    """The kernels' counterpart of `compute_references`, in the type of `x`. `bias` and `residual` are added to y."""
    dtype, gap = x.dtype, 3
    filters = FilterView.from_shape(w.shape, groups)
    weights = _MockWeights(w, dtype, is_constant=False)
    x_image, dy_image = (_create_image(values, dtype, gap)[1] for values in (x, dy))
    y, y_image = _create_image(np.full_like(dy, np.nan), dtype, gap)
    dx, dx_image = _create_image(np.full_like(x, np.nan), dtype, gap)
    dw = _PaddedArray(np.full_like(w, np.nan), dtype)
    no_epilogue = epilogue = Epilogue.none(dw.start)
    if bias is not None:
        epilogue = epilogue._replace(bias=_PaddedArray(bias, dtype).start)
    if residual is not None:
        epilogue = epilogue._replace(residual=_PaddedArray(residual, dtype, gap).start)
    _run_steps(
        get_backend().convolution_forward(ConvolutionDescriptor(x_image, y_image, windows, filters), weights, epilogue)
    )
    _run_steps(
        get_backend().convolution_backward_data(
            ConvolutionDescriptor(dx_image, dy_image, windows, filters), weights, no_epilogue
        )
    )
    _run_steps(
        get_backend().convolution_backward_weights(ConvolutionDescriptor(x_image, dy_image, windows, filters), dw.start)
    )
    return y.read(), dx.read(), dw.read()


class ConvolutionHarness:
    """Checks a convolution. `shape` is the input's, in NCHW; a window is a prefix of (size, stride, pad, dilation)."""

    def __init__(self, shape, outputs, windows, groups=1, zeros=0.0, dtype=np.float32):
        self._name, self._dtype = f"{shape} to {outputs} by {windows} in {groups}", dtype
        self._random = random = np.random.default_rng([*shape, outputs])
        self._windows = windows = tuple(Window(*window) for window in windows)
        batch, channels, *sizes = shape
        counts = [
            (n + 2 * window.pad - window.extent) // window.stride + 1 for n, window in zip(sizes, windows, strict=True)
        ]
        self._x, self._dy = (
            _generate_sparse((batch, *end), zeros, random) for end in ([*sizes, channels], [*counts, outputs])
        )
        self._w = random.normal(size=(outputs, channels // groups, *(window.size for window in windows)))
        self._filters = FilterView.from_shape(self._w.shape, groups)
        self._y, self._dx, self._dw = compute_references(self._x, self._w, self._dy, windows, groups)

    def check(self, algorithm=None, is_exact=False):
        """Check y, dx and dw with the backend's `algorithm`. `is_exact` selects the direct algorithm's tolerance."""
        tolerance = (_DIRECT_TOLERANCES if is_exact or algorithm == "direct" else _WINOGRAD_TOLERANCES)[self._dtype]
        self._check_pass("y", lambda *operands: get_backend().convolution_forward(*operands, algorithm), tolerance)
        self._check_pass(
            "dx", lambda *operands: get_backend().convolution_backward_data(*operands, algorithm), tolerance
        )
        self._check_dw(lambda *operands: get_backend().convolution_backward_weights(*operands, algorithm), tolerance)

    def check_winograd_configs(self):
        """Check every Winograd configuration, and return the output tile size of each."""
        descriptor = self._create_descriptor(
            self._create_padded_image(self._x, 0)[1], self._create_padded_image(self._dy, 0)[1]
        )
        sizes = [config.outputs for config in winograd.iterate_configs(descriptor)]
        for size in sizes:

            def choose_config(descriptor, *_, size=size, **__):
                return next(config for config in winograd.iterate_configs(descriptor) if config.outputs == size)

            with mock.patch.object(dispatch, "_choose_winograd_config", choose_config):
                self.check("winograd")
        return sizes

    def _create_padded_image(self, values, gap):
        return _create_image(values, self._dtype, gap)

    def _create_descriptor(self, x, y):
        return ConvolutionDescriptor(x, y, self._windows, self._filters)

    def _draw_gap(self):
        return int(self._random.choice([0, 0, 5]))

    def _check_pass(self, name, create_steps, tolerance):
        input_values, sums, gap = *((self._x, self._y) if name == "y" else (self._dy, self._dx)), self._draw_gap()
        epilogue, expected = _create_random_epilogue(sums, self._dtype, gap, self._random)
        (_, source), (result, destination) = (
            self._create_padded_image(input_values, self._draw_gap()),
            self._create_padded_image(np.full_like(sums, np.nan), gap),
        )
        descriptor = (
            self._create_descriptor(source, destination)
            if name == "y"
            else self._create_descriptor(destination, source)
        )
        _run_steps(create_steps(descriptor, _MockWeights(self._w, self._dtype, self._random.random() < 0.5), epilogue))
        largest = max(np.abs(sums).max(), 1) / max(np.abs(expected).max(), 1e-30)  # a ReLU may leave only small values
        result.check(expected, tolerance * max(largest, 1), f"{name} of {self._name}")

    def _check_dw(self, create_steps, tolerance):
        result = _PaddedArray(np.full_like(self._w, np.nan), self._dtype)
        x, dy = (self._create_padded_image(values, self._draw_gap())[1] for values in (self._x, self._dy))
        _run_steps(create_steps(self._create_descriptor(x, dy), result.start))
        result.check(self._dw, tolerance, f"dw of {self._name}")


def create_random_convolution(random, dtype=np.float32, is_tiny=False):
    """Return a harness for a small convolution with random rank, windows, channel counts and sizes."""
    limits = [(1, 5), (1, 4), (0, 4), (1, 3)]  # of size, stride, pad and dilation
    windows = [Window(*(int(random.integers(*limit)) for limit in limits)) for _ in range(random.choice([2, 2, 2, 3]))]
    sizes = [max(1, window.extent - 2 * window.pad) + int(random.integers(3 if is_tiny else 12)) for window in windows]
    batch, groups, inputs, outputs = map(
        int, random.integers([1, 1, 1, 1], [3, 3, 5, 5] if is_tiny else [4, 4, 20, 40])
    )
    return ConvolutionHarness((batch, groups * inputs, *sizes), groups * outputs, windows, groups, dtype=dtype)


def check_kernel_sample():
    """Check one GEMM, one Winograd convolution and one depthwise convolution."""
    check_gemm(45, 70, 64, zeros=0.7)
    ConvolutionHarness((2, 19, 13, 11), 21, [(3, 1, 1)] * 2).check("winograd")
    ConvolutionHarness((2, 19, 13, 11), 19, [(3, 1, 1)] * 2, groups=19).check()
