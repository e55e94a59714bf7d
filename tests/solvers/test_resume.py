"""A resumed run equals an uninterrupted one."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import resume_samples as samples
from data_samples import write_datums
from numpy.testing import assert_array_equal
from resume_samples import IMAGES, RECORD_COUNT, create_solver, read_labels
from solver_samples import create_solver_definition, flatten_weights

import jitcaffe
from jitcaffe import formats, random_state, ranks
from jitcaffe.data.database import create_database
from jitcaffe.data.position import DataPosition
from jitcaffe.errors import FileError
from jitcaffe.io import array_to_datum
from jitcaffe.proto.caffe_pb2 import ResumeState

SEQUENTIAL_LAYERS = {
    "lmdb": samples.create_database_layer,
    "leveldb": partial(samples.create_database_layer, "LEVELDB"),
    "prefetched_lmdb": partial(samples.create_database_layer, extension=".png"),
    "images": samples.create_image_layer,
    "hdf5": samples.create_hdf5_layer,
}
DATA_LAYERS = SEQUENTIAL_LAYERS | {
    "windows": samples.create_window_layer,
    "memory": samples.create_memory_layer,
    "dummy": samples.create_dummy_layer,
}
TEST_SCHEDULE = "test_iter: 2 test_interval: 3 max_iter: 16"


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def set_rank(monkeypatch):
    def set_rank_and_count(rank, rank_count):
        monkeypatch.setattr(ranks, "_rank", rank)
        monkeypatch.setattr(ranks, "_count", rank_count)

    return set_rank_and_count


def finish_training(solver, state_path=None):
    """The final weights, and the next batch of the test net."""
    solver.solve(state_path)
    return np.concatenate([flatten_weights(solver.net), solver.test_nets[0].forward(["data"])["data"].ravel()])


@pytest.mark.parametrize("snapshot_format, suffix", [("BINARYPROTO", ""), ("HDF5", ".h5")])
@pytest.mark.parametrize("source", DATA_LAYERS)
def test_resumed_run_equals_uninterrupted_run(source, snapshot_format, suffix):
    layer = DATA_LAYERS[source]()
    settings = f"{TEST_SCHEDULE} iter_size: 2 snapshot_format: {snapshot_format}"
    expected = finish_training(create_solver(layer, f"{settings} snapshot: 1"))
    for iteration in 1, 6, 11:
        resumed = create_solver(layer, f'{settings} random_seed: 99 snapshot_prefix: "resumed"')
        resumed.step(iteration % 2)  # starts the prefetch thread
        assert_array_equal(finish_training(resumed, f"run_iter_{iteration}.solverstate{suffix}"), expected)


@pytest.mark.parametrize("request_name", ["request_stop", "request_snapshot", "snapshot"])
def test_snapshot_during_test_resumes_before_that_test(request_name):
    layer = samples.create_dummy_layer()  # the test net draws from the generator that Dropout uses
    expected = finish_training(create_solver(layer, TEST_SCHEDULE))
    solver = create_solver(layer, TEST_SCHEDULE)
    solver.test_nets[0].after_forward(lambda index: solver.iter == 6 and getattr(solver, request_name)())
    solver.solve()
    assert_array_equal(finish_training(create_solver(layer, TEST_SCHEDULE), "run_iter_6.solverstate"), expected)


@pytest.mark.parametrize("layer_type", ["LSTM", "RNN"])
def test_restore_continues_recurrent_state(layer_type):
    net = f"""
    layer {{ type: "DummyData" top: "x" top: "cont" dummy_data_param {{ shape {{ dim: [3, 2, 4] }}
             shape {{ dim: [3, 2] }} data_filler {{ type: "gaussian" }} data_filler {{ value: 1 }} }} }}
    layer {{ name: "cell" type: "{layer_type}" bottom: "x" bottom: "cont" top: "y"
             recurrent_param {{ num_output: 4 weight_filler {{ type: "gaussian" }} }} }}
    layer {{ type: "EuclideanLoss" bottom: "y" bottom: "x" top: "loss" }}
    """
    uninterrupted = jitcaffe.get_solver(create_solver_definition("snapshot: 2", net))
    uninterrupted.step(3)
    resumed = jitcaffe.get_solver(create_solver_definition("", net))
    resumed.restore("run_iter_2.solverstate")
    resumed.step(1)
    assert_array_equal(flatten_weights(resumed.net), flatten_weights(uninterrupted.net))


def test_memory_data_resumes_on_arrays_that_are_set_after_restore():
    layer = samples.create_memory_layer()
    create_solver(layer, "snapshot: 3").step(3)
    solver = jitcaffe.get_solver(create_solver_definition("", layer + samples.CLASSIFIER))
    solver.restore("run_iter_3.solverstate")
    for expected in [6, 7], [0, 1]:
        solver.net.set_input_arrays(IMAGES, np.arange(RECORD_COUNT))
        assert read_labels(solver.net) == expected


@pytest.mark.parametrize("source", SEQUENTIAL_LAYERS)
def test_seek_does_not_replay_earlier_epochs(source):
    net = create_solver(SEQUENTIAL_LAYERS[source](batch_size=4)).net
    net.layers[0].seek(DataPosition(seed=1, record_index=RECORD_COUNT * 10**15, key=b"no such key"))
    assert sorted(read_labels(net, 6)) == list(range(RECORD_COUNT))


@pytest.mark.parametrize("backend", ["LMDB", "LEVELDB"])
def test_database_seek_uses_key_instead_of_scan(backend):
    net = create_solver(samples.create_database_layer(backend)).net
    net.forward()
    position = net.layers[0].get_position()
    expected = read_labels(net)
    net.layers[0].seek(position._replace(record_index=position.record_index + 1))
    assert read_labels(net) == expected


@pytest.mark.parametrize("random_seed", [-1, 5])
@pytest.mark.parametrize("source", SEQUENTIAL_LAYERS)
def test_ranks_read_each_record_once_per_epoch(source, random_seed, set_rank):
    layer = SEQUENTIAL_LAYERS[source](batch_size=2)
    labels = []
    for rank in range(3):
        set_rank(rank, 3)
        labels.append(read_labels(create_solver(layer, f"random_seed: {random_seed}").net, 12))
    for epoch_labels in np.split(np.array(labels), 3, axis=1):
        assert sorted(epoch_labels.ravel()) == list(range(RECORD_COUNT))


def test_shuffle_of_ranks_depends_on_seed_and_layer(set_rank):
    set_rank(1, 2)
    layer = samples.create_image_layer()
    cases = (layer, 1), (layer, 1), (layer, 2), (layer.replace('"source"', '"other"'), 1)
    orders = [read_labels(create_solver(text, f"random_seed: {seed}").net, 2) for text, seed in cases]
    assert orders[0] == orders[1]
    assert orders[0] not in orders[2:]


@pytest.mark.parametrize("source", SEQUENTIAL_LAYERS)
def test_other_rank_count_continues_order_and_augmentation(source, set_rank):
    solver = create_solver(SEQUENTIAL_LAYERS[source](batch_size=6), "snapshot: 5")
    solver.step(5)
    expected = solver.net.forward(["data"])["data"]
    draws = set()
    for rank in range(3):
        set_rank(rank, 3)
        resumed = create_solver(SEQUENTIAL_LAYERS[source](batch_size=2))
        resumed.restore("run_iter_5.solverstate")
        assert_array_equal(resumed.net.forward(["data"])["data"], expected[rank::3])
        draws.add(random_state.draw_seed())
    assert len(draws) == 3


PARALLEL_LAYERS = """
layer { name: "images" type: "Data" top: "data" top: "image_label"
        data_param { source: "images" backend: LMDB batch_size: 5 } transform_param { scale: 0.004 } }
