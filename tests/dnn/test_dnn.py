"""`jitcaffe.dnn`. Shapes, names and padding are those that OpenCV 4.14 gave for such nets."""

import sys

import numpy as np
import pytest
from layer_types.test_forks import INPUT, build_net, format_convolution, format_layer

import jitcaffe
from jitcaffe.dnn import readNetFromCaffe
from jitcaffe.errors import DataError, DefinitionError, FileError, ShapeError

BRANCHES = (
    INPUT
    + format_convolution("conv", "x", 4)
    + format_layer("relu", "ReLU", "conv", tops="conv")
    + format_layer("halves", "Slice", "conv", tops="left right")
    + format_layer("flat", "Flatten", "left")
    + format_layer("line", "Reshape", "right", "reshape_param { shape { dim: -1 } }")
)
SSD = (
    INPUT
    + format_convolution("loc", "x", 4)
    + format_convolution("conf", "x", 2)
    + "".join(
        format_layer(f"{name}_p", "Permute", name, "permute_param { order: [0, 2, 3, 1] }") for name in ("loc", "conf")
    )
    + format_layer("priors", "PriorBox", "loc x", "prior_box_param { min_size: 5 clip: false }")
    + format_layer("found", "DetectionOutput", "loc_p conf_p priors", "detection_output_param { num_classes: 2 %s }")
)
COPY = format_layer("y", "Power", "x")


def generate_images(*shape):
    return np.random.default_rng(0).normal(size=shape or (2, 3, 12, 12)).astype(np.float32)


def build_net_pair(text, directory):
    """Load the prototxt `text` as a `jitcaffe.Net` and as a `dnn` net, with the same weights."""
    net = build_net(text)
    net.save(directory / "weights")
    (directory / "net").write_text(text)
    return net, readNetFromCaffe(str(directory / "net"), directory / "weights")


def build_dnn_net(text, x=None, **settings):
    net = readNetFromCaffe(text.encode())
    if x is not None:
        net.setInput(x, **settings)
    return net


def test_layer_names_and_ids_match_opencv(tmp_path):
    _, net = build_net_pair(BRANCHES, tmp_path)
    assert net.getLayerNames() == ("conv", "relu", "halves", "flat", "line")
    assert [net.getLayerId(name) for name in ("_input", "conv", "line", "left")] == [0, 1, 5, -1]
    assert net.getUnconnectedOutLayersNames() == ("flat", "line")
    np.testing.assert_array_equal(net.getUnconnectedOutLayers(), np.int32([4, 5]), strict=True)
    assert (net.getLayer(2).name, net.getLayer("relu").type, net.empty()) == ("relu", "ReLU", False)
    assert [blob.shape for blob in net.getLayer(1).blobs] == [(4, 3, 3, 3), (4, 1)]
    assert build_dnn_net(INPUT + COPY + format_layer("y", "ReLU", "y")).getLayerNames() == ("y", "y_1")


def test_convolution_is_named_after_its_tops(tmp_path):
    text = INPUT + COPY + format_convolution("conv", "x y", 4).replace('top: "conv"', 'top: "a" top: "b"')
    caffe, net = build_net_pair(text, tmp_path)
    assert (net.getLayerNames(), net.getLayerId("conv")) == (("y", "a", "b"), 2)
    net.setInput(generate_images())
    expected = caffe.forward(x=generate_images())
    np.testing.assert_allclose(net.forward(["conv", "b"]), [expected["a"], expected["b"]], atol=1e-5)


def test_any_output_at_any_input_shape_matches_net(tmp_path):
    caffe, net = build_net_pair(BRANCHES, tmp_path)
    net.setPreferableBackend(3)
    net.setPreferableTarget(0)
    for shape in np.random.default_rng(0).integers((1, 3, 1, 1), (4, 4, 20, 20), (4, 4)):
        caffe.blobs["x"].reshape(*shape)
        expected = caffe.forward(["conv", "left"], x=generate_images(*shape))
        net.setInput(generate_images(*shape))
        np.testing.assert_allclose(net.forward(), expected["line"][:, None], atol=1e-5, strict=True)
        flat, left = net.forward(["flat", "halves"])
        np.testing.assert_allclose(flat, expected["flat"], atol=1e-5, strict=True)
        np.testing.assert_allclose(left, expected["left"], atol=1e-5, strict=True)
        before, after = net.forward(("conv", "relu"))
        assert before.min() < 0
        np.testing.assert_array_equal(before.clip(0), after)


