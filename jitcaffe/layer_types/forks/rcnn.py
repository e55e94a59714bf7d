"""The layers of Fast R-CNN, Faster R-CNN and R-FCN."""

import ast
import math
import re

import numpy as np

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.detection import NmsConfig
from jitcaffe.layer_types.forks.bases import NO_LIMIT, DetectionLayer, OutOfPlaceLayer
from jitcaffe.layer_types.layer import Blobs, between, exactly
from jitcaffe.layer_types.registry import register_fork_layer
from jitcaffe.layer_types.windows import get_spatial_shape
from jitcaffe.ops import forks
from jitcaffe.proto.caffe_pb2 import TRAIN, LayerParameter, ProposalParameter


class _RegionPooling(OutOfPlaceLayer):
    bottoms = exactly(2)
    label_bottoms = (1,)

    def validate_regions(self, x: Blob, regions: Blob, scale: float) -> int:
        """Check the inputs, and return the number of regions."""
        get_spatial_shape(x)
        if not 0 < scale < math.inf:
            raise DefinitionError(f"spatial_scale must be above 0, but is {scale:g}")
        if math.prod(regions.shape[1:]) != 5:
            raise ShapeError(f"each region must be an image index and 4 coordinates, but the shape is {regions.shape}")
        self.apply(ops.discard, x=regions)
        return regions.shape[0]


@register_fork_layer("ROIPooling")
class ROIPooling(_RegionPooling):
    """Max pooling over a grid of bins, for each region of interest in the second bottom."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.roi_pooling_param
        x, regions = bottom
        bins = (param.pooled_h, param.pooled_w)
        scale = param.spatial_scale
        if not all(bins):
            raise DefinitionError("pooled_h and pooled_w must be specified, and above 0")
        top[0].reshape(self.validate_regions(x, regions, scale), x.shape[1], *bins)
        choices = self.hidden("choices", top[0].shape)
        self.apply(forks.region_pool, x=x, regions=regions, y=top[0], choices=choices, bins=bins, scale=scale)


@register_fork_layer("PSROIPooling")
class PSROIPooling(_RegionPooling):
    """R-FCN's position-sensitive average pooling, in which each bin of a region reads different channels."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.psroi_pooling_param
        x, regions = bottom
        bins = (param.group_size, param.group_size)
        scale = param.spatial_scale
        if min(param.output_dim, param.group_size) < 1:
            raise DefinitionError("output_dim and group_size must be specified, and above 0")
        top[0].reshape(self.validate_regions(x, regions, scale), param.output_dim, *bins)
        if x.shape[1] != (channels := math.prod(top[0].shape[1:])):
            raise ShapeError(f"output_dim and group_size need {channels} channels, but the input's shape is {x.shape}")
        self.apply(forks.position_sensitive_pool, x=x, regions=regions, y=top[0], bins=bins, scale=scale)


@register_fork_layer("SmoothL1Loss")
class SmoothL1Loss(OutOfPlaceLayer):
    """The Huber loss. The optional third and fourth bottoms weight its differences and its terms."""

    bottoms = between(2, 4)
    is_loss = True
    label_bottoms = (2, 3)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        a, b, *weights = bottom
        sigma = self.param.smooth_l1_loss_param.sigma
        if not 0 < abs(sigma) < math.inf:
            raise DefinitionError(f"sigma must be above 0, but is {sigma:g}")
        if not a.shape or any((x.shape[:1], x.count) != (a.shape[:1], a.count) for x in bottom):
            raise ShapeError(f"the bottoms must agree in batch and size, but have shapes {[x.shape for x in bottom]}")
        differences = self.hidden("differences", a.shape)
        terms = self.hidden("terms", a.shape)
        top[0].reshape(())
        self.apply(ops.weighted_add, a=a, b=b, y=differences, a_weight=1, b_weight=-1)
        differences = self._apply_weights("inside", differences, weights[:1])
        self.apply(forks.smooth_l1, x=differences, y=terms, sharpness=sigma**2)
        terms = self._apply_weights("outside", terms, weights[1:])
        self.apply(ops.sum_of_values, x=terms, y=top[0], rows=1, factor=1 / max(a.shape[0], 1))

    def _apply_weights(self, name: str, x: Blob, weights: Blobs) -> Blob:
        if not weights:
            return x
        y = self.hidden(name, x.shape)
        self.apply(ops.multiply, a=x, b=weights[0], y=y)
        return y


