"""Gradient exchange through NCCL: two ranks with a mock of nccl4py, and the real library on real GPUs."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import nccl_mock
import numpy as np
import pytest
from nccl_ranks import INPUT_COUNT, ITERATION_COUNT, create_solver
from processes import create_environment, run_process
from solver_samples import flatten_weights
from system.test_cluster import MPIEXEC

import jitcaffe
from jitcaffe import devices, ranks
from jitcaffe.errors import DefinitionError, ResourceError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.net import get_executor

CLIPPED_ACCUMULATION = "iter_size: 2 clip_gradients: 0.5"
GRADIENT_GROUPS = ["allreduce allreduce"] * ITERATION_COUNT  # the weights and the bias, once in each iteration


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mock_nccl(monkeypatch):
    for name, module in nccl_mock.get_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(nccl_mock, "groups", [])
    monkeypatch.setattr(ranks, "_is_multiprocess", False)


def run_ranks(call, launcher=()):
    python_path = os.pathsep.join([str(Path(__file__).parent), create_environment()["PYTHONPATH"]])
    command = [*launcher, sys.executable, "-c", f"import nccl_ranks; nccl_ranks.{call}"]
    return run_process(
        command, PYTHONPATH=python_path, NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN", GLOG_minloglevel="0"
    )


def load_checked_results(process, rank_count, settings=""):
    """Check that all ranks have the weights of one CPU solver that trains on their concatenated batches."""
    assert process.returncode == 0, process.stdout + process.stderr
    with use_device(None):
        solver = create_solver(settings, range(rank_count))
        solver.step(ITERATION_COUNT)
    results = [dict(np.load(f"rank{rank}.npz")) for rank in range(rank_count)]
    for result in results:
        np.testing.assert_allclose(result["weights"], flatten_weights(solver.net), atol=1e-6)
        np.testing.assert_array_equal(result["weights"], results[0]["weights"])
    return results


@pytest.mark.parametrize("settings", ["", f"{CLIPPED_ACCUMULATION} layer_wise_reduce: false"])
def test_two_pycaffe_ranks_equal_one_solver_at_twice_the_batch(settings):
    process = run_ranks(f"train_with_pycaffe({[INPUT_COUNT] * 2}, {settings!r})")
    for result in load_checked_results(process, 2, settings):
        assert list(result["groups"]) == ["allreduce", "broadcast broadcast", *GRADIENT_GROUPS]
        assert not result["has_host_gradients"]


def test_pycaffe_ranks_with_different_nets_both_raise():
    process = run_ranks("train_with_pycaffe([5, 6])")
    assert process.returncode == 1
    assert process.stderr.count("the ranks have different parameters") >= 2
    assert not list(Path().glob("rank*"))


def test_mpi_ranks_with_a_gpu_each_use_nccl():
    process = run_ranks(f"train_with_mpi(['a', 'b'], [0, 1], {CLIPPED_ACCUMULATION!r})", [MPIEXEC, "-n", "2"])
    for result in load_checked_results(process, 2, CLIPPED_ACCUMULATION):
        assert list(result["groups"]) == GRADIENT_GROUPS
        assert not result["has_host_gradients"]
    assert "Exchanging gradients through NCCL" in process.stderr


@pytest.mark.parametrize(
    ("device_uuids", "ranks_with_nccl", "reason"),
    [(None, [0, 1], "ranks that share a GPU"), (["a", "b"], [0], "rank 1 has no NCCL")],
)
def test_other_mpi_ranks_exchange_through_the_host(device_uuids, ranks_with_nccl, reason):
    process = run_ranks(f"train_with_mpi({device_uuids}, {ranks_with_nccl}, '')", [MPIEXEC, "-n", "2"])
    for result in load_checked_results(process, 2):
        assert list(result["groups"]) == []
        assert result["has_host_gradients"]
    assert reason in process.stderr


@pytest.mark.parametrize(("rank_count", "dtype"), [(1, "float32"), (1, "float64"), (2, "float32")])
def test_real_nccl_trains_as_the_cpu_does(rank_count, dtype):
    if IS_SIMULATED or devices.get_gpu_count() < rank_count or not jitcaffe.has_nccl():
        pytest.skip(f"needs the `nccl` extra and {rank_count} real GPU(s)")
    process = run_ranks(f"train_with_pycaffe({[INPUT_COUNT] * rank_count}, dtype={dtype!r}, uses_mock=False)")
    for result in load_checked_results(process, rank_count):
        assert not result["has_host_gradients"]


def test_after_backward_alone_averages_and_keeps_layers_fused(mock_nccl):
    solver = create_solver("", [0])
    solver.net.after_backward(jitcaffe.NCCL(solver, jitcaffe.NCCL.new_uid()))
    solver.step(1)
    assert nccl_mock.groups[1:] == [["allreduce", "allreduce"]]
    assert len(get_executor(solver.net).get_segments(0, len(solver.net.layers) - 1)) == 1


def test_held_diff_view_shows_the_reduced_gradient(mock_nccl, monkeypatch):
    monkeypatch.setattr(nccl_mock, "AVG", lambda arrays, axis: np.full_like(arrays[0], 7))
    solver = create_solver("", [0])
    bias_diff, observed = solver.net.params["fit"][1].diff, []
    solver.add_callback(jitcaffe.NCCL(solver, jitcaffe.NCCL.new_uid()))
    solver.add_callback(lambda: None, lambda: observed.append(bias_diff.tolist()))
    solver.step(1)
    assert observed == [[7, 7, 7]]


def test_step_of_several_solvers_waits_for_the_device(cuda_device, monkeypatch):
    solver = create_solver("", [0])
    synchronized_iterations = []
    monkeypatch.setattr(ranks, "_count", 2)
    monkeypatch.setattr(cuda_device, "synchronize", lambda: synchronized_iterations.append(solver.iter))
    solver.step(2)
    assert synchronized_iterations[-1:] == [2]


def test_invalid_arguments_raise(mock_nccl, monkeypatch):
    solver = create_solver("", [0])
    uid = jitcaffe.NCCL.new_uid()
    with use_device(None), pytest.raises(ResourceError, match="needs GPU mode"):
        jitcaffe.NCCL(solver, uid)
    for invalid_uid in uid[:-1], uid.hex(), None:
        with pytest.raises(DefinitionError, match="uid must be the 128 bytes"):
            jitcaffe.NCCL(solver, invalid_uid)
    with pytest.raises(DefinitionError, match="only serves the solver"):
        create_solver("", [0]).add_callback(jitcaffe.NCCL(solver, uid))
    with pytest.raises(TypeError, match="two functions"):
        solver.add_callback(print)
    monkeypatch.setattr(ranks, "_rank", 1)
    with pytest.raises(DefinitionError, match=r"rank \(1\) must be less than the solver count \(1\)"):
        jitcaffe.NCCL(solver, uid)


def test_nccl_error_becomes_resource_error(mock_nccl, monkeypatch):
    solver = create_solver("", [0])
    monkeypatch.setattr(ranks, "_count", 2)
    monkeypatch.setattr(nccl_mock, "TIMEOUT_SECONDS", 0)
    with pytest.raises(ResourceError, match="NCCL failed to compare the ranks: timed out"):
        jitcaffe.NCCL(solver, jitcaffe.NCCL.new_uid())


def test_nccl4py_without_its_library_is_not_usable(mock_nccl, monkeypatch):
    assert jitcaffe.has_nccl()
    monkeypatch.setattr(nccl_mock, "get_version", lambda: SimpleNamespace(libnccl=None))
    assert not jitcaffe.has_nccl()
    with pytest.raises(ResourceError, match="cannot load libnccl"):
        jitcaffe.NCCL.new_uid()
