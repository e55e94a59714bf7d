"""The children of an unseeded process draw different random numbers, and those of a seeded one the same."""

import multiprocessing
import os

import pytest
import resume_samples as samples

import jitcaffe
from jitcaffe import random_state

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

RANDOM_SOURCES = {
    "augmentation": (samples.create_database_layer, "data"),
    "shuffle": (samples.create_image_layer, "label"),
    "hdf5_shuffle": (samples.create_hdf5_layer, "label"),
    "windows": (samples.create_window_layer, "label"),
    "filler": (samples.create_dummy_layer, "data"),
    "dropout": (samples.create_memory_layer, "dropped"),
}


@pytest.fixture(autouse=True)
def start_unseeded_in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(random_state, "_is_seeded", False)


def collect_from_children(function):
    context = multiprocessing.get_context("fork")
    results = set()
    for _ in range(3):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=lambda connection: connection.send(function()), args=(sender,))
        child.start()
        sender.close()
        results.add(receiver.recv())
        child.join()
    return results


@pytest.mark.parametrize("random_seed, distinct_count", [(-1, 3), (1, 1)])
@pytest.mark.parametrize("source", RANDOM_SOURCES)
def test_children_differ_unless_seeded(source, random_seed, distinct_count):
    create_layer, blob_name = RANDOM_SOURCES[source]
    net = samples.create_solver(create_layer(), f"random_seed: {random_seed}").net
    net.forward()
    results = collect_from_children(lambda: tuple(net.forward([blob_name])[blob_name].tobytes() for _ in range(4)))
    assert len(results) == distinct_count


def test_children_keep_the_weights_and_record_index_of_the_parent():
    net = samples.create_solver(samples.create_database_layer(), "random_seed: -1").net

    def read_weights_and_labels():
        return net.params["scores"][0].data.tobytes(), tuple(samples.read_labels(net, 2))

    assert collect_from_children(read_weights_and_labels) == {read_weights_and_labels()}


def test_borrowed_seed_does_not_count_as_seeding():
    with random_state.use_temporary_seed(1):
        jitcaffe.set_random_seed(2)
    assert len(collect_from_children(random_state.draw_seed)) == 3
