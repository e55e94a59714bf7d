"""Classification and detection for `jitcaffe predict`: preprocessing, decoding and drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitcaffe.data.image_codec import to_channels_first
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.forks.ssd import DetectionOutput
from jitcaffe.layer_types.forks.yolo import Yolov3DetectionOutput
from jitcaffe.net import Net, get_blob, get_graph
from jitcaffe.opencv import load_cv2

_COLORS = (60, 180, 30), (200, 110, 0), (40, 40, 220), (0, 130, 230), (170, 50, 150), (140, 140, 0)  # BGR


class Prediction(NamedTuple):
    label: int
    score: float
    box: tuple[int, ...] = ()  # left, top, right and bottom, in the image's pixels


@dataclass
class Predictor:
    """An image is resized to the net's input, has `mean` subtracted, and is multiplied by `scale`."""

    net: Net
    mean: np.ndarray  # a number, one for each channel in the net's order, or a C x H x W image
    scale: float = 1
    is_rgb: bool = False
    output: str = ""

    def __post_init__(self) -> None:
        net = self.net
        shapes = {name: net.blobs[name].shape for name in net.inputs}
        is_image = [len(shape) == 4 and shape[1] in (1, 3) for shape in shapes.values()]
        if is_image != [True]:
            raise ShapeError(
                f"{get_graph(net).source}: it needs one input, of images with 1 or 3 channels, but has {shapes}"
            )
        self._input = net.blobs[net.inputs[0]]
        self._input.reshape(1, *self._input.shape[1:])
        self.channels = self._input.channels
        if not self.output and len(net.outputs) != 1:
            raise DefinitionError(f"{get_graph(net).source}: choose one of its outputs {net.outputs}")
        self.output = self.output or net.outputs[0]
        get_blob(net, self.output)
        detectors = (layer for layer in net.layers if isinstance(layer, DetectionOutput | Yolov3DetectionOutput))
        self._detector = next((layer for layer in detectors if self.output in layer.param.top), None)
        self.is_detector = self._detector is not None
        if self.mean.ndim not in (1, 3) or len(self.mean) not in (1, self.channels):
            raise ShapeError(f"a mean of shape {self.mean.shape} does not fit an input of {self.channels} channels")
        if self.mean.shape[1:] != self._input.shape[2:]:
            self.mean = self.mean.reshape(len(self.mean), -1).mean(1)[:, None, None]

    def count_classes(self) -> int:
        """The number of classes from label 0 on. YOLO's labels start at 1, so its class 0 is never reported."""
        if isinstance(self._detector, DetectionOutput):
            return self._detector.param.detection_output_param.num_classes
        if isinstance(self._detector, Yolov3DetectionOutput):
            return self._detector.param.yolov3_detection_output_param.num_classes + 1
        return len(self._decode_classes(self.net.forward([self.output])[self.output]))

    def predict(self, pixels: np.ndarray) -> list[Prediction]:
        """Every class or box for an OpenCV image, by descending score."""
        image = to_channels_first(load_cv2().resize(pixels, (self._input.width, self._input.height)))
        self._input.write([((image[::-1] if self.is_rgb else image) - self.mean) * self.scale])
        values = self.net.forward([self.output])[self.output]
        predictions = _decode_boxes(values, *pixels.shape[:2]) if self.is_detector else self._decode_classes(values)
        return sorted(predictions, key=lambda prediction: -prediction.score)

    def _decode_classes(self, values: np.ndarray) -> list[Prediction]:
        if values.squeeze().ndim > 1:
            cause = f"has shape {values.shape}, so it holds neither class scores nor a DetectionOutput's boxes"
            raise ShapeError(f"{get_graph(self.net).source}: '{self.output}' {cause}")
        return [Prediction(*pair) for pair in enumerate(values.ravel().tolist())]


def _decode_boxes(rows: np.ndarray, height: int, width: int) -> list[Prediction]:
    rows = rows.reshape(-1, 7)
    rows = rows[(rows[:, 1] >= 0) & np.isfinite(rows).all(1)]
    corners = np.rint(rows[:, 3:].clip(0, 1) * [width, height, width, height]).astype(int).tolist()
    return [Prediction(int(row[1]), float(row[2]), tuple(box)) for row, box in zip(rows, corners, strict=True)]


def draw_boxes(pixels: np.ndarray, predictions: Sequence[Prediction], names: Sequence[str]) -> np.ndarray:
    """A colour copy of the image. `names` has one for each prediction."""
    cv2 = load_cv2()
    image = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels.copy()
    thickness = max(1, round(max(image.shape) / 300))
    font = {
        "fontFace": cv2.FONT_HERSHEY_SIMPLEX,
        "fontScale": 0.25 * (thickness + 1),
        "thickness": (thickness + 1) // 2,
    }
    for (label, score, box), name in reversed(list(zip(predictions, names, strict=True))):
        color = _COLORS[label % len(_COLORS)]
        text = f"{name} {score:.2f}"
        (width, height), descent = cv2.getTextSize(text, **font)
        left = max(0, min(box[0], image.shape[1] - width - 4))
        bottom = max(box[1], height + descent + 2)
        cv2.rectangle(image, box[:2], box[2:], color, thickness)
        cv2.rectangle(image, (left, bottom - height - descent - 2), (left + width + 4, bottom), color, cv2.FILLED)
        cv2.putText(image, text, (left + 2, bottom - descent), color=(255, 255, 255), lineType=cv2.LINE_AA, **font)
    return image
