"""The GPU's GEMM, convolution, element-wise and copy kernels against NumPy. A real GPU also gets large sizes."""

import math

import numpy as np
import pytest
from gpu_samples import ACCESS_PATTERNS, create_gemm_steps
from kernel_checks import ConvolutionHarness, check_gemm, create_random_convolution
from layer_harness import assert_close

from jitcaffe.devices import get_backend
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.device import CudaDevice
from jitcaffe.kernels.cuda.tiled_gemm_config import TILES
from jitcaffe.kernels.descriptors.operands import ColumnSums, MatrixView, PerRow, broadcast_row
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.kernels.runtime.memory import allocate_zeros, wrap_array

SAME_PADDING = [(3, 1, 1)] * 2
GEMM_SIZES = [(1, 1, 1), (1, 12, 70), (9, 1, 7), (5, 8, 130)]
CONVOLUTIONS = {
    "first layer": ((1, 3, 7, 6), 4, [(3, 2, 1)] * 2),
    "aligned vectors, in groups": ((1, 8, 4, 3), 8, SAME_PADDING, 2),
    "pointwise with a stride": ((2, 4, 5, 4), 8, [(1, 2)] * 2),
    "pad past the window": ((1, 2, 3, 3), 2, [(2, 3, 4)] * 2),
    "more taps than a mask has bits": ((1, 1, 2, 29), 2, [(2, 1, 1), (29, 1, 1)]),
    "three axes": ((1, 2, 3, 3, 4), 2, [(2, 1, 1)] * 3),
    "depthwise": ((2, 8, 5, 6), 8, SAME_PADDING, 8),
    "depthwise, with a stride and a dilation": ((1, 5, 7, 6), 5, [(3, 2, 1), (2, 1, 2, 2)], 5),
}
ELEMENTWISE_SHAPES = [(1, 1), (1, 1000), (70, 8), (70, 5), (3, 132), (2, 9000)]
if not IS_SIMULATED:
    GEMM_SIZES += [(1, 4096, 9216), (256, 1000, 2048), (37, 53, 4801), (12001, 50, 40)]
    ELEMENTWISE_SHAPES += [(200_003, 64), (50_000, 3), (7, 300_000)]
    CONVOLUTIONS |= {
        "AlexNet's first layer": ((4, 3, 227, 227), 96, [(11, 4)] * 2),
        "AlexNet's second layer": ((4, 96, 27, 27), 256, [(5, 1, 2)] * 2, 2),
        "wide maps": ((4, 64, 56, 56), 64, SAME_PADDING),
        "deep": ((1, 512, 7, 7), 512, SAME_PADDING),
        "expansion": ((16, 128, 28, 28), 512, [(1,)] * 2),
        "large and depthwise": ((4, 96, 112, 110), 96, [(3, 2, 1)] * 2, 96),
    }


def measure_gemm_error(*arguments, **options):
    steps, result, expected = create_gemm_steps(*arguments, **options)
    get_backend().build_executable(steps)()
    return np.abs(result[:] - expected.ravel()).max() / np.abs(expected).max()


@pytest.mark.parametrize("index", range(len(TILES)))
def test_gemm_matches_reference_for_each_tile(index):
    """M, N and K all leave partial tiles. Each tile gets one access pattern, as large tiles are slow to simulate."""
    tile = TILES[index]
    size = (tile.rows - 4, tile.columns - 4, tile.k + 4) if IS_SIMULATED else (300, 260, 100)
    assert measure_gemm_error(tile, ACCESS_PATTERNS[2 * index % 8], np.float32, size) < 1e-6


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("access_pattern", ACCESS_PATTERNS, ids=str)
def test_gemm_matches_reference_for_each_access_pattern(access_pattern, splits):
    assert measure_gemm_error(TILES[-1], access_pattern, np.float64, splits=splits) < 1e-14


@pytest.mark.parametrize(("arithmetic", "min_error", "max_error"), [("3xtf32", 0, 1e-6), ("tf32", 1e-5, 1e-3)])
def test_tensor_core_error_is_within_bounds(cuda_device, monkeypatch, arithmetic, min_error, max_error):
    if cuda_device.capability < (8, 0):
        pytest.skip("this GPU has no tensor cores for TF32")
    monkeypatch.setattr(cuda_device, "arithmetic", arithmetic)
    for tile in TILES[-1:] if IS_SIMULATED else TILES:
        size = (36, 20, 12) if IS_SIMULATED else (300, 260, 1000)
        assert min_error < measure_gemm_error(tile, ACCESS_PATTERNS[0], np.float32, size) < max_error


