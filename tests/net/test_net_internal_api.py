"""The internal API of `jitcaffe.net`, and the profiler that is built on it."""

import re
from pathlib import Path

from google.protobuf import text_format

import jitcaffe
from jitcaffe.net.wiring import find_dependencies
from jitcaffe.profiling import time_fused_layers, time_layer_ranges
from jitcaffe.proto.caffe_pb2 import NetParameter

PACKAGE_DIRECTORY = Path(jitcaffe.__file__).parent
DEFINITION = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3] } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" inner_product_param { num_output: 4 } }
layer { name: "relu" type: "ReLU" bottom: "fc" top: "fc" }
"""
CONNECTIONS = [([], ["x", "label"]), (["x"], ["a"]), (["a"], ["a"]), (["x"], ["b"]), (["a", "label"], ["loss"])]


def create_net():
    return jitcaffe.Net(text_format.Parse(DEFINITION, NetParameter()), jitcaffe.TEST)


def test_other_packages_use_no_private_attribute_of_net():
    pycaffe_names = set(re.findall(r"`(_\w+)", (PACKAGE_DIRECTORY.parent / "docs/api.md").read_text()))
    private_names = {name for name in dir(create_net()) if re.match(r"_[a-z]", name)} - pycaffe_names
    assert "_guard" in private_names
    violations = [
        (path.name, name)
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if path.parent != PACKAGE_DIRECTORY / "net"
        for name in re.findall(r"net\.(_\w+)", path.read_text())
        if name in private_names
    ]
    assert not violations


def test_dependencies_include_in_place_layers_and_omit_other_branches():
    assert find_dependencies(CONNECTIONS, ["a"]) == ([0, 1, 2], [])
    assert find_dependencies(CONNECTIONS, ["b"]) == ([0, 3], [])


def test_dependencies_end_at_inputs():
    dependencies = find_dependencies(CONNECTIONS, ["loss"], is_input=lambda index, required_tops: index in (0, 1))
    assert dependencies == ([2, 4], ["label", "a"])


def test_fused_layers_are_attributed_to_the_first():
    assert list(time_fused_layers(create_net(), last_layer=2)) == ["fc"]


def test_each_layer_range_gets_a_forward_and_a_backward_time():
    assert time_layer_ranges(create_net(), [(0, 0), (1, 1), (2, 2)]).shape == (3, 2)
