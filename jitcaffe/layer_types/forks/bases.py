"""Base classes shared by several forks' layers."""

from collections.abc import Sequence

import numpy as np

from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.descriptors.detection import DETECTION_ROW_SIZE, NmsConfig, get_max_detections
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.ops import forks

NO_LIMIT = 2**62


class OutOfPlaceLayer(Layer):
    """A layer that cannot run in place, because its top and bottom shapes differ."""

    bottoms = exactly(1)
    tops = exactly(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if any(y is x for y in top for x in bottom):
            raise DefinitionError(
                "this layer type cannot work in place: its top names must differ from its bottom names"
            )


class DetectionLayer(OutOfPlaceLayer):
    """A layer that ends in non-maximum suppression, so the shapes of its tops depend on the data."""

    def apply_nms(
        self, boxes: Blob, scores: Blob, class_count: int, rule: NmsConfig, labels: Blob | None = None
    ) -> None:
        """Declare non-maximum suppression as the last op. `boxes` has shape (images, candidates, 1 or classes, 4)."""
        image_count, candidate_count = boxes.shape[:2]
        self._rows = self.hidden(
            "rows", (image_count, get_max_detections(rule, candidate_count, class_count), DETECTION_ROW_SIZE)
        )
        self._counts = self.hidden("counts", [image_count])
        for blob in self._rows, self._counts:
            blob.data_storage.retain()
        outputs = {"rows": self._rows, "counts": self._counts}
        self.apply(forks.suppress, boxes=boxes, scores=scores, labels=labels, classes=class_count, rule=rule, **outputs)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        super().forward(bottom, top)
        rows = self._rows.read()
        is_valid = np.arange(rows.shape[1]) < self._counts.read()[:, None]
        detections = rows[is_valid]
        for blob, values in zip(top, self.format_detections(detections, len(rows)), strict=False):
            blob.reshape(values.shape)
            blob.write(values)

    def format_detections(self, rows: np.ndarray, image_count: int) -> list[np.ndarray]:
        """Return the tops' values from `rows` of image index, label, score and box.

        If there are no detections at all, each image gets one row of its index followed by -1s.
        """
        if not len(rows):
            rows = np.full((image_count, DETECTION_ROW_SIZE), -1)
            rows[:, 0] = range(image_count)
        return [rows[None, None]]

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for blob, is_needed in zip(bottom, propagate_down, strict=True):
            if is_needed:
                blob.write_diff(0)
