"""Gradients are exact when an in-place layer overwrites data that other blobs share."""

import copy

import numpy as np
import pytest
from google.protobuf import text_format
from net.test_in_place import LAYERS, PythonExp

import jitcaffe
from jitcaffe.errors import DefinitionError
from jitcaffe.net import get_executor
from jitcaffe.proto.caffe_pb2 import NetParameter, SolverParameter

INPUT_SHAPE = 2, 4, 2, 2
LAYER_TYPES = LAYERS | {
    "Split": ("Split", ""),
    "Silence": ("Silence", ""),
    "Concat": ("Concat", ""),
    "Slice": ("Slice", ""),
    "Product": ("Eltwise", "eltwise_param { operation: PROD }"),
    "Loss": ("Reduction", "loss_weight: 0.5 reduction_param { operation: SUMSQ }"),
    "Parameter": ("Parameter", 'param { name: "shared" } parameter_param { shape { dim: 4 } }'),
    "shared_Bias": ("Bias", 'param { name: "shared" }'),
    "python_Product": ("Python", f'python_param {{ module: "{__name__}" layer: "PythonProduct" }}'),
    "python_Truncate": ("Python", f'python_param {{ module: "{__name__}" layer: "PythonTruncate" }}'),
}
OPTIONS = {"weighted": "loss_weight: 0.75", "stopped": "propagate_down: false"}

# Each layer is "type bottoms > tops options". The input is "data".
NETS = {
    "explicit_split": "Split data > a b; TanH b > b; Loss a > l1; Loss b > l2",
    "automatic_split": "Scale data > x; Flatten x > f; Sigmoid f > f; Loss x > l1; Loss f > l2",
    "alias_chain": "Scale data > x; Reshape x > r; Concat r > c; Flatten x > f; Slice f > s; TanH s > s; "
    "Loss c > l1; Loss s > l2",
    "alias_created_after_overwrite": "Split data > a b; TanH b > b; Reshape a > r; Flatten r > f; Loss f > l",
    "readers_before_and_after": "Split data > a b c; Loss a > l1; Scale b > b; Loss c > l2; Loss b > l3",
    "several_overwrites": "Split data > a b c d; TanH a > a; Loss d > l1; Scale b > b; Sigmoid a > a; Loss c > l2",
    "fused_block": "Convolution data > x; BatchNorm x > x; Split x > a b; Scale b > b; ReLU b > b; "
    "Convolution a > c; Flatten b > f; Loss c > l1; Loss f > l2",
    "only_overwriter_has_parameters": "Split data > a b; Scale b > b; Loss a > l",
    "unused_top": "Scale data > x; Flatten x > f; TanH f > f; Loss x > l",
    "silenced_top": "Scale data > x; Flatten x > f; TanH f > f; Silence f >; Loss x > l",
    "weight_before_overwrite": "Scale data > x weighted; Flatten x > f; TanH f > f; Loss f > l",
    "weight_after_overwrite": "Scale data > x; Flatten x > f; TanH f > f; Reshape x > r weighted",
    "weight_on_overwriter": "Scale data > x; Split x > a b; TanH b > b weighted; Loss a > l",
    "weight_on_in_place_layer": "Scale data > x; TanH x > x weighted",
    "python_overwriter": "Scale data > x; Split x > a b; python_Square b > b; Loss a > l1; Loss b > l2",
    "python_reader": "Scale data > x; Split x > a b; TanH b > b; python_Exp a > e; Loss e > l",
    "python_aliased_bottoms": "Scale data > x; Split x > a b c; python_Product a b > a; Loss c > l",
    "aliased_bottoms": "Scale data > x; Split x > a b c; Product a b > a; Loss c > l",
    "dropout_after_other_reader": "Scale data > x; ReLU x > x; Split x > a b; Exp a > e; Dropout b > b; "
    "Loss e > l1; Loss b > l2",
    "dropout_after_rectifier_branch": "Scale data > x; Split x > a b; ReLU a > r; Dropout b > b; Loss r > l",
}


class PythonProduct(PythonExp):
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * bottom[1].data

    def backward(self, top, propagate_down, bottom):
        bottom[1].diff[...] = top[0].diff * bottom[0].data
        bottom[0].diff[...] = top[0].diff * bottom[1].data


class PythonTruncate(PythonExp):
    def reshape(self, bottom, top):
        top[0].reshape(1)


def build_definition(description, force_backward):
    definition = NetParameter(force_backward=force_backward)
    definition.layer.add(name="data", type="Input", top=["data"]).input_param.shape.add(dim=INPUT_SHAPE)
    for index, line in enumerate(description.split(";")):
        (type_name, *bottoms), words = (part.split() for part in line.split(">"))
        layer_type, settings = LAYER_TYPES[type_name]
        tops = [word for word in words if word not in OPTIONS]
        layer = definition.layer.add(name=f"layer{index}", type=layer_type, bottom=bottoms, top=tops)
        text_format.Merge(" ".join([settings, *(OPTIONS.get(word, "") for word in words)]), layer)
    return definition


