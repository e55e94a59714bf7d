"""Whole nets and weight files from Caffe forks."""

import sys
import types

import numpy as np
import pytest
from google.protobuf import text_format

import jitcaffe
from jitcaffe.errors import DefinitionError, FileError
from jitcaffe.layer_types import registry
from jitcaffe.proto import caffe_pb2

INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3, 12, 12] } } }'
FILLERS = 'weight_filler { type: "gaussian" std: 0.3 } bias_filler { type: "gaussian" }'


def format_layer(name, layer_type, bottoms, params="", tops=None):
    connections = [f'bottom: "{blob_name}"' for blob_name in bottoms.split()] + [
        f'top: "{blob_name}"' for blob_name in (tops or name).split()
    ]
    return f'layer {{ name: "{name}" type: "{layer_type}" {" ".join(connections)} {params} }}\n'


def format_convolution(name, bottom, outputs, extra_settings="kernel_size: 3 pad: 1", layer_type="Convolution"):
    return format_layer(
        name, layer_type, bottom, f"convolution_param {{ num_output: {outputs} {extra_settings} {FILLERS} }}"
    )


def build_net(*parts, phase=jitcaffe.TEST, **options):
    jitcaffe.set_random_seed(0)
    return jitcaffe.Net(text_format.Parse("".join(parts), caffe_pb2.NetParameter()), phase, **options)


def generate_images(net, seed=0):
    return np.random.default_rng(seed).normal(size=net.blobs["x"].shape)


SEGMENTER = [
    INPUT,
    format_convolution("a", "x", 16),
    format_layer("bn", "BN", "a", "bn_param { slope_filler { value: 1 } }", "a"),
    format_layer("relu", "ReLU6", "a", tops="a"),
    format_layer("pool", "Pooling", "a", "pooling_param { kernel_size: 2 stride: 2 }", "pool mask"),
    format_layer("shuffle", "ShuffleChannel", "pool", "shuffle_channel_param { group: 4 }"),
    format_layer("unpool", "Upsample", "shuffle mask"),
    format_layer("norm", "Normalize", "unpool", "norm_param { across_spatial: false eps: 0.5 }"),
    format_layer("mean", "Pooling", "a", "pooling_param { pool: AVE global_pooling: true }"),
    format_layer("axpy", "Axpy", "mean norm a"),
    format_layer("wide", "Interp", "pool", "interp_param { height: 12 width: 12 }"),
    format_layer("near", "Upsample", "pool", "upsample_param { scale: 2 }"),
    format_layer("all", "Concat", "axpy wide near"),
    format_layer("reorg", "Reorg", "all", "reorg_param { stride: 2 }"),
    format_layer("y", "Permute", "reorg", "permute_param { order: [0, 2, 3, 1] }"),
    format_layer("loss", "Reduction", "y", "reduction_param { operation: SUMSQ } loss_weight: 1"),
]


@pytest.mark.parametrize("seed", range(3))
def test_fork_layer_net_gradient_matches_finite_differences(seed):
    net = build_net(*SEGMENTER, phase=jitcaffe.TRAIN, dtype=np.float64)
    x = generate_images(net, seed)
    weights = net.params["a"][0]
    net.forward(x=x)
    net.backward()
    direction = np.random.default_rng(seed).normal(size=weights.shape) * 1e-7
    start = weights.read().copy()
    analytic = (weights.diff * direction).sum()
    losses = []
    for side in 1, -1:
        weights.write(start + side * direction)
        losses.append(float(net.forward(x=x)["loss"]))
    assert analytic == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-4)


