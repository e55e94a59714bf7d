"""The name of pycaffe's extension module, from which scripts import types such as `Blob` and `BlobVec`."""

# ruff: noqa: F401, F403

from jitcaffe import *
from jitcaffe.layer_types.layer import BlobList as BlobVec
from jitcaffe.proto.caffe_pb2 import LayerParameter, SolverParameter
from jitcaffe.version import __version__
