"""docs/layers.md matches the code."""

import re
import runpy
import sys
import types
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import jitcaffe
from jitcaffe.layer_types import registry
from jitcaffe.proto.caffe_pb2 import NetParameter

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "layers.md").read_text()
NET = """
force_backward: true
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 9 } } }
layer { name: "gain" type: "Python" bottom: "x" top: "y"
        python_param { module: "my_layers" layer: "Gain" param_str: "2.5" } }
layer { name: "mish" type: "Mish" bottom: "y" top: "y" }
"""


def test_table_is_up_to_date():
    assert runpy.run_path(str(DOCS / "list_layers.py"))["regenerate_table"](PAGE) == PAGE, "run docs/list_layers.py"


def test_documented_examples_run(monkeypatch):
    module = types.ModuleType("my_layers")
    monkeypatch.setitem(sys.modules, "my_layers", module)
    factories = {name: registry.get_factory(name) for name in registry.layer_type_list()}
    monkeypatch.setattr(registry, "factories", factories)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), vars(module))
    net = jitcaffe.Net(text_format.Parse(NET, NetParameter()), jitcaffe.TRAIN)
    x = np.linspace(-2, 2, 9)

    def compute_expected(x):
        return 2.5 * x * np.tanh(np.log1p(np.exp(2.5 * x)))

    np.testing.assert_allclose(net.forward(x=x)["y"], compute_expected(x), atol=1e-5)
    slopes = (compute_expected(x + 1e-6) - compute_expected(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(net.backward(y=np.ones(9))["x"], slopes, atol=1e-5)
