"""Prior and anchor boxes, and the decoding of predicted offsets. A box is (left, top, right, bottom)."""

from typing import Any

import numpy as np

from jitcaffe.kernels.descriptors import detection
from jitcaffe.kernels.runtime.memory import wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op

Pair = tuple[float, float]  # (x, y) or (width, height)

# SSD's priors, of shape (2, rows, columns, sizes, centres, 4): the boxes, normalised by the image size, and then their
# variances. They depend only on the attributes.
prior_boxes = Op("prior_boxes", "")


@prior_boxes.register_reference
def _compute_prior_table(
    cells: tuple[int, int],
    step: Pair,
    image: Pair,
    sizes: tuple[Pair, ...],
    centres: tuple[Pair, ...],
    variances: tuple[float, ...],
    clips: bool,
) -> np.ndarray:
    corners = np.dstack(np.meshgrid(*map(np.arange, cells)))
    box_centres = (corners[:, :, None, None] + centres) * step
    half_sizes = np.array(sizes)[:, None] / 2
    boxes = np.concatenate([(box_centres - half_sizes) / image, (box_centres + half_sizes) / image], -1)
    return np.stack([boxes.clip(0, 1) if clips else boxes, np.broadcast_to(variances, boxes.shape)])


@prior_boxes.register_forward()
def _prior_boxes_forward(context: LoweringContext) -> list[Step]:
    table = np.ascontiguousarray(_compute_prior_table(**context.attributes), context.dtype)
    return context.backend.copy_strided(context.output("y"), wrap_array(table), [(table.size, 1, 1)])


def _apply_box_offsets(boxes: np.ndarray, offsets: np.ndarray, extra_size: float) -> np.ndarray:
    size = boxes[..., 2:] - boxes[..., :2] + extra_size
    centre = boxes[..., :2] + size / 2 + offsets[..., :2] * size
    half_size = np.exp(offsets[..., 2:]) * size / 2
    return np.concatenate([centre - half_size, centre + half_size], -1)


# SSD. `offsets` and `y` hold (images, priors, boxes_per_prior, 4). `priors` has shape (1, 1 or 2, priors * 4).
decode_priors = Op("decode_priors", "offsets priors")


@decode_priors.register_reference
def _decode_priors_reference(
    offsets: np.ndarray, priors: np.ndarray, code: int, uses_variances: bool, extra_size: float, clips: bool
) -> np.ndarray:
    table = priors[0].reshape(priors.shape[1], -1, 1, 4)
    offsets = offsets.reshape(len(offsets), table.shape[1], -1, 4) * (table[1] if uses_variances else 1)
    sizes = np.tile(table[0, ..., 2:] - table[0, ..., :2] + extra_size, 2)
    boxes = {
        detection.CORNER: table[0] + offsets,
        detection.CORNER_SIZE: table[0] + offsets * sizes,
        detection.CENTER_SIZE: _apply_box_offsets(table[0], offsets, extra_size),
    }[code]
    return boxes.clip(0, 1) if clips else boxes


@decode_priors.register_forward()
def _decode_priors_forward(context: LoweringContext) -> list[Step]:
    image_count, prior_count, boxes_per_prior, _ = context.shapes["y"]
    predictions = detection.PriorPredictions(
        offsets=context.input("offsets"),
        priors=context.input("priors"),
        image_count=image_count,
        prior_count=prior_count,
        boxes_per_prior=boxes_per_prior,
        code_type=context.attributes["code"],
        uses_variances=context.attributes["uses_variances"],
        clips=context.attributes["clips"],
        extra_size=context.dtype.type(context.attributes["extra_size"]),
    )
    return [context.backend.decode_priors(context.output("y"), predictions)]


# Faster R-CNN. `chances` has a background score map per anchor, then an object score map per anchor. `sizes` is
# im_info: each row starts with an image's height, width and scale. Candidates are ordered (row, column, anchor).
decode_anchors = Op("decode_anchors", "chances offsets sizes", "boxes scores")