layer { name: "labels" type: "Data" top: "unused" top: "label"
        data_param { source: "labels" backend: LMDB batch_size: 5 } }
"""


def write_parallel_databases():
    for path in "images", "labels":
        write_datums(path, IMAGES)
    create_solver(PARALLEL_LAYERS, "snapshot: 7").step(7)


def test_parallel_databases_stay_aligned_after_one_gets_new_keys():
    write_parallel_databases()
    shutil.move("labels", "old_labels")
    with create_database("labels", "lmdb") as put:
        for index, image in enumerate(IMAGES):
            put(b"new %02d" % index, array_to_datum(image, index).SerializeToString())
    resumed = create_solver(PARALLEL_LAYERS)
    resumed.restore("run_iter_7.solverstate")
    assert read_labels(resumed.net) == resumed.net.blobs["image_label"].data.tolist() == [11, 12, 13, 14, 15]


def test_parallel_databases_stay_aligned_after_one_layer_is_renamed(caplog):
    write_parallel_databases()
    resumed = create_solver(PARALLEL_LAYERS.replace('name: "labels"', 'name: "renamed"'))
    resumed.restore("run_iter_7.solverstate")
    assert read_labels(resumed.net) == resumed.net.blobs["image_label"].data.tolist() == [0, 1, 2, 3, 4]
    assert "no position for layer Data 'renamed'" in caplog.text


def replace_resume_state(path, resume_state):
    state = formats.read_solver_state(path)
    state.resume_state = resume_state
    formats.write_solver_state(path, state)


def test_state_without_resume_state_restarts_data():
    layer = samples.create_memory_layer()
    create_solver(layer, "snapshot: 3").step(3)
    replace_resume_state("run_iter_3.solverstate", b"")
    resumed = create_solver(layer)
    resumed.restore("run_iter_3.solverstate")
    assert resumed.iter == 3
    assert read_labels(resumed.net) == [0, 1]


@pytest.mark.parametrize("resume_state", [b"\xff", ResumeState(rank_state=[{"rank": 0}]).SerializeToString()])
def test_corrupt_resume_state_raises_and_changes_nothing(resume_state):
    layer = samples.create_dummy_layer()
    create_solver(layer, "snapshot: 1").step(1)
    replace_resume_state("run_iter_1.solverstate", resume_state)
    solver = create_solver(layer)
    initial_weights = flatten_weights(solver.net)
    with pytest.raises(FileError, match="run_iter_1.solverstate is damaged"):
        solver.restore("run_iter_1.solverstate")
    assert_array_equal(flatten_weights(solver.net), initial_weights)


@pytest.mark.parametrize("iter_size", [1, 3])
def test_data_error_snapshots_and_repaired_run_equals_uninterrupted_run(iter_size):
    layer = samples.create_image_layer(batch_size=1)
    settings = f"iter_size: {iter_size} max_iter: 30 test_iter: 0 test_interval: 100"
    order = read_labels(create_solver(layer, settings).net, RECORD_COUNT)
    expected = finish_training(create_solver(layer, settings))
    solver = create_solver(layer, settings)
    Path(f"image {order[14]}.png").write_bytes(b"corrupt")
    with pytest.raises(jitcaffe.Error, match=f"image {order[14]}.png"):
        solver.solve()
    assert solver.iter == 14 // iter_size

    samples.create_image_layer()
    assert_array_equal(finish_training(solver, f"run_iter_{solver.iter}.solverstate"), expected)
