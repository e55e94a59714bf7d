"""Reading batches of rows from a list of HDF5 files."""

from typing import Any

import numpy as np

from jitcaffe.data.listings import read_file_list
from jitcaffe.data.position import DataPosition, RandomStream, Shard
from jitcaffe.errors import DataError, ShapeError, format_suggestion
from jitcaffe.formats import open_for_reading
from jitcaffe.formats.hdf5 import load_h5py, open_hdf5


class Hdf5Rows:
    """One rank's rows of a list of files, from any position on. One file is in memory at a time."""

    def __init__(self, source: str, names: list[str], shuffle: bool, shard: Shard) -> None:
        self._paths = read_file_list(source)
        self._names = names
        self._shuffle = shuffle
        self._shard = shard
        self._loaded_path: str | None = None
        self._file_order: list[int] = []
        self._row_order: np.ndarray | None = None
        self.row_shapes: list[tuple[int, ...]] = []

    def seek(self, position: DataPosition) -> None:
        """Move to `position`. This reads the row count of every file, and the rows of one."""
        self.position = position
        self._visit_count = 0  # of files, over all epochs
        row_index = position.record_index
        if row_index:
            row_counts = list(map(self._read_row_count, self._paths))
            epoch, row_index = divmod(row_index, sum(row_counts))
            self._visit_count = epoch * len(self._paths)
            self._file_order = self._get_file_order(epoch)
            for file_index in self._file_order:
                if row_index < row_counts[file_index]:
                    break
                row_index -= row_counts[file_index]
                self._visit_count += 1
        self._row_index = row_index + self._shard.rank
        self._row_count = 0
        self._advance_file()

    def fill(self, batches: list[np.ndarray]) -> None:
        """Overwrite each of `batches`, one per dataset, with the next rows."""
        filled_count = 0
        batch_size = len(batches[0])
        stride = self._shard.rank_count
        while filled_count < batch_size:
            while self._row_index >= self._row_count:
                self._advance_file()
            rows = range(self._row_index, self._row_count, stride)[: batch_size - filled_count]
            row_slice = slice(rows.start, rows.stop, rows.step)
            for array, batch in zip(self._arrays, batches, strict=True):
                out = batch[filled_count : filled_count + len(rows)]
                if self._row_order is not None and array.dtype == out.dtype:
                    array.take(self._row_order[row_slice], 0, out, "clip")  # "raise" would copy through a buffer
                else:
                    out[...] = array[row_slice if self._row_order is None else self._row_order[row_slice]]
            self._row_index += len(rows) * stride
            self.position = self.position.advance(len(rows) * stride)
            filled_count += len(rows)

    def _get_file_order(self, epoch: int) -> list[int]:
        order = list(range(len(self._paths)))
        if self._shuffle and len(order) > 1:
            self.position.create_generator(RandomStream.FILE_ORDER, epoch).shuffle(order)
        return order

    def _read_row_count(self, path: str) -> int:
        with open_for_reading(path, "data") as file, open_hdf5(file) as root:
            return len(_get_dataset(root, self._names[0]))

    def _advance_file(self) -> None:
        epoch, order_index = divmod(self._visit_count, len(self._paths))
        if order_index == 0:
            self._file_order = self._get_file_order(epoch)
        path = self._paths[self._file_order[order_index]]
        self._visit_count += 1
        self._row_index -= self._row_count
        self._row_count = 0
        if path != self._loaded_path:
            self._loaded_path = None
            self._arrays: list[np.ndarray] = []  # so that two files are never in memory together
            self._arrays = self._load_datasets(path)
            self._loaded_path = path
        self._row_count = len(self._arrays[0])
        self._row_order = None
        if self._shuffle:
            generator = self.position.create_generator(RandomStream.RECORD_ORDER, self._visit_count)
            self._row_order = generator.permutation(self._row_count)

    def _load_datasets(self, path: str) -> list[np.ndarray]:
        with open_for_reading(path, "data") as file, open_hdf5(file) as root:
            arrays = [_get_dataset(root, name)[...] for name in self._names]
            for name, array in zip(self._names, arrays, strict=True):
                if len(array) != len(arrays[0]):
                    raise DataError(f"'{name}' has {len(array)} rows, but '{self._names[0]}' has {len(arrays[0])}")
        self.row_shapes = self.row_shapes or [array.shape[1:] for array in arrays]
        for name, array, shape in zip(self._names, arrays, self.row_shapes, strict=True):
            # Files may differ in axes of size 1, as labels of N and of N x 1 do.
            if [size for size in array.shape[1:] if size != 1] != [size for size in shape if size != 1]:
                raise ShapeError(f"rows of '{name}' have shape {array.shape[1:]} in {path}, but {shape} in other files")
        return [array.reshape(len(array), *shape) for array, shape in zip(arrays, self.row_shapes, strict=True)]


def _get_dataset(root: Any, name: str) -> Any:
    dataset = root.get(name)
    if not isinstance(dataset, load_h5py().Dataset):
        raise DataError(f"it has no dataset for the top '{name}'{format_suggestion(name, set(root) - {name})}")
    if dataset.dtype.kind not in "fiub":
        raise DataError(f"'{name}' holds {dataset.dtype}, not numbers")
    if not dataset.shape or not dataset.shape[0]:
        raise DataError(f"'{name}' has no rows")
    return dataset