@pytest.mark.parametrize("buffer_type", [bytes, bytearray, lambda content: np.frombuffer(content, np.uint8)])
def test_net_loads_from_buffers(tmp_path, buffer_type):
    _, from_paths = build_net_pair(BRANCHES, tmp_path)
    net = readNetFromCaffe(
        bufferProto=buffer_type(BRANCHES.encode()), bufferModel=buffer_type((tmp_path / "weights").read_bytes())
    )
    net.setInput(generate_images())
    from_paths.setInput(generate_images())
    np.testing.assert_array_equal(net.forward(), from_paths.forward())


def test_inputs_and_results_are_copies():
    x = generate_images()
    net = build_dnn_net(INPUT + COPY, x)
    x[...] = 0
    first = net.forward()
    net.setInput(x)
    assert not net.forward().any()
    np.testing.assert_array_equal(first, generate_images())


def test_set_input_applies_scale_and_mean():
    x = np.full((1, 3, 1, 1), 5, np.uint8)
    assert build_dnn_net(INPUT + COPY, x, name="x", scalefactor=2, mean=(1, 10, 3, 0)).forward().ravel().tolist() == [
        8,
        -10,
        4,
    ]
    assert build_dnn_net(INPUT + COPY, x, mean=1).forward().ravel().tolist() == [4, 5, 5]


def test_inputs_need_no_declared_shape():
    net = build_dnn_net('input: "x" input: "other"' + format_layer("y", "Eltwise", "x other"), generate_images(3, 2))
    with pytest.raises(DefinitionError, match=r"setInput for \['other'\]"):
        net.forward()
    net.setInput(generate_images(3, 2), "other")
    np.testing.assert_array_equal(net.forward(), 2 * generate_images(3, 2))


@pytest.mark.parametrize("has_run", [False, True])
def test_assigned_layer_blobs_replace_missing_weights(has_run):
    """As in OpenCV's colorization sample: convolution weights without the bias, and a scale with an extra axis."""
    net = build_dnn_net(
        INPUT + format_layer("gain", "Scale", "x") + format_convolution("mix", "gain", 2, "kernel_size: 1"),
        generate_images(),
    )
    if has_run:
        with pytest.raises(DefinitionError, match="no weights were given for these layers: 'gain', 'mix'"):
            net.forward()
    weights = generate_images(2, 3, 1, 1)
    net.getLayer(net.getLayerId("mix")).blobs = [weights]
    net.getLayer(net.getLayerId("gain")).blobs = [np.full([1, 3], 2.5)]
    np.testing.assert_allclose(
        net.forward(), 2.5 * np.einsum("oc,nchw->nohw", weights[..., 0, 0], generate_images()), atol=1e-5
    )
    np.testing.assert_array_equal(net.getLayer("mix").blobs[0], weights)
    with pytest.raises(ShapeError, match=r"layer 'mix'.*needs blobs"):
        net.getLayer("mix").blobs = [generate_images(3, 2, 1, 1)]


@pytest.mark.parametrize(("threshold", "is_empty"), [(3, False), (100, True)])
def test_detections_are_padded_with_zeros(tmp_path, threshold, is_empty):
    caffe, net = build_net_pair(SSD % f"keep_top_k: 50 confidence_threshold: {threshold}", tmp_path)
    net.setInput(generate_images())
    detections = net.forward()
    rows = caffe.forward(x=generate_images())["found"][0, 0][: 0 if is_empty else None]
    assert detections.shape == (1, 1, 100, 7) and len(rows) < 100 and (rows[:, 1] == 1).all()
    np.testing.assert_allclose(detections[0, 0], np.pad(rows, [(0, 100 - len(rows)), (0, 0)]), atol=1e-5)


