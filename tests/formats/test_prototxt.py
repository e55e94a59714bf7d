"""Prototxt files: encodings, syntax errors, and upgrades of legacy formats."""

import pytest
from google.protobuf import text_format

from jitcaffe import formats
from jitcaffe.errors import DefinitionError, FileError
from jitcaffe.proto.caffe_pb2 import NetParameter

NET = 'name: "tiny" # 卷积\nlayer { name: "a" type: "Power" power_param { scale: 0.1 } }\n'


def parse_net(text):
    return text_format.Parse(text, NetParameter())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.prototxt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_common_text_encodings_are_read(path, encoding):
    path.write_text(NET, encoding, newline="\r\n")
    assert formats.read_net(path) == parse_net(NET)


def test_text_round_trip(path):
    net = parse_net(NET.replace("tiny", 'größe \\" #'))
    formats.write_text(path, net)
    assert formats.read_text(str(path), NetParameter) == net


@pytest.mark.parametrize(
    "content, error, cause",
    [
        (b"\nlayer { convolution_param { kernal_size: 3 } }", DefinitionError, "line 2.*kernal_size.*'kernel_size'"),
        (b'layer { name: "a"', DefinitionError, "}"),
        (b'name: "a" name: "b"', DefinitionError, "multiple"),
        (b'name: "\xbe\xed"', DefinitionError, "UTF-8"),
        (b"layer { clip_param { min: 0 } }", DefinitionError, "clip_param.max"),
        (b"layer { } layers { }", DefinitionError, "mixes"),
        (b'input: "x" input_dim: [1, 2, 3]', DefinitionError, "'x' has no shape"),
        (b'layers { layer { type: "convv" } }', DefinitionError, "convv"),
        (b'layers { top: "p" layer { type: "padding" } } layers { bottom: "p" }', DefinitionError, "padding"),
        (b"", FileError, "empty"),
        (b"<html>", FileError, "web page"),
        (parse_net(NET).SerializeToString(), FileError, "swapped"),
    ],
)
def test_invalid_prototxt_error_names_file_and_cause(path, content, error, cause):
    path.write_bytes(content)
    with pytest.raises(error, match=f"file.prototxt.*{cause}"):
        formats.read_net(path)


UPGRADES = {
    "input_dim": (
        'input: ["x", "y"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8] layer { name: "a" }',
        """layer { name: "input" type: "Input" top: ["x", "y"]
                   input_param { shape { dim: [1, 2, 3, 4] } shape { dim: [5, 6, 7, 8] } } }
           layer { name: "a" }""",
    ),
    "input_shape": (
        'input: "x" input_shape { dim: 3 }',
        'layer { name: "input" type: "Input" top: "x" input_param { shape { dim: 3 } } }',
    ),
    "BatchNorm": (
        'layer { type: "BatchNorm" param { name: "m" } param { lr_mult: 1 } param { } }',
        """layer { type: "BatchNorm" param { name: "m" lr_mult: 0 decay_mult: 0 }
                   param { lr_mult: 0 decay_mult: 0 } param { lr_mult: 0 decay_mult: 0 } }""",
    ),
    "V1": (
        """layers { type: IMAGE_DATA image_data_param { source: "s" scale: 2 mirror: true } include { phase: TEST } }
           layers { type: INNER_PRODUCT param: "w" blob_share_mode: PERMISSIVE blobs_lr: [1, 2] weight_decay: 3 }
           layers { type: SOFTMAX_LOSS loss_weight: 2 }""",
        """layer { type: "ImageData" image_data_param { source: "s" } transform_param { scale: 2 mirror: true }
                   include { phase: TEST } }
           layer { type: "InnerProduct" param { name: "w" share_mode: PERMISSIVE lr_mult: 1 decay_mult: 3 }
                   param { lr_mult: 2 } }
           layer { type: "SoftmaxWithLoss" loss_weight: 2 }""",
    ),
    "V0": (
        """layers { top: "x" layer { type: "window_data" batchsize: 2 cropsize: 5 det_context_pad: 1 } }
           layers { bottom: "x" top: "p" layer { type: "padding" pad: 2 } }
           layers { bottom: "p" top: "y" layer { name: "c" type: "conv" kernelsize: 3 biasterm: false blobs_lr: 2 } }
           layers { layer { type: "pool" pool: AVE kernelsize: 2 group: 2 } }""",
        """layer { top: "x" type: "WindowData" window_data_param { batch_size: 2 context_pad: 1 }
                   transform_param { crop_size: 5 } }
           layer { bottom: "x" top: "y" name: "c" type: "Convolution" param { lr_mult: 2 }
                   convolution_param { kernel_size: 3 pad: 2 bias_term: false } }
           layer { type: "Pooling" pooling_param { pool: AVE kernel_size: 2 } }""",
    ),
}


@pytest.mark.parametrize("old, new", UPGRADES.values(), ids=UPGRADES)
def test_legacy_net_is_upgraded(old, new):
    original = parse_net(old)
    assert formats.upgrade_net(original) == parse_net(new) == formats.upgrade_net(parse_net(new))
    assert original == parse_net(old)


def test_legacy_solver_is_upgraded(path):
    path.write_text("solver_type: RMSPROP net_param { layers { type: RELU } }")
    solver = formats.read_solver(path)
    assert (solver.type, solver.net_param.layer[0].type) == ("RMSProp", "ReLU")
    assert not solver.HasField("solver_type") and not solver.HasField("train_net_param")
    path.write_text('solver_type: ADAM type: "SGD"')
    with pytest.raises(DefinitionError, match="file.prototxt.*both"):
        formats.read_solver(path)


@pytest.mark.parametrize(
    "line, prefix", [("", "file"), ('snapshot_prefix: "."', "./file"), ('snapshot_prefix: "run"', "run")]
)
def test_snapshot_prefix_defaults_to_solver_name(path, monkeypatch, line, prefix):
    monkeypatch.chdir(path.parent)
    path.write_text(f"max_iter: 1 {line}")
    assert formats.read_solver(path.name).snapshot_prefix == prefix
