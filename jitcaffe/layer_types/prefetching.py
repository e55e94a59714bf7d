"""Base class of the data layers that load image batches on a background thread."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.data.batches import Batch, BatchAllocator
from jitcaffe.data.position import DataPosition
from jitcaffe.data.prefetch import Prefetcher
from jitcaffe.data.transformer import Transformer
from jitcaffe.errors import DefinitionError
from jitcaffe.layer_types.data_layer import DataLayer
from jitcaffe.layer_types.layer import Blobs, exactly, get_output_array
from jitcaffe.proto import caffe_pb2


class BatchLoader(Protocol):
    is_trivial: bool  # loading costs less than handing a batch between threads

    @property
    def shape(self) -> Shape:
        """The shape of the first batch."""

    @property
    def position(self) -> DataPosition:
        """The position of the next batch."""

    def __call__(self, allocate_batch: BatchAllocator) -> Batch: ...


LoaderFactory = Callable[[DataPosition], BatchLoader]
PositionedBatch = tuple[Batch, DataPosition]  # a batch, and the position after it


class PrefetchingLayer(DataLayer):
    tops = exactly(2)

    def open_source(self, transformer: Transformer, position: DataPosition) -> tuple[LoaderFactory, DataPosition]:
        """Return a loader factory, and `position` advanced by `rand_skip`.

        The loaders share no mutable state. They must not refer to the layer, because its finalization stops the thread.
        """
        raise NotImplementedError

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        transformer = Transformer(self.param.transform_param, self.phase == caffe_pb2.TRAIN, self.dtype)
        self.assign_shard()
        self._create_loader, position = self.open_source(transformer, DataPosition(self.draw_seed()))
        self.seek(position)
        for blob, shape in zip(top, (self._loader.shape, self._loader.shape[:1]), strict=False):
            blob.reshape(shape)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares the data source, but creates its own loader and thread."""
        return vars(self) | {"_position": self.get_position(), "_loader": None, "_prefetcher": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.seek(self._position)

    def open_cursor(self, position: DataPosition) -> None:
        loader = self._create_loader(position)
        dtype = self.dtype

        def prefetch_batch(recycled: PositionedBatch | None) -> PositionedBatch:
            recycled_batch = recycled[0] if recycled else None
            batch = loader(lambda shape: Batch.reuse_or_allocate(shape, dtype, recycled_batch))
            return batch, loader.position

        queue_depth = 0 if loader.is_trivial else self.param.data_param.prefetch
        self._prefetcher = Prefetcher(prefetch_batch, queue_depth) if queue_depth else None
        self._loader = loader

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.reseed_if_forked()
        if self._prefetcher is None:
            self._loader(lambda shape: self._get_output_batch(top, shape))
            self._position = self._loader.position
            return
        batch, self._position = self._prefetcher.take()
        for blob, values in zip(top, batch, strict=False):
            blob.reshape(values.shape)
            blob.write(values)

    def _get_output_batch(self, top: Blobs, shape: Shape) -> Batch:
        labels = get_output_array(top[1], shape[:1]) if len(top) > 1 else np.empty(shape[0], self.dtype)
        return Batch(get_output_array(top[0], shape), labels)


def get_source_param(layer: caffe_pb2.LayerParameter, message_name: str) -> Any:
    """Return the field `message_name` of `layer`, after checking that it sets `source` and `batch_size`."""
    param = getattr(layer, message_name)
    for field in ("source", "batch_size"):
        if not getattr(param, field):
            raise DefinitionError(f"{message_name} needs a {field}")
    return param
