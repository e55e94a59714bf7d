"""Weights and solver states in Caffe's HDF5 layout: /data/<layer>/<index> and /history/<index>."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from jitcaffe.errors import DataError, import_optional
from jitcaffe.formats.files import FilePath, atomic_write
from jitcaffe.formats.stored import SolverSnapshot, StoredBlob, StoredLayer, get_storage_dtype
from jitcaffe.proto.caffe_pb2 import LayerParameter

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BLOB_INDEX = re.compile(r"[0-9]{1,6}")
_NAME_ATTRIBUTE = "layer_name"


def parse_weights(file: BinaryIO) -> list[StoredLayer]:
    layers = []

    def collect_layer(path: str, node: Any) -> None:
        if isinstance(node, load_h5py().Group):
            name = bytes(node.attrs[_NAME_ATTRIBUTE]).decode() if _NAME_ATTRIBUTE in node.attrs else path
            layers.append((name, _read_blobs(node)))

    with open_hdf5(file, "data") as root:
        # Caffe nests a layer called "conv1/bn" inside the group of "conv1".
        root["data"].visititems(collect_layer)
    return layers


def parse_solver_state(file: BinaryIO) -> SolverSnapshot:
    with open_hdf5(file, "iter", "current_step", "history") as root:
        history = _read_blobs(root["history"])
        if None in history:
            raise DataError(f"history blob {history.index(None)} is missing")
        return SolverSnapshot(
            iteration=int(root["iter"][...].item()),
            learned_net=os.fsdecode(root["learned_net"][...].item()) if "learned_net" in root else "",
            current_step=int(root["current_step"][...].item()),
            history=list(filter(None, history)),
            resume_state=_read_resume_state(root),
        )


def parse_resume_state(file: BinaryIO) -> bytes:
    with open_hdf5(file) as root:
        return _read_resume_state(root)


def _read_resume_state(root: Any) -> bytes:
    return root["resume_state"][...].tobytes() if "resume_state" in root else b""


def write_weights_hdf5(path: FilePath, layers: Iterable[tuple[LayerParameter, Sequence[StoredBlob | None]]]) -> None:
    with atomic_write(path) as file, load_h5py().File(file, "w") as root:
        data = root.create_group("data")
        for layer, blobs in layers:
            if not blobs:
                continue
            key = _find_unused_key(data, layer.name)
            group = data.create_group(key)
            if key != layer.name:
                group.attrs[_NAME_ATTRIBUTE] = np.frombuffer(layer.name.encode(), np.uint8)
            for index, blob in enumerate(blobs):
                if blob is not None:
                    _write_values(group, str(index), blob.data)
                    if blob.diff is not None:
                        _write_values(root, f"diff/{key}/{index}", blob.diff)


def write_solver_state_hdf5(path: FilePath, snapshot: SolverSnapshot) -> None:
    with atomic_write(path) as file, load_h5py().File(file, "w") as root:
        root["iter"] = np.array([snapshot.iteration], np.int32)
        root["current_step"] = np.array([snapshot.current_step], np.int32)
        if snapshot.learned_net:
            # Caffe reads it as a C string, so the terminator is stored too.
            root["learned_net"] = np.array(os.fsencode(snapshot.learned_net) + b"\0")
        if snapshot.resume_state:
            root["resume_state"] = np.frombuffer(snapshot.resume_state, np.uint8)
        history = root.create_group("history")
        for index, blob in enumerate(snapshot.history):
            _write_values(history, str(index), blob.data)


def load_h5py() -> ModuleType:
    return import_optional("h5py", "an HDF5 file", "hdf5")


@contextmanager
def open_hdf5(file: BinaryIO, *required_names: str) -> Iterator[Any]:
    """Yield the root group, which must contain `required_names`. Errors from h5py become `DataError`."""
    try:
        with _open_without_lock(file.name) as root:
            for name in required_names:
                if name not in root:
                    raise DataError(f"this HDF5 file has no '{name}'")
            yield root
    except DataError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise DataError(f"this HDF5 file is damaged or not laid out as Caffe's are ({error})") from error


def _open_without_lock(path: str) -> Any:
    """Without a lock, unless this process already has the file open: HDF5 then requires the same `locking`."""
    h5py = load_h5py()
    for locking in False, "best-effort":
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking=True)


def _find_unused_key(group: Any, layer_name: str) -> str:
    """A key for `layer_name` in `group`. It differs from the name if that is in use, or is a path to HDF5."""
    key = re.sub(r"[/\0]|^\.?$", "_", layer_name)
    return _find_unused_key(group, f"{key}_{len(group)}") if key in group else key


def _read_blobs(group: Any) -> list[StoredBlob | None]:
    nodes_by_index = {int(key): group[key] for key in group if _BLOB_INDEX.fullmatch(key)}
    blobs = {index: _read_blob(node) for index, node in nodes_by_index.items() if isinstance(node, load_h5py().Dataset)}
    return [blobs.get(index) for index in range(max(blobs, default=-1) + 1)]


def _read_blob(dataset: Any) -> StoredBlob:
    if dataset.dtype.kind not in "fiu":
        raise DataError(f"{dataset.name} holds {dataset.dtype}, not numbers")
    return StoredBlob(np.asarray(dataset[...], get_storage_dtype(dataset.dtype)))


def _write_values(group: Any, name: str, values: np.ndarray) -> None:
    group[name] = np.asarray(values, get_storage_dtype(values.dtype))
