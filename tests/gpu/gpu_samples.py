"""Operands and expected results for the GPU's GEMM kernels."""

import itertools

import numpy as np

from jitcaffe.kernels.cuda.indirection import IndirectionTable
from jitcaffe.kernels.cuda.operands import Operand
from jitcaffe.kernels.cuda.tiled_gemm import multiply
from jitcaffe.kernels.cuda.tiled_gemm_config import SplitKConfig
from jitcaffe.kernels.cuda.warpgroup.gemm import multiply_in_warpgroups
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.runtime.memory import round_up, wrap_array

ARITHMETICS = "fma", "3xtf32", "tf32"
# Each pattern is (A is contiguous along K, B is contiguous along K, the sizes are multiples of the vector width).
ACCESS_PATTERNS = list(itertools.product([True, False], repeat=3))


def create_operand(matrix):
    rows, columns = zip(matrix.shape, (stride // matrix.itemsize for stride in matrix.strides), strict=True)
    return Operand(
        wrap_array(matrix if matrix.flags.c_contiguous else matrix.T),
        IndirectionTable.from_axes(rows),
        IndirectionTable.from_axes(columns),
    )


def create_gemm(access_pattern, dtype, size):
    """Return A, B, C, an epilogue with every post-op, and the expected result of a GEMM of `size` (M, N, K)."""
    *are_along_k, is_aligned = access_pattern
    rows, columns, k = (extent + (not is_aligned) for extent in size)
    random = np.random.default_rng(size)
    a, b = (
        np.asarray(random.normal(size=(line_count, k)), dtype, "C" if is_along else "F")
        for line_count, is_along in zip((rows, columns), are_along_k, strict=True)
    )
    bias, slopes, residual = (random.normal(size=shape).astype(dtype) for shape in (columns, columns, (rows, columns)))
    sums = a.astype(np.float64) @ b.T + bias + residual
    operands = map(create_operand, (a, b, np.full((rows, columns), np.nan, dtype)))
    epilogue = Epilogue(wrap_array(bias), wrap_array(residual), True, wrap_array(slopes))
    return *operands, epilogue, np.where(sums > 0, sums, sums * slopes)


def create_gemm_steps(tile, access_pattern, dtype, size=(36, 20, 24), splits=1):
    """The steps of a GEMM by the FMA or `mma` kernel, the pointer to its result, and the expected result."""
    a, b, c, epilogue, expected = create_gemm(access_pattern, dtype, size)
    k = a.columns.total
    k_per_split = round_up(-(-k // splits), tile.k)
    return (
        multiply(a, b, c, epilogue, config=SplitKConfig(tile, -(-k // k_per_split), k_per_split)),
        c.start,
        expected,
    )


def create_warpgroup_steps(config, access_pattern, size):
    """As `create_gemm_steps`, by the warpgroup kernel."""
    a, b, c, epilogue, expected = create_gemm(access_pattern, np.float32, size)
    return multiply_in_warpgroups(config, a, b, c, epilogue), c.start, expected
