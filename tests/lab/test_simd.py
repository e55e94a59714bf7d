"""The public `simd` module: vector operations and `parallel_for`."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError

from jitcaffe.lab import simd


@njit
def increment_count(task, counts, failing_task):
    if task == failing_task:
        raise ValueError
    counts[task] += 1


def check_tasks_run_once(size):
    counts = np.zeros(size)
    simd.parallel_for(increment_count, size, counts, -1)
    return (counts == 1).all()


def test_parallel_for_runs_each_task_once():
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(check_tasks_run_once, range(0, 3000, 37)))
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(check_tasks_run_once, [1001]).get(120)


def test_parallel_for_propagates_task_error():
    with pytest.raises(RuntimeError, match="raised"):
        simd.parallel_for(increment_count, 9, np.zeros(9), 7)


@njit
def multiply_two_rows(a, b, c):
    """Compute `c = a @ b` for two rows, and return the maximum of softplus(sqrt(|c[0]|))."""
    lanes = simd.lanes(c, 2)
    (k_size, columns) = b.shape
    sums = simd.zeros(c, (0, 0), lanes)
    for k in range(k_size):
        sums += simd.spread(a, (k, k_size + k), lanes) * simd.load_first(b, k * columns, lanes, columns)
    simd.store_first(c, (0, columns), sums, columns)
    return simd.greatest(simd.log1p(simd.exp(simd.sqrt(abs(simd.load_first(c, 0, lanes, columns))))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tile_gemm_matches_numpy(dtype):
    a, b, c = (np.random.default_rng(0).normal(size=shape).astype(dtype) for shape in [(2, 9), (9, 3), (2, 3)])
    maximum = multiply_two_rows(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-5)
    assert maximum == pytest.approx(np.log1p(np.exp(np.sqrt(abs(c[0])))).max(), rel=1e-5)


def test_strided_array_is_rejected():
    with pytest.raises(TypingError, match="C-contiguous"):
        multiply_two_rows(np.ones((2, 9)), np.ones((9, 6))[:, ::2], np.ones((2, 3)))
