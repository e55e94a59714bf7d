"""Data-parallel training, under a real mpiexec with two local ranks."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import resume_samples
from processes import NO_GPU_VARIABLES, TRAIN_COMMAND, read_flat_weights, run_process, write_project
from solver_samples import create_solver_definition

from jitcaffe.formats import read_solver_state, write_text

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
JOIN_SCRIPT = """
import os, sys, jitcaffe
cluster = jitcaffe.cluster.join()
"""


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_on_two_ranks(command, **variables):
    assert MPIEXEC, "these tests need mpiexec: pip install mpich"
    return run_process([MPIEXEC, "-n", "2", *command], **variables)


def run_script_on_two_ranks(script, **variables):
    return run_on_two_ranks([sys.executable, "-c", JOIN_SCRIPT + script], **variables)


def assert_success(result):
    assert result.returncode == 0, result.stderr
    return result


def train_on_one_rank(batch, settings):
    write_project(batch, settings)
    assert_success(run_process(TRAIN_COMMAND))
    return read_flat_weights(Path("run_iter_20.caffemodel").rename("alone.caffemodel"))


@pytest.mark.parametrize("settings", ["", 'type: "Nesterov" iter_size: 2 clip_gradients: 0.3'])
def test_two_ranks_equal_one_at_twice_the_batch(settings):
    settings += " max_iter: 20 display: 10 test_iter: 1 test_interval: 10"
    expected = train_on_one_rank(8, settings)
    half_batch_weights = train_on_one_rank(4, settings)
    log = assert_success(run_on_two_ranks(TRAIN_COMMAND)).stderr
    np.testing.assert_allclose(read_flat_weights("run_iter_20.caffemodel"), expected, atol=2e-6)
    assert np.abs(half_batch_weights - expected).max() > 1e-3
    for line in "Iteration 10 (", "Iteration 10, Testing net", "Snapshotting to", "Optimization Done.":
        assert log.count(line) == 1


def test_gradient_buckets_overlap_backward_and_preserve_result():
    expected = train_on_one_rank(8, "max_iter: 20")
    write_project(4, "max_iter: 20")
    script = """
from jitcaffe.solvers import data_parallel
data_parallel.BUCKET_BYTES = 1
solver = jitcaffe.get_solver("solver.prototxt")
start_sum, is_conv_pending = cluster.start_sum, []
def spy(values):
    is_conv_pending.append(solver.net.params["conv"][0].diff_storage.is_zero)
    return start_sum(values)
cluster.start_sum = spy
solver.solve()
assert is_conv_pending == [True, True, False] * 20, is_conv_pending
solver.net.save(f"rank{cluster.rank}")
"""
    assert_success(run_script_on_two_ranks(script))
    np.testing.assert_allclose(read_flat_weights("rank0"), expected, atol=2e-6)
    np.testing.assert_array_equal(read_flat_weights("rank0"), read_flat_weights("rank1"))


def test_all_ranks_resume_from_the_snapshot_of_rank_0():
    write_project(8, "max_iter: 10")
    assert_success(run_process(TRAIN_COMMAND))
    write_project(8, "max_iter: 20")
    assert_success(run_process([*TRAIN_COMMAND, "-snapshot", "latest"]))
    expected = read_flat_weights("run_iter_20.caffemodel")
    for path in Path().glob("run_iter_20.*"):
        path.unlink()
    write_project(4, "max_iter: 20")
    assert_success(run_on_two_ranks([*TRAIN_COMMAND, "-snapshot", "latest"]))
    np.testing.assert_allclose(read_flat_weights("run_iter_20.caffemodel"), expected, atol=2e-6)


def test_request_on_any_rank_applies_to_all():
    write_project(4, "max_iter: 1000000 snapshot_after_train: false")
    script = """
