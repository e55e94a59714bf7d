"""The predictions of detectors, and the parameters of non-maximum suppression."""

from typing import NamedTuple

from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.runtime.memory import Pointer

CORNER = 1  # as in SSD's schema
CENTER_SIZE = 2
CORNER_SIZE = 3


class PriorPredictions(NamedTuple):
    """SSD's `offsets` are (image_count, prior_count, boxes_per_prior, 4).

    `priors` holds `prior_count` boxes, followed by their variances if `uses_variances` is set.
    """

    offsets: Pointer
    priors: Pointer
    image_count: int
    prior_count: int
    boxes_per_prior: int
    code_type: int
    uses_variances: bool
    clips: bool
    extra_size: float  # in the dtype of the data


class AnchorPredictions(NamedTuple):
    """Faster R-CNN's channels-last maps. Each row of `image_info` starts with an image's height, width and scale."""

    scores: ImageView
    offsets: ImageView
    image_info: Pointer
    image_info_stride: int
    anchors: Pointer
    anchor_count: int
    feature_stride: int
    min_size: int


class CellPredictions(NamedTuple):
    """YOLO's channels-last map. `anchors` holds widths and heights in cells."""

    x: ImageView
    anchors: Pointer
    anchor_count: int
    channels_per_anchor: int
    coordinate_stride: int  # 2 if an uncertainty follows each coordinate, else 1


DETECTION_ROW_SIZE = 7  # the image index, the label, the score and four box coordinates


class NmsConfig(NamedTuple):
    """The parameters of non-maximum suppression."""

    score_threshold: float  # exclusive lower bound on a candidate's score
    max_candidates: int  # per class, before suppression
    overlap_threshold: float  # maximum IoU with a kept box of the same class
    max_detections: int  # per image, after suppression
    decay: float = 1.0  # multiplies `overlap_threshold` after each kept box, while it exceeds 0.5
    background: int = -1  # the class to skip, or -1
    extra_size: float = 0.0  # 1 if coordinates are inclusive pixel indices


class NmsCandidates(NamedTuple):
    """The input of non-maximum suppression.

    `scores` has shape (images, locations, classes), and `boxes` (images, locations, `boxes_per_location`, 4).
    """

    scores: Pointer
    boxes: Pointer
    images: int
    location_count: int
    classes: int
    boxes_per_location: int  # 1, or one for each class


def get_max_detections(config: NmsConfig, location_count: int, class_count: int) -> int:
    """The maximum number of detections in one image."""
    candidates_per_class = min(config.max_candidates, location_count)
    return min(config.max_detections, candidates_per_class * class_count)
