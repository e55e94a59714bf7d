import subprocess
import sys

SCRIPT = """
import importlib.util, sys
from caffe.proto.caffe_pb2 import Datum
assert "jitcaffe.draw" not in sys.modules
import caffe.draw, caffe.io
from caffe import coord_map
import jitcaffe

assert caffe is jitcaffe and Datum is caffe.io.caffe_pb2.Datum
for name in ("io", "draw", "proto", "proto.caffe_pb2"):
    module = sys.modules["caffe." + name]
    assert module is sys.modules["jitcaffe." + name] and module.__spec__.name == "jitcaffe." + name
assert coord_map is sys.modules["jitcaffe.coord_map"]
assert importlib.util.find_spec("caffe.nothing") is None
assert not {"cv2", "h5py", "pydot"} & set(sys.modules)
"""


def test_caffe_module_aliases_jitcaffe_and_imports_lazily():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
