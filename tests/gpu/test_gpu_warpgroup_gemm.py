"""The GEMM on Hopper's tensor cores, against float64 NumPy."""

import numpy as np
import pytest
from gpu_samples import ACCESS_PATTERNS, create_gemm, create_operand, create_warpgroup_steps
from kernel_checks import ConvolutionHarness, check_gemm, create_random_convolution

from jitcaffe.devices import get_backend
from jitcaffe.kernels.cuda.operands import AccessPattern, GemmSize
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.warpgroup import cost_model
from jitcaffe.kernels.cuda.warpgroup.cost_model import TILES, WarpgroupConfig, Workload, choose_warpgroup_config
from jitcaffe.kernels.cuda.warpgroup.gemm import multiply_in_warpgroups
from jitcaffe.kernels.cuda.warpgroup.pipeline import WarpgroupTile
from jitcaffe.kernels.descriptors.epilogue import Epilogue

SMALLEST_TILE = WarpgroupTile(64, 32)
MAX_ERROR = 2e-6  # the bfloat16 corrections leave a term with a relative error of about 7e-7 (RMS)
# Row-major vectors, column-major vectors and scalars, for both operands.
ACCESS_CASES = [(True, True, True), (False, False, True), (True, False, False)]


@pytest.fixture(autouse=True)
def use_hopper(cuda_device, monkeypatch):
    if IS_SIMULATED:
        monkeypatch.setattr(cuda_device, "capability", (9, 0))
    if not cuda_device.has_wgmma:
        pytest.skip("the GPU is not of compute capability 9.0")
    monkeypatch.setattr(cuda_device, "arithmetic", "tf32+bf16")


def measure_error(config, access_pattern, size):
    steps, result, expected = create_warpgroup_steps(config, access_pattern, size)
    get_backend().build_executable(steps)()
    return np.abs(result[:] - expected.ravel()).max() / np.abs(expected).max()


def multiply_matrices(a, b):
    c = create_operand(np.full((len(a), len(b)), np.nan, np.float32))
    config = WarpgroupConfig(SMALLEST_TILE if IS_SIMULATED else TILES[0])
    get_backend().build_executable(
        multiply_in_warpgroups(config, create_operand(a), create_operand(b), c, Epilogue.none(c.start))
    )()
    return c.start[:].reshape(len(a), len(b))


@pytest.mark.parametrize("access_index", range(len(ACCESS_CASES)))
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_matches_reference(tile, access_index):
    if IS_SIMULATED and TILES.index(tile) % len(ACCESS_CASES) != access_index:
        pytest.skip("large tiles are slow to simulate, so the access patterns take turns")
    size = (tile.rows - 4, tile.columns - 4, 28) if IS_SIMULATED else (6000, 520, 420)
    assert measure_error(WarpgroupConfig(tile), ACCESS_CASES[access_index], size) < MAX_ERROR


@pytest.mark.parametrize("index", range(len(ACCESS_PATTERNS)))
def test_split_and_transposed_configs_match_reference(index):
    config = WarpgroupConfig(SMALLEST_TILE, split_count=1 + index // 2 % 2, is_transposed=index % 3 > 0)
    assert measure_error(config, ACCESS_PATTERNS[index], (20, 12, 40) if IS_SIMULATED else (300, 260, 1000)) < MAX_ERROR


def test_ring_wraps_within_and_between_work_items():
    assert measure_error(WarpgroupConfig(SMALLEST_TILE), ACCESS_PATTERNS[0], (68, 8, 300)) < MAX_ERROR


@pytest.mark.parametrize(("arithmetic", "min_error", "max_error"), [("3xtf32", 0, 1e-6), ("tf32", 1e-5, 1e-3)])
def test_other_arithmetics_have_their_accuracy(cuda_device, arithmetic, min_error, max_error):
    cuda_device.arithmetic = arithmetic
    config, size = (SMALLEST_TILE, (20, 12, 40)) if IS_SIMULATED else (TILES[0], (300, 260, 1000))
    assert min_error < measure_error(WarpgroupConfig(config), ACCESS_PATTERNS[0], size) < max_error


def test_error_scales_with_each_row_over_the_range_of_float32():
    random = np.random.default_rng(0)
    a = (random.normal(size=(13, 32)) * np.logspace(-30, 30, 13)[:, None]).astype(np.float32)
    a[5] = 0
    b = random.normal(size=(8, 32)).astype(np.float32)
    error = np.abs(multiply_matrices(a, b) - a.astype(np.float64) @ b.T)
    assert (error <= MAX_ERROR * (np.abs(a).astype(np.float64) @ np.abs(b).T)).all()


def test_non_finite_value_stays_in_its_row():
    a, b = np.ones((4, 32), np.float32), np.ones((8, 32), np.float32)
    a[1, 3], a[2, 5] = np.nan, np.inf
    result = multiply_matrices(a, b)
    assert not np.isfinite(result[1:3]).any()
    assert (result[[0, 3]] == 32).all()


@pytest.mark.skipif(IS_SIMULATED, reason="only real tensor cores truncate their sums")
def test_long_positive_sums_are_as_accurate_as_float32():
    a, b = np.random.default_rng(0).random((2, 128, 16384), np.float32)
    expected = a.astype(np.float64) @ b.T
    assert np.linalg.norm(multiply_matrices(a, b) - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.fixture
def force_warpgroup_kernel(monkeypatch):
    monkeypatch.setattr(cost_model, "_MIN_MULTIPLY_ADDS", 1)
    if IS_SIMULATED:
        monkeypatch.setattr(cost_model, "TILES", [SMALLEST_TILE])


def test_grouped_convolution_and_its_gradients_match_reference(force_warpgroup_kernel):
    ConvolutionHarness((1, 8, 4, 3), 8, [(3, 1, 1), (2, 1, 1)], 2).check(is_exact=True)


@pytest.mark.parametrize("seed", range(0 if IS_SIMULATED else 30))
def test_random_convolution_matches_reference(force_warpgroup_kernel, seed):
    create_random_convolution(np.random.default_rng(seed)).check(is_exact=True)


def test_inner_product_matches_reference(force_warpgroup_kernel):
    check_gemm(5, 8, 12)


def test_float64_small_sizes_and_fma_skip_warpgroup_kernel(cuda_device):
    large, small = (256, 256, 256), (16, 16, 16)
    assert choose_warpgroup_config(*create_gemm(ACCESS_PATTERNS[0], np.float32, large)[:4])
    assert not choose_warpgroup_config(*create_gemm(ACCESS_PATTERNS[0], np.float64, large)[:4])
    assert not choose_warpgroup_config(*create_gemm(ACCESS_PATTERNS[0], np.float32, small)[:4])
    cuda_device.arithmetic = "fma"
    assert not choose_warpgroup_config(*create_gemm(ACCESS_PATTERNS[0], np.float32, large)[:4])


@pytest.mark.parametrize("seed", range(20))
def test_no_split_is_empty(seed):
    access = AccessPattern(True, 4)
    size = GemmSize(*map(int, 2 ** np.random.default_rng(seed).uniform(0, [12, 12, 22, 3])))
    stage_count = -(-size.k // 32)
    for config in cost_model.list_configs(Workload(size, access, access, False, True, False, 2, 132)):
        assert -(-stage_count // config.split_count) * (config.split_count - 1) < stage_count
