"""The MemoryData layer: batches from the user's arrays."""

import numpy as np
from numpy.typing import ArrayLike

from jitcaffe.data.position import DataPosition
from jitcaffe.errors import DataError, DefinitionError, ShapeError
from jitcaffe.layer_types.data_layer import DataLayer
from jitcaffe.layer_types.ignored_fields import find_unsupported_transform_fields
from jitcaffe.layer_types.layer import Blobs, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("MemoryData")
class MemoryData(DataLayer):
    """Batches from the arrays given to `set_input_arrays`."""

    tops = exactly(2)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.memory_data_param
        self._shape = param.batch_size, param.channels, param.height, param.width
        if not all(self._shape):
            raise DefinitionError("memory_data_param needs batch_size, channels, height and width, each above 0")
        self.report_ignored_fields(find_unsupported_transform_fields(self.param))
        self._arrays: tuple[np.ndarray, ...] = ()
        self.seek(DataPosition())
        top[0].reshape(self._shape)
        top[1].reshape(param.batch_size)

    def open_cursor(self, position: DataPosition) -> None:
        """`record_index` is a row of the arrays, so there is nothing to open."""

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Restart from the first row of `data` and `labels`. They are not copied, so later writes affect later batches.

        The first call keeps the layer's restored position, if it has one.
        """
        data = np.asarray(data)
        labels = np.asarray(labels)
        batch_size = self._shape[0]
        for name, array in (("data", data), ("labels", labels)):
            if array.dtype.kind not in "fiub":
                raise DataError(f"the {name} must be numbers, not {array.dtype}")
        if data.shape[1:] != self._shape[1:]:
            raise ShapeError(f"the data has shape {data.shape}, but memory_data_param has rows of {self._shape[1:]}")
        if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            raise ShapeError(f"the labels have shape {labels.shape}, but the {len(data)} rows of data need one each")
        if not len(data) or len(data) % batch_size:
            raise ShapeError(f"the data has {len(data)} rows, which do not make whole batches of {batch_size}")
        if self._arrays:
            self.seek(DataPosition())
        self._arrays = data, labels.reshape(-1, 1, 1, 1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        if not self._arrays:
            raise DataError("the layer has no data yet; call net.set_input_arrays(data, labels) first")
        batch_size = self._shape[0]
        row_count = len(self._arrays[0])
        # A restored position may come from other arrays, or from another batch size.
        start = self._position.record_index % row_count // batch_size * batch_size
        end = start + batch_size
        for blob, array in zip(top, self._arrays, strict=True):
            rows = array[start:end]
            blob.reshape(rows.shape)
            blob.write(rows)
        self._position = DataPosition(record_index=end % row_count)
