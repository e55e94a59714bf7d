"""The error of a Winograd result is proportional to its own window, whatever else the tile holds."""

from typing import NamedTuple

import numpy as np
import pytest
from fresh_process import capture_output_lines
from kernel_checks import compute_references, run_convolution_passes
from numpy.testing import assert_array_equal

import jitcaffe
from jitcaffe import layers as L
from jitcaffe.kernels.cpu.convolution import dispatch, winograd
from jitcaffe.kernels.cpu.runtime.machine import INSTRUCTION_SETS
from jitcaffe.kernels.descriptors.geometry import Window

# In machine epsilons of the scales that `compute_error_scales` returns.
WINDOW_TOLERANCE = 10_000
GRADIENT_TOLERANCE = 500
OUTLIERS = [-9999, 65535, 1e30, np.inf, -np.inf, np.nan]


class Case(NamedTuple):
    tile_side: int
    window_h: Window = Window(3, 1, 1)
    window_w: Window = Window(3, 1, 1)
    dtype: type = np.float32
    groups: int = 1
    x_shape: tuple[int, ...] = (2, 19, 23, 11)  # channels last
    output_count: int = 13

    @property
    def windows(self):
        return self.window_h, self.window_w

    @property
    def y_shape(self):
        axes = zip(self.x_shape[1:3], self.windows, strict=True)
        sizes = [(size + 2 * window.pad - window.extent) // window.stride + 1 for size, window in axes]
        return self.x_shape[0], *sizes, self.output_count


SQUARE_CASES = {
    f"3x3, side {side}, {dtype.__name__}": Case(side, dtype=dtype)
    for side in (4, 6, 7, 8, 9)
    for dtype in (np.float32, np.float64)
}
CASES = SQUARE_CASES | {
    "5x5, side 6": Case(6, Window(5, 1, 2), Window(5, 1, 2)),
    "5x5, side 8": Case(8, Window(5, 1, 2), Window(5, 1, 2)),
    "1x7": Case(8, Window(1), Window(7, 1, 3)),
    "7x1": Case(8, Window(7, 1, 3), Window(1)),
    "no padding": Case(8, Window(3), Window(3)),
    "padding wider than the kernel": Case(8, Window(3, 1, 4), Window(3, 1, 4)),
    "groups": Case(8, groups=3, x_shape=(2, 19, 23, 27), output_count=33),
    "dilation": Case(6, Window(3, 1, 2, 2), Window(3, 1, 2, 2)),
    "deconvolution with stride 2": Case(8, Window(4, 2, 1), Window(4, 2, 1), x_shape=(2, 38, 30, 11)),
    "one row": Case(6, x_shape=(2, 1, 40, 11)),
    "several strips and blocks": Case(6, x_shape=(1, 70, 150, 9), output_count=10),
    "several chunks": Case(4, x_shape=(1, 52, 52, 150), output_count=140),
}


def force_tile_side(monkeypatch, side):
    def choose_config(descriptor, *_, **__):
        return next((config for config in winograd.iterate_configs(descriptor) if config.side == side), None)

    monkeypatch.setattr(dispatch, "_choose_winograd_config", choose_config)


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    case = CASES[request.param]
    force_tile_side(monkeypatch, case.tile_side)
    return case


def create_operands(case, generator):
    w_shape = (case.output_count, case.x_shape[-1] // case.groups, case.window_h.size, case.window_w.size)
    return [generator.normal(size=shape).astype(case.dtype) for shape in (case.x_shape, w_shape, case.y_shape)]


def draw_group_factors(shape, groups, draw):
    """One value of `draw` for each pixel and group, repeated over the group's channels."""
    return np.repeat(draw((*shape[:-1], groups)), shape[-1] // groups, axis=-1)


def compute_pixel_magnitudes(values, groups):
    """Non-finite values count as 0; the results that they reach are compared separately."""
    magnitudes = np.abs(np.where(np.isfinite(values), values, 0), dtype=np.float64)
    return magnitudes.reshape(*values.shape[:-1], groups, -1).max(axis=-1)


def compute_error_scales(case, x, dy):
    """For y and dx, the sum of a window's pixel magnitudes; for dw, the sum of their products. Weights are O(1)."""
    ones = np.ones((case.groups, 1, case.window_h.size, case.window_w.size))
    x_magnitudes, dy_magnitudes = (compute_pixel_magnitudes(values, case.groups) for values in (x, dy))
    y, dx, dw = compute_references(x_magnitudes, ones, dy_magnitudes, case.windows, case.groups)
    input_count, output_count = x.shape[-1] // case.groups, dy.shape[-1] // case.groups
    return np.repeat(y, output_count, axis=-1), np.repeat(dx, input_count, axis=-1), np.repeat(dw, output_count, axis=0)


def compute_expected(case, x, w, dy):
    with np.errstate(invalid="ignore", over="ignore"):
        return compute_references(*(values.astype(np.float64) for values in (x, w, dy)), case.windows, case.groups)


def assert_errors_within(actual, expected, bound, name):
    is_finite = np.isfinite(expected)
    errors = np.abs(actual[is_finite] - expected[is_finite])
    bounds = np.broadcast_to(bound, expected.shape)[is_finite]
    failure_count = np.count_nonzero(~(errors <= bounds))
    assert failure_count == 0, f"{failure_count} of {errors.size} elements of {name} exceed their error bound"


def assert_errors_scale_with_windows(case, x, w, dy):
    actual = run_convolution_passes(x, w, dy, case.windows, case.groups)
    expected = compute_expected(case, x, w, dy)
    scales = compute_error_scales(case, x, dy)
    tolerances = np.finfo(case.dtype).eps * np.array([WINDOW_TOLERANCE, WINDOW_TOLERANCE, GRADIENT_TOLERANCE])
    for index, name in enumerate(["y", "dx", "dw"]):
        assert_errors_within(actual[index], expected[index], tolerances[index] * scales[index], name)
    for index in 0, 1:
        is_finite = np.isfinite(expected[index])
        assert_array_equal(actual[index][~is_finite], expected[index][~is_finite])


def test_zero_window_gives_exactly_bias_plus_residual(case):
    generator = np.random.default_rng(0)
    x, w, dy = create_operands(case, generator)
    x *= draw_group_factors(x.shape, case.groups, generator.random) < 0.04
    dy *= draw_group_factors(dy.shape, case.groups, generator.random) < 0.04
    bias = generator.normal(size=case.output_count).astype(case.dtype)
    residual = generator.normal(size=dy.shape).astype(case.dtype)
    y, dx, _ = run_convolution_passes(x, w, dy, case.windows, case.groups, bias, residual)
    y_scale, dx_scale, _ = compute_error_scales(case, x, dy)
    assert 0.1 < np.mean(y_scale == 0) < 0.99
    assert_array_equal(y[y_scale == 0], (residual + bias)[y_scale == 0])
    assert_array_equal(dx[dx_scale == 0], 0)


@pytest.mark.parametrize("density", [0.03, 0.3, 1])
def test_error_scales_with_window_over_wide_range(case, density):
    generator = np.random.default_rng(1)
    x, w, dy = create_operands(case, generator)
    for values in x, dy:
        values *= 10 ** (3 * draw_group_factors(values.shape, case.groups, generator.standard_normal))
        values *= draw_group_factors(values.shape, case.groups, generator.random) < density
    assert_errors_scale_with_windows(case, x, w, dy)


@pytest.mark.parametrize("operand", ["x", "dy"])
def test_outlier_does_not_reach_beyond_receptive_field(case, operand):
    generator = np.random.default_rng(2)
    for outlier in OUTLIERS:
        x, w, dy = create_operands(case, generator)
        values = x if operand == "x" else dy
        values[tuple(generator.integers(values.shape))] = outlier
        assert_errors_scale_with_windows(case, x, w, dy)


def test_fallback_applies_bias_and_residual(case):
    generator = np.random.default_rng(3)
    x, w, dy = create_operands(case, generator)
    x[:, ::9, ::9] = 1e6
    bias = generator.normal(size=case.output_count).astype(case.dtype) * 100
    residual = dy * 100
    y, _, _ = run_convolution_passes(x, w, dy, case.windows, case.groups, bias, residual)
    scale = compute_error_scales(case, x, dy)[0] + 1
    expected = compute_expected(case, x, w, dy)[0] + bias + residual
    assert_errors_within(y, expected, WINDOW_TOLERANCE * np.finfo(case.dtype).eps * scale, "y")


def test_largest_finite_values_do_not_overflow_in_transforms(case):
    x, w, dy = create_operands(case, np.random.default_rng(4))
    x[..., 0] = -np.finfo(case.dtype).max
    y, _, dw = run_convolution_passes(x, w / 1000, dy / 1e6, case.windows, case.groups)
    assert np.isfinite(y).all()
    assert np.isfinite(dw).all()


def test_weight_gradient_is_zero_for_disjoint_supports(case):
    generator = np.random.default_rng(5)
    x, w, dy = create_operands(case, generator)
    x *= draw_group_factors(x.shape, case.groups, generator.random) < 0.04
    dy *= compute_error_scales(case, x, dy)[0] == 0
    assert dy.any()
    assert_array_equal(run_convolution_passes(x, w, dy, case.windows, case.groups)[2], 0)


def test_weight_gradient_ignores_masked_no_data_region(case):
    x, w, dy = create_operands(case, np.random.default_rng(6))
    is_no_data = np.zeros(x.shape, bool)
    is_no_data[:, :, 5:16] = True
    x[is_no_data] = -1e9
    dy *= compute_error_scales(case, is_no_data, dy)[0] == 0
    assert_errors_scale_with_windows(case, x, w, dy)


@pytest.mark.parametrize("name", SQUARE_CASES)
@pytest.mark.parametrize("operand", ["x", "dy"])
def test_outlier_does_not_reach_weight_gradient_through_zero_channels(name, operand, monkeypatch):
    """After a ReLU, an outlier multiplies zeros in about half of the channels."""
    case = SQUARE_CASES[name]
    force_tile_side(monkeypatch, case.tile_side)
    generator = np.random.default_rng(7)
    for row, column in np.ndindex(3, 3):
        x, w, dy = (np.maximum(values, 0) for values in create_operands(case, generator))
        (x if operand == "x" else dy)[1, 5 + row, 6 + column] = 1e7
        dw = run_convolution_passes(x, w, dy, case.windows, case.groups)[2]
        expected = compute_expected(case, x, w, dy)[2]
        assert_errors_within(dw, expected, GRADIENT_TOLERANCE * np.finfo(case.dtype).eps * expected, "dw")


@pytest.mark.parametrize("name", SQUARE_CASES)
@pytest.mark.parametrize("source", ["max pooling", "stride 2", "stride 2 and batch normalization"])
def test_relu_activations_and_sparse_gradients_need_no_fallback(name, source, monkeypatch):
    case = SQUARE_CASES[name]._replace(x_shape=(2, 29, 29, 32), output_count=32)
    force_tile_side(monkeypatch, case.tile_side)
    generator = np.random.default_rng(8)
    x, w, dy = create_operands(case, generator)
    x = np.maximum(x, 0)
    if source == "max pooling":
        dy *= generator.random(dy.shape) < 1 / 8
    else:
        factors = np.full(dy.shape, 1e-3 if "normalization" in source else 0, case.dtype)
        factors[:, ::2, ::2] = 1
        dy *= factors
    expected = run_convolution_passes(x, w, dy, case.windows, case.groups)
    for function_name in "recompute_outputs", "complete_weight_gradient":
        function = getattr(winograd, function_name)
        monkeypatch.setattr(winograd, function_name, lambda *args, lower=function: lower(*args)._replace(tasks=0))
    actual = run_convolution_passes(x, w, dy, case.windows, case.groups)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("layer_type", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST], ids=["train", "test"])
def test_default_net_confines_nan_to_receptive_field(layer_type, phase):
    spec = jitcaffe.NetSpec()
    spec.data = L.Input(shape={"dim": [1, 64, 40, 40]})
    parameters = {"num_output": 64, "kernel_size": 3, "pad": 1}
    fillers = {"weight_filler": {"type": "msra"}, "bias_filler": {"type": "gaussian"}}
    spec.conv = getattr(L, layer_type)(spec.data, convolution_param=parameters | fillers)
    spec.relu = L.ReLU(spec.conv, in_place=True)
    jitcaffe.set_random_seed(0)
    net = jitcaffe.Net(spec.to_proto(), phase)
    data = np.zeros((1, 64, 40, 40), np.float32)
    data[0, 5, 20, 20] = np.nan
    actual = net.forward(data=data)["conv"]
    assert "winograd" in net.explain()
    expected = np.zeros_like(actual) + np.maximum(net.params["conv"][1].data, 0)[:, None, None]
    expected[:, :, 19:22, 19:22] = np.nan
    assert_array_equal(actual, expected)


def check_wide_range_sample():
    with pytest.MonkeyPatch.context() as monkeypatch:
        case = CASES["groups"]
        force_tile_side(monkeypatch, case.tile_side)
        test_error_scales_with_window_over_wide_range(case, density=0.3)
        test_outlier_does_not_reach_beyond_receptive_field(case, "x")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_error_bounds_hold_on_each_instruction_set(name):
    script = "import kernels.test_winograd_accuracy as tests; tests.check_wide_range_sample(); print('passed')"
    assert capture_output_lines(script, JITCAFFE_INSTRUCTION_SET=name, NUMBA_NUM_THREADS="3") == ["passed"]
