"""The detections of MobileNet-YOLO."""

import math

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.detection import DETECTION_ROW_SIZE, NmsConfig
from jitcaffe.layer_types.forks.bases import NO_LIMIT, DetectionLayer
from jitcaffe.layer_types.layer import Blobs, at_least
from jitcaffe.layer_types.registry import register_fork_layer
from jitcaffe.layer_types.windows import get_spatial_shape
from jitcaffe.ops import forks


@register_fork_layer("Yolov3DetectionOutput")
class Yolov3DetectionOutput(DetectionLayer):
    """YOLOv3's detections, from a map at each scale: rows of image, label, score and box."""

    bottoms = at_least(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        param = self.param.yolov3_detection_output_param
        strides = param.anchors_scale[: len(bottom)]
        masks_per_bottom = len(param.mask) // len(bottom)
        if not param.mask_group_num == len(bottom) == len(strides) or not all(strides):
            raise DefinitionError(
                f"mask_group_num must equal the bottom count ({len(bottom)}), and each bottom needs a nonzero "
                "anchors_scale"
            )
        if not (
            param.num_classes and 0 < param.num_box <= masks_per_bottom and 2 * max(param.mask) + 1 < len(param.biases)
        ):
            raise DefinitionError(
                "the layer needs num_classes above 0, num_box masks for each bottom, and two biases for each mask"
            )
        self._anchors = [
            tuple(
                (param.biases[2 * anchor] / stride, param.biases[2 * anchor + 1] / stride)
                for anchor in param.mask[index * masks_per_bottom :][: param.num_box]
            )
            for index, stride in enumerate(strides)
        ]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.yolov3_detection_output_param
        box_channels = 9 if param.gaussian_box else 5
        expected_sizes = (*bottom[0].shape[:1], param.num_box * (box_channels + param.num_classes))
        parts = []
        for index, (x, anchors) in enumerate(zip(bottom, self._anchors, strict=True)):
            if x.shape[:2] != expected_sizes:
                raise ShapeError(f"the shape of each bottom must start with {expected_sizes}, but one is {x.shape}")
            parts.append(
                self._get_candidate_blobs(str(index), x.shape[0], math.prod(get_spatial_shape(x)) * len(anchors))
            )
            self.apply(forks.decode_cells, x=x, anchors=anchors, is_gaussian=param.gaussian_box, **parts[-1])
        candidates = self._get_candidate_blobs("", expected_sizes[0], sum(part["scores"].shape[1] for part in parts))
        for name, blob in candidates.items():
            self.apply(ops.concatenate, x=[part[name] for part in parts], y=blob, axis=1)
        top[0].reshape(1, 1, 1, DETECTION_ROW_SIZE)
        # Suppression is class-agnostic, so only the best class of each box can survive.
        rule = NmsConfig(param.confidence_threshold, NO_LIMIT, param.nms_threshold, NO_LIMIT)
        self.apply_nms(candidates["boxes"], candidates["scores"], 1, rule, candidates["labels"])

    def _get_candidate_blobs(self, suffix: str, image_count: int, candidate_count: int) -> dict[str, Blob]:
        shapes = {
            "boxes": (image_count, candidate_count, 1, 4),
            "scores": (image_count, candidate_count),
            "labels": (image_count, candidate_count),
        }
        return {name: self.hidden(name + suffix, shape) for name, shape in shapes.items()}