@pytest.mark.parametrize("size", GEMM_SIZES, ids=str)
def test_gemm_matches_reference(size):
    check_gemm(*size)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_matches_reference(name):
    ConvolutionHarness(*CONVOLUTIONS[name]).check(is_exact=True)


@pytest.mark.parametrize("seed", range(6 if IS_SIMULATED else 20))
def test_random_convolution_matches_reference(seed):
    create_random_convolution(np.random.default_rng(seed), is_tiny=IS_SIMULATED).check(is_exact=True)


def test_winograd_is_rejected():
    with pytest.raises(DefinitionError, match="only on the CPU"):
        ConvolutionHarness((1, 4, 4, 4), 4, SAME_PADDING).check("winograd")


@inline
def _compute_term(x: Vector, column_value: Vector, row_value: Vector, scalar: Vector) -> Vector:
    return 1 - x * column_value + row_value * scalar


@inline
def _compute_term_twice(x: Vector, column_value: Vector, row_value: Vector, scalar: Vector) -> tuple[Vector, Vector]:
    return _compute_term(x, column_value, row_value, scalar), _compute_term(x, column_value, row_value, scalar)


@pytest.mark.parametrize(("rows", "columns"), ELEMENTWISE_SHAPES)
def test_elementwise_with_row_and_column_sums_matches_reference(cuda_device, monkeypatch, rows, columns):
    if columns == 5:  # the simulator's blocks are otherwise tiny
        monkeypatch.setattr(cuda_device, "threads", CudaDevice.threads)
        monkeypatch.setattr(cuda_device, "warp", CudaDevice.warp)
    random = np.random.default_rng(rows)
    x, column_value, row_value = (
        random.random(shape, np.float32) for shape in ((rows, columns + 4), columns, (rows, 1))
    )
    inputs = [
        MatrixView(wrap_array(x), columns + 4),
        broadcast_row(wrap_array(column_value)),
        PerRow(wrap_array(row_value)),
        0.5,
    ]
    y, column_sums, row_sums = (allocate_zeros(count, np.float32) for count in (rows * columns, columns, rows))
    steps = get_backend().map_elementwise(
        _compute_term_twice, rows, columns, inputs, [MatrixView(y, columns), ColumnSums(column_sums)]
    )
    get_backend().build_executable(steps + get_backend().sum_rows(_compute_term, rows, columns, inputs, row_sums))()
    expected = 1 - x[:, :columns].astype(np.float64) * column_value + row_value * 0.5
    for actual, reference in (y, expected), (column_sums, expected.sum(0)), (row_sums, expected.sum(1)):
        assert_close(actual[:], reference, 2e-6, "result")


@pytest.mark.parametrize("seed", range(20))
def test_random_strided_copy_matches_numpy(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 3, 4, 8, 12, 35] if IS_SIMULATED else [1, 3, 8, 35, 64, 100], random.integers(1, 4))
    source = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    view = source.transpose(random.permutation(shape.size))[:: random.choice([1, 1, 2, -1])]
    start = wrap_array(source) + int(view.flat[0])
    result = allocate_zeros(view.size, np.float32)
    get_backend().build_executable(
        get_backend().copy_strided(
            result, start, zip(view.shape, get_contiguous_strides(view.shape), np.array(view.strides) // 4, strict=True)
        )
    )()
    np.testing.assert_array_equal(result[:], view.ravel())


def test_random_mask_matches_cpu_for_same_key(cuda_device):
    key = wrap_array(np.array([0xFEDCBA9876543210], np.uint64))
    masks = []
    for device in cuda_device, None:
        with use_device(device):
            masks.append(allocate_zeros(999, np.float32))
            get_backend().build_executable([get_backend().generate_random_mask(key, masks[-1], 999, 0.25, 2)])()
    assert 0.7 < np.mean(masks[0][:] == 2) < 0.8
    np.testing.assert_array_equal(masks[0][:], masks[1][:])
