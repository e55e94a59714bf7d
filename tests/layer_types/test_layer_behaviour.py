"""Behaviour that a layer case cannot express: state between passes, randomness, and data-dependent shapes."""

import numpy as np
import pytest
from google.protobuf import text_format

import jitcaffe
from jitcaffe.errors import DataError
from jitcaffe.proto.caffe_pb2 import NetParameter

each_phase = pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST], ids=["train", "test"])


def build_net(layers, phase=jitcaffe.TRAIN, **shapes):
    jitcaffe.set_random_seed(0)
    param = NetParameter(force_backward=True)
    for name, shape in shapes.items():
        param.layer.add(name=name, type="Input", top=[name]).input_param.shape.add(dim=shape)
    return jitcaffe.Net(text_format.Merge(layers, param), phase)


def build_recurrent_net(type_name, phase, steps):
    layer = f"""layer {{ name: "r" type: "{type_name}" bottom: ["x", "cont"] top: "y"
        recurrent_param {{ num_output: 5 weight_filler {{ type: "uniform" min: -1 }} }} }}"""
    return build_net(layer, phase, x=(steps, 2, 3), cont=(steps, 2))


@each_phase
@pytest.mark.parametrize("type_name", ["RNN", "LSTM"])
def test_recurrent_state_persists_between_passes(type_name, phase):
    x = np.random.default_rng(0).normal(size=(6, 2, 3))
    cont = np.ones((6, 2))
    expected = build_recurrent_net(type_name, phase, 6).forward(x=x, cont=cont)["y"]
    net = build_recurrent_net(type_name, phase, 2)
    parts = []
    for steps in slice(0, 2), slice(2, 3), slice(3, 3), slice(3, 6):
        net.blobs["x"].reshape(x[steps].shape)
        net.blobs["cont"].reshape(cont[steps].shape)
        parts.append(net.forward(x=x[steps], cont=cont[steps])["y"].copy())
        net.backward()  # must not change the recurrent state
    np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-5)


def build_stochastic_net(shape, window):
    layer = (
        f"""layer {{ name: "p" type: "Pooling" bottom: "x" top: "y" pooling_param {{ pool: STOCHASTIC {window} }} }}"""
    )
    return build_net(layer, x=shape)


def test_stochastic_pooling_samples_proportionally():
    net = build_stochastic_net((500, 37, 2, 2), "kernel_size: 2")
    net.blobs["x"].data[...] = [[0, 1], [5, 2]]
    first = net.forward()["y"].copy()
    frequencies = [(first == value).mean() for value in (0, 1, 5, 2)]
    np.testing.assert_allclose(frequencies, [0, 1 / 8, 5 / 8, 2 / 8], atol=0.02)
    assert frequencies[0] == 0
    assert (net.forward()["y"] != first).any()


def test_stochastic_pooling_routes_gradient_to_sampled_input():
    net = build_stochastic_net((2, 19, 8, 7), "kernel_size: 3 stride: 2")
    random = np.random.default_rng(0)
    x = 1 + random.permutation(net.blobs["x"].count).reshape(2, 19, 8, 7)
    y = net.forward(x=x)["y"].astype(int)
    dy = random.normal(size=y.shape)
    by_value = np.bincount(y.ravel(), dy.ravel(), x.size + 1)
    np.testing.assert_allclose(net.backward(y=dy)["x"], by_value[x], atol=1e-5)


@each_phase
def test_layers_after_filter_follow_its_batch_size(phase):
    layers = """layer { name: "f" type: "Filter" bottom: ["x", "keep"] top: "kept" }
        layer { name: "r" type: "Reduction" bottom: "kept" top: "y" reduction_param { axis: 1 } }"""
    net = build_net(layers, phase, x=(3, 2), keep=(3,))
    x = np.array([[1, 2], [3, 4], [5, 6]])
    assert net.blobs["y"].shape == (3,)
    for keep, sums in ([1, 0, 1], [3, 11]), ([0, 1, 1], [7, 11]), ([0, 0, 0], []), ([1, 1, 1], [3, 7, 11]):
        assert net.forward(x=x, keep=np.array(keep))["y"].tolist() == sums
        assert net.backward(y=np.ones(len(sums)))["x"][:, 0].tolist() == keep


@each_phase
def test_parameter_layer_outputs_current_values_and_receives_gradient(phase):
    layers = """layer { name: "p" type: "Parameter" top: "p" parameter_param { shape { dim: 3 } } }
        layer { name: "r" type: "Reduction" bottom: "p" top: "y" loss_weight: 1
                reduction_param { operation: SUMSQ } }"""
    net = build_net(layers, phase)
    assert net.forward()["y"] == 0
    net.params["p"][0].data[...] = [1, 2, 3]
    assert net.forward()["y"] == 14
    net.backward()
    assert net.params["p"][0].diff.tolist() == [2, 4, 6]


def test_indices_are_revalidated_before_backward():
    layer = 'layer { name: "e" type: "Embed" bottom: "x" top: "y" embed_param { input_dim: 4 num_output: 2 } }'
    net = build_net(layer, x=(2,))
    net.forward()
    net.blobs["x"].data[1] = 1e9
    with pytest.raises(DataError, match=r"layer 'e'.*index 1e\+09 at position 1"):
        net.backward()
