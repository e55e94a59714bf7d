"""The protobuf classes of Caffe's files, in `caffe_pb2`."""

from jitcaffe.proto import caffe_pb2

__all__ = ["caffe_pb2"]
