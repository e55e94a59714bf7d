"""Every name and parameter in docs/api.md exists, as does every qualified name in the other pages."""

import inspect
import operator
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest
from google.protobuf import text_format

import jitcaffe
from jitcaffe.proto.caffe_pb2 import NetParameter, SolverParameter

ROOT = Path(__file__).parents[2]
INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 1, 2, 2] } } }'
RELU = 'layer { name: "relu" type: "ReLU" bottom: "x" top: "y" }'
PYTHON = 'layer { name: "py" type: "Python" bottom: "x" python_param { module: "api_layers" layer: "Layer" } }'
KERNEL_OPTIONS = {
    "device": "cuda",
    "layout": "channels_last",
    "supports": lambda x: True,
    "pack": None,
    "dtypes": ["float32"],
    "spatial_axes": [2],
    "slack": 10,
    "launch": None,
}
# Qualified names in the pages that are files or log names, not Python objects.
FILE_NAMES = {"caffe.proto", "caffe.INFO", "caffe.berkeleyvision.org"}


def read_reference_entries():
    """Yield (owner, name, parameters) for each name in the tables of docs/api.md."""
    for owner, names in re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        for name, parameters in re.findall(r"`([\w.]+)(\(.*?\))?`", names):
            yield pytest.param(owner, name, parameters, id=f"{owner}.{name}")


def find_qualified_names():
    """Names such as `jitcaffe.dnn.readNetFromCaffe`, and the imports of code examples, in all user-facing pages."""
    names = set()
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page = path.read_text()
        names.update(re.findall(r"(?<![\w./])(?:jit)?caffe(?:\.\w+)+", page))
        names.update(f"jitcaffe.{name}" for name in re.findall(r"(?<![\w./])ops(?:\.\w+)+", page))
        for module, imported in re.findall(r"from ((?:jit)?caffe[\w.]*) import (\w+(?:, \w+)*)", page):
            names.update(f"{module}.{name}" for name in imported.split(", "))
    return sorted(names - FILE_NAMES)


@pytest.fixture
def instances(monkeypatch):
    """The objects that the reference's first column names without an import path."""
    monkeypatch.setitem(sys.modules, "api_layers", types.SimpleNamespace(Layer=type("Layer", (jitcaffe.Layer,), {})))
    definition = text_format.Parse(INPUT + PYTHON, NetParameter())
    solver = jitcaffe.get_solver(SolverParameter(net_param=definition, lr_policy="fixed"))
    dnn_net = jitcaffe.dnn.readNetFromCaffe((INPUT + RELU).encode())
    return {
        "solver": solver,
        "net": solver.net,
        "blob": solver.net.blobs["x"],
        "layer": solver.net.layer_dict["py"],
        "dnn_net": dnn_net,
        "dnn_layer": dnn_net.getLayer("relu"),
    }


@pytest.mark.parametrize(("owner", "name", "parameters"), list(read_reference_entries()))
def test_reference_entry_exists(owner, name, parameters, request):
    if owner.startswith("jitcaffe"):
        value = pkgutil.resolve_name(f"{owner}.{name}")
    else:
        value = operator.attrgetter(name)(request.getfixturevalue("instances")[owner])
    keywords = set(re.findall(r"\w+", parameters))
    if name == "implementation":  # it forwards its options, so only a call checks them
        options = {keyword: KERNEL_OPTIONS[keyword] for keyword in keywords}
        value(**options)(lambda x, y: None)
    elif parameters:
        assert keywords <= inspect.signature(value).parameters.keys()


@pytest.mark.parametrize("name", find_qualified_names())
def test_qualified_name_in_docs_exists(name):
    pkgutil.resolve_name(name)


def test_every_op_in_the_signature_table_has_its_passes_and_reference():
    page = (ROOT / "docs/kernels.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*?\| (`\w+`: .*?) \|", page, re.MULTILINE)
    assert {"relu", "convolution", "weighted_add"} <= {name for name, _ in rows}
    for name, passes in rows:
        op = getattr(jitcaffe.ops, name)
        assert hasattr(op, "reference")
        for pass_name in re.findall(r"`(\w+)`:", passes):
            assert callable(getattr(op, pass_name).implementation)
