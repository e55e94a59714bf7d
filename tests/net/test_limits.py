"""A net's validation errors, warnings and size limits, and its scaling with the layer count."""

import sys

import numpy as np
import pytest
from google.protobuf import text_format
from solver_samples import create_solver_definition, flatten_weights, format_regression_net

import jitcaffe
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.net.limits import MAX_LAYERS
from jitcaffe.proto.caffe_pb2 import NetParameter

FILLERS = 'num_output: 4 weight_filler { type: "xavier" }'
CONVOLUTION = f'type: "Convolution" convolution_param {{ {FILLERS} kernel_size: 3 }}'
INNER_PRODUCT = f'type: "InnerProduct" inner_product_param {{ {FILLERS} }}'


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_chain_definition(layers, shape=(2, 4, 6, 6), net_fields=""):
    """Chain `layers`, a dict of name to prototxt, after the input `x`. A layer's top defaults to its name."""
    param = text_format.Parse(net_fields, NetParameter())
    param.layer.add(name="in", type="Input", top=["x"]).input_param.shape.add(dim=shape)
    for name, text in layers.items():
        layer = text_format.Merge(text, param.layer.add(name=name, bottom=param.layer[-1].top))
        layer.top[:] = layer.top[:] or [name]
    return param


def build_net(layers, shape=(2, 4, 6, 6), net_fields=""):
    net = jitcaffe.Net(create_chain_definition(layers, shape, net_fields), jitcaffe.TEST)
    net.blobs["x"].write(np.random.default_rng(0).normal(size=shape))
    return net


def list_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_weights_matching_no_layer_raise_with_both_name_lists():
    build_net({"old": CONVOLUTION, "relu": 'type: "ReLU"'}).save("weights")
    with pytest.raises(DefinitionError, match="weights .*match no layer.*are 'old', and the net's are 'new'"):
        build_net({"new": CONVOLUTION, "relu": 'type: "ReLU"'}).copy_from("weights")


def test_layers_missing_from_all_weight_files_are_reported(caplog):
    build_net({"a": CONVOLUTION}).save("first")
    build_net({"b": CONVOLUTION}).save("second")
    build_net({"a": CONVOLUTION, "b": CONVOLUTION}).copy_from("first", "second")
    assert not list_warnings(caplog)
    build_net({"a": CONVOLUTION, "b": CONVOLUTION, "head": INNER_PRODUCT}).copy_from("first", "second")
    assert list_warnings(caplog) == ["These layers are not in first, second, and stay as initialised: 'head'"]


def test_solver_weights_may_match_only_one_net():
    trained = jitcaffe.get_solver(create_solver_definition("random_seed: 5")).net
    trained.save("weights")
    other = format_regression_net().replace('"fit"', '"other"')
    solver = jitcaffe.get_solver(
        create_solver_definition(f'weights: "weights" test_iter: 1 test_interval: 1 test_net_param {{ {other} }}')
    )
    np.testing.assert_array_equal(flatten_weights(solver.net), flatten_weights(trained))


@pytest.mark.parametrize(
    ("layer", "net_fields", "reason"),
    [
        (INNER_PRODUCT, "", "the net has no loss"),
        (
            INNER_PRODUCT + " loss_weight: 1 param { lr_mult: 0 } param { lr_mult: 0 }",
            "",
            "no loss depends on a parameter",
        ),
        (INNER_PRODUCT + " loss_weight: 1", "", None),
        (INNER_PRODUCT, "force_backward: true", None),
    ],
)
def test_backward_without_gradients_warns_once(caplog, layer, net_fields, reason):
    net = build_net({"fc": layer}, net_fields=net_fields)
    net.forward()
    net.backward()
    net.backward()
    assert [reason in line and "force_backward" in line for line in list_warnings(caplog)] == [True] * bool(reason)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    "layer", [CONVOLUTION, INNER_PRODUCT, 'type: "BatchNorm"', 'type: "Scale" scale_param { bias_term: true }']
)
def test_parameter_may_change_its_shape_but_not_its_size(layer, index):
    net = build_net({"subject": layer})
    expected = net.forward()["subject"].copy()
    blob = net.params["subject"][index]
    count = blob.count
    blob.reshape(count - 1)
    for attempt in net.forward, net.reshape:
        with pytest.raises(ShapeError, match=f"layer 'subject'.*parameter {index} is now"):
            attempt()
    blob.reshape(1, count)
    np.testing.assert_array_equal(net.forward()["subject"], expected)
    assert blob.shape == (1, count)


