"""The CPU runtime: the thread pool, temporary memory, the disk cache and vector maths."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fresh_process import capture_output_lines

from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.cpu.copy import copy_strided
from jitcaffe.kernels.cpu.elementwise import map_elementwise
from jitcaffe.kernels.cpu.runtime import elementary, machine
from jitcaffe.kernels.cpu.runtime.executable import CpuExecutable, Pipeline, kernel, run_steps
from jitcaffe.kernels.cpu.runtime.pool import get_pool
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.formula.logistic import logistic
from jitcaffe.kernels.runtime import disk_cache
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, wrap_array


@kernel
def _count(task: int, counts: Pointer) -> None:
    counts[task] += 1


@kernel
def _add_reversed(task: int, dst: Pointer, src: Pointer, size: int) -> None:
    dst[task] += src[size - 1 - task]


def check_pool(size=1000):
    """Assert that each task runs once, and only after all tasks of the previous kernel."""
    counts, sums = np.zeros((2, size), np.int64)
    steps = CpuExecutable(
        [_count(size, wrap_array(counts)), _add_reversed(size, wrap_array(sums), wrap_array(counts), size)]
    )
    for _ in range(100):
        steps()
    assert (counts == 100).all() and (sums == 5050).all()


def check_concurrent_callers():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check_pool, [0, 1, 2, 3, 17, 1000, 1001, 5000]))


def test_pool_supports_concurrent_callers():
    check_concurrent_callers()


@pytest.mark.parametrize("threads", [1, 7])
def test_pool_has_requested_thread_count(threads):
    script = """
import threading
from kernels import test_runtime
test_runtime.check_concurrent_callers()
print(threading.active_count())
"""
    assert capture_output_lines(script, NUMBA_NUM_THREADS=str(threads)) == [str(threads)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_creates_new_pool():
    script = """
import os, threading
from kernels import test_runtime
test_runtime.check_pool()
if os.fork():
    os.wait()
test_runtime.check_pool()
print(threading.active_count())
"""
    assert capture_output_lines(script, NUMBA_NUM_THREADS="3", PYTHONWARNINGS="ignore") == ["3", "3"]


def test_pipeline_advances_pointers_per_block():
    counts = np.zeros(12, np.int64)
    start = wrap_array(counts).with_block_stride(4)
    run_steps([Pipeline(3, [_count(4, start), _count(1, start)], [_count(2, start)])])
    assert counts.tolist() == [2, 1, 1, 1, 2, 1, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_share_memory_only_with_disjoint_lifetimes(seed):
    random = np.random.default_rng(seed)
    sources = [random.normal(size=size) for size in random.integers(1, 200, 30)]
    buffers = [allocate_scratch(x.size, x.dtype) for x in sources]
    destinations = list(map(np.zeros_like, sources))
    steps = []
    written = set()
    for index in random.permutation(2 * list(range(30))):
        src = wrap_array(sources[index])
        buffer = buffers[index]
        dst = wrap_array(destinations[index])
        steps += copy_strided(*((dst, buffer) if index in written else (buffer, src)), [(buffer.buffer.count, 1, 1)])
        written.add(index)
    run_steps(steps)
    assert all(map(np.array_equal, sources, destinations))
    assert any(np.shares_memory(a[:], b[:]) for a, b in itertools.combinations(buffers, 2))


@pytest.mark.parametrize(("numba", "openmp", "count"), [("3", "5", 3), ("", "5,2", 5), ("0", " 4", 4)])
def test_thread_count_follows_environment(monkeypatch, numba, openmp, count):
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setattr(machine, "_thread_count", None)
    assert machine.get_thread_count() == count


def test_thread_count_cannot_change_once_set(monkeypatch):
    monkeypatch.setattr(machine, "_thread_count", None)
    assert machine.set_thread_count(37)
    assert not machine.set_thread_count(38)
    assert machine.get_thread_count() == 37


def test_unknown_instruction_set_raises(monkeypatch):
    monkeypatch.setenv("JITCAFFE_INSTRUCTION_SET", "mmx")
    with pytest.raises(DefinitionError, match="one of avx512"):
        machine.get_instruction_set.__wrapped__()


def test_second_process_loads_kernels_from_disk_cache(tmp_path):
    script = """
