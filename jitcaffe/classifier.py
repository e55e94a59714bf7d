"""A net that classifies whole images."""

from collections.abc import Sequence

import numpy as np

from jitcaffe.formats import FilePath
from jitcaffe.images import preprocess
from jitcaffe.images.resize import resize_image
from jitcaffe.net import Net
from jitcaffe.proto.caffe_pb2 import TEST


class Classifier(Net):
    """Resizes images to `image_dims`, by default the input's size, then crops them to the input and classifies them.

    The other arguments are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        image_dims: preprocess.Size | None = None,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        shape = tuple(self.blobs[self.inputs[0]].shape)
        self.transformer = preprocess.create_image_transformer(
            self.inputs[0], shape, mean=mean, input_scale=input_scale, raw_scale=raw_scale, channel_swap=channel_swap
        )
        self.crop_dims = np.array(shape[2:])
        self.image_dims = self.crop_dims if image_dims is None or len(image_dims) == 0 else image_dims

    def predict(self, inputs: Sequence[np.ndarray], oversample: bool = True) -> np.ndarray:
        """The first output for each H x W x K image: averaged over ten crops, or else of the centre crop alone."""
        images = [resize_image(image, self.image_dims) for image in inputs]
        if oversample:
            crops = list(preprocess.oversample(images, self.crop_dims))
        else:
            crops = [preprocess.get_five_crops(image, self.crop_dims)[-1] for image in images]
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, crop) for crop in crops])
        predictions = self.forward_all(**{name: batch})[self.outputs[0]]
        return predictions.reshape(len(images), 10, -1).mean(axis=1) if oversample else predictions
