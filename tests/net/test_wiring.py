"""Net construction: state rules, splits, gradient requirements, shared parameters and definition errors."""

import numpy as np
import pytest
from google.protobuf import text_format

import jitcaffe
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.proto.caffe_pb2 import NetParameter

INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }'


def format_layer(name, layer_type, bottoms, extra_settings="", top=None):
    inputs = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{layer_type}" {inputs} top: "{top or name}" {extra_settings} }}'


def format_inner_product(name, bottom, extra_settings="", outputs=3):
    settings = f"inner_product_param {{ num_output: {outputs} bias_term: false weight_filler {{ value: 1 }} }}"
    return format_layer(name, "InnerProduct", bottom, f"{settings} {extra_settings}")


def build_net(*parts, phase=jitcaffe.TRAIN, **options):
    definition = text_format.Parse(INPUT + " ".join(parts), NetParameter())
    return jitcaffe.Net(definition, phase, source="my.prototxt", **options)


def build_and_run_net(*parts):
    net = build_net(*parts)
    net.forward(x=np.ones((2, 3)))
    net.backward()
    return net


@pytest.mark.parametrize(
    ("rules", "is_included"),
    [
        ("", True),
        ("include { phase: TRAIN }", True),
        ("include { phase: TEST }", False),
        ("include { phase: TEST } include { min_level: 2 }", True),
        ("include { phase: TEST min_level: 2 }", False),
        ("include { min_level: 3 }", False),
        ("include { max_level: 2 }", True),
        ("include { max_level: 1 }", False),
        ('include { stage: "a" stage: "b" }', True),
        ('include { stage: "a" stage: "c" }', False),
        ('include { not_stage: "c" }', True),
        ('include { not_stage: "c" not_stage: "b" }', False),
        ("exclude { phase: TEST }", True),
        ('exclude { phase: TEST } exclude { stage: "a" }', False),
    ],
)
def test_include_and_exclude_rules_filter_layers(rules, is_included):
    assert (
        "y" in build_net(format_layer("y", "ReLU", "x", rules), level=2, stages=["a", "b"]).layer_dict
    ) == is_included


def test_split_follows_last_in_place_layer_and_sums_gradients():
    branches = [format_layer(name, "Reduction", "a", f"loss_weight: {weight}") for name, weight in (("z", 2), ("b", 3))]
    net = build_and_run_net(format_inner_product("a", "x"), format_layer("relu", "ReLU", "a", top="a"), *branches)
    assert list(net.layer_dict) == ["in", "a", "relu", "a_relu_0_split", "z", "b"]
    assert [net.bottom_names[name] for name in "zb"] == [["a_relu_0_split_0"], ["a_relu_0_split_1"]]
    assert (net.inputs, net.outputs) == (["x"], ["b", "z"])
    assert (net.blobs["a"].diff == 5).all()


def test_loss_weight_counts_as_consumer():
    net = build_and_run_net(
        format_inner_product("a", "x", "loss_weight: 2"), format_layer("b", "Reduction", "a", "loss_weight: 3")
    )
    assert {name: weight for name, weight in net.blob_loss_weights.items() if weight} == {"a_a_0_split_0": 2, "b": 3}
    assert (net.blobs["a"].diff == 5).all()


@pytest.mark.parametrize(
    ("net", "first", "second", "with_gradient"),
    [
        ("", "", "loss_weight: 1", {"a", "a[0]", "b[0]"}),
        ("", "", "", set()),
        ("", "param { lr_mult: 0 }", "loss_weight: 1", {"b[0]"}),
        ("", "", "loss_weight: 1 param { lr_mult: 0 }", {"a", "a[0]"}),
        ("", "", "loss_weight: 1 propagate_down: false", {"b[0]"}),
        ("force_backward: true", "param { lr_mult: 0 }", "loss_weight: 1", {"x", "a", "a[0]", "b[0]"}),
    ],
)
def test_only_needed_gradients_are_computed(net, first, second, with_gradient):
    net = build_and_run_net(net, format_inner_product("a", "x", first), format_inner_product("b", "a", second))
    blobs = {"x": net.blobs["x"], "a": net.blobs["a"], "a[0]": net.params["a"][0], "b[0]": net.params["b"][0]}
    assert {name for name, blob in blobs.items() if blob.diff.any()} == with_gradient


