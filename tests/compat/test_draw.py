import shutil
from xml.etree import ElementTree

import pytest

from jitcaffe import draw
from jitcaffe.errors import ResourceError
from jitcaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter


def test_layer_label_lists_parameters():
    layer = LayerParameter(name="c", type="Convolution", convolution_param={"kernel_size": [5]}, param=[{"lr_mult": 2}])
    assert draw.get_layer_label(layer, "LR") == r'"c\n(Convolution)\nkernel size: 5\nstride: 1\npad: 0"'
    assert draw.get_layer_label(layer, "TB", display_lrm=True).endswith('pad: 0 lr mult: 2.0, 1.0"')


@pytest.mark.parametrize(
    "phase, drawn", [(None, ["both", "in", "out"]), (TEST, ["both", "in"]), (TRAIN, ["both", "out"])]
)
def test_graph_is_filtered_by_phase(phase, drawn):
    rule = [{"phase": TEST}]
    net = NetParameter(layer=[{"name": "both"}, {"name": "in", "include": rule}, {"name": "out", "exclude": rule}])
    nodes = draw.get_pydot_graph(net, "TB", phase=phase).get_nodes()
    assert [node.get_label() for node in nodes] == [f'"{name} ()"' for name in drawn]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", ["node", "a:b", 'x" URL="y', "<<b>x</b>>", "{a|b}", "\\N\\", "&lt;", "卷积"])
def test_special_characters_in_names_are_escaped(tmp_path, name):
    net = NetParameter(name=name, layer=[{"name": name, "type": "ReLU", "bottom": ["x"], "top": [name]}])
    draw.draw_net_to_file(net, tmp_path / "net.svg")
    texts = [element.text for element in ElementTree.parse(tmp_path / "net.svg").iterfind(".//{*}text")]
    assert sorted(texts) == sorted([name, "(ReLU)", "x", name])


def test_only_raw_output_works_without_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    net = NetParameter(layers=[{"name": "old", "type": "RELU"}])
    assert b"old (ReLU)" in draw.draw_net(net, "TB", "raw")
    with pytest.raises(ResourceError, match="graphviz"):
        draw.draw_net(net, "TB")
