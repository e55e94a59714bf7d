"""Rules for the layers that find boxes: their decoding, the suppression, and the rows that they give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.export.dynamic_sizes import multiply_sizes, require_static
from jitcaffe.export.graph import FLOAT, Tensor, as_int64
from jitcaffe.export.rules import op_rules, register_rule
from jitcaffe.kernels.descriptors import detection
from jitcaffe.kernels.descriptors.detection import DETECTION_ROW_SIZE, NmsConfig
from jitcaffe.layer_types.forks.rcnn import Proposal
from jitcaffe.layer_types.forks.ssd import DetectionOutput
from jitcaffe.layer_types.forks.yolo import Yolov3DetectionOutput
from jitcaffe.ops import forks

op_rules[forks.prior_boxes] = lambda graph, shapes, **attributes: graph.constant(
    forks.prior_boxes.reference(**attributes).reshape(shapes["y"])
)


def _split_corners(boxes: Tensor) -> list[Tensor]:
    return boxes.graph.add_multi_output("Split", 2, boxes, axis=-1)


def _create_boxes(centres: Tensor, sizes: Tensor) -> Tensor:
    halves = sizes * 0.5
    return (centres - halves).apply("Concat", centres + halves, axis=-1)


def _apply_offsets(boxes: Tensor, offsets: Tensor, extra_size: float) -> Tensor:
    (low, high), (shift, growth) = _split_corners(boxes), _split_corners(offsets)
    sizes = (high - low).linear(1, extra_size)
    return _create_boxes(low + sizes * 0.5 + shift * sizes, growth.apply("Exp") * sizes)


@register_rule(forks.decode_priors)
def _decode_priors(
    offsets: Tensor,
    priors: Tensor,
    code: int,
    uses_variances: bool,
    extra_size: float,
    clips: bool,
    shapes: Mapping[str, Shape],
) -> Tensor:
    table = priors.reshape(*priors.sizes[:2], shapes["y"][1], 1, 4).take(0, 0)
    boxes, offsets = table.take(0, 0), offsets.reshape(*shapes["y"])
    offsets = offsets * table.take(1, 0) if uses_variances else offsets
    if code == detection.CENTER_SIZE:
        boxes = _apply_offsets(boxes, offsets, extra_size)
    elif code == detection.CORNER_SIZE:
        boxes += offsets * (boxes.take([2, 3, 2, 3], -1) - boxes.take([0, 1, 0, 1], -1)).linear(1, extra_size)
    else:
        boxes += offsets
    return (boxes.apply("Clip", 0, 1) if clips else boxes).as_declared()


def _group_by_anchor(maps: Tensor, anchors: int) -> Tensor:
    """As (images, rows, columns, anchors, each anchor's channels)."""
    images, channels, rows, columns = maps.sizes
    return maps.transpose(0, 2, 3, 1).reshape(images, rows, columns, anchors, channels // anchors)


def _get_cell_corners(maps: Tensor) -> np.ndarray:
    """The (x, y) of each cell, as (rows, columns, 1, 2)."""
    return np.dstack(np.meshgrid(*map(np.arange, require_static(*maps.sizes[:1:-1]))))[:, :, None].astype(float)


@register_rule(forks.decode_anchors)
def _decode_anchors(
    chances: Tensor, offsets: Tensor, sizes: Tensor, anchors: Sequence[Any], stride: int, least_size: int
) -> dict[str, Tensor]:
    starts = offsets.graph.constant(np.tile(_get_cell_corners(offsets), 2) * stride + anchors)
    images = offsets.sizes[0]
    sizes = sizes.reshape(images, 1, 1, 1, multiply_sizes(sizes.sizes) // images)
    boxes = _apply_offsets(starts, _group_by_anchor(offsets, len(anchors)), 1)
    boxes = boxes.apply("Min", sizes.take([1, 0, 1, 0], -1) - 1).apply("Max", 0)
    low, high = _split_corners(boxes)
    is_large = (high - low + 1).apply("ReduceMin", axes=[-1], keepdims=0) >= sizes.take(2, -1) * least_size
    scores = chances.slice(1, len(anchors)).transpose(0, 2, 3, 1)
    return {"boxes": boxes, "scores": is_large.apply("Where", scores, -np.inf)}


@register_rule(forks.decode_cells)
def _decode_cells(x: Tensor, anchors: Sequence[Any], is_gaussian: bool) -> dict[str, Tensor]:
    values, step = _group_by_anchor(x, len(anchors)), 1 + is_gaussian
    probabilities, classes = values.apply("Sigmoid"), values.slice(-1, 4 * step + 1)
    centres, sizes = (
        probabilities.take([0, step], -1) + _get_cell_corners(x),
        values.take([2 * step, 3 * step], -1).apply("Exp"),
    )
    scores = classes.apply("ReduceMax", axes=[-1], keepdims=0).apply("Sigmoid") * probabilities.take(4 * step, -1)
    if is_gaussian:
        scores *= 1 - probabilities.take([1, 3, 5, 7], -1).apply("ReduceMean", axes=[-1], keepdims=0)
    labels = classes.apply("ArgMax", axis=-1, keepdims=0).cast(FLOAT) + 1
    return {"boxes": _create_boxes(centres, sizes * anchors) / (x.sizes[:1:-1] * 2), "scores": scores, "labels": labels}


def _suppress_scores(boxes: Tensor, scores: Tensor, rule: NmsConfig) -> Tensor:
    """The scores, with minus infinity for each box that is suppressed. Each row is suppressed independently."""
    low, high = _split_corners(boxes)
    # ONNX would turn a box with crossed corners around, where Caffe gives it no area.
    areas = low.apply("Concat", high.linear(1, rule.extra_size).apply("Max", low), axis=-1)
    max_kept = as_int64([min(rule.max_detections, scores.sizes[1])])
    chosen = areas.apply(
        "NonMaxSuppression", scores.unsqueeze(1), max_kept, [min(rule.overlap_threshold, 1)], [rule.score_threshold]
    )
    positions = chosen.take([0, 2], 1)
    return scores.filled(-np.inf).apply("ScatterND", positions, scores.apply("GatherND", positions))


@register_rule(forks.suppress)
def _suppress(
    boxes: Tensor, scores: Tensor, classes: int, rule: NmsConfig, labels: Tensor | None = None
) -> dict[str, Tensor]:
    """Its `rows` are only those in use."""
    graph, (images, positions, boxes_per_location, _) = boxes.graph, boxes.sizes
    count, group_count = min(rule.max_candidates, *require_static(positions)), multiply_sizes((images, classes))
    scores = scores.reshape(images, positions, classes).transpose(0, 2, 1)
    thresholds = np.where(np.arange(classes) == rule.background, np.inf, rule.score_threshold)[:, None]
    scores, ranking = graph.add_multi_output(
        "TopK", 2, (scores > thresholds).apply("Where", scores, -np.inf), as_int64([count])
    )
    ranking = ranking.with_shape((images, classes, count))
    indices = ranking * as_int64(boxes_per_location) + as_int64(np.arange(classes)[:, None] % boxes_per_location)
    boxes = boxes.reshape(images, positions * boxes_per_location, 4).apply(
        "GatherND", indices.unsqueeze(3), batch_dims=1
    )
    scores = _suppress_scores(boxes.reshape(group_count, count, 4), scores.reshape(group_count, count), rule)
    scores = scores.reshape(images, classes * count)
    if rule.max_detections < classes * count:
        best, where = graph.add_multi_output("TopK", 2, scores, as_int64([rule.max_detections]))
        scores = scores.filled(-np.inf).apply("ScatterElements", where, best, axis=1)
    is_kept = scores > -np.inf
    kept = is_kept.apply("NonZero").transpose(1, 0)
    if labels:
        labels = labels.apply("GatherElements", ranking.reshape(images, classes * count), axis=1).unsqueeze(2)
    columns = (
        kept.slice(1, 0, 1).cast(FLOAT),
        labels.apply("GatherND", kept) if labels else (kept.slice(1, 1) / as_int64(count)).cast(FLOAT),
        scores.unsqueeze(2).apply("GatherND", kept),
        boxes.reshape(images, classes * count, 4).apply("GatherND", kept),
    )
    counts = is_kept.cast(FLOAT).apply("ReduceSum", as_int64([1]), keepdims=0)
    return {"rows": graph.add("Concat", *columns, axis=1), "counts": counts}


@register_rule(DetectionOutput, Yolov3DetectionOutput)
def _detections(rows: Tensor, counts: Tensor) -> list[Tensor]:
    placeholder_rows = counts.arange_along(0).unsqueeze(1).apply("Pad", as_int64([0, 0, 0, DETECTION_ROW_SIZE - 1]), -1)
    is_empty = (counts.apply("ReduceSum") < 1).apply("Expand", counts.apply("Shape"))
    return [rows.apply("Concat", placeholder_rows.apply("Compress", is_empty, axis=0), axis=0).unsqueeze(0, 1)]


@register_rule(Proposal)
def _proposals(rows: Tensor, counts: Tensor) -> list[Tensor]:
    return [rows.take([0, 3, 4, 5, 6], 1), rows.slice(1, 2, 3)]
