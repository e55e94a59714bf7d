"""Layers from forks of Caffe. Their parameter messages are in proto/forks.proto."""

from jitcaffe.layer_types.forks import activations, normalization, permutation, rcnn, resizing, ssd, yolo  # noqa: F401
