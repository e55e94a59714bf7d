"""Loading a source's items as transformed batches, in parallel if they are large or compressed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jitcaffe.data.position import DataPosition, Shard
from jitcaffe.data.threads import parallel_map
from jitcaffe.data.transform_kernel import CROP_PARAM_COUNT
from jitcaffe.data.transformer import AugmentationStream, Shape, Transformer
from jitcaffe.errors import ShapeError
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count
from jitcaffe.kernels.runtime.memory import allocate, ceil_divide

_CHUNK_PIXELS = 1 << 19  # per task: enough to amortize Python's overhead, few enough to stay in cache
_MAX_SYNCHRONOUS_BYTES = 1 << 19  # a raw batch up to this size loads faster than a prefetched one is copied
_DECODING_COST = 2  # a compressed pixel passes through the cache once more than a raw one


class Batch(NamedTuple):
    data: np.ndarray
    labels: np.ndarray

    @classmethod
    def reuse_or_allocate(cls, shape: Shape, dtype: np.dtype, reusable: "Batch | None") -> "Batch":
        """`reusable` if it has this `shape`, else a new batch. Page faults cost more than filling the batch does."""
        if reusable and reusable.data.shape == shape:
            return reusable
        return cls(allocate(math.prod(shape), dtype).reshape(shape), np.empty(shape[0], dtype))


BatchAllocator = Callable[[Shape], Batch]  # returns a batch to fill, for images of this N x C x H x W shape


class ImageSource[Item](Protocol):
    """The source of a Data or ImageData layer's images."""

    first: Item
    first_image: np.ndarray
    is_encoded: bool

    def read(self, items: Sequence[Item]) -> tuple[np.ndarray | list[np.ndarray], Sequence[int]]:
        """The images, each C x H x W, and their labels. Several threads call it at once."""

    def describe(self, item: Item) -> str: ...


class RecordCursor[Item](Protocol):
    position: DataPosition

    def take(self, count: int) -> Sequence[Item]:
        """This rank's next `count` items."""


class ImageBatchLoader[Item]:
    """Each call loads a batch from the next items of `cursor`."""

    def __init__(
        self,
        source: ImageSource[Item],
        cursor: RecordCursor[Item],
        batch_size: int,
        transformer: Transformer,
        shard: Shard,
    ) -> None:
        self._source = source
        self._cursor = cursor
        self._transformer = transformer
        self._augmentation = AugmentationStream(cursor.position, shard) if transformer.is_random else None
        self._zero_random_values = np.zeros((batch_size, CROP_PARAM_COUNT), np.int64)
        chunk_size = _CHUNK_PIXELS // source.first_image.size
        if source.is_encoded:
            chunk_size = min(chunk_size // _DECODING_COST, ceil_divide(batch_size, get_thread_count()))
        self._chunk_size = max(1, chunk_size)
        self.shape = (batch_size, *self._get_output_shape(source.first, source.first_image))
        self.is_trivial = not source.is_encoded and batch_size * source.first_image.nbytes <= _MAX_SYNCHRONOUS_BYTES

    @property
    def position(self) -> DataPosition:
        return self._cursor.position

    def __call__(self, allocate_batch: BatchAllocator) -> Batch:
        items = self._cursor.take(self.shape[0])
        random_values = (
            self._augmentation.draw_random_values(len(items)) if self._augmentation else self._zero_random_values
        )
        # The first chunk determines the batch's shape, so it is read before the others start.
        first_chunk_size = 1 if self._source.is_encoded else self._chunk_size
        first_chunk = slice(first_chunk_size)
        images, labels = self._source.read(items[first_chunk])
        batch = allocate_batch((len(items), *self._get_output_shape(items[0], images[0])))
        batch.labels[first_chunk] = labels
        self._transform(items[first_chunk], images, random_values[first_chunk], batch.data[first_chunk])

        def load_chunk(start: int) -> None:
            chunk = slice(start, start + self._chunk_size)
            images, batch.labels[chunk] = self._source.read(items[chunk])
            self._transform(items[chunk], images, random_values[chunk], batch.data[chunk])

        if len(items) > first_chunk_size:
            parallel_map(load_chunk, range(first_chunk_size, len(items), self._chunk_size))
        return batch

    def _transform(
        self, items: Sequence[Item], images: np.ndarray | list[np.ndarray], random_values: np.ndarray, out: np.ndarray
    ) -> None:
        if isinstance(images, list):
            if len({image.shape for image in images}) > 1:
                for index in range(len(images)):
                    single = slice(index, index + 1)
                    self._transform(items[single], images[single], random_values[single], out[single])
                return
            images = _stack_images(images) if len(images) > 1 else images[0][np.newaxis]
        if (shape := self._get_output_shape(items[0], images[0])) != out.shape[1:]:
            cause = f"it gives shape {shape}, but the first image of its batch gives {out.shape[1:]}"
            raise ShapeError(f"{self._source.describe(items[0])}: {cause}; use one size, a crop_size or batches of 1")
        self._transformer.apply(images, random_values, out)

    def _get_output_shape(self, item: Item, image: np.ndarray) -> Shape:
        try:
            return self._transformer.output_shape(image.shape)
        except ShapeError as error:
            raise ShapeError(f"{self._source.describe(item)}: {error}") from error


def _stack_images(images: list[np.ndarray]) -> np.ndarray:
    """Stack C x H x W images. Decoded ones are joined as bytes, as NumPy would release the GIL for each copy."""
    channels_last_images = [image.transpose(1, 2, 0) for image in images]
    if not all(image.flags.c_contiguous and image.dtype == np.uint8 for image in channels_last_images):
        return np.array(images)
    joined = b"".join([image.data for image in channels_last_images])
    return np.ndarray((len(channels_last_images), *channels_last_images[0].shape), np.uint8, joined).transpose(
        0, 3, 1, 2
    )