def test_fusion_changes_no_blob():
    optimised, unoptimised = (build_net(*SEGMENTER, optimise=flag) for flag in (True, False))
    for net in optimised, unoptimised:
        net.params["bn"][3].write(1)
        net.forward(x=generate_images(net))
    for name, blob in unoptimised.blobs.items():
        np.testing.assert_allclose(optimised.blobs[name].data, blob.data, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_solver_does_not_update_bn_statistics(tmp_path, is_frozen):
    bn = format_layer("bn", "BN", "x", f"bn_param {{ momentum: 0.75 frozen: {is_frozen} slope_filler {{ value: 1 }} }}")
    net = INPUT + bn + format_layer("loss", "Reduction", "bn", "reduction_param { operation: SUMSQ } loss_weight: 1")
    path = tmp_path / "solver.prototxt"
    path.write_text(f'net_param {{ {net} }} base_lr: 1e-4 weight_decay: 100 lr_policy: "fixed"')
    solver = jitcaffe.get_solver(str(path))
    solver.net.blobs["x"].data[...] = x = generate_images(solver.net) + 3
    solver.step(1)
    scale, _, mean, variance = (blob.data.ravel() for blob in solver.net.params["bn"])
    assert (scale == 1).all() == is_frozen
    np.testing.assert_allclose(mean, 0 if is_frozen else x.mean((0, 2, 3)) / 4, rtol=1e-5)
    np.testing.assert_allclose(variance, 1 if is_frozen else x.var((0, 2, 3)) / 4, rtol=1e-5)


@pytest.mark.parametrize(
    ("params", "phase", "values"),
    [("sample_weights_test: true", jitcaffe.TEST, {0, 2}), ("scale_train: false", jitcaffe.TRAIN, {0, 1})],
)
def test_fork_dropout_options_set_output_scale(params, phase, values):
    net = build_net(INPUT, format_layer("y", "Dropout", "x", f"dropout_param {{ {params} }}"), phase=phase)
    assert set(net.forward(x=np.ones(net.blobs["x"].shape))["y"].ravel()) == values


def build_faster_rcnn(param_str):
    python = f'python_param {{ module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "{param_str}" }}'
    return build_net(
        INPUT,
        format_layer("im_info", "Input", "", "input_param { shape { dim: [2, 3] } }"),
        format_convolution("scores", "x", 12),
        format_convolution("offsets", "x", 24),
        format_layer("rois", "Python", "scores offsets im_info", python),
        format_layer(
            "pooled", "ROIPooling", "x rois", "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.125 }"
        ),
        format_layer("y", "InnerProduct", "pooled", f"inner_product_param {{ num_output: 4 {FILLERS} }}"),
    )


@pytest.mark.parametrize(
    "text", ["'feat_stride': 8 \\n'scales': !!python/tuple [2, 4]", "{feat_stride: 8, scales: [2,4]}"]
)
def test_built_in_proposal_layer_replaces_missing_python_module(text):
    net = build_faster_rcnn(text)
    counts = set()
    assert net.layer_dict["rois"].param.proposal_param.feat_stride == 8
    weights, bias = (blob.data for blob in net.params["y"])
    for size in 96, 24, 60, 96:
        y = net.forward(x=generate_images(net), im_info=[[size, size, 1]] * 2)["y"]
        rois = net.blobs["rois"].data
        assert set(rois[:, 0]) == {0, 1} and rois.min() >= 0 and rois.max() == size - 1
        np.testing.assert_allclose(y, net.blobs["pooled"].data.reshape(len(rois), 12) @ weights.T + bias, atol=1e-4)
        counts.add(len(rois))
    assert len(counts) == 3


@pytest.mark.parametrize("text", ["'feat_stride': big", "'stride': 8", "8", "scales: 3"])
def test_invalid_proposal_param_str_raises(text):
    with pytest.raises(DefinitionError, match=r"layer 'rois'.*cannot read param_str"):
        build_faster_rcnn(text)


def test_user_proposal_layer_takes_precedence(monkeypatch):
    class ProposalLayer(jitcaffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(int(self.param_str_), 5)

    monkeypatch.setitem(sys.modules, "rpn.proposal_layer", types.SimpleNamespace(ProposalLayer=ProposalLayer))
    assert build_faster_rcnn("7").blobs["y"].shape == (7, 4)


@pytest.mark.parametrize(
    ("source", "error_type"),
    [
        ("import missing_extension", ModuleNotFoundError),
        ("import rpn.proposal", ModuleNotFoundError),
        ("from os import missing_name", ImportError),
        ("print 'Python 2'", SyntaxError),
    ],
)
def test_error_inside_the_users_proposal_module_is_raised(tmp_path, monkeypatch, source, error_type):
    (tmp_path / "rpn").mkdir()
    (tmp_path / "rpn/proposal_layer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(error_type, match='type: "Proposal"'):
            build_faster_rcnn("")
    finally:
        sys.modules.pop("rpn", None)


def test_only_fork_layer_types_can_be_overridden(monkeypatch):
    factories = {name: registry.get_factory(name) for name in registry.layer_type_list()}
    monkeypatch.setattr(registry, "factories", factories)
    user_layer = jitcaffe.register_layer("PriorBox")(type("Own", (jitcaffe.Layer,), {}))
    assert isinstance(build_net(INPUT, format_layer("y", "PriorBox", "x")).layers[1], user_layer)
    for name in "PriorBox", "ReLU":
        with pytest.raises(DefinitionError, match="already registered"):
            jitcaffe.register_layer(name)(user_layer)


@pytest.mark.parametrize("params", ["", "lstm_param { num_output: 3 }"])
def test_one_error_lists_all_unknown_types(tmp_path, params):
    path, solver = tmp_path / "net.prototxt", tmp_path / "solver.prototxt"
    path.write_text(
        INPUT
        + format_layer("a", "Lstm", "x", params)
        + format_layer("b", "Pool3D", "a")
        + format_layer("c", "Lstm", "b")
    )
    solver.write_text(f'net: "{path}" lr_policy: "fixed"')
    expected = (
        r"(?s)net.prototxt: unknown.*Lstm: layer 'a', 'c'; did you mean 'LSTM'.*Pool3D: layer 'b'.*register_layer"
    )
    for read in (lambda: jitcaffe.Net(path, jitcaffe.TEST)), (lambda: jitcaffe.get_solver(str(solver))):
        with pytest.raises(DefinitionError, match=expected):
            read()


def test_unknown_field_of_known_type_raises(tmp_path):
    (tmp_path / "net").write_text(INPUT + format_layer("y", "Permute", "x", "permute_param { oder: 1 }"))
    with pytest.raises(DefinitionError, match="did you mean 'order'"):
        jitcaffe.Net(tmp_path / "net", jitcaffe.TEST)


def load_raw_blob(tmp_path, **fields):
    stored = caffe_pb2.NetParameter(layer=[{"name": "y", "blobs": [{"shape": {"dim": [3]}, **fields}]}])
    stored.layer[0].MergeFromString(b"\x88\x09\x02")  # NVCaffe's forward_type, where Caffe has a message
    (tmp_path / "weights").write_bytes(stored.SerializeToString())
    return build_net(INPUT, format_layer("y", "Bias", "x"), weights=tmp_path / "weights").params["y"][0].data


@pytest.mark.parametrize(("name", "dtype"), [("FLOAT16", "<f2"), ("FLOAT", "<f4"), ("DOUBLE", "<f8"), ("INT", "<i4")])
def test_nvcaffe_raw_blobs_are_read(tmp_path, name, dtype):
    assert load_raw_blob(tmp_path, raw_data_type=name, raw_data=np.array([1, -2, 300], dtype).tobytes()).tolist() == [
        1,
        -2,
        300,
    ]


@pytest.mark.parametrize(
    ("fields", "message"), [({}, "no known raw_data_type"), ({"raw_data_type": "FLOAT16"}, "needs 3")]
)
def test_invalid_raw_data_raises(tmp_path, fields, message):
    with pytest.raises(FileError, match=f"layer 'y'.*{message}"):
        load_raw_blob(tmp_path, raw_data=bytes(12), **fields)
