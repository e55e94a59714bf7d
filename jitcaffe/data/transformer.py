"""A layer's `transform_param`: crop, mirror, mean and scale, on many images at a time."""

import numpy as np

from jitcaffe.data.position import DataPosition, RandomStream, Shard
from jitcaffe.data.transform_kernel import CROP_PARAM_COUNT, LEFT, TOP, ImageTransform
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.formats import read_blob
from jitcaffe.proto.caffe_pb2 import TransformationParameter

Shape = tuple[int, ...]


class Transformer:
    """Its methods may run on several threads at once."""

    def __init__(self, param: TransformationParameter, is_training: bool, dtype: np.dtype) -> None:
        if param.mean_file and param.mean_value:
            raise DefinitionError("transform_param has both mean_file and mean_value; keep one")
        if param.force_color and param.force_gray:
            raise DefinitionError("transform_param has both force_color and force_gray; keep one")
        self.dtype = dtype
        self.crop_size = param.crop_size
        self.mirror = param.mirror
        self.mean_file = param.mean_file
        self.mean: np.ndarray | None = None  # C x H x W from a file, else C x 1 x 1
        if param.mean_file:
            self.mean = _read_mean(param.mean_file).astype(dtype, "C")
        elif param.mean_value:
            self.mean = np.array(param.mean_value, dtype).reshape(-1, 1, 1)
        self._transform = ImageTransform(np.zeros(1, dtype) if self.mean is None else self.mean, param.scale)
        self._has_random_crop = is_training and param.crop_size > 0
        self.is_random = self.mirror or self._has_random_crop

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of a transformed image of this C x H x W `shape`. Raises `ShapeError` if that is invalid."""
        channels, height, width = shape
        if self.crop_size > min(height, width):
            raise ShapeError(f"crop_size is {self.crop_size}, but the image is only {height} x {width}")
        if self.mean is not None:
            if self.mean_file and self.mean.shape != shape:
                raise ShapeError(f"the image has shape {shape}, but the mean in {self.mean_file} has {self.mean.shape}")
            if len(self.mean) not in (1, channels):
                raise ShapeError(f"there are {len(self.mean)} mean_values, but the image has {channels} channel(s)")
        return channels, self.crop_size or height, self.crop_size or width

    def apply(self, images: np.ndarray, random_values: np.ndarray, out: np.ndarray) -> None:
        """Transform N x C x H x W `images` into `out`. Each image's row of `random_values` selects its crop."""
        crop_params = None
        if self.crop_size or self.mirror:
            max_top = images.shape[2] - out.shape[2]
            max_left = images.shape[3] - out.shape[3]
            crop_params = random_values % (max_top + 1, max_left + 1, 1 + self.mirror)
            if not self._has_random_crop:
                crop_params[:, TOP] = max_top // 2
                crop_params[:, LEFT] = max_left // 2
        self._transform(images, crop_params, out)


class AugmentationStream:
    """The random numbers for crops and mirrors. Those of a record depend only on the seed and the record's index."""

    def __init__(self, position: DataPosition, shard: Shard) -> None:
        self._shard = shard
        self._bit_generator = np.random.PCG64(position.create_generator(RandomStream.AUGMENTATION).integers(2**63))
        self._bit_generator.advance(position.record_index * CROP_PARAM_COUNT)

    def draw_random_values(self, image_count: int) -> np.ndarray:
        """A row for each of this rank's next images. They are drawn in advance, so threads cannot reorder them."""
        values = self._bit_generator.random_raw((image_count, self._shard.rank_count, CROP_PARAM_COUNT))
        return (values[:, self._shard.rank] >> 1).view(np.int64)


def _read_mean(path: str) -> np.ndarray:
    mean = read_blob(path).data
    if mean.ndim == 4 and len(mean):
        return mean[0]
    if mean.ndim != 3:
        raise ShapeError(f"the mean in {path} has shape {mean.shape}, not 1 x channels x height x width")
    return mean
