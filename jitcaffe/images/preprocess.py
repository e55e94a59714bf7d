"""From H x W x K images to a net's input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.images.resize import resize_image

Size = Sequence[int] | np.ndarray


class Transformer:
    """Prepares images for a net's inputs, given as a mapping from name to N x K x H x W shape."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """A float32 copy of the image: resized, transposed, channels swapped, raw-scaled, centred, input-scaled."""
        size = self._get_input_shape(in_)[2:]
        image = data.astype(np.float32) if data.shape[:2] == size else resize_image(data, size)
        if (order := self.transpose.get(in_)) is not None:
            image = image.transpose(order)
        if (order := self.channel_swap.get(in_)) is not None:
            image = image[list(order)]
        for operands, ufunc in (
            (self.raw_scale, np.multiply),
            (self.mean, np.subtract),
            (self.input_scale, np.multiply),
        ):
            if operands.get(in_) is not None:
                ufunc(image, operands[in_], out=image)
        return image

    def deprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Invert `preprocess`, except for the resizing."""
        self._get_input_shape(in_)
        image = data.squeeze().copy()
        if image.ndim == 2 and (in_ in self.transpose or np.ndim(self.mean.get(in_, 0)) == 3):
            image = image[np.newaxis]  # A grey image still needs its channel axis.
        for operands, ufunc in ((self.input_scale, np.divide), (self.mean, np.add), (self.raw_scale, np.divide)):
            if operands.get(in_) is not None:
                ufunc(image, operands[in_], out=image)
        if (order := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(order)]
        if (order := self.transpose.get(in_)) is not None:
            image = image.transpose(np.argsort(order))
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder axes: (2, 0, 1) turns H x W x K into K x H x W."""
        axis_count = len(self._get_input_shape(in_)) - 1
        if len(order) != axis_count:
            raise ShapeError(f"an item of input '{in_}' has {axis_count} axes, but the transpose order is {order}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder channels, after transposing: (2, 1, 0) turns RGB into BGR."""
        channels = self._get_input_shape(in_)[1]
        if len(order) != channels:
            raise ShapeError(f"input '{in_}' has {channels} channels, but the channel order is {order}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Scale before the mean is subtracted: 255 suits a net trained on bytes."""
        self._get_input_shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: np.ndarray) -> None:
        """Subtract a value for each channel, or a mean image, which is resized to fit."""
        shape = self._get_input_shape(in_)[1:]
        if mean.ndim not in (1, 2, 3) or (mean.ndim == 1 and len(mean) != shape[0]):
            raise ShapeError(f"a mean of shape {mean.shape} does not match input '{in_}', whose items are {shape}")
        if mean.ndim == 1:
            mean = mean.reshape(-1, 1, 1)
        elif mean.shape[-2:] != shape[1:]:
            mean = resize_image(np.array(mean, ndmin=3).transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = mean

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Scale after the mean is subtracted."""
        self._get_input_shape(in_)
        self.input_scale[in_] = scale

    def _get_input_shape(self, in_: str) -> tuple[int, ...]:
        """The input's shape; raises if there is no such input."""
        if in_ not in self.inputs:
            raise DefinitionError(f"'{in_}' is not among the transformer's inputs, {list(self.inputs)}")
        return tuple(self.inputs[in_])


def create_image_transformer(name: str, shape: Sequence[int], **settings: Any) -> Transformer:
    """A Transformer from H x W x K images to the input `name`. Each of `settings` that is not None is applied."""
    transformer = Transformer({name: shape})
    for setting, value in {"transpose": (2, 0, 1), **settings}.items():
        if value is not None:
            getattr(transformer, f"set_{setting}")(name, value)
    return transformer


def get_five_crops(image: np.ndarray, size: Size) -> list[np.ndarray]:
    """Views of the four corners, row by row, then of the centre."""
    height, width = size
    max_top = image.shape[0] - height
    max_left = image.shape[1] - width
    if min(max_top, max_left) < 0:
        raise ShapeError(f"cannot crop {height} x {width} from an image of shape {image.shape}")
    corners = [(top, left) for top in (0, max_top) for left in (0, max_left)]
    center = max_top // 2, max_left // 2
    return [image[top : top + height, left : left + width] for top, left in (*corners, center)]


def oversample(images: Sequence[np.ndarray] | np.ndarray, crop_dims: Size) -> np.ndarray:
    """Ten float32 crops of each H x W x K image: the corners and centre, then those mirrored."""
    crops = []
    for image in images:
        unmirrored_crops = get_five_crops(image, crop_dims)
        crops += unmirrored_crops
        crops += [crop[:, ::-1] for crop in unmirrored_crops]
    return np.array(crops, np.float32)
