"""The boxes of the Single Shot Detector: PriorBox and DetectionOutput."""

import math

from google.protobuf.message import Message

from jitcaffe import ops
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.detection import DETECTION_ROW_SIZE, NmsConfig
from jitcaffe.layer_types.forks.bases import NO_LIMIT, DetectionLayer, OutOfPlaceLayer
from jitcaffe.layer_types.layer import Blobs, between, exactly
from jitcaffe.layer_types.registry import register_fork_layer
from jitcaffe.layer_types.windows import get_spatial_shape
from jitcaffe.ops import forks
from jitcaffe.ops.forks.boxes import Pair
from jitcaffe.proto.caffe_pb2 import PriorBoxParameter


def _read_size_pair(param: Message, square_field: str, width_field: str, height_field: str) -> Pair | None:
    """Return (width, height) from `square_field`, or from `width_field` and `height_field`; None if all are unset."""
    if not any(map(param.HasField, (square_field, width_field, height_field))):
        return None
    names = (square_field, square_field) if param.HasField(square_field) else (width_field, height_field)
    pair = getattr(param, names[0]), getattr(param, names[1])
    if not min(pair) > 0 or (param.HasField(square_field) and any(map(param.HasField, (width_field, height_field)))):
        raise DefinitionError(
            f"prior_box_param needs either {square_field}, or both {height_field} and {width_field}, above 0"
        )
    return pair


def _compute_prior_sizes(param: PriorBoxParameter) -> list[Pair]:
    numbers = (*param.min_size, *param.max_size, *param.aspect_ratio, *param.width, *param.height, *param.variance)
    if not all(0 < number < math.inf for number in numbers):
        raise DefinitionError("sizes, aspect ratios and variances must be above 0")
    if param.width or param.height:
        if len(param.width) != len(param.height) or param.min_size or param.max_size or param.aspect_ratio:
            raise DefinitionError("width and height go in pairs, and without min_size, max_size or aspect_ratio")
        return list(zip(param.width, param.height, strict=True))
    if not param.min_size or len(param.max_size) not in (0, len(param.min_size)):
        raise DefinitionError("prior_box_param needs a min_size, and either no max_size or one for each min_size")
    ratios = [1.0]
    sizes = []
    for ratio in param.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    for index, min_size in enumerate(param.min_size):
        sizes.append((min_size, min_size))
        if param.max_size:
            max_size = param.max_size[index]
            if max_size <= min_size:
                raise DefinitionError(f"max_size ({max_size:g}) must be above min_size ({min_size:g})")
            mean_size = math.sqrt(min_size * max_size)
            sizes.append((mean_size, mean_size))
        sizes += [(min_size * math.sqrt(ratio), min_size / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


@register_fork_layer("PriorBox")
class PriorBox(OutOfPlaceLayer):
    """SSD's default boxes for each cell of the first bottom, as fractions of the second's size."""

    bottoms = exactly(2)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.prior_box_param
        grid_size = get_spatial_shape(bottom[0])[::-1]  # (width, height)
        image_size = _read_size_pair(param, "img_size", "img_w", "img_h") or get_spatial_shape(bottom[1])[::-1]
        if not all((*grid_size, *image_size)):
            raise ShapeError(
                f"the bottoms need a nonzero height and width, but the shapes are {bottom[0].shape} and "
                f"{bottom[1].shape}"
            )
        if len(param.variance) not in (0, 1, 4):
            raise DefinitionError("variance must be specified once or four times")
        if len(param.offset_w) != len(param.offset_h) or (param.offset_w and param.HasField("offset")):
            raise DefinitionError("offset_h and offset_w go in pairs, and without offset")
        default_step = (image_size[0] / grid_size[0], image_size[1] / grid_size[1])
        sizes = tuple(_compute_prior_sizes(param))
        centres = tuple(zip(param.offset_w, param.offset_h, strict=True)) or ((param.offset, param.offset),)
        top[0].reshape(1, 2, math.prod(grid_size) * len(sizes) * len(centres) * 4)
        self.apply(
            forks.prior_boxes,
            y=top[0],
            cells=grid_size,
            step=_read_size_pair(param, "step", "step_w", "step_h") or default_step,
            image=image_size,
            sizes=sizes,
            centres=centres,
            variances=tuple(param.variance) or (0.1,),
            clips=param.clip,
        )
        for x in bottom:
            self.apply(ops.discard, x=x)


@register_fork_layer("DetectionOutput")
class DetectionOutput(DetectionLayer):
    """SSD's detections, from offsets, scores and priors: rows of image, label, score and box."""

    bottoms = between(3, 4)  # the fourth is the input image, which SSD uses only for visualization

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        param = self.param.detection_output_param
        nms = param.nms_param
        if not param.num_classes:
            raise DefinitionError("num_classes must be specified, and above 0")
        if not (nms.nms_threshold >= 0 and 0 < nms.eta <= 1):
            raise DefinitionError("nms_threshold must be at least 0, and eta above 0 and at most 1")
        self._rule = NmsConfig(
            score_threshold=param.confidence_threshold if param.HasField("confidence_threshold") else -math.inf,
            max_candidates=nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else NO_LIMIT,
            overlap_threshold=nms.nms_threshold,
            max_detections=param.keep_top_k if param.keep_top_k >= 0 else NO_LIMIT,
            decay=nms.eta,
            background=param.background_label_id,
            extra_size=float(not param.normalized_bbox),
        )

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.detection_output_param
        offsets, scores, priors = bottom[:3]
        uses_variances = not param.variance_encoded_in_target
        class_count = param.num_classes
        if len(priors.shape) < 3 or priors.shape[1] <= uses_variances or not priors.count or priors.shape[2] % 4:
            raise ShapeError(f"the priors must have shape (1, 2, 4 * boxes), but have {priors.shape}")
        prior_count = math.prod(priors.shape[2:]) // 4
        boxes_per_prior = 1 if param.share_location else class_count
        if not offsets.shape or offsets.shape[:1] != scores.shape[:1]:
            raise ShapeError(f"offsets of shape {offsets.shape} and scores of shape {scores.shape} differ in batch")
        for name, blob, values_per_prior in ("offsets", offsets, 4 * boxes_per_prior), ("scores", scores, class_count):
            if math.prod(blob.shape[1:]) != prior_count * values_per_prior:
                raise ShapeError(
                    f"{prior_count} priors need {prior_count * values_per_prior} {name} per image, but these have "
                    f"shape {blob.shape}; the net may come from a fork with another PriorBox, such as FaceBoxes or "
                    "TextBoxes"
                )
        boxes = self.hidden("boxes", (offsets.shape[0], prior_count, boxes_per_prior, 4))
        attributes = {"code": param.code_type, "extra_size": self._rule.extra_size, "clips": param.clip}
        top[0].reshape(1, 1, 1, DETECTION_ROW_SIZE)
        self.apply(
            forks.decode_priors, offsets=offsets, priors=priors, y=boxes, uses_variances=uses_variances, **attributes
        )
        self.apply_nms(boxes, scores, class_count, self._rule)
