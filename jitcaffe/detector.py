"""A net that classifies windows of images, as R-CNN does (arXiv 1311.2524)."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitcaffe.errors import DataError, DefinitionError
from jitcaffe.formats import FilePath
from jitcaffe.images.load import load_image
from jitcaffe.images.preprocess import create_image_transformer
from jitcaffe.images.resize import resize_image
from jitcaffe.net import Net
from jitcaffe.proto.caffe_pb2 import TEST

Window = Sequence[int] | np.ndarray  # ymin, xmin, ymax, xmax


class Detector(Net):
    """Warps each window to the net's input, of which a border `context_pad` wide shows the window's surroundings.

    The other arguments are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        shape = tuple(self.blobs[self.inputs[0]].shape)
        self.transformer = create_image_transformer(
            self.inputs[0], shape, mean=mean, input_scale=input_scale, raw_scale=raw_scale, channel_swap=channel_swap
        )
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        channels, height, width = tuple(self.blobs[name].shape)[1:]
        if context_pad and 2 * context_pad >= width:
            raise DefinitionError(f"context_pad {context_pad} leaves nothing of an input {width} wide")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        if context_pad:
            # Padding beyond the image's border: the pixel values that preprocessing maps to zero.
            self.crop_mean = self.transformer.deprocess(name, np.zeros((channels, height, width), np.float32))

    def detect_windows(self, images_windows: Iterable[tuple[FilePath, Iterable[Window]]]) -> list[dict[str, Any]]:
        """For each window of each (filename, windows), a dict of its "filename", "window" and "prediction"."""
        name = self.inputs[0]
        detections, batch = [], []
        for filename, windows in images_windows:
            image = load_image(filename, color=self.crop_dims[2] != 1)
            for window in windows:
                detections.append({"window": window, "filename": filename})
                batch.append(self.transformer.preprocess(name, self.crop(image, window)))
        if not batch:
            return []
        predictions = self.forward_all(**{name: np.array(batch)})[self.outputs[0]]
        return [detection | {"prediction": scores} for detection, scores in zip(detections, predictions, strict=True)]

    def detect_selective_search(self, image_fnames: Iterable[FilePath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the selective_search_ijcv_with_python package, which drives MATLAB."""
        import selective_search_ijcv_with_python as selective_search

        paths = [os.path.abspath(filename) for filename in image_fnames]
        proposals = selective_search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, proposals, strict=True))

    def crop(self, im: np.ndarray, window: Window) -> np.ndarray:
        """The window's part of an H x W x K image; with `context_pad`, widened and warped to the input's size."""
        if not self.context_pad:
            return im[int(window[0]) : int(window[2]), int(window[1]) : int(window[3])]
        size = self.crop_dims[:2]
        first, last = np.reshape(window, (2, 2))
        half_size = (last - first + 1) / 2
        padded_half_size = half_size * (size / (size - 2 * self.context_pad))
        center = first + half_size
        start = np.round(center - padded_half_size)
        stop = np.round(center + padded_half_size)
        scale = size / (stop - start + 1)
        margin = np.round(np.maximum(-start, 0) * scale).astype(int)
        start, stop = np.clip([start, stop], 0, im.shape[:2]).astype(int)
        if np.any(stop <= start):
            raise DataError(f"window {window} covers nothing of an image of shape {im.shape}")
        resized_size = np.minimum(np.round((stop - start + 1) * scale).astype(int), size - margin)
        output = np.broadcast_to(self.crop_mean, tuple(self.crop_dims)).astype(np.float32)
        visible = im[start[0] : stop[0], start[1] : stop[1]]
        end = margin + resized_size
        output[margin[0] : end[0], margin[1] : end[1]] = resize_image(visible, resized_size)
        return output