solver = jitcaffe.get_solver("solver.prototxt")
requests = {3: solver.request_snapshot, 7: solver.request_stop} if cluster.rank else {}
solver.add_callback(lambda: requests.get(solver.iter, int)(), int)
solver.solve()
assert solver.iter == 8
"""
    assert_success(run_script_on_two_ranks(script))
    assert [read_solver_state(path).iteration for path in Path().glob("*.solverstate")] == [4]


@pytest.mark.parametrize("event", ["before", "during", "between"])
@pytest.mark.parametrize("exit_statement", ["os.kill(os.getpid(), 9)", "1 / 0", "sys.exit(0)"])
def test_job_fails_when_one_rank_exits(exit_statement, event):
    write_project(4, "max_iter: 1000000")
    script = f"""
def exit_at(event):
    if cluster.rank == 1 and event == {event!r}:
        print("ending", flush=True)
        {exit_statement}
exit_at("before")
solver = jitcaffe.get_solver("solver.prototxt")
solver.add_callback(lambda: exit_at("during"), int)
solver.step(2)
exit_at("between")
solver.solve()
"""
    result = run_script_on_two_ranks(script)
    assert result.returncode != 0 and "ending" in result.stdout


def test_ranks_with_different_nets_are_rejected():
    write_project(4, "max_iter: 1")
    script = """
param = jitcaffe.formats.read_solver("solver.prototxt")
param.net_param.CopyFrom(jitcaffe.formats.read_net(param.net))
param.ClearField("net")
param.net_param.layer[1].convolution_param.num_output += cluster.rank
jitcaffe.get_solver(param).solve()
"""
    result = run_script_on_two_ranks(script)
    assert result.returncode != 0 and "rank 1 has other parameters than rank 0" in result.stderr


@pytest.mark.parametrize("requested_threads", ["", "3"])
def test_ranks_divide_host_cores_unless_thread_count_is_set(requested_threads):
    script = """
from jitcaffe.kernels.cpu.runtime import machine
all_cores = set().union(*cluster.gather(os.sched_getaffinity(0)))
threads = cluster.gather(machine.get_thread_count())
assert threads == [3, 3] if os.environ["NUMBA_NUM_THREADS"] else sum(threads) <= max(2, len(all_cores)), threads
assert cluster.gather(cluster.local_rank) == [0, 1]
"""
    assert_success(run_script_on_two_ranks(script, NUMBA_NUM_THREADS=requested_threads, OMP_NUM_THREADS=""))


def test_mismatched_mpi_launcher_is_detected():
    write_project(4, "max_iter: 1")
    result = run_process(TRAIN_COMMAND, OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
    assert result.returncode == 1 and "the same MPI library" in result.stderr.splitlines()[-1]


def write_random_solver(settings):
    """Shuffling, augmentation and Dropout, with a test net that only rank 0 runs."""
    net = resume_samples.create_image_layer(batch_size=2) + resume_samples.CLASSIFIER
    write_text(
        "solver.prototxt", create_solver_definition(f"momentum: 0.9 test_iter: 1 test_interval: 4 {settings}", net)
    )


def test_resumed_ranks_equal_uninterrupted_ranks():
    write_random_solver("max_iter: 15 snapshot: 7 random_seed: -1")
    assert_success(run_on_two_ranks(TRAIN_COMMAND))
    write_random_solver('max_iter: 15 random_seed: -1 snapshot_prefix: "resumed"')
    assert_success(run_on_two_ranks([*TRAIN_COMMAND, "-snapshot", "run_iter_7.solverstate"]))
    expected = read_flat_weights("run_iter_15.caffemodel")
    np.testing.assert_array_equal(read_flat_weights("resumed_iter_15.caffemodel"), expected)


def test_unseeded_ranks_share_a_new_order_for_each_solver():
    write_random_solver("random_seed: -1")
    script = """
