"""The CPU's GEMM and convolution kernels, at sizes that cover each work partitioning."""

import numpy as np
import pytest
from fresh_process import capture_output_lines
from kernel_checks import ConvolutionHarness, check_gemm, create_random_convolution

from jitcaffe.kernels.cpu.runtime.machine import INSTRUCTION_SETS

GEMM_SIZES = {
    "one element": (1, 1, 1),
    "one row, in several strips": (1, 9000, 301),
    "one column": (301, 1, 77),
    "remainders": (37, 53, 29),
    "streaming rows": (12001, 50, 40),
    "several blocks of K": (70, 100, 4801),
    "several blocks of rows": (1100, 130, 600),
    "few rows": (3, 700, 500),
}
SAME_PADDING = [(3, 1, 1)] * 2
DIRECT = {
    "first layer": ((2, 3, 47, 45), 24, [(7, 2, 3)] * 2),
    "pointwise": ((3, 40, 33, 31), 72, [(1,)] * 2),
    "pointwise with a stride": ((2, 40, 15, 14), 72, [(1, 2)] * 2),
    "deep": ((1, 400, 7, 7), 70, SAME_PADDING),
    "many pixels": ((4, 6, 70, 70), 10, SAME_PADDING),
    "many groups": ((2, 48, 9, 9), 72, SAME_PADDING, 12),
    "many narrow groups, in several blocks of rows": ((2, 64, 41, 40), 80, SAME_PADDING, 16),
    "pad past the window": ((1, 5, 4, 4), 6, [(2, 3, 5)] * 2),
}
OUTPUT_TILES_3X3 = [(2, 2), (4, 4), (5, 5), (6, 6), (7, 7)]
WINOGRAD = {
    "3x3": (((2, 19, 13, 11), 21, SAME_PADDING), OUTPUT_TILES_3X3),
    "3x3, in groups and unpadded": (((1, 10, 9, 16), 34, [(3,)] * 2, 2), OUTPUT_TILES_3X3),
    "3x3, one pixel": (((1, 4, 1, 1), 3, SAME_PADDING), OUTPUT_TILES_3X3),
    "3x3, block by block": (((3, 8, 110, 101), 9, SAME_PADDING), OUTPUT_TILES_3X3),
    "3x3, block by block, narrowing": (((1, 40, 90, 101), 9, SAME_PADDING), OUTPUT_TILES_3X3),
    "3x3, block by block, in groups": (((1, 12, 90, 101), 20, SAME_PADDING, 2), OUTPUT_TILES_3X3),
    "3x3, in several chunks": (((2, 260, 70, 70), 250, SAME_PADDING), OUTPUT_TILES_3X3),
    "5x5": (((2, 9, 14, 9), 17, [(5, 1, 2)] * 2), [(2, 2), (3, 3), (4, 4)]),
    "1x7": (((2, 9, 5, 17), 17, [(1,), (7, 1, 3)]), [(1, 2)]),
}
DEPTHWISE = {
    "few channels": ((2, 3, 9, 17), SAME_PADDING),
    "a remainder of channels": ((2, 37, 9, 17), SAME_PADDING),
    "narrower than a tile": ((1, 32, 2, 1), SAME_PADDING),
    "few rows, partitioned by channels": ((1, 1001, 2, 13), SAME_PADDING),
    "stride": ((2, 37, 12, 15), [(3, 2, 1)] * 2),
    "dilation": ((1, 20, 11, 13), [(2, 1, 0, 3), (5, 1, 4, 2)]),
    "too large for the caches": ((2, 96, 112, 110), SAME_PADDING),
}


@pytest.mark.parametrize("name", GEMM_SIZES)
def test_gemm_matches_reference(name):
    check_gemm(*GEMM_SIZES[name])


@pytest.mark.parametrize("zeros", [0.1, 0.7, 1])
@pytest.mark.parametrize("size", [(1, 100, 256), (50, 100, 64), (29, 70, 4800), (9000, 50, 32)], ids=str)
def test_sparse_gemm_matches_reference(size, zeros):
    check_gemm(*size, zeros)


def test_float64_gemm_matches_reference():
    check_gemm(37, 53, 64, zeros=0.7, dtype=np.float64)


@pytest.mark.parametrize("name", DIRECT)
def test_direct_convolution_matches_reference(name):
    ConvolutionHarness(*DIRECT[name], zeros=0.6).check("direct")


@pytest.mark.parametrize("seed", range(40))
def test_random_direct_convolution_matches_reference(seed):
    create_random_convolution(np.random.default_rng(seed)).check("direct")


@pytest.mark.parametrize("name", WINOGRAD)
def test_every_winograd_config_matches_reference(name):
    arguments, sizes = WINOGRAD[name]
    assert ConvolutionHarness(*arguments).check_winograd_configs() == sizes


@pytest.mark.parametrize(("sizes", "pad", "dilation"), [((40, 37), 2, 2), ((50, 31), 0, 3), ((33, 5), 5, 4)])
def test_dilated_winograd_convolution_matches_reference(sizes, pad, dilation):
    ConvolutionHarness((2, 96, *sizes), 72, [(3, 1, pad, dilation)] * 2).check()


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise_convolution_matches_reference(name):
    shape, windows = DEPTHWISE[name]
    ConvolutionHarness(shape, shape[1], windows, groups=shape[1]).check()


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_kernels_match_reference_on_each_instruction_set(name):
    script = "import kernel_checks; kernel_checks.check_kernel_sample(); print('passed')"
    assert capture_output_lines(script, JITCAFFE_INSTRUCTION_SET=name, NUMBA_NUM_THREADS="3") == ["passed"]
