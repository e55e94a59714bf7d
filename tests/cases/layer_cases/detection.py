"""Cases for the layers that generate, decode and select bounding boxes."""

import math

import numpy as np

from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, Values, create_constant, create_uniform

CELL, IMAGE = (1, 2, 1, 1), (1, 3, 100, 200)
# The second prior overlaps the first by 0.6. Without offsets, the boxes are the priors.
BOXES = [[0, 0, 0.5, 0.5], [0.125, 0, 0.625, 0.5], [0.5, 0.5, 1, 1.25]]
VARIANCES = [0.125, 0.125, 0.25, 0.25]
PRIORS = create_constant([[np.ravel(BOXES), VARIANCES * 3]])
ZERO_OFFSETS, SCORES = (
    create_constant(np.zeros((1, 12))),
    create_constant(np.array([[15, 8, 1, 15, 12, 3, 15, 4, 13]]) / 16),
)
YOLO = "num_classes: 2 num_box: 2 biases: [8, 16, 24, 12, 30, 40, 9, 9] anchors_scale: [32, 16] mask: [2, 3, 0, 1]"
RPN = [
    create_uniform((2, 18, 4, 5), 0, 1),
    create_uniform((2, 36, 4, 5), -0.5, 0.5),
    create_constant([[64, 80, 1], [50, 70, 1.5]]),
]


def create_random_priors(count):
    def draw(random):
        corners = random.uniform(0, 0.7, (count, 2))
        boxes = np.hstack([corners, corners + random.uniform(0.1, 0.4, (count, 2))])
        return np.stack([boxes, random.uniform(0.05, 0.2, (count, 4))]).reshape(1, 2, -1)

    return Values((1, 2, 4 * count), draw)


def create_prior_box_case(params, boxes, variances=(0.1,) * 4, maps=CELL):
    """A PriorBox case whose expected `boxes` are in pixels."""
    expected = [[np.divide(boxes, (200, 100, 200, 100)), [variances] * len(boxes)]]
    return Case("PriorBox", f"prior_box_param {{ {params} }}", [maps, IMAGE], expected=expected)


def create_detection_case(params, bottoms, rows=None):
    params = f"detection_output_param {{ num_classes: 3 {params} }}"
    shapes = rows and [(1, 1, len(rows), 7)]
    return Case("DetectionOutput", params, bottoms, expected=rows and [rows], top_shapes=shapes, **DETECTION_OPTIONS)


def create_selection_case(params, *pairs):
    """A DetectionOutput case that keeps `pairs`, each a (label, prior index)."""
    scores = SCORES.draw(None).reshape(3, 3)
    return create_detection_case(
        params, [ZERO_OFFSETS, SCORES, PRIORS], [[0, c, scores[p, c], *BOXES[p]] for c, p in pairs]
    )


def create_decoding_case(params, box):
    bottoms = [
        create_constant([[1, -1, 0, 4]]),
        create_constant([[0, 0.5, 0]]),
        create_constant([[BOXES[2], VARIANCES]]),
    ]
    return create_detection_case(f"confidence_threshold: 0.1 {params}", bottoms, [[0, 1, 0.5, *box]])


def create_dense_case(params, boxes_per_prior=1):
    return create_detection_case(
        params, [(2, 160 * boxes_per_prior), create_uniform((2, 120), 0, 1), create_random_priors(40)]
    )


def create_yolo_case(params, bottoms, **expectations):
    return Case(
        "Yolov3DetectionOutput",
        f"yolov3_detection_output_param {{ {params} }}",
        bottoms,
        **expectations,
        **DETECTION_OPTIONS,
    )


def create_prior_box_error_case(params, message):
    return ErrorCase("PriorBox", f"prior_box_param {{ {params} }}", [CELL, IMAGE], DefinitionError, message)


DETECTION_OPTIONS = {"has_gradient": False, "is_data_shaped": True}

