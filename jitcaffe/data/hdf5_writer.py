"""Appending rows to an HDF5 file."""

import io
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jitcaffe.errors import FileError, ShapeError
from jitcaffe.formats.files import create_with_backup, report_write_errors
from jitcaffe.formats.hdf5 import load_h5py
from jitcaffe.formats.transaction import modify_file

_CHUNK_BYTES = 1 << 20


class Hdf5Writer:
    """Creates the file at `path` in the first `append`, and keeps any earlier file under a backup name.

    It goes on appending to its own file if another writer renames that. A copy or a forked child is another writer.
    """

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._files_by_process: dict[int, io.FileIO] = {}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._path,)

    def append(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Add rows to the datasets of these names. The file is complete after each call, even one that raises."""
        h5py = load_h5py()
        with report_write_errors(self._path), modify_file(self._get_file()) as transaction:
            is_new = transaction.original_size == 0
            with h5py.File(transaction, "w" if is_new else "r+") as root:
                for name, rows in arrays.items():
                    if is_new:
                        max_shape = (None, *rows.shape[1:])
                        root.create_dataset(name, data=rows, maxshape=max_shape, chunks=_get_chunk_shape(rows))
                    else:
                        self._extend_dataset(root, name, rows)

    def _get_file(self) -> io.FileIO:
        process_id = os.getpid()
        if process_id not in self._files_by_process:
            file = create_with_backup(Path(os.path.realpath(self._path)))
            weakref.finalize(self, file.close)
            self._files_by_process[process_id] = file
        file = self._files_by_process[process_id]
        if os.fstat(file.fileno()).st_nlink == 0:
            raise FileError(f"cannot write {self._path}: it was deleted or replaced after the first forward pass")
        return file

    def _extend_dataset(self, root: Any, name: str, rows: np.ndarray) -> None:
        dataset = root.get(name)
        if dataset is None:
            raise FileError(f"cannot write {self._path}: its dataset '{name}' was removed")
        if dataset.shape[1:] != rows.shape[1:]:
            raise ShapeError(f"rows of '{name}' in {self._path} have shape {dataset.shape[1:]}, got {rows.shape[1:]}")
        row_count = len(dataset)
        dataset.resize(row_count + len(rows), axis=0)
        dataset[row_count:] = rows


def _get_chunk_shape(rows: np.ndarray) -> tuple[int, ...] | None:
    """Whole rows, about `_CHUNK_BYTES` of them: HDF5 writes such chunks without rearranging anything."""
    if not rows.size:
        return None
    rows_per_chunk = max(1, _CHUNK_BYTES // rows[0].nbytes)
    return (min(len(rows), rows_per_chunk), *rows.shape[1:])
