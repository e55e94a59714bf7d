import pickle
import runpy
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool

from jitcaffe.proto import caffe_pb2


def test_generated_module_matches_schema():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "proto" / "generate.py"))
    assert Path(caffe_pb2.__file__).read_text() == generator["generate_module_source"](), "run python proto/generate.py"


def test_module_exports_protoc_names():
    assert (caffe_pb2.TRAIN, caffe_pb2.TEST) == (0, 1)
    assert caffe_pb2.Phase.Name(1) == "TEST"
    assert caffe_pb2.PoolingParameter.AVE == caffe_pb2.PoolingParameter.PoolMethod.Value("AVE") == 1
    assert caffe_pb2._LAYERPARAMETER is caffe_pb2.DESCRIPTOR.message_types_by_name["LayerParameter"]


def test_messages_pickle():
    net = caffe_pb2.NetParameter(layer=[{"name": "a", "relu_param": {"negative_slope": 0.5}}])
    for message in (net, net.layer[0].relu_param):
        assert pickle.loads(pickle.dumps(message)) == message


def test_another_caffe_schema_can_use_the_default_pool():
    fork = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe", message_type=[{"name": "Datum"}])
    fork_descriptor = descriptor_pool.Default().AddSerializedFile(fork.SerializeToString())
    assert not fork_descriptor.message_types_by_name["Datum"].fields
    assert caffe_pb2.Datum(label=3).SerializeToString() == b"\x28\x03"
