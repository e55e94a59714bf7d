"""From the predictions of SSD, Faster R-CNN and YOLO to boxes: left, top, right and bottom.

Both backends compile these functions. See `scalars.py` for the rule that they follow.
"""

import math

from jitcaffe.kernels.descriptors.detection import (
    CENTER_SIZE,
    CORNER_SIZE,
    AnchorPredictions,
    CellPredictions,
    PriorPredictions,
)
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.scalars import cast_like, exp
from jitcaffe.kernels.runtime.memory import Pointer


@inline
def _transform_interval(boxes: Pointer, start: float, size: float, shift: float, growth: float) -> tuple[float, float]:
    """Move an interval by `shift * size`, and scale it by `exp(growth)`. `boxes` only gives the dtype."""
    half = cast_like(boxes, 0.5)
    centre = start + size * (half + shift)
    radius = exp(growth) * size * half
    return centre - radius, centre + radius


@inline
def _clamp(value: float, lower_bound: float, upper_bound: float) -> float:
    """A NaN `value` is preserved."""
    bounded = upper_bound if value > upper_bound else value
    return lower_bound if bounded < lower_bound else bounded


@inline
def _get_pixel_offset(x: ImageView, image: int, row: int, column: int) -> int:
    return image * x.batch_stride + row * x.strides[0] + column * x.strides[1]


@inline
def decode_prior_box(boxes: Pointer, box: int, predictions: PriorPredictions, prior: int) -> None:
    """Write the box with index `box`, whose offsets are relative to the prior with index `prior`."""
    offsets, priors = predictions.offsets, predictions.priors
    zero, one = cast_like(boxes, 0), cast_like(boxes, 1)
    for axis in range(2):
        prior_index = 4 * prior + axis
        box_index = 4 * box + axis
        first_offset = cast_like(boxes, offsets[box_index])
        second_offset = cast_like(boxes, offsets[box_index + 2])
        if predictions.uses_variances:
            variance_index = 4 * predictions.prior_count + prior_index
            first_offset *= priors[variance_index]
            second_offset *= priors[variance_index + 2]
        size = priors[prior_index + 2] - priors[prior_index] + predictions.extra_size
        if predictions.code_type == CENTER_SIZE:
            start, end = _transform_interval(boxes, priors[prior_index], size, first_offset, second_offset)
        else:
            unit = size if predictions.code_type == CORNER_SIZE else one
            start = priors[prior_index] + first_offset * unit
            end = priors[prior_index + 2] + second_offset * unit
        boxes[box_index] = _clamp(start, zero, one) if predictions.clips else start
        boxes[box_index + 2] = _clamp(end, zero, one) if predictions.clips else end


@inline
def decode_anchor_box(
    boxes: Pointer, scores: Pointer, box: int, predictions: AnchorPredictions, position: tuple[int, int, int, int]
) -> None:
    """`position` is (image, row, column, anchor). A box with a side below the scaled `min_size` scores -inf."""
    image, row, column, anchor = position
    anchors, offsets, image_info = predictions.anchors, predictions.offsets.start, predictions.image_info
    zero, one = cast_like(boxes, 0), cast_like(boxes, 1)
    info_index = image * predictions.image_info_stride
    min_size = cast_like(boxes, predictions.min_size) * image_info[info_index + 2]
    score_index = _get_pixel_offset(predictions.scores, image, row, column) + predictions.anchor_count + anchor
    scores[box] = predictions.scores.start[score_index]
    for axis in range(2):
        anchor_index = 4 * anchor + axis
        offset_index = _get_pixel_offset(predictions.offsets, image, row, column) + anchor_index
        origin = cast_like(boxes, predictions.feature_stride * (row if axis else column)) + anchors[anchor_index]
        size = anchors[anchor_index + 2] - anchors[anchor_index] + one
        start, end = _transform_interval(boxes, origin, size, offsets[offset_index], offsets[offset_index + 2])
        last_pixel = image_info[info_index + 1 - axis] - one
        start = _clamp(start, zero, last_pixel)
        end = _clamp(end, zero, last_pixel)
        boxes[4 * box + axis] = start
        boxes[4 * box + axis + 2] = end
        if not end - start + one >= min_size:
            scores[box] = cast_like(scores, -math.inf)


@inline
def _load_sigmoid(values: Pointer, index: int) -> float:
    one = cast_like(values, 1)
    return one / (one + exp(-values[index]))


@inline
def decode_cell_box(
    boxes: Pointer,
    scores: Pointer,
    labels: Pointer,
    box: int,
    predictions: CellPredictions,
    position: tuple[int, int, int, int],
) -> None:
    """`position` is (image, row, column, anchor). The score and label are those of the first best class."""
    image, row, column, anchor = position
    x, values, stride = predictions.x, predictions.x.start, predictions.coordinate_stride
    first_index = _get_pixel_offset(x, image, row, column) + anchor * predictions.channels_per_anchor
    objectness_index = first_index + 4 * stride
    best_index = objectness_index + 1
    for index in range(best_index + 1, first_index + predictions.channels_per_anchor):
        best_index = index if values[index] > values[best_index] else best_index
    certainty = cast_like(values, 1)
    if stride == 2:
        for coordinate in range(4):
            certainty -= _load_sigmoid(values, first_index + 2 * coordinate + 1) * cast_like(values, 0.25)
    scores[box] = _load_sigmoid(values, best_index) * _load_sigmoid(values, objectness_index) * certainty
    labels[box] = cast_like(labels, best_index - objectness_index)
    for axis in range(2):
        cell_count = cast_like(boxes, x.sizes[0] if axis else x.sizes[1])
        centre = cast_like(boxes, row if axis else column) + _load_sigmoid(values, first_index + axis * stride)
        size = exp(values[first_index + (axis + 2) * stride]) * predictions.anchors[2 * anchor + axis]
        radius = size * cast_like(boxes, 0.5)
        boxes[4 * box + axis] = (centre - radius) / cell_count
        boxes[4 * box + axis + 2] = (centre + radius) / cell_count
