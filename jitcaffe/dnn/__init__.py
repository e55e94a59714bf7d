"""OpenCV 4's way of running a Caffe model: use `jitcaffe.dnn.readNetFromCaffe` for `cv2.dnn.readNetFromCaffe`."""

from jitcaffe.dnn.net import Layer, Net, readNetFromCaffe

__all__ = ["Layer", "Net", "readNetFromCaffe"]