def test_shared_parameters_alias_memory_and_accumulate_gradients():
    shared = 'param { name: "w" }'
    net = build_and_run_net(
        format_inner_product("a", "x", shared), format_inner_product("b", "a", shared + " loss_weight: 1")
    )
    first, second = net.params["a"][0], net.params["b"][0]
    assert np.shares_memory(first.data, second.data) and np.shares_memory(first.diff, second.diff)
    assert (first.diff == 6 + 6).all()
    net.backward()
    assert (first.diff == 24).all()


def test_permissive_sharing_needs_only_the_same_count():
    first = format_inner_product("a", "x", 'param { name: "w" }', outputs=2)
    net = build_net(first, format_inner_product("b", "a", 'param { name: "w" share_mode: PERMISSIVE }'))
    net.params["a"][0].data.flat = range(6)
    assert net.params["b"][0].data.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_share_with_follows_later_changes():
    owner, other = (build_net(format_inner_product("a", "x"), phase=phase) for phase in (jitcaffe.TRAIN, jitcaffe.TEST))
    other.forward(x=np.ones((2, 3)))
    other.share_with(owner)
    for value in 2, 3:
        owner.params["a"][0].data[...] = value
        assert (other.forward()["a"] == 3 * value).all()


INVALID_DEFINITIONS = {
    "no earlier layer makes its bottom 'X'; did you mean 'x'": [format_layer("b", "ReLU", "X")],
    "both include and exclude": [format_layer("b", "ReLU", "x", "include { phase: TRAIN } exclude { phase: TEST }")],
    "'a' is already made": [format_layer("a", "ReLU", "x"), format_layer("b", "ReLU", "x", top="a")],
    "bottoms must be 1, but it is 2": [format_layer("b", "ReLU", "x x")],
    "bottoms must be at least 2": [format_layer("b", "Eltwise", "x")],
    "2 loss weights": [format_layer("b", "ReLU", "x", "loss_weight: [0, 0]")],
    "2 propagate_down": [format_layer("b", "ReLU", "x", "propagate_down: [true, true]")],
    "1 parameters but 2 param": [format_inner_product("b", "x", "param {} param {}")],
    "shared with layer 'a', has shape": [
        format_inner_product("a", "x", 'param { name: "w" }', outputs=2),
        format_inner_product("b", "a", 'param { name: "w" }'),
    ],
    "another lr_mult": [
        format_inner_product(name, "x", f'param {{ name: "w" lr_mult: {n} }}') for n, name in enumerate("ab")
    ],
}


@pytest.mark.parametrize("cause", INVALID_DEFINITIONS)
def test_definition_error_names_file_layer_and_cause(cause):
    with pytest.raises(DefinitionError, match=f"^my.prototxt: layer 'b'.*{cause}"):
        build_net(*INVALID_DEFINITIONS[cause])


def test_unknown_type_names_file_layer_and_nearest_type():
    with pytest.raises(
        DefinitionError, match="^my.prototxt: unknown layer type 'Relu'\n.*layer 'b'; did you mean 'ReLU'"
    ):
        build_net(format_layer("b", "Relu", "x"))


def test_net_recovers_after_shape_error():
    net = build_net(format_inner_product("a", "x"))
    net.blobs["x"].reshape(2, 4)
    for _ in range(2):
        with pytest.raises(ShapeError, match="layer 'a'.*need 3 inputs"):
            net.forward()
    net.blobs["x"].reshape(1, 3)
    assert net.forward(x=[[1, 2, 3]])["a"].tolist() == [[6, 6, 6]]
