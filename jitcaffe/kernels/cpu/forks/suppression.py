"""Greedy non-maximum suppression. A box is four numbers: left, top, right and bottom."""

from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, allocate_per_worker, kernel
from jitcaffe.kernels.descriptors.detection import DETECTION_ROW_SIZE, NmsCandidates, NmsConfig, get_max_detections
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch


class _Survivors(NamedTuple):
    """For each image and class, a count and that many locations, best first."""

    counts: Pointer
    locations: Pointer
    capacity_per_class: int


@inline
def _get_box(candidates: NmsCandidates, image: int, location: int, label: int) -> Pointer:
    return candidates.boxes + 4 * (
        (image * candidates.location_count + location) * candidates.boxes_per_location
        + label % candidates.boxes_per_location
    )


@inline
def _get_score(candidates: NmsCandidates, image: int, location: int, label: int) -> float:
    return candidates.scores[(image * candidates.location_count + location) * candidates.classes + label]


@inline
def _is_before(score: float, location: int, other_score: float, other_location: int) -> bool:
    return (score > other_score) | ((score == other_score) & (location < other_location))


@inline
def _sift_down(scores: Pointer, locations: Pointer, count: int, start: int, score: float, location: int) -> None:
    """Put a candidate into a heap's free node `start`, or below it."""
    node = start
    while 2 * node + 1 < count:
        child = 2 * node + 1
        if child + 1 < count:
            child += _is_before(scores[child + 1], locations[child + 1], scores[child], locations[child])
        if _is_before(score, location, scores[child], locations[child]):
            break
        scores[node], locations[node], node = scores[child], locations[child], child
    scores[node], locations[node] = score, location


@inline
def _compute_area(box: Pointer, extra: float) -> float:
    return max(box[2] - box[0] + extra, 0) * max(box[3] - box[1] + extra, 0)


@inline
def _overlaps_any(box: Pointer, kept: Pointer, capacity_per_class: int, count: int, limit: float, extra: float) -> bool:
    """`kept` has a row for each coordinate and one for the areas. Without a branch, the loop becomes vector code."""
    left, top, right, bottom, area, overlaps = box[0], box[1], box[2], box[3], _compute_area(box, extra), False
    for index in range(count):
        width = min(right, kept[2 * capacity_per_class + index]) - max(left, kept[index]) + extra
        height = min(bottom, kept[3 * capacity_per_class + index]) - max(top, kept[capacity_per_class + index]) + extra
        intersection = max(width, 0) * max(height, 0)
        overlaps |= intersection > limit * (area + kept[4 * capacity_per_class + index] - intersection)
    return overlaps


@kernel
def _suppress_non_maxima(
    task: int,
    candidates: NmsCandidates,
    rule: NmsConfig,
    survivors: _Survivors,
    scores: Pointer,
    locations: Pointer,
    kept: Pointer,
) -> None:
    """A heap sorts only as many candidates as are looked at."""
    image, label = divmod(task, candidates.classes)
    heap_size, count, limit, capacity_per_class = 0, 0, rule.overlap_threshold, survivors.capacity_per_class
    for location in range(candidates.location_count * (label != rule.background)):
        score = _get_score(candidates, image, location, label)
        if score > rule.score_threshold:
            scores[heap_size], locations[heap_size] = score, location
            heap_size += 1
    for node in range(heap_size // 2 - 1, -1, -1):
        _sift_down(scores, locations, heap_size, node, scores[node], locations[node])
    for remaining in range(heap_size - 1, max(heap_size - rule.max_candidates, 0) - 1, -1):
        if count == capacity_per_class:
            break
        location = locations[0]
        _sift_down(scores, locations, remaining, 0, scores[remaining], locations[remaining])
        box = _get_box(candidates, image, location, label)
        if not _overlaps_any(box, kept, capacity_per_class, count, limit, rule.extra_size):
            for side in range(4):
                kept[side * capacity_per_class + count] = box[side]
            kept[4 * capacity_per_class + count] = _compute_area(box, rule.extra_size)
            survivors.locations[task * capacity_per_class + count] = location
            count += 1
            if rule.decay < 1 and limit > 0.5:
                limit *= rule.decay
    survivors.counts[task] = count


@kernel
def _write_top_detections(
    image: int,
    candidates: NmsCandidates,
    labels: Pointer,
    survivors: _Survivors,
    selected_counts: Pointer,
    rows: Pointer,
    capacity: int,
    counts: Pointer,
) -> None:
    first, total = image * candidates.classes, 0
    for label in range(candidates.classes):
        selected_counts[label] = 0
    while total < capacity:  # each class is in order already, so the best of all is at the head of one
        best, best_score = -1, -np.inf
        for label in range(candidates.classes):
            if selected_counts[label] < survivors.counts[first + label]:
                location = survivors.locations[(first + label) * survivors.capacity_per_class + selected_counts[label]]
                score = _get_score(candidates, image, location, label)
                if score > best_score:
                    best, best_score = label, score
        if best < 0:
            break
        selected_counts[best] += 1
        total += 1
    counts[image] = total
    row = rows + image * capacity * DETECTION_ROW_SIZE
    for label in range(candidates.classes):
        for index in range(selected_counts[label]):
            location = survivors.locations[(first + label) * survivors.capacity_per_class + index]
            row[0], row[2] = image, _get_score(candidates, image, location, label)
            row[1] = labels[image * candidates.location_count + location] if labels else label
            for side in range(4):
                row[3 + side] = _get_box(candidates, image, location, label)[side]
            row = row + DETECTION_ROW_SIZE
    for index in range((capacity - total) * DETECTION_ROW_SIZE):
        row[index] = 0


def suppress_non_maxima(
    candidates: NmsCandidates, labels: Pointer, rule: NmsConfig, rows: Pointer, counts: Pointer
) -> list[KernelCall]:
    lists = candidates.images * candidates.classes
    capacity_per_class = get_max_detections(rule, candidates.location_count, 1)
    survivors = _Survivors(
        allocate_scratch(lists, np.int64), allocate_scratch(lists * capacity_per_class, np.int64), capacity_per_class
    )
    heap = (
        allocate_per_worker(candidates.location_count, rows.dtype),
        allocate_per_worker(candidates.location_count, np.int64),
    )
    capacity, selected_counts = (
        get_max_detections(rule, candidates.location_count, candidates.classes),
        allocate_per_worker(candidates.classes, np.int64),
    )
    return [
        _suppress_non_maxima(
            lists, candidates, rule, survivors, *heap, allocate_per_worker(5 * capacity_per_class, rows.dtype)
        ),
        _write_top_detections(
            candidates.images, candidates, labels, survivors, selected_counts, rows, capacity, counts
        ),
    ]
