"""Non-maximum suppression."""

import numpy as np

from jitcaffe.kernels.descriptors.detection import DETECTION_ROW_SIZE, NmsCandidates, NmsConfig, get_max_detections
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op

# `boxes` has shape (images, candidates, 1 or classes, 4), and `scores` holds (images, candidates, classes). `rows` has
# shape (images, capacity, 7), and its first `counts[image]` rows are valid. `labels` replace their class indices.
suppress = Op("suppress", "boxes scores labels", "rows counts")


def _compute_iou(a: np.ndarray, b: np.ndarray, extra_size: float) -> float:
    def compute_area(low: np.ndarray, high: np.ndarray) -> float:
        return np.maximum(high - low + extra_size, 0).prod()

    intersection = compute_area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
    return intersection and intersection / (compute_area(a[:2], a[2:]) + compute_area(b[:2], b[2:]) - intersection)


def _select_boxes(boxes: np.ndarray, scores: np.ndarray, rule: NmsConfig) -> list[int]:
    kept: list[int] = []
    iou_threshold = rule.overlap_threshold
    ranked = [candidate for candidate in np.argsort(-scores, kind="stable") if scores[candidate] > rule.score_threshold]
    for candidate in ranked[: rule.max_candidates]:
        if all(_compute_iou(boxes[candidate], boxes[other], rule.extra_size) <= iou_threshold for other in kept):
            kept.append(candidate)
            iou_threshold *= rule.decay if iou_threshold > 0.5 else 1
    return kept


@suppress.register_reference
def _suppress_reference(
    boxes: np.ndarray, scores: np.ndarray, classes: int, rule: NmsConfig, labels: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    image_count, candidate_count = boxes.shape[:2]
    boxes = np.broadcast_to(boxes, (image_count, candidate_count, classes, 4))
    scores = scores.reshape(image_count, candidate_count, classes)
    rows = np.zeros((image_count, get_max_detections(rule, candidate_count, classes), DETECTION_ROW_SIZE))
    counts = np.zeros(image_count)
    for n in range(image_count):
        kept = [
            (label, candidate)
            for label in range(classes)
            if label != rule.background
            for candidate in _select_boxes(boxes[n, :, label], scores[n, :, label], rule)
        ]
        best = np.argsort([-scores[n, candidate, label] for label, candidate in kept], kind="stable")[
            : rule.max_detections
        ]
        for row, (label, candidate) in zip(rows[n], (kept[index] for index in sorted(best)), strict=False):
            output_label = label if labels is None else labels[n, candidate]
            row[:] = n, output_label, scores[n, candidate, label], *boxes[n, candidate, label]
        counts[n] = len(best)
    return {"rows": rows, "counts": counts}


@suppress.register_forward()
def _suppress_forward(context: LoweringContext) -> list[Step]:
    image_count, candidate_count, boxes_per_candidate, _ = context.shapes["boxes"]
    classes = context.attributes["classes"]
    candidates = NmsCandidates(
        context.input("scores"), context.input("boxes"), image_count, candidate_count, classes, boxes_per_candidate
    )
    labels = context.input("labels")
    return context.backend.host.suppress_non_maxima(
        candidates, labels, context.attributes["rule"], context.output("rows"), context.output("counts")
    )
