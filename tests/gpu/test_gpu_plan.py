"""Whole nets and solvers on the GPU: results match the CPU's, with minimal host-device transfers."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layer_harness import assert_close
from plan.test_plan_sizes import ACTIVATIONS
from solver_samples import SOLVER_TYPES, flatten_weights, make_solver
from user_actions import ActionRunner, generate_actions

import jitcaffe
from jitcaffe.devices import get_gpu_count
from jitcaffe.errors import DataError, TrainingError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.device_buffer import DeviceBuffer
from jitcaffe.kernels.runtime.device_context import use_device

FILLERS = 'weight_filler { type: "xavier" }'
CLASSIFIER = f"""
layer {{ name: "feed" type: "Input" top: "x" top: "label"
         input_param {{ shape {{ dim: 2 dim: 3 dim: 5 dim: 5 }} shape {{ dim: 2 }} }} }}
layer {{ name: "conv" type: "Convolution" bottom: "x" top: "conv"
         convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {FILLERS} }} }}
layer {{ name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }}
layer {{ name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param {{ bias_term: true }} }}
layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
layer {{ name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param {{ kernel_size: 3 stride: 2 }} }}
layer {{ name: "drop" type: "Dropout" bottom: "pool" top: "pool" }}
layer {{ name: "score" type: "InnerProduct" bottom: "pool" top: "score"
         inner_product_param {{ num_output: 3 {FILLERS} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "loss" }}
"""


def create_classifier_solver():
    solver = make_solver("weight_decay: 0.01", CLASSIFIER)
    solver.net.blobs["label"].write([2, 0])
    return solver


def test_training_matches_cpu_weights(cuda_device):
    weights = []
    for device in cuda_device, None:
        with use_device(device):
            solver = create_classifier_solver()
            before = flatten_weights(solver.net)
            solver.step(3)
            weights.append(flatten_weights(solver.net) - before)
    assert_close(*weights, 1e-4, "the change of the weights")


def test_seeded_training_is_bitwise_reproducible():
    runs = []
    for _ in range(2):
        solver = create_classifier_solver()
        solver.step(2)
        runs.append(flatten_weights(solver.net))
    np.testing.assert_array_equal(*runs)


def test_steady_step_is_one_graph_that_uploads_only_the_batch(cuda_device, monkeypatch):
    solver = create_classifier_solver()
    uploaded = []
    downloaded = []
    graph_launches = []
    direct_commands = []
    create_graph = cuda_device.create_graph

    def step():
        solver.net.blobs["x"].write(1)
        solver.net.blobs["label"].write([0, 1])
        solver.step(1)

    def spy(owner, name, record):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (record(arguments[-1]), original(*arguments))[1])

    def create_counted_graph(commands, dependencies):
        launch = create_graph(commands, dependencies)
        return lambda: (graph_launches.append(launch), launch())

    monkeypatch.setattr(cuda_device, "create_graph", create_counted_graph)
    for _ in range(4):
        step()
    last_graph = graph_launches[-1]
    graph_launches.clear()
    spy(DeviceBuffer, "refresh", lambda buffer: uploaded.append(buffer.count))
    spy(DeviceBuffer, "download", lambda array: downloaded.append(array.size))
    if not IS_SIMULATED:  # whose graphs start their commands one by one
        spy(cuda_device, "start_commands", direct_commands.extend)
    step()
    assert sorted(uploaded) == [1, 2, 150]  # Dropout's key, the labels and the images
    assert downloaded == []
    assert graph_launches == [last_graph]
    assert len(direct_commands) == (0 if IS_SIMULATED else len(uploaded))


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize(
    ("blob", "values", "error", "message"),
    [("label", [0, 3], DataError, r"layer 'loss'.*label 3"), ("x", np.nan, TrainingError, "the loss is nan")],
)
def test_failed_step_changes_no_parameter_and_no_history(
    tmp_path, monkeypatch, steps_before, blob, values, error, message
):
    def read_state():
        learned = [state_blob.read() for name in ("conv", "scale", "score") for state_blob in solver.net.params[name]]
        return np.concatenate(
            [
                state_blob.ravel()
                for state_blob in learned + [state_blob.read() for state_blob in solver._update.history]
            ]
        )

    monkeypatch.chdir(tmp_path)  # a data error writes a snapshot
    solver = create_classifier_solver()
    solver.step(steps_before)
    state = read_state()
    valid_values = solver.net.blobs[blob].read().copy()
    solver.net.blobs[blob].write(values)
    with pytest.raises(error, match=message):
        solver.step(1)
    assert solver.iter == steps_before
    np.testing.assert_array_equal(read_state(), state)

    solver.net.blobs[blob].write(valid_values)
    solver.net.forward()
    solver.net.clear_param_diffs()
    solver.net.backward()
    solver.apply_update()
    assert np.isfinite(read_state()).all() and (read_state() != state).any()


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_update_rule_matches_cpu(cuda_device, solver_type):
    weights = []
    for device in cuda_device, None:
        with use_device(device):
            solver = make_solver("clip_gradients: 0.5 weight_decay: 0.1 iter_size: 2", solver_type=solver_type)
            weight_view = solver.net.params["fit"][0].data
            solver.step(3)
            weights.append(weight_view)
    assert_close(*weights, 1e-5, "weights")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_fused_activation_matches_cpu(cuda_device, name):
    spec = jitcaffe.NetSpec()
    results = []
    spec.x = jitcaffe.layers.Input(shape={"dim": [1, 4, 3, 2]})
    wide = jitcaffe.layers.Convolution(
        spec.x, num_output=8, kernel_size=1, weight_filler={"type": "gaussian", "std": 3}
    )
    spec.y = ACTIVATIONS[name][0](wide)
    for device in cuda_device, None:
        with use_device(device):
            jitcaffe.set_random_seed(0)
            net = jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, optimise=device is cuda_device)
            results.append(net.forward(x=np.random.default_rng(0).normal(size=(1, 4, 3, 2)))["y"])
    assert_close(*results, 1e-5, "y")


def _train_on_devices(devices):
    solver = make_solver()
    for device in devices:
        with use_device(device):
            solver.step(1)
    return flatten_weights(solver.net)


def test_solver_migrates_between_devices(cuda_device):
    other = type(cuda_device)(get_gpu_count() - 1)  # with one GPU, a second handle on it
    assert_close(
        _train_on_devices([cuda_device, other, None, other, cuda_device, cuda_device]),
        _train_on_devices([None] * 6),
        1e-5,
        "weights",
    )


def test_threads_share_device(cuda_device):
    solvers = [make_solver() for _ in range(3)]

    def train(solver):
        jitcaffe.set_mode_gpu()
        solver.step(3)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(train, solvers))
    for solver in solvers:
        assert_close(flatten_weights(solver.net), _train_on_devices([None] * 3), 1e-5, "weights")


def test_forward_pass_names_an_invalid_label():
    net = create_classifier_solver().net
    net.blobs["label"].write([0, 3])
    with pytest.raises(DataError, match=r"layer 'loss'.*label 3"):
        net.forward()


def test_deleted_net_frees_device_memory_without_garbage_collector():
    create_classifier_solver().step(
        2
    )  # numba leaves cycles that hold its callers' frames, so it must compile nothing below
    gc.disable()
    try:
        solver = create_classifier_solver()
        solver.step(2)
        mirror = weakref.ref(solver.net.params["conv"][0].data_storage.pointer(None).buffer.device_buffers[0])
        del solver
        assert mirror() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(1, 5) if IS_SIMULATED else range(30))
def test_random_actions_match_cpu_across_mode_switches(cuda_device, seed):
    random = np.random.default_rng(seed)
    runner = ActionRunner(seed, optimise=True)
    gpu_probability = random.choice([0.6, 1])
    with use_device(None):
        reference = ActionRunner(seed, optimise=False)
    for action in generate_actions(seed, 8):
        (jitcaffe.set_mode_gpu if random.random() < gpu_probability else jitcaffe.set_mode_cpu)()
        observed = runner.run_action(*action)
        jitcaffe.set_mode_cpu()
        for (name, actual), (_, expected) in zip(observed, reference.run_action(*action), strict=True):
            assert np.abs(actual - expected).max() <= 1e-9 * max(1, np.abs(expected).max()), f"{name} after {action}"