from kernels import test_runtime
from jitcaffe.kernels.cpu.runtime import jit
jit.compile_listeners.append(print)
test_runtime.check_pool()
"""
    assert "_count" in capture_output_lines(script, JITCAFFE_CACHE_DIR=str(tmp_path))
    assert capture_output_lines(script, JITCAFFE_CACHE_DIR=str(tmp_path)) == []


@pytest.mark.parametrize("corrupt", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_corrupt_cache_file_is_ignored_and_replaced(monkeypatch, tmp_path, corrupt):
    monkeypatch.setenv("JITCAFFE_CACHE_DIR", str(tmp_path))
    disk_cache.save("key", b"code")
    [file] = tmp_path.glob("*/*")
    file.write_bytes(corrupt(file.read_bytes()))
    assert disk_cache.load("key") is None
    disk_cache.save("key", b"code")
    assert (disk_cache.load("key"), disk_cache.load("other")) == (b"code", None)


def test_unwritable_cache_is_ignored(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JITCAFFE_CACHE_DIR", str(tmp_path / "file"))
    disk_cache.save("key", b"code")
    assert disk_cache.load("key") is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
def test_elementary_functions_are_accurate_over_full_range(name, dtype):
    limits = np.finfo(dtype)
    random = np.random.default_rng(0)
    magnitudes = 2.0 ** random.uniform(limits.minexp - limits.nmant, limits.maxexp, 20_000)
    edges = [0, 1, limits.max, limits.tiny, limits.smallest_subnormal, np.nan, *([] if name == "log1p" else [np.inf])]
    x = np.concatenate([magnitudes, random.uniform(0, 2, 20_000), random.uniform(0, limits.maxexp, 20_000), edges])
    x = np.concatenate([x, -x]).astype(dtype)
    y = np.empty_like(x)
    run_steps(
        map_elementwise(
            getattr(elementary, name),
            1,
            x.size,
            [MatrixView(wrap_array(x), x.size)],
            [MatrixView(wrap_array(y), y.size)],
        )
    )
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(y, expected, rtol=4 * limits.eps, atol=limits.smallest_subnormal)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logistic_is_accurate_over_full_range(dtype):
    limits = np.finfo(dtype)
    random = np.random.default_rng(0)
    x = np.concatenate([random.uniform(0, 2, 9000), random.uniform(0, limits.maxexp, 9000), [0, limits.max, np.inf]])
    x = np.concatenate([x, -x, [np.nan]]).astype(dtype)
    y = np.empty_like(x)
    run_steps(
        map_elementwise(logistic, 1, x.size, [MatrixView(wrap_array(x), x.size)], [MatrixView(wrap_array(y), y.size)])
    )
    with np.errstate(all="ignore"):
        expected = 1 / (1 + np.exp(-x.astype(np.float64)))
    np.testing.assert_allclose(y, expected, rtol=4 * limits.eps, atol=limits.tiny)
    assert (y[x == -np.inf], y[x == np.inf]) == (0, 1)


def test_worker_does_not_miss_wakeup_from_pending_caller():
    pool_class = type(get_pool())
    serve_calls = []
    idle_pool = pool_class.__new__(pool_class)
    idle_pool._sleepers, idle_pool._callers, idle_pool._address = [], [0], 0

    def serve(*_):
        serve_calls.append(None)
        if len(serve_calls) == 2:
            raise SystemExit

    def work():
        with contextlib.suppress(SystemExit):
            idle_pool._serve(serve, 1)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(30)
    assert len(serve_calls) == 2
