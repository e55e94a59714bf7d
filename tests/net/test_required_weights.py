"""Inference refuses weights that lack a learned layer."""

import os
from pathlib import Path

import numpy as np
import pytest
from data_samples import encode_image, generate_pixels
from layer_types.test_forks import build_net, format_convolution, format_layer

from jitcaffe.cli import main
from jitcaffe.dnn import readNetFromCaffe
from jitcaffe.errors import DefinitionError

FEATURES = format_layer("x", "Input", "", "input_param { shape { dim: [1, 3, 3, 3] } }") + format_convolution(
    "features", "x", 2, "kernel_size: 3"
)
FROZEN = "param { lr_mult: 0 }"
UPSAMPLING = "convolution_param { num_output: 2 kernel_size: 1 bias_term: false %s }"
BILINEAR = 'weight_filler { type: "bilinear" }'
COMMANDS = {
    "predict": "predict -model net.prototxt -weights weights image.png -blob {blob}",
    "test": "test -model net.prototxt -weights weights -iterations 1",
    "export": "export -model net.prototxt -weights weights -output output -blobs {blob} -nocheck",
    "extract_features": "extract_features weights net.prototxt {blob} output 1 lmdb",
}


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_net(FEATURES).save("weights")
    Path("image.png").write_bytes(encode_image(generate_pixels(3, 3, 3)))


def run_command(command, last_layer, blob="last"):
    Path("net.prototxt").write_text(FEATURES + last_layer)
    return main(COMMANDS[command].format(blob=blob).split())


def run_dnn(last_layer, output_name="last"):
    net = readNetFromCaffe((FEATURES + last_layer).encode(), "weights")
    net.setInput(np.ones((1, 3, 3, 3)))
    return net.forward(output_name)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_rejects_missing_layer(command, capsys):
    assert run_command(command, format_layer("last", "Scale", "features")) == 1
    assert "these layers have no weights in weights: 'last'" in capsys.readouterr().err
    assert not os.path.exists("output")


@pytest.mark.parametrize("command", ["predict", "export", "extract_features"])
def test_command_needs_only_the_layers_before_its_blob(command):
    assert run_command(command, format_layer("last", "Scale", "features"), blob="features") == 0


def test_dnn_needs_only_the_layers_before_its_output():
    assert run_dnn(format_layer("last", "Scale", "features"), "features").shape == (1, 2, 1, 1)


def test_in_place_layer_counts_for_its_blob():
    assert run_command("predict", format_layer("last", "Scale", "features", tops="features"), blob="features") == 1


@pytest.mark.parametrize(
    ("layer_type", "settings"),
    [
        ("Deconvolution", UPSAMPLING % BILINEAR),
        ("Deconvolution", FROZEN + UPSAMPLING % ""),
        ("Deconvolution", FROZEN + UPSAMPLING % 'weight_filler { type: "xavier" }'),
        ("Deconvolution", FROZEN + UPSAMPLING % "bias_filler { value: 1 }"),
        ("Scale", FROZEN + "scale_param { filler { value: 2 } bias_term: true }"),
        ("BatchNorm", 3 * FROZEN),
    ],
)
def test_learned_or_undetermined_parameters_are_required(layer_type, settings):
    last_layer = format_layer("last", layer_type, "features", settings)
    assert run_command("test", last_layer) == 1
    with pytest.raises(DefinitionError, match="no weights in weights: 'last'"):
        run_dnn(last_layer)


@pytest.mark.parametrize(
    ("layer_type", "settings"),
    [
        ("Deconvolution", FROZEN + UPSAMPLING % BILINEAR),
        ("Scale", FROZEN + "scale_param { filler { value: 2 } }"),
        ("Scale", "blobs { shape { dim: 2 } data: [2, 3] }"),
    ],
)
def test_parameters_that_the_definition_determines_are_not_required(layer_type, settings):
    last_layer = format_layer("last", layer_type, "features", settings)
    assert run_command("test", last_layer) == 0
    assert run_dnn(last_layer).any()


def test_shared_parameter_is_loaded_through_any_of_its_layers():
    owner = format_layer("first", "Scale", "features", 'param { name: "gain" }')
    build_net(FEATURES, owner).save("weights")
    assert run_command("test", owner + format_layer("last", "Scale", "first", 'param { name: "gain" }')) == 0


def test_weights_may_be_spread_over_several_files(capsys):
    scale = format_layer("last", "Scale", "features")
    build_net(format_layer("features", "Input", "", "input_param { shape { dim: [1, 2] } }"), scale).save("more")
    Path("net.prototxt").write_text(FEATURES.replace('name: "features"', 'name: "conv"') + scale)
    build_net(FEATURES.replace('name: "features"', 'name: "conv"')).save("weights")
    assert main(["predict", "-model", "net.prototxt", "-weights", "weights,more", "image.png"]) == 0
    assert "stay as initialised" not in capsys.readouterr().err