def test_detections_are_sorted_by_score_per_image(tmp_path):
    caffe, net = build_net_pair(SSD % "keep_top_k: 20 background_label_id: -1", tmp_path)
    net.setInput(generate_images())
    by_class = caffe.forward(x=generate_images())["found"][0, 0].tolist()
    by_score = sorted(by_class, key=lambda row: (row[0], -row[2]))
    assert by_score != by_class
    np.testing.assert_allclose(net.forward()[0, 0], by_score, atol=1e-5)


def test_parameter_defaults_match_opencv():
    x = np.full((1, 1, 1, 1), 100)
    assert build_dnn_net(INPUT + format_layer("y", "LRN", "x"), x).forward().item() == pytest.approx(100 / 1.2**0.75)
    text = INPUT + format_layer("y", "PriorBox", "x x", "prior_box_param { min_size: 5 }")
    assert build_net(text).forward()["y"].min() < 0 == build_dnn_net(text, generate_images()).forward().min()


def test_unknown_fields_are_skipped():
    net = build_dnn_net(
        INPUT + format_layer("y", "Power", "x", "odd: 1 more { a: B } power_param { odd: 'x' scale: 2 }"),
        generate_images(),
    )
    np.testing.assert_array_equal(net.forward(), 2 * generate_images())


def test_profile_layer_times_sum_to_total(tmp_path):
    _, net = build_net_pair(SSD % "", tmp_path)
    assert net.getPerfProfile()[0] == 0
    net.setInput(generate_images())
    before = net.forward()
    (total, parts) = net.getPerfProfile()
    assert parts.shape == (len(net.getLayerNames()),) and parts.sum() == pytest.approx(total)
    assert parts[0] > 0 and parts[-1] > 0
    np.testing.assert_array_equal(net.forward(), before)


def test_no_python_layer_is_imported(tmp_path, monkeypatch):
    (tmp_path / "rpn").mkdir()
    for name in "own_layers.py", "rpn/__init__.py":
        (tmp_path / name).write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DefinitionError, match=r"(?s)only jitcaffe.Net runs Python.*layer 'y'.*layer 'file'"):
        build_dnn_net(
            INPUT
            + format_layer("y", "Python", "x", 'python_param { module: "own_layers" layer: "A" }')
            + format_layer("file", "HDF5Output", "y x")
        )
    python = 'python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" }'
    net = build_dnn_net('input: "a" input: "b" input: "c"' + format_layer("rois", "Python", "a b c", python))
    for name, values in {"a": generate_images(1, 18, 2, 2), "b": np.zeros((1, 36, 2, 2)), "c": [[32, 32, 1]]}.items():
        net.setInput(values, name)
    assert net.forward().tolist() == [[0, 0, 0, 31, 31]]
    assert not {"own_layers", "rpn"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: jitcaffe.dnn.readNetFromCaffe("missing.prototxt"), FileError, "missing.prototxt"),
        (lambda: readNetFromCaffe(b""), DefinitionError, "needs a prototxt"),
        (lambda: readNetFromCaffe(BRANCHES.encode(), b"\xff\xff"), FileError, "<buffer>"),
        (lambda: build_dnn_net(INPUT), DefinitionError, "no layers"),
        (lambda: build_dnn_net(INPUT + format_layer("y", "ReLU", "z")), DefinitionError, "bottom 'z'"),
        (lambda: build_dnn_net(BRANCHES).forward(), DefinitionError, "setInput"),
        (lambda: build_dnn_net(BRANCHES, generate_images(), name="y"), DefinitionError, "its inputs are"),
        (lambda: build_dnn_net(BRANCHES).setInput(None), DataError, "array of numbers"),
        (lambda: build_dnn_net(BRANCHES, generate_images()).forward("flatt"), DefinitionError, "did you mean 'flat'"),
        (lambda: build_dnn_net(BRANCHES).getLayer(-1), DefinitionError, "1 to 5"),
    ],
)
def test_invalid_call_raises(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()
