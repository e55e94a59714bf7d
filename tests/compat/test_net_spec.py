"""NetSpec, and coordinate maps over it."""

import copy
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from jitcaffe import coord_map
from jitcaffe.errors import DefinitionError
from jitcaffe.net_spec import NetSpec, to_proto
from jitcaffe.net_spec import layers as L
from jitcaffe.net_spec import params as P
from jitcaffe.proto.caffe_pb2 import NetParameter


def test_to_proto_emits_names_connections_and_parameters():
    n = NetSpec()
    n.x, n.y = L.Data(source=Path("db"), backend=P.Data.LMDB, transform_param={"mirror": 1}, ntop=2)
    hidden = L.Deconvolution(n.x, kernel_size=np.int64(3), pad=(1, 2), param=[{"lr_mult": 2}, {}])
    n["act"] = L.ReLU(hidden, in_place=True, name="renamed")
    n.quiet = L.Silence(n["act"], n.y, ntop=0, include={"phase": 1})
    expected = """
        layer { name: "x" type: "Data" top: ["x", "y"] data_param { source: "db" backend: LMDB }
                transform_param { mirror: true } }
        layer { name: "Deconvolution1" type: "Deconvolution" bottom: "x" top: "Deconvolution1"
                convolution_param { kernel_size: 3 pad: [1, 2] } param { lr_mult: 2 } param { } }
        layer { name: "renamed" type: "ReLU" bottom: "Deconvolution1" top: "Deconvolution1" }
        layer { name: "quiet" type: "Silence" bottom: ["Deconvolution1", "y"] include { phase: TEST } }"""
    assert n.to_proto() == copy.deepcopy(n).to_proto() == text_format.Parse(expected, NetParameter())
    assert not hasattr(n, "missing")


def test_unnamed_layers_are_numbered_depth_first():
    data = L.Input()
    left = L.TanH(L.ReLU(data))
    right = L.ReLU(data)
    names = [layer.name for layer in to_proto(L.Eltwise(left, right), right).layer]
    assert names == ["Input1", "ReLU1", "TanH1", "ReLU2", "Eltwise1"]


def test_deep_residual_net_does_not_overflow_stack():
    top = data = L.Input()
    for _ in range(1500):
        top = L.Eltwise(L.ReLU(top), top)
    assert len(top.to_proto().layer) == 3001
    assert coord_map.coord_map_from_to(top, data) == (None, 1, 0)


@pytest.mark.parametrize(
    "settings, cause", [({"kernal_size": 3}, "did you mean 'kernel_size'"), ({"num_output": "many"}, "num_output")]
)
def test_invalid_parameter_error_names_layer(settings, cause):
    with pytest.raises(DefinitionError, match=f"Convolution1.*{cause}"):
        L.Convolution(**settings).to_proto()


def test_tuple_of_tops_is_rejected_as_top():
    n = NetSpec()
    n.both = L.Data(ntop=2)
    with pytest.raises(TypeError, match="ReLU input 0"):
        L.ReLU(n.both)
    with pytest.raises(DefinitionError, match="'both'"):
        n.to_proto()


def test_crop_computes_offset_of_upsampling_net():
    data = L.Input()
    features = L.ReLU(L.Convolution(data, kernel_size=3, dilation=2, pad=[10, 12]))
    pooled = L.Pooling(features, pooling_param={"kernel_size": 2, "stride": 2})
    upsampled = L.Deconvolution(pooled, convolution_param={"kernel_size": 4, "stride": 2})
    cropped = coord_map.crop(upsampled, data)
    settings = cropped.to_proto().layer[-1].crop_param
    assert (settings.axis, list(settings.offset)) == (2, [9, 11])
    assert coord_map.coord_map_from_to(cropped, data)[2].tolist() == [0, 0]


@pytest.mark.parametrize(
    "layer, settings, error, cause",
    [
        (L.Pooling, {"kernel_size": 2, "stride": 2}, AssertionError, "scales"),
        (L.Convolution, {"kernel_size": 3}, AssertionError, "offset"),
        (L.Convolution, {"kernel_size": 2, "pad": 1}, AssertionError, "offset"),
        (L.Convolution, {"kernel_h": 1, "kernel_w": 1}, AssertionError, "kernel_h"),
        (L.InnerProduct, {}, RuntimeError, "ancestor"),
    ],
)
def test_crop_rejects_unalignable_tops(layer, settings, error, cause):
    data = L.Input()
    with pytest.raises(error, match=cause):
        coord_map.crop(layer(data, **settings), data)


def test_compose_rejects_mismatched_axes():
    with pytest.raises(coord_map.AxisMismatchException):
        coord_map.compose((1, 1, 0), (2, 1, 0))