CASES = [
    create_prior_box_case(
        "min_size: 20 max_size: 80 aspect_ratio: [4, 1, 0.25] variance: [1, 2, 3, 4]",
        [[90, 40, 110, 60], [80, 30, 120, 70], [80, 45, 120, 55], [95, 30, 105, 70]],
        (1, 2, 3, 4),
    ),
    create_prior_box_case(
        "min_size: 120 aspect_ratio: 4 flip: false clip: true", [[40, 0, 160, 100], [0, 20, 200, 80]]
    ),
    create_prior_box_case(
        "min_size: 2 step_h: 10 step_w: 20 offset: 1",
        [[19, 9, 21, 11], [39, 9, 41, 11], [19, 19, 21, 21], [39, 19, 41, 21]],
        maps=(1, 1, 2, 2),
    ),
    create_prior_box_case("min_size: 10 img_size: 50 variance: 0.5", [[80, 40, 120, 60]], (0.5,) * 4),
    create_prior_box_case(
        "width: 4 height: 2 offset_w: [0.25, 0.5] offset_h: [0.5, 0.75]", [[48, 49, 52, 51], [98, 74, 102, 76]]
    ),
    create_selection_case("", (1, 1), (1, 2), (2, 2), (2, 1)),
    create_selection_case("nms_param { nms_threshold: 0.7 } confidence_threshold: 0.25", (1, 1), (1, 0), (2, 2)),
    create_selection_case("nms_param { nms_threshold: 0.7 eta: 0.75 } confidence_threshold: 0.25", (1, 1), (2, 2)),
    create_selection_case("nms_param { top_k: 2 }", (1, 1), (2, 2), (2, 1)),
    create_selection_case("keep_top_k: 2", (1, 1), (2, 2)),
    create_selection_case("background_label_id: -1 confidence_threshold: 0.85", (0, 0), (0, 2)),
    create_detection_case("confidence_threshold: 2", [(2, 12), (2, 9), PRIORS], [[0] + [-1] * 6, [1] + [-1] * 6]),
    create_decoding_case("", [0.625, 0.375, 1, 2.25]),
    create_decoding_case("variance_encoded_in_target: true clip: true", [1, 0, 1, 1]),
    create_decoding_case("code_type: CORNER_SIZE", [0.5625, 0.40625, 1, 2]),
    create_decoding_case(
        "code_type: CENTER_SIZE", [0.5625, 0.78125 - 0.375 * math.e, 1.0625, 0.78125 + 0.375 * math.e]
    ),
    create_dense_case("code_type: CENTER_SIZE keep_top_k: 25 nms_param { top_k: 30 }"),
    create_dense_case("share_location: false confidence_threshold: 0.3 nms_param { nms_threshold: 0.9 eta: 0.9 }", 3),
    create_dense_case("code_type: CENTER_SIZE normalized_bbox: false nms_param { nms_threshold: 0.7 }"),
    Case("Proposal", "proposal_param { pre_nms_topn: 100 post_nms_topn: 12 }", RPN, tops=2, **DETECTION_OPTIONS),
    Case(
        "Proposal",
        "proposal_param { ratio: [0.5, 2] scale: [0.5, 8] feat_stride: 200 }",
        [
            create_constant(np.reshape([0] * 8 + [1, 1, 0.25, 0.75, 1, 1, 0.5, 0], (1, 8, 1, 2))),
            create_constant(np.zeros((1, 16, 1, 2))),
            create_constant([[90, 400, 1]]),
        ],
        # Faster R-CNN's anchors (-84, -40, 99, 55) and (-36, -80, 51, 95), whose far sides its decoding moves by one.
        expected=[[[0, 116, 0, 300, 56], [0, 0, 0, 52, 89], [0, 0, 0, 100, 56], [0, 164, 0, 252, 89]]],
        **DETECTION_OPTIONS,
    ),
    create_yolo_case(YOLO, [(2, 14, 2, 3), (2, 14, 4, 6)]),
    create_yolo_case(f"{YOLO} gaussian_box: true confidence_threshold: 0.2", [(1, 22, 2, 3), (1, 22, 4, 6)]),
    create_yolo_case(
        "num_classes: 2 num_box: 1 mask_group_num: 1 biases: [1, 1, 16, 8] mask: 1 anchors_scale: 32",
        [create_constant(np.reshape([[0, 0], [0, 0], [0, 0], [0, 0], [-50, 50], [0, -1], [0, 0]], (1, 7, 1, 2)))],
        expected=[[0, 2, 0.5, 0.625, 0.375, 0.875, 0.625]],
    ),
]

ERROR_CASES = [
    create_prior_box_error_case("", "needs a min_size"),
    create_prior_box_error_case("min_size: 9 max_size: 9", "must be above min_size"),
    create_prior_box_error_case("min_size: 9 aspect_ratio: 0", "above 0"),
    create_prior_box_error_case("min_size: 9 variance: [1, 2]", "once or four times"),
    create_prior_box_error_case("min_size: 9 step_h: 2", "both step_h and step_w"),
    ErrorCase("DetectionOutput", "", [ZERO_OFFSETS, SCORES, PRIORS], DefinitionError, "num_classes"),
    *(
        ErrorCase("DetectionOutput", "detection_output_param { num_classes: 3 }", bottoms, ShapeError, message)
        for bottoms, message in [
            ([(1, 16), SCORES, PRIORS], "3 priors need 12 offsets.*FaceBoxes"),
            ([ZERO_OFFSETS, (1, 6), PRIORS], "3 priors need 9 scores"),
            ([ZERO_OFFSETS, (2, 9), PRIORS], "differ in batch"),
            ([ZERO_OFFSETS, SCORES, (1, 1, 12)], "priors must have shape"),
        ]
    ),
    ErrorCase("Proposal", "proposal_param { scale: 8 }", RPN, ShapeError, "3 anchors"),
    ErrorCase("Proposal", "", [*RPN[:2], (1, 3)], ShapeError, "im_info"),
    *(
        ErrorCase(
            "Yolov3DetectionOutput", f"yolov3_detection_output_param {{ {params} }}", bottoms, DefinitionError, text
        )
        for params, bottoms, text in [
            (YOLO, [(1, 14, 2, 2)], "mask_group_num"),
            (f"{YOLO} mask: 4", [(1, 14, 2, 2)] * 2, "two biases"),
            (YOLO, [(1, 14, 2, 2), (1, 15, 2, 2)], "must start with"),
        ]
    ),
]
