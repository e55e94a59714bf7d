"""Classifier and Detector, on a net whose output is its input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jitcaffe import formats
from jitcaffe.classifier import Classifier
from jitcaffe.detector import Detector
from jitcaffe.errors import DataError
from jitcaffe.opencv import load_cv2
from jitcaffe.proto.caffe_pb2 import LayerParameter

NET = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [4, 3, 4, 4] } } }
layer { name: "same" type: "InnerProduct" bottom: "data" top: "out"
        inner_product_param { num_output: 48 bias_term: false } }
"""
MEAN = np.array([10.0, 20.0, 30.0])
SETTINGS = {"mean": MEAN, "raw_scale": 255, "channel_swap": (2, 1, 0)}
BGR = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
RGB = BGR[..., ::-1] / 255


@pytest.fixture
def model(tmp_path):
    definition, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    definition.write_text(NET)
    formats.write_weights(weights, "", [(LayerParameter(name="same"), [formats.StoredBlob(np.eye(48, dtype="f"))])])
    return definition, weights


def compute_expected(pixels):
    return (pixels - MEAN).transpose(2, 0, 1).ravel()


def test_classifier_predicts_center_crop_and_oversampled_mean(model):
    classifier = Classifier(*model, image_dims=(6, 6), **SETTINGS)
    assert_allclose(classifier.predict([RGB], oversample=False), [compute_expected(BGR[1:5, 1:5])], atol=1e-3)
    crops = np.mean([BGR[y : y + 4, x : x + 4] for y, x in [(0, 0), (0, 2), (2, 0), (2, 2), (1, 1)]], axis=0)
    assert_allclose(classifier.predict([RGB, RGB]), [compute_expected((crops + crops[:, ::-1]) / 2)] * 2, atol=1e-3)


def test_detector_predicts_each_window(model, tmp_path):
    path, windows = tmp_path / "image.png", [(0, 2, 4, 6), (1, 0, 5, 4)]
    load_cv2().imwrite(str(path), BGR)
    detections = Detector(*model, **SETTINGS).detect_windows(iter([(path, windows)]))
    assert [(detection["filename"], detection["window"]) for detection in detections] == [
        (path, window) for window in windows
    ]
    assert_allclose(detections[1]["prediction"], compute_expected(BGR[1:5, 0:4]), atol=1e-3)


def test_out_of_bounds_context_is_filled_with_mean(model):
    detector = Detector(*model, context_pad=1, **SETTINGS)
    crop = detector.crop(np.ones((20, 20, 3)), np.array([0, 0, 7, 7]))
    assert_allclose(crop[1:, 1:], 1)
    assert_allclose([crop[0], crop[:, 0]], np.tile(MEAN[::-1] / 255, (2, 4, 1)), rtol=1e-6)
    with pytest.raises(DataError, match="covers nothing"):
        detector.crop(RGB, (50, 50, 60, 60))
