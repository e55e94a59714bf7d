"""Backups of earlier runs' snapshots, the choice of the latest snapshot, and snapshots after errors."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from solver_samples import flatten_weights, make_solver

from jitcaffe import formats
from jitcaffe.errors import DataError, FileError
from jitcaffe.solvers import snapshots

FORMATS = [("BINARYPROTO", ""), ("HDF5", ".h5")]


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(settings):
    solver = make_solver(settings)
    solver.solve()
    return solver


def list_snapshot_files():
    return list(Path().rglob("run_iter_*"))


def read_contents():
    return {path.read_bytes() for path in list_snapshot_files()}


@pytest.mark.parametrize("snapshot_format, suffix", FORMATS)
def test_each_earlier_run_resumes_from_its_backup(snapshot_format, suffix):
    expected_weights = []
    for seed in range(3):
        previous_contents = read_contents()
        solver = train(f"max_iter: 2 random_seed: {seed} snapshot_format: {snapshot_format}")
        expected_weights.append(flatten_weights(solver.net))
        assert previous_contents < read_contents()
    for directory, expected in zip(["run_backup_1", "run_backup_2", "."], expected_weights, strict=True):
        solver.restore(f"{directory}/run_iter_2.solverstate{suffix}")
        assert_array_equal(flatten_weights(solver.net), expected)


def test_backup_without_its_weights_does_not_load_those_of_a_later_run():
    train("max_iter: 2")
    solver = train("max_iter: 2")
    os.remove("run_backup_1/run_iter_2.caffemodel")
    with pytest.raises(FileError, match="needs the weights run_backup_1/run_iter_2.caffemodel"):
        solver.restore("run_backup_1/run_iter_2.solverstate")


def test_weights_without_a_state_are_backed_up():
    Path("run_iter_2.caffemodel").write_bytes(b"earlier weights")
    train("max_iter: 2")
    assert Path("run_backup_1/run_iter_2.caffemodel").read_bytes() == b"earlier weights"


@pytest.mark.parametrize("snapshot_format, suffix", FORMATS)
def test_run_overwrites_only_its_own_snapshot(snapshot_format, suffix):
    settings = f"max_iter: 2 snapshot_format: {snapshot_format}"
    first = train(settings)
    first.snapshot()
    assert len(list_snapshot_files()) == 2
    train(settings)
    first.snapshot()
    assert len(list_snapshot_files()) == 6
    first.restore(f"run_iter_2.solverstate{suffix}")
    first.snapshot()
    assert len(list_snapshot_files()) == 8


@pytest.mark.parametrize("snapshot_format, suffix", FORMATS)
def test_latest_is_of_the_newest_run_whatever_the_modification_times(snapshot_format, suffix):
    train("max_iter: 6 snapshot: 2")
    train(f"max_iter: 3 snapshot: 1 snapshot_format: {snapshot_format}")
    os.utime(f"run_iter_3.solverstate{suffix}", (1, 1))
    assert snapshots.find_latest_snapshot("run") == f"run_iter_3.solverstate{suffix}"


@pytest.mark.parametrize("modification_times, expected", [((2, 1), 9), ((1, 2), 10), ((1, 1), 10)])
def test_latest_of_caffe_states_goes_by_modification_time_then_iteration(modification_times, expected):
    for iteration, seconds in zip((9, 10), modification_times, strict=True):
        path = f"run_iter_{iteration}.solverstate"
        formats.write_solver_state(path, formats.SolverSnapshot(iteration, "", 0, []))
        os.utime(path, (seconds, seconds))
    assert snapshots.find_latest_snapshot("run") == f"run_iter_{expected}.solverstate"


def raise_at_iteration(solver, net, iteration, error):
    def raise_error(layer_index):
        if solver.iter == iteration:
            raise error

    net.before_forward(raise_error)


@pytest.mark.parametrize("error", [DataError("bad label"), OSError("a Python layer's file is missing")], ids=repr)
@pytest.mark.parametrize("net_index, iteration", [(0, 3), (1, 2), (1, 4)])
def test_error_in_any_net_snapshots_before_it_is_raised(net_index, iteration, error):
    solver = make_solver("max_iter: 4 test_iter: 1 test_interval: 2 snapshot_after_train: false")
    raise_at_iteration(solver, [solver.net, *solver.test_nets][net_index], iteration, error)
    with pytest.raises(type(error)):
        solver.solve()
    stored = dict(formats.read_weights(f"run_iter_{iteration}.caffemodel"))["fit"]
    assert_array_equal(np.concatenate([blob.data.ravel() for blob in stored]), flatten_weights(solver.net))


def test_error_before_any_update_writes_no_snapshot():
    solver = make_solver()
    raise_at_iteration(solver, solver.net, 0, DataError("bad label"))
    with pytest.raises(DataError):
        solver.step(1)
    assert not os.listdir()


def test_failed_snapshot_does_not_hide_data_error(caplog):
    solver = make_solver('snapshot_prefix: "missing/run"')
    raise_at_iteration(solver, solver.net, 1, DataError("bad label"))
    with pytest.raises(DataError, match="bad label"):
        solver.step(2)
    assert "Cannot snapshot at iteration 1" in caplog.text
