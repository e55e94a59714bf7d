"""Training that is killed, or runs out of disk space, loses only the iterations since its last snapshot."""

import random
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from processes import (
    TIMEOUT_SECONDS,
    TRAIN_COMMAND,
    create_environment,
    needs_h5py,
    read_flat_weights,
    run_process,
    run_python,
    write_project,
)

from jitcaffe.formats import read_solver_state
from jitcaffe.solvers import snapshots


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interrupt_training(signal_number, delay):
    """Resume training, and signal it `delay` seconds after its first snapshot. Return its exit status and log."""
    with subprocess.Popen(
        [*TRAIN_COMMAND, "-snapshot", "latest"], env=create_environment(), stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            log = ""
            while "Snapshotting solver state" not in log and (line := job.stderr.readline()):
                log += line
            time.sleep(delay)
            job.send_signal(signal_number)
            log += job.stderr.read()
            return job.wait(TIMEOUT_SECONDS), log
        finally:
            job.kill()


def get_latest_iteration():
    state = snapshots.find_latest_snapshot("run")
    return read_solver_state(state).iteration if state else 0


def test_training_resumes_after_each_of_20_kills():
    # The final weights must equal an uninterrupted run's. Most of the run time is spent writing snapshots.
    write_project(7, "max_iter: 1000000 snapshot: 1", hidden=100)
    generator = random.Random(0)
    last_iteration = 0
    for _ in range(20):
        status, log = interrupt_training(signal.SIGKILL, generator.uniform(0, 0.05))
        assert status == -signal.SIGKILL, log
        assert int(re.search(r"file run_iter_(\d+)", log)[1]) == last_iteration + 1
        for path in Path().glob("run_iter_*"):
            (read_flat_weights if path.suffix == ".caffemodel" else read_solver_state)(path)
        last_iteration = get_latest_iteration()
    assert last_iteration > 0
    write_project(7, f"max_iter: {last_iteration + 3}", hidden=100)
    results = []
    for flags in ["-snapshot", "latest"], []:
        assert run_process(TRAIN_COMMAND + flags).returncode == 0
        results.append(read_flat_weights(f"run_iter_{last_iteration + 3}.caffemodel"))
    np.testing.assert_array_equal(*results)


def test_sigterm_snapshots_and_stops():
    write_project(4, "max_iter: 100000000 snapshot: 1000 snapshot_after_train: false display: 1")
    status, log = interrupt_training(signal.SIGTERM, 0.01)
    assert status == 143 and "Optimization stopped early" in log
    assert get_latest_iteration() == int(re.findall(r"Iteration (\d+), lr", log)[-1]) + 1


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", pytest.param("HDF5", marks=needs_h5py)])
def test_full_disk_keeps_last_snapshot(snapshot_format):
    write_project(4, f"max_iter: 10 snapshot: 2 snapshot_format: {snapshot_format}", hidden=100)
    script = """
import resource, jitcaffe
solver = jitcaffe.get_solver("solver.prototxt")
solver.step(3)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    solver.solve()
except jitcaffe.Error as error:
    print(error)
"""
    assert "cannot write run_iter_4.caffemodel" in run_python(script)
    assert get_latest_iteration() == 2 and not list(Path().glob("*.partial"))
    assert run_process([*TRAIN_COMMAND, "-snapshot", "latest"]).returncode == 0 and get_latest_iteration() == 10
