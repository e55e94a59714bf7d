"""`copy.deepcopy` of a net or a solver gives a working, independent copy."""

import copy
import gc
import threading
import weakref

import numpy as np
import pytest
import resume_samples
from google.protobuf import text_format
from solver_samples import SOLVER_TYPES, flatten_weights, make_solver
from user_actions import ActionRunner, generate_actions

import jitcaffe
from jitcaffe.proto.caffe_pb2 import NetParameter

INPUT = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [2, 3, 6, 6] } } }'
CONVOLUTION = """
layer { name: "conv" type: "Convolution" bottom: "data" top: "output"
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
"""
ONES = np.ones((2, 3, 6, 6), np.float32)


class ViewHoldingScale(jitcaffe.Layer):
    """Keeps a strided view of its parameter."""

    def setup(self, bottom, top):
        self.blobs.add_blob(4)
        self.blobs[0].data[...] = 2
        self.views = {"gain": self.blobs[0].data[1::2]}

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.views["gain"][1]


def build_net(layers, **options):
    return jitcaffe.Net(text_format.Parse(INPUT + layers, NetParameter()), jitcaffe.TEST, **options)


def build_python_net():
    settings = f'python_param {{ module: "{__name__}" layer: "ViewHoldingScale" }}'
    return build_net(f'layer {{ name: "scale" type: "Python" bottom: "data" top: "output" {settings} }}')


def train(solver, iteration_count):
    jitcaffe.set_random_seed(1)  # Dropout draws from the process's generator
    solver.step(iteration_count)
    return flatten_weights(solver.net)


@pytest.mark.parametrize("seed", range(25))
def test_copy_and_original_each_behave_as_uncopied_nets(seed):
    actions = generate_actions(seed, 12)
    original, reference = ActionRunner(seed, optimise=True), ActionRunner(seed, optimise=True)
    for runner in original, reference:
        for action in actions[:8]:
            runner.run_action(*action)
        runner.held_views.clear()
    duplicate = copy.deepcopy(original)

    for action in actions[8:]:
        expected_results = reference.run_action(*action)
        for runner in duplicate, original:
            for (name, actual), (_, expected) in zip(runner.run_action(*action), expected_results, strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, err_msg=f"{name} after {action}")


def test_copy_has_same_unread_filler_values_and_no_reference_to_original():
    original = build_net(CONVOLUTION)
    duplicate = copy.deepcopy(original)
    expected = original.forward(data=ONES)["output"].copy()
    get_storage = weakref.ref(original.params["conv"][0].data_storage)
    del original
    gc.collect()  # numba's compiler leaves cycles that hold its callers' frames
    assert get_storage() is None
    np.testing.assert_array_equal(duplicate.forward(data=ONES)["output"], expected)


def test_view_of_original_does_not_write_to_copy():
    original = build_net(CONVOLUTION)
    view = original.params["conv"][0].data
    original.forward(data=ONES)
    view[...] = 1
    duplicate = copy.deepcopy(original)
    view[...] = 2
    np.testing.assert_allclose(duplicate.forward()["output"], 27, rtol=1e-5)
    np.testing.assert_allclose(original.forward()["output"], 54, rtol=1e-5)


def test_copy_keeps_selected_kernels():
    original = build_net(CONVOLUTION, kernels="im2col")
    original.forward()
    assert "im2col" in copy.deepcopy(original).explain()


def test_python_layer_view_refers_to_copied_blob():
    original = build_python_net()
    duplicate = copy.deepcopy(original)
    duplicate.params["scale"][0].data[3] = 5
    np.testing.assert_array_equal(duplicate.forward(data=ONES)["output"], 5 * ONES)
    np.testing.assert_array_equal(original.forward(data=ONES)["output"], 2 * ONES)


def test_uncopyable_python_layer_is_named_in_error():
    net = build_python_net()
    net.layers[1].lock = threading.Lock()
    with pytest.raises(jitcaffe.Error, match="layer 'scale'.*cannot be copied.*lock"):
        copy.deepcopy(net)


def test_copied_dnn_net_is_independent():
    definition = INPUT + 'layer { name: "abs" type: "AbsVal" bottom: "data" top: "output" }'
    original = jitcaffe.dnn.readNetFromCaffe(definition.encode())
    original.setInput(ONES)
    original.forward()
    duplicate = copy.deepcopy(original)
    duplicate.setInput(-3 * ONES)
    np.testing.assert_array_equal(duplicate.forward(), 3 * ONES)
    np.testing.assert_array_equal(original.forward(), ONES)


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_copied_solver_continues_with_its_own_history(solver_type):
    original = make_solver("clip_gradients: 1", solver_type=solver_type)
    initial_parameters = train(original, 2)
    duplicate = copy.deepcopy(original)
    actual = train(duplicate, 3)
    assert (original.iter, duplicate.iter) == (2, 5)
    np.testing.assert_array_equal(flatten_weights(original.net), initial_parameters)
    np.testing.assert_array_equal(actual, train(original, 3))


@pytest.mark.parametrize("source", ["database", "image", "window", "hdf5", "memory", "dummy"])
def test_copied_solver_continues_at_same_data_position(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data_layer = getattr(resume_samples, f"create_{source}_layer")()
    original = resume_samples.create_solver(data_layer, "test_iter: 1 test_interval: 2")
    train(original, 3)
    duplicate = copy.deepcopy(original)
    expected = train(original, 7)
    expected_scores = original.run_test()
    del original
    np.testing.assert_array_equal(train(duplicate, 7), expected)
    assert duplicate.run_test() == expected_scores


def test_copied_solver_preserves_snapshot_of_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = make_solver('snapshot_prefix: "run"')
    original.snapshot()
    contents = (tmp_path / "run_iter_0.caffemodel").read_bytes()
    duplicate = copy.deepcopy(original)
    next(iter(duplicate.net.params.values()))[0].data[...] += 1
    duplicate.snapshot()
    assert contents in [path.read_bytes() for path in tmp_path.rglob("*.caffemodel*")]