from resume_samples import RECORD_COUNT, read_labels
orders = [sum(cluster.gather(read_labels(jitcaffe.get_solver("solver.prototxt").net, 6)), []) for _ in range(2)]
assert sorted(orders[0]) == sorted(orders[1]) == list(range(RECORD_COUNT)), orders
assert orders[0] != orders[1]
"""
    assert_success(run_script_on_two_ranks(script))


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_data_error_on_any_rank_snapshots_all_ranks(failing_rank):
    write_random_solver("max_iter: 10 iter_size: 2")
    assert_success(run_on_two_ranks(TRAIN_COMMAND))
    expected = read_flat_weights("run_iter_10.caffemodel")
    script = f"""
solver = jitcaffe.get_solver("solver.prototxt")
layer = solver.net.layers[0]
read_batch = layer.forward
def fail_at_iteration_5(bottom, top):
    read_batch(bottom, top)
    if solver.iter == 5 and cluster.rank == {failing_rank}:
        raise jitcaffe.errors.DataError("corrupt record")
layer.forward = fail_at_iteration_5
solver.solve()
"""
    result = run_script_on_two_ranks(script)
    assert result.returncode != 0 and "corrupt record" in result.stderr
    log = assert_success(run_on_two_ranks([*TRAIN_COMMAND, "-snapshot", "latest"])).stderr
    assert "Resuming from run_iter_5.solverstate" in log
    np.testing.assert_array_equal(read_flat_weights("run_iter_10.caffemodel"), expected)


def test_sigterm_to_one_rank_snapshots_and_fails_the_job():
    write_project(4, "max_iter: 1000000")
    script = """
import signal
from jitcaffe.cli import main
from jitcaffe.solvers import Solver
apply_update = Solver.apply_update
def terminate_at_iteration_3(solver):
    if cluster.rank == 1 and solver.iter == 3:
        signal.raise_signal(signal.SIGTERM)
    apply_update(solver)
Solver.apply_update = terminate_at_iteration_3
sys.exit(main(["train", "-solver", "solver.prototxt"]))
"""
    assert run_script_on_two_ranks(script).returncode == 143
    assert read_solver_state("run_iter_4.solverstate").iteration == 4


@pytest.mark.parametrize(
    "variables, expected_message",
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0"}, "MPI's world size is 1"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "rank 0 of an unknown number"),
        ({"PMIX_RANK": "0"}, "PMI"),  # MPICH itself refuses to start
    ],
)
def test_rank_without_mpi_world_does_not_train(variables, expected_message):
    write_project(4, "max_iter: 1")
    result = run_process(TRAIN_COMMAND, **variables)
    assert result.returncode != 0 and expected_message in result.stderr
    assert not list(Path().glob("run_iter_*"))


def test_insufficient_thread_level_is_rejected():
    write_project(4, "max_iter: 1")
    result = run_on_two_ranks(TRAIN_COMMAND, MPI4PY_RC_THREAD_LEVEL="funneled")
    assert result.returncode != 0 and "thread level is MPI_THREAD_FUNNELED" in result.stderr


def test_ranks_fall_back_to_the_cpu_only_together():
    pytest.importorskip("numba_cuda")
    write_project(4, "max_iter: 1")
    solver_path = Path("solver.prototxt")
    solver_path.write_text(solver_path.read_text().replace("solver_mode: CPU", "solver_mode: GPU"))
    simulated_gpu = ["env", "NUMBA_ENABLE_CUDASIM=1"]
    result = run_process(
        [MPIEXEC, "-n", "1", *simulated_gpu, *TRAIN_COMMAND, ":", "-n", "1", *TRAIN_COMMAND], **NO_GPU_VARIABLES
    )
    assert result.returncode != 0 and "rank 1 would train on the CPU, but rank 0 on a GPU" in result.stderr
    assert not list(Path().glob("run_iter_*"))
    assert "running on the CPU" in assert_success(run_on_two_ranks(TRAIN_COMMAND, **NO_GPU_VARIABLES)).stderr
