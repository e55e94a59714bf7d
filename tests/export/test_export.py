"""ONNX export of whole nets: names, the batch axis, errors, verification and the command."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from dnn.test_dnn import SSD
from google.protobuf import text_format

import jitcaffe
from jitcaffe import ops
from jitcaffe.cli import main
from jitcaffe.errors import DataError, DefinitionError, ResourceError, ShapeError
from jitcaffe.export import rules, to_onnx, verification
from jitcaffe.proto.caffe_pb2 import NetParameter

FILLERS = 'weight_filler { type: "gaussian" std: 0.3 }'
SMALL_NET = f"""
input: "data" input_shape {{ dim: 1 dim: 3 dim: 9 dim: 9 }}
layer {{ name: "c" type: "Convolution" bottom: "data" top: "conv"
         convolution_param {{ num_output: 4 kernel_size: 3 {FILLERS} }} }}
layer {{ name: "r" type: "ReLU" bottom: "conv" top: "conv" }}
layer {{ name: "p" type: "Pooling" bottom: "conv" top: "pool" pooling_param {{ pool: AVE global_pooling: true }} }}
layer {{ name: "f" type: "Flatten" bottom: "pool" top: "flat" }}
layer {{ name: "i" type: "InnerProduct" bottom: "flat" top: "score" inner_product_param {{ num_output: 5 {FILLERS} }} }}
layer {{ name: "s" type: "Softmax" bottom: "score" top: "prob" }}
"""


def build_net(text, phase=jitcaffe.TEST):
    jitcaffe.set_random_seed(0)
    return jitcaffe.Net(text_format.Parse(text, NetParameter()), phase)


def build_net_with_input(shape, *layers):
    dims = " ".join(f"dim: {size}" for size in shape)
    return build_net(f'input: "x" input_shape {{ {dims} }}' + "".join(f"layer {{ {layer} }}" for layer in layers))


def get_shapes(value_infos):
    return {
        value_info.name: [d.dim_param or d.dim_value for d in value_info.type.tensor_type.shape.dim]
        for value_info in value_infos
    }


def assert_matches(model, net, **shapes):
    random = np.random.default_rng(1)
    inputs = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    assert verification.compare_outputs(model, net, net.outputs, inputs) < 1e-5


def test_graph_has_standard_ops_and_blob_names():
    net = build_net(SMALL_NET)
    model = to_onnx(net)
    onnx.checker.check_model(model, full_check=True)
    nodes = [(node.op_type, node.output[0]) for node in model.graph.node]
    names = "c/Conv", "conv", "pool", "flat", "score", "prob"
    assert nodes == list(zip(("Conv", "Relu", "GlobalAveragePool", "Reshape", "Gemm", "Softmax"), names, strict=True))
    assert (get_shapes(model.graph.input), get_shapes(model.graph.output)) == (
        {"data": ["batch", 3, 9, 9]},
        {"prob": ["batch", 5]},
    )
    assert_matches(model, net, data=(7, 3, 9, 9))


def test_export_does_not_modify_net():
    net = build_net(SMALL_NET)
    before = net.forward(data=np.ones((1, 3, 9, 9)))["prob"].copy()
    assert get_shapes(to_onnx(net, shapes={"data": (2, 3, 12, 5)}).graph.input) == {"data": ["batch", 3, 12, 5]}
    np.testing.assert_array_equal(net.blobs["data"].data, np.ones((1, 3, 9, 9)))
    np.testing.assert_array_equal(net.blobs["prob"].data, before)


def test_export_selects_subgraph():
    graph = to_onnx(build_net(SMALL_NET), shapes={"pool": (1, 4, 1, 1)}, outputs=["score"]).graph
    assert (get_shapes(graph.input), get_shapes(graph.output)) == (
        {"pool": ["batch", 4, 1, 1]},
        {"score": ["batch", 5]},
    )


@pytest.mark.parametrize("seed", range(40))
def test_pooling_borders_match_net(seed):
    random = np.random.default_rng(seed)
    fields = {"pool": random.choice(["MAX", "AVE"]), "round_mode": random.choice(["CEIL", "CEIL", "FLOOR"])}
    for axis in "hw":
        size = random.integers(1, 5)
        fields |= {
            f"kernel_{axis}": size,
            f"stride_{axis}": random.integers(1, 5),
            f"pad_{axis}": random.integers(size),
        }
    settings = " ".join(f"{k}: {v}" for k, v in fields.items())
    shape = (2, 3, *random.integers(4, 12, 2))
    net = build_net_with_input(shape, f'name: "p" type: "Pooling" bottom: "x" top: "y" pooling_param {{ {settings} }}')
    assert_matches(to_onnx(net, check=False), net, x=shape)


def test_batch_dependent_net_exports_fixed_batch_size(caplog):
    net = build_net_with_input(
        (2, 3), 'name: "r" type: "Reshape" bottom: "x" top: "y" reshape_param { shape { dim: 6 } }'
    )
    assert get_shapes(to_onnx(net).graph.input) == {"x": [2, 3]}
    assert "one batch size only" in caplog.text


def test_input_overwritten_in_place_keeps_name():
    net = build_net_with_input((2, 3), 'name: "r" type: "ReLU" bottom: "x" top: "x"')
    model = to_onnx(net)
    assert (list(get_shapes(model.graph.input)), list(get_shapes(model.graph.output))) == (["x"], ["x/output"])


def test_memory_data_is_an_input():
    source = "memory_data_param { batch_size: 2 channels: 3 height: 4 width: 5 }"
    net = build_net(f"""layer {{ name: "m" type: "MemoryData" top: "x" top: "label" {source} }}
                     layer {{ name: "t" type: "TanH" bottom: "x" top: "y" }}""")
    graph = to_onnx(net).graph
    assert get_shapes(graph.input) | get_shapes(graph.output) == {"x": ["batch", 3, 4, 5], "y": ["batch", 3, 4, 5]}


def test_error_lists_every_unsupported_layer():
    extra_layers = """layer { name: "d" type: "Dropout" bottom: "prob" top: "dropped" }
              layer { name: "l" type: "EuclideanLoss" bottom: "dropped" bottom: "score" top: "loss" }"""
    with pytest.raises(DefinitionError, match=r"layer 'd' \(Dropout\).*\n.*layer 'l' \(EuclideanLoss\)"):
        to_onnx(build_net(SMALL_NET + extra_layers, jitcaffe.TRAIN))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"outputs": ["porb"]}, DefinitionError, "did you mean 'prob'"),
        ({"shapes": {"data": (0, 3, 9, 9)}}, ShapeError, "without empty axes"),
        ({"shapes": {"data": (1, 2, 9, 9)}}, ShapeError, "layer 'c'.*needs weights of"),
        ({"shapes": {"score": (1, 5)}, "outputs": ["pool"]}, DefinitionError, "the inputs are"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        to_onnx(build_net(SMALL_NET), **arguments)


def test_mismatching_model_raises_and_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setitem(rules.op_rules, ops.relu, lambda x, negative_slope: x.apply("Abs"))
    with pytest.raises(DataError, match="'prob' is off by"):
        to_onnx(build_net(SMALL_NET), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())


def test_export_without_onnxruntime_requires_check_false(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "jitcaffe")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ResourceError, match="check=False.*needs onnxruntime"):
        to_onnx(build_net(SMALL_NET), tmp_path / "net.onnx")
    assert not (tmp_path / "net.onnx").exists()
    to_onnx(build_net(SMALL_NET), tmp_path / "net.onnx", check=False)
    assert "unchecked" in caplog.text and "agrees" not in caplog.text


def test_outputs_of_only_nan_fail_the_check():
    net = build_net(SMALL_NET)
    net.params["i"][0].data[...] = np.nan
    with pytest.raises(DataError, match="'score' holds only NaN or infinity"):
        to_onnx(net, outputs=["score"])


@pytest.mark.parametrize("bias, is_checked", [(-1000, False), (0, True)])
def test_outputs_of_only_zeros_are_reported_as_unchecked(caplog, bias, is_checked):
    caplog.set_level("INFO", "jitcaffe")
    net = build_net(SMALL_NET)
    net.params["c"][1].data[...] = bias
    to_onnx(net, outputs=["conv"])
    assert ("agrees" in caplog.text, "'conv' is unchecked" in caplog.text) == (is_checked, not is_checked)


@pytest.mark.parametrize("threshold, is_checked", [(100, False), (0.5, True)])
def test_detector_without_detections_is_reported_as_unchecked(caplog, threshold, is_checked):
    caplog.set_level("INFO", "jitcaffe")
    to_onnx(build_net(SSD % f"keep_top_k: 5 confidence_threshold: {threshold}"))
    assert ("agrees" in caplog.text, "'found' is unchecked" in caplog.text) == (is_checked, not is_checked)


def test_export_command_requires_weights_and_matches_net(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(SMALL_NET)
    (net := build_net(SMALL_NET)).save("net.caffemodel")
    line = ["export", "-model", "net.prototxt", "-output", "net.onnx", "-shape", "1,3,6,7"]
    assert main(line) == 1
    assert "no weights were given" in capsys.readouterr().err
    assert main([*line, "-weights", "net.caffemodel"]) == 0
    assert_matches(onnx.load("net.onnx"), net, data=(3, 3, 6, 7))


def test_layers_after_proposal_have_dynamic_box_count():
    net = build_net(f"""
        input: "x" input_shape {{ dim: 1 dim: 3 dim: 6 dim: 7 }} input: "im_info" input_shape {{ dim: 1 dim: 3 }}
        layer {{ name: "a" type: "Convolution" bottom: "x" top: "a"
                 convolution_param {{ num_output: 18 kernel_size: 1 {FILLERS} }} }}
        layer {{ name: "b" type: "Convolution" bottom: "x" top: "b"
                 convolution_param {{ num_output: 36 kernel_size: 1 {FILLERS} }} }}
        layer {{ name: "p" type: "Proposal" bottom: "a" bottom: "b" bottom: "im_info" top: "rois"
                 proposal_param {{ scale: [1, 2, 3] }} }}
        layer {{ name: "r" type: "ROIPooling" bottom: "x" bottom: "rois" top: "r"
                 roi_pooling_param {{ pooled_h: 2 pooled_w: 3 spatial_scale: 0.0625 }} }}
        layer {{ name: "y" type: "InnerProduct" bottom: "r" top: "y"
                 inner_product_param {{ num_output: 2 {FILLERS} }} }}
    """)
    model = to_onnx(net)
    assert get_shapes(model.graph.output) == {"y": ["y_size_0", 2]}
    assert len(verification.run_model(model, verification.create_random_inputs(net))[0]) > 10


def test_check_detects_wrong_scores_below_detection_threshold(monkeypatch):
    net = build_net_with_input(
        (1, 4, 1, 1),
        'name: "r" type: "TanH" bottom: "x" top: "scores"',
        'name: "p" type: "PriorBox" bottom: "x" bottom: "x" top: "priors" prior_box_param { min_size: 1 }',
        """name: "d" type: "DetectionOutput" bottom: "x" bottom: "scores" bottom: "priors" top: "found"
           detection_output_param { num_classes: 4 confidence_threshold: 5 }""",
    )
    to_onnx(net)
    monkeypatch.setitem(rules.op_rules, ops.tanh, lambda x: x.apply("Sigmoid"))
    with pytest.raises(DataError, match="'scores' is off by"):
        to_onnx(net)


def test_export_command_needs_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text("""
        layer { name: "d" type: "Data" top: "x" top: "label" data_param { source: "absent" batch_size: 9 } }
        layer { name: "t" type: "TanH" bottom: "x" top: "y" }
        layer { name: "l" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }""")
    assert main(["export", "-model=net.prototxt", "-output=net.onnx", "-shape=1,3", "-blobs=y"]) == 0
    assert get_shapes(onnx.load("net.onnx").graph.input) == {"x": ["batch", 3]}