@pytest.mark.parametrize(
    "layer", [CONVOLUTION, INNER_PRODUCT, 'type: "Pooling" pooling_param { global_pooling: true }', 'type: "ArgMax"']
)
def test_shape_changing_layer_rejects_in_place(layer):
    with pytest.raises(ShapeError, match="layer 'subject'.*in place"):
        build_net({"subject": layer + ' top: "x"'})


def test_rejected_reshape_raises_on_every_pass():
    net = build_net({"pool": 'type: "Pooling" top: "x" pooling_param { global_pooling: true }'}, (2, 4, 1, 1))
    net.blobs["x"].reshape(2, 4, 5, 5)
    for _ in range(2):
        with pytest.raises(ShapeError, match="in place"):
            net.forward()


def test_blob_shrunk_between_partial_passes_is_read_as_nchw():
    net = build_net({"conv": CONVOLUTION, "pool": 'type: "Pooling" pooling_param { kernel_size: 2 }'})
    net.forward(["conv"])
    net.blobs["conv"].reshape(1, 3, 2, 2)
    expected = net.blobs["conv"].read().max((2, 3), keepdims=True)
    np.testing.assert_array_equal(net.forward(start="pool")["pool"], expected)


@pytest.mark.parametrize(
    ("layer_type", "settings"),
    [
        ("Convolution", "kernel_size: 1 pad: 4000000000 stride: 4000000000"),
        ("Convolution", "kernel_size: 1 pad: 60000 stride: 60000"),
        ("Im2col", "kernel_size: 2 pad: 60000 dilation: 60000 stride: 60000"),
        ("Deconvolution", "kernel_size: 1 stride: 1000"),
        ("Pooling", "kernel_h: 60000 kernel_w: 1 pad_h: 59999 pad_w: 0"),
        ("Convolution", "kernel_size: 60000 pad: 30000"),
    ],
)
def test_oversized_window_is_rejected_at_construction(layer_type, settings):
    param = (
        f"pooling_param {{ {settings} }}"
        if layer_type == "Pooling"
        else f"convolution_param {{ num_output: 1 {settings} }}"
    )
    with pytest.raises(DefinitionError, match=r"layer 'subject'.*(limit|at most)"):
        build_net({"subject": f'type: "{layer_type}" {param}'})


def test_excessive_layer_count_is_rejected_before_construction():
    param = NetParameter(layer=[{"type": "Unknown"}] * (MAX_LAYERS + 1))
    with pytest.raises(DefinitionError, match="100,001 layers"):
        jitcaffe.Net(param, jitcaffe.TEST)


def test_long_chain_of_constants_needs_no_deep_recursion():
    scale = 'type: "Scale" scale_param { filler { value: 1.001 } }'
    net = build_net({f"s{index}": scale for index in range(1000)})
    np.testing.assert_allclose(net.forward()["s999"], net.blobs["x"].data * 1.001**1000, rtol=1e-3)


def count_python_calls(count):
    layer_texts = [CONVOLUTION.replace("size: 3", "size: 1"), 'type: "Scale"', 'type: "ReLU"', 'type: "Split"']
    param = create_chain_definition(
        {f"l{i}": layer_texts[i % 4] for i in range(count)}, net_fields="force_backward: true"
    )
    calls = [0]
    sys.setprofile(lambda *event: calls.append(calls.pop() + 1))
    try:
        net = jitcaffe.Net(param, jitcaffe.TRAIN)
        net.forward()
        net.backward()
    finally:
        sys.setprofile(None)
    return calls[0]


def test_call_count_is_linear_in_layer_count():
    count_python_calls(8)  # loads the kernels
    assert count_python_calls(1000) < 10.5 * count_python_calls(100)