def build_net(description, force_backward=True, phase=jitcaffe.TRAIN, optimise=True):
    net = jitcaffe.Net(build_definition(description, force_backward), phase, dtype=np.float64, optimise=optimise)
    fill_parameters(net)
    return net


def fill_parameters(net):
    random = np.random.default_rng(0)
    for blob in get_parameters(net):
        blob.write(random.uniform(0.5, 1.5, blob.shape))


def get_parameters(net):
    return [blob for blobs in net.params.values() for blob in blobs]


def create_input(seed=1):
    return np.random.default_rng(seed).normal(size=INPUT_SHAPE)


def compute_loss(net, data):
    jitcaffe.set_random_seed(0)
    net.blobs["data"].write(data)
    return net._forward(0, len(net.layers) - 1)


def assert_gradients_match_finite_differences(net, checks_input=True, step=1e-6):
    """Compares derivatives along random directions, in the second of two passes."""
    data = create_input()
    for pass_data in create_input(seed=2), data:
        net.clear_param_diffs()
        compute_loss(net, pass_data)
        net.backward()
    random = np.random.default_rng(3)
    input_gradient = net.blobs["data"].read_diff().copy()
    parameter_gradients = [blob.read_diff().copy() for blob in get_parameters(net)]
    for blob, gradient in zip(get_parameters(net), parameter_gradients, strict=True):
        value = blob.read().copy()
        direction = random.normal(size=blob.shape)
        losses = []
        for offset in step, -step:
            blob.write(value + offset * direction)
            losses.append(compute_loss(net, data))
        blob.write(value)
        assert np.vdot(gradient, direction) == pytest.approx((losses[0] - losses[1]) / (2 * step), rel=1e-5, abs=1e-6)
    if checks_input:
        direction = random.normal(size=INPUT_SHAPE)
        difference = compute_loss(net, data + step * direction) - compute_loss(net, data - step * direction)
        assert np.vdot(input_gradient, direction) == pytest.approx(difference / (2 * step), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("optimise", [True, False])
@pytest.mark.parametrize("force_backward", [True, False])
@pytest.mark.parametrize("name", NETS)
def test_gradient_matches_finite_differences(name, force_backward, optimise):
    net = build_net(NETS[name], force_backward, optimise=optimise)
    assert_gradients_match_finite_differences(net, checks_input=force_backward)


def create_random_description(random):
    """Aliasing layers, in-place layers and readers in random order. Only unread blobs are overwritten."""
    lines, names, unread_names = ["Scale data > x"], ["x"], ["x"]
    for index in range(random.integers(5, 14)):
        name = f"blob{index}"
        option = random.choice(["", "weighted"], p=[0.85, 0.15])
        action = random.choice(["alias", "split", "overwrite", "read"], p=[0.25, 0.2, 0.35, 0.2])
        layer_type = random.choice(["TanH", "Sigmoid", "Scale", "Bias", "leaky_ReLU", "Dropout", "python_Exp"])
        if action == "overwrite" and unread_names:
            bottom = random.choice(unread_names)
            lines.append(f"{layer_type} {bottom} > {bottom} {option}")
            if option:
                unread_names.remove(bottom)
            continue
        bottom = random.choice(names)
        tops = [name]
        if action == "split":
            layer_type, tops, option = "Split", [name, f"{name}b"], ""
        elif action == "alias":
            layer_type = random.choice(["Flatten", "Reshape", "Concat", "Slice"])
        lines.append(f"{layer_type} {bottom} > {' '.join(tops)} {option}")
        names += tops
        unread_names = [unread_name for unread_name in unread_names if unread_name != bottom] + ([] if option else tops)
    lines += [f"Loss {name} > loss_{name}" for name in names if name == names[-1] or random.random() < 0.4]
    return ";".join(lines)


@pytest.mark.parametrize("seed", range(100))
def test_random_net_gradient_matches_finite_differences(seed):
    random = np.random.default_rng(seed)
    force_backward, optimise = random.random(2) < 0.6
    phase = jitcaffe.TRAIN if random.random() < 0.7 else jitcaffe.TEST
    net = build_net(create_random_description(random), bool(force_backward), phase, bool(optimise))
    assert_gradients_match_finite_differences(net, checks_input=force_backward)


def test_later_reader_sees_overwritten_values_and_earlier_loss_weight_does_not():
    data = create_input()
    net = build_net("linear_Power data > x weighted; Flatten x > f; TanH f > f; Loss x > l")
    x = 1 - 3 * data
    assert compute_loss(net, data) == pytest.approx(0.75 * x.sum() + 0.5 * np.sum(np.tanh(x) ** 2))


@pytest.mark.parametrize("end", [None, "layer0", "layer1"])
def test_output_diffs_pass_through_overwriter(end):
    net = build_net("Split data > a b; TanH b > b")
    data = create_input()
    net.forward(data=data)
    for a_diff, b_diff in (1, 2), (3, 0), (0, 5):
        gradients = net.backward(end=end, a=np.full(INPUT_SHAPE, a_diff), b=np.full(INPUT_SHAPE, b_diff))
        actual = gradients["b" if end == "layer1" else "data"]
        np.testing.assert_allclose(actual, (a_diff + b_diff) * (1 - np.tanh(data) ** 2))


@pytest.mark.parametrize("name", ["unused_top", "weight_after_overwrite", "weight_on_overwriter", "several_overwrites"])
def test_repeated_partial_and_copied_backward_passes_agree(name):
    net = build_net(NETS[name])
    compute_loss(net, create_input())
    expected = net.backward()["data"].copy()
    np.testing.assert_allclose(net.backward()["data"], expected)
    np.testing.assert_allclose(copy.deepcopy(net).backward()["data"], expected)
    for layer_name in list(net.layer_dict)[1:]:
        net.backward(end=layer_name)
    for layer_name in reversed(net.layer_dict):
        net.backward(start=layer_name, end=layer_name)
    np.testing.assert_allclose(net.blobs["data"].diff, expected)


@pytest.mark.parametrize("name", ["fused_block", "unused_top", "weight_before_overwrite", "weight_on_overwriter"])
def test_solver_steps_match_manual_gradient_descent(name, tmp_path):
    settings = SolverParameter(base_lr=0.001, lr_policy="fixed", net_param=build_definition(NETS[name], False))
    solver_path = tmp_path / "solver.prototxt"
    solver_path.write_text(str(settings))
    solver = jitcaffe.SGDSolver(str(solver_path))
    net = build_net(NETS[name], force_backward=False)
    fill_parameters(solver.net)
    learned_names = [layer_name for layer_name in net.params if net.layer_dict[layer_name].type != "BatchNorm"]
    for seed in range(3):
        solver.net.blobs["data"].write(create_input(seed))
        solver.step(1)
        net.clear_param_diffs()
        compute_loss(net, create_input(seed))
        net.backward()
        for layer_name in learned_names:
            for actual, expected in zip(solver.net.params[layer_name], net.params[layer_name], strict=True):
                expected.write(expected.read() - 0.001 * expected.read_diff())
                np.testing.assert_allclose(actual.read(), expected.read(), atol=1e-5)


@pytest.mark.parametrize("name", ["unused_top", "weight_before_overwrite", "weight_after_overwrite"])
def test_gradient_matches_finite_differences_after_reshape(name):
    net = build_net(NETS[name])
    for batch_size in 5, 1:
        net.blobs["data"].reshape(batch_size, *INPUT_SHAPE[1:])
        compute_loss(net, 1)
        net.backward()
    net.blobs["data"].reshape(INPUT_SHAPE)
    assert_gradients_match_finite_differences(net)


def test_propagate_down_of_overwriter_stops_gradient_of_alias():
    net = build_net("Scale data > x; Split x > a b; Scale b > b stopped; Loss a > l", force_backward=False)
    compute_loss(net, create_input())
    net.backward()
    assert net.params["layer2"][0].diff.all()
    assert not net.params["layer0"][0].diff.any()


@pytest.mark.parametrize(
    "description",
    [
        "Convolution data > x; ReLU x > x; Dropout x > x; Split x > a b; Loss a > l1; Loss b > l2",
        "Scale data > x; Split x > a b; Loss a > l1; ReLU b > b; Loss b > l2",
        "Scale data > x; Flatten x > f; TanH f > f; Loss f > l",
    ],
)
def test_net_without_later_alias_reader_is_one_segment(description):
    net = build_net(description)
    assert len(get_executor(net).get_segments(0, len(net.layers) - 1)) == 1
    assert not get_executor(net)._corrections.is_active


@pytest.mark.parametrize(
    ("description", "other_layer_name"),
    [
        ("Parameter > p; TanH p > p; shared_Bias data > x; Loss x > l1; Loss p > l2", "layer2"),
        ("Split data > a b; python_Exp a b > a b; Loss a > l", "layer0"),
        ("Split data > a b; python_Truncate b > b; Loss a > l", "layer0"),
    ],
)
def test_undefined_gradient_raises_error_naming_both_layers(description, other_layer_name):
    with pytest.raises(DefinitionError, match=f"layer 'layer1'.*layer '{other_layer_name}'"):
        build_net(description)


def test_undefined_gradient_is_accepted_without_backward_pass():
    net = build_net("Split data > a b; python_Exp a b > a b", force_backward=False)
    data = create_input()
    np.testing.assert_allclose(net.forward(data=data)["b"], np.exp(data / 4))
