"""The image handling behind `jitcaffe.io`, `Classifier` and `Detector`."""