def _generate_anchors(param: ProposalParameter) -> tuple[tuple[float, ...], ...]:
    """Return the anchor boxes of grid cell (0, 0): one per aspect ratio (height / width) and scale."""
    ratios = param.ratio or (0.5, 1, 2)
    scales = param.scale or (8, 16, 32)
    if not all(0 < number < math.inf for number in (*ratios, *scales, param.base_size)):
        raise DefinitionError("base_size, ratio and scale must be above 0")
    centre = (param.base_size - 1) / 2
    anchors = []
    for ratio in ratios:
        width = round(param.base_size / math.sqrt(ratio))
        height = round(width * ratio)
        for scale in scales:
            half_width = (width * scale - 1) / 2
            half_height = (height * scale - 1) / 2
            anchors.append((centre - half_width, centre - half_height, centre + half_width, centre + half_height))
    return tuple(anchors)


@register_fork_layer("Proposal")
class Proposal(DetectionLayer):
    """Faster R-CNN's regions of interest, and optionally their scores, from scores, offsets and `im_info`."""

    bottoms = exactly(3)
    tops = between(1, 2)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.proposal_param
        class_scores, offsets, image_info = bottom
        anchors = _generate_anchors(param)
        grid_shape = get_spatial_shape(offsets)
        image_count = offsets.shape[0]
        expected_shapes = [(image_count, values_per_anchor * len(anchors), *grid_shape) for values_per_anchor in (2, 4)]
        if [class_scores.shape, offsets.shape] != expected_shapes:
            shapes = f"{expected_shapes[0]} and {expected_shapes[1]}, not {class_scores.shape} and {offsets.shape}"
            raise ShapeError(f"{len(anchors)} anchors need scores and offsets of shapes {shapes}")
        if image_info.count < 3 * image_count or (image_count > 1 and image_info.shape[0] != image_count):
            raise ShapeError(
                f"im_info needs a height, width and scale for {image_count} images, but has shape {image_info.shape}"
            )
        candidate_count = math.prod(grid_shape) * len(anchors)
        boxes = self.hidden("boxes", (image_count, candidate_count, 1, 4))
        scores = self.hidden("scores", (image_count, candidate_count))
        for blob, column_count in zip(top, (5, 1), strict=False):
            blob.reshape(1, column_count)
        inputs = {"chances": class_scores, "offsets": offsets, "sizes": image_info}
        attributes = {"anchors": anchors, "stride": param.feat_stride, "least_size": param.min_size}
        self.apply(forks.decode_anchors, boxes=boxes, scores=scores, **inputs, **attributes)
        pre_nms_limit = param.pre_nms_topn or NO_LIMIT
        post_nms_limit = param.post_nms_topn or NO_LIMIT
        rule = NmsConfig(-math.inf, pre_nms_limit, param.nms_thresh, post_nms_limit, extra_size=1.0)
        self.apply_nms(boxes, scores, 1, rule)

    def format_detections(self, rows: np.ndarray, image_count: int) -> list[np.ndarray]:
        return [rows[:, [0, 3, 4, 5, 6]], rows[:, 2:3]]


def is_python_proposal(param: LayerParameter) -> bool:
    identity = param.type, param.python_param.module, param.python_param.layer
    return identity == ("Python", "rpn.proposal_layer", "ProposalLayer")


def convert_to_built_in_proposal(python_param: LayerParameter) -> LayerParameter:
    """Return the Proposal definition equivalent to Faster R-CNN's Python layer in its default configuration."""
    param = LayerParameter()
    param.CopyFrom(python_param)
    param.type = "Proposal"
    param.ClearField("python_param")
    proposal_param = param.proposal_param
    if param.phase == TRAIN and param.HasField("phase"):
        proposal_param.pre_nms_topn = 12000
        proposal_param.post_nms_topn = 2000
    # param_str is YAML, of which these nets use only `name: number` and `name: [numbers]`.
    text = re.sub(r"!!python/tuple|['\"{}]", "", python_param.python_param.param_str)
    entry_pattern = r"(\w+)\s*:\s*(\[[^\]]*\]|[^\s,]+)[\s,]*"
    try:
        if unparsed := re.sub(entry_pattern, "", text).strip():
            raise ValueError(unparsed)
        for name, value in re.findall(entry_pattern, text):
            if name in ("scales", "ratios"):
                getattr(proposal_param, name.removesuffix("s")).extend(ast.literal_eval(value))
            else:
                setattr(proposal_param, name, ast.literal_eval(value))
    except (ValueError, SyntaxError, TypeError, AttributeError) as error:
        cause = f"the built-in proposal layer cannot read param_str {python_param.python_param.param_str!r}"
        raise DefinitionError(f"{cause}: it takes feat_stride, scales, ratios and proposal_param's numbers") from error
    return param