@decode_anchors.register_reference
def _decode_anchors_reference(
    chances: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, anchors: Any, stride: int, least_size: int
) -> dict[str, np.ndarray]:
    image_count, _, rows, columns = offsets.shape
    sizes = sizes.reshape(image_count, 1, 1, 1, -1)
    corners = np.dstack(2 * list(np.meshgrid(np.arange(columns), np.arange(rows)))) * stride
    offsets = offsets.transpose(0, 2, 3, 1).reshape(image_count, rows, columns, -1, 4)
    boxes = _apply_box_offsets(corners[:, :, None] + anchors, offsets, 1)
    boxes = np.maximum(np.minimum(boxes, sizes[..., [1, 0, 1, 0]] - 1), 0)
    is_large = (boxes[..., 2:] - boxes[..., :2] + 1 >= least_size * sizes[..., 2:3]).all(-1)
    return {"boxes": boxes, "scores": np.where(is_large, chances[:, len(anchors) :].transpose(0, 2, 3, 1), -np.inf)}


@decode_anchors.register_forward()
def _decode_anchors_forward(context: LoweringContext) -> list[Step]:
    anchors = np.array(context.attributes["anchors"], context.dtype)
    predictions = detection.AnchorPredictions(
        scores=context.get_input_image("chances"),
        offsets=context.get_input_image("offsets"),
        image_info=context.input("sizes"),
        image_info_stride=context.count("sizes") // max(context.shapes["offsets"][0], 1),
        anchors=wrap_array(anchors),
        anchor_count=len(anchors),
        feature_stride=context.attributes["stride"],
        min_size=context.attributes["least_size"],
    )
    return [context.backend.decode_anchors(context.output("boxes"), context.output("scores"), predictions)]


# YOLO. For each of the `anchors`, whose sizes are in grid cells, `x` has channels for four coordinates, the objectness
# and the classes. With `is_gaussian`, an uncertainty follows each coordinate. Labels start at 1.
decode_cells = Op("decode_cells", "x", "boxes scores labels")


@decode_cells.register_reference
def _decode_cells_reference(x: np.ndarray, anchors: tuple[Pair, ...], is_gaussian: bool) -> dict[str, np.ndarray]:
    image_count, _, rows, columns = x.shape
    coordinate_stride = 2 if is_gaussian else 1
    x = x.transpose(0, 2, 3, 1).reshape(image_count, rows, columns, len(anchors), -1)
    probabilities = 1 / (1 + np.exp(-x))
    corners = np.dstack(np.meshgrid(np.arange(columns), np.arange(rows)))
    centres = corners[:, :, None] + probabilities[..., [0, coordinate_stride]]
    half_sizes = np.exp(x[..., [2 * coordinate_stride, 3 * coordinate_stride]]) * anchors / 2
    class_probabilities = probabilities[..., 4 * coordinate_stride + 1 :]
    certainty = 1 - probabilities[..., 1:8:2].mean(-1) if is_gaussian else 1
    return {
        "boxes": np.concatenate([centres - half_sizes, centres + half_sizes], -1) / (columns, rows, columns, rows),
        "scores": class_probabilities.max(-1) * probabilities[..., 4 * coordinate_stride] * certainty,
        "labels": class_probabilities.argmax(-1) + 1,
    }


@decode_cells.register_forward()
def _decode_cells_forward(context: LoweringContext) -> list[Step]:
    anchors = np.array(context.attributes["anchors"], context.dtype)
    predictions = detection.CellPredictions(
        x=context.get_input_image("x"),
        anchors=wrap_array(anchors),
        anchor_count=len(anchors),
        channels_per_anchor=context.shapes["x"][1] // len(anchors),
        coordinate_stride=2 if context.attributes["is_gaussian"] else 1,
    )
    return [
        context.backend.decode_cells(
            context.output("boxes"), context.output("scores"), context.output("labels"), predictions
        )
    ]
