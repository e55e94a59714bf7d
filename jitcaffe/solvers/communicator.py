"""Collective operations on blobs in GPU memory, through NCCL. The only module that uses nccl4py."""

import importlib
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from jitcaffe.blob import Blob
from jitcaffe.devices import get_gpu_backend
from jitcaffe.errors import DefinitionError, ResourceError, import_optional
from jitcaffe.kernels.runtime.device_context import GpuDevice
from jitcaffe.kernels.runtime.memory import Buffer
from jitcaffe.storage import Storage

UNIQUE_ID_BYTES = 128


def _import_nccl() -> ModuleType:
    """`nccl.core`, with its library loaded. This does not initialize CUDA, so the process can still fork."""
    nccl = import_optional("nccl.core", "NCCL", "nccl")
    if nccl.get_version().libnccl is None:
        raise ResourceError("nccl4py cannot load libnccl: pip install 'jitcaffe[nccl]'")
    return nccl


def has_nccl() -> bool:
    """Whether nccl4py and the NCCL library are installed."""
    try:
        _import_nccl()
    except ResourceError:
        return False
    return True


@contextmanager
def _translate_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except importlib.import_module("nccl.bindings.nccl").NCCLError as error:
        raise ResourceError(f"NCCL failed to {operation}: {error}") from error


def create_unique_id() -> bytes:
    """The identifier of a new communicator. The calling process must live until all ranks have connected."""
    nccl = _import_nccl()
    with _translate_errors("create a unique id"):
        return bytes(nccl.get_unique_id())


def get_device_uuid(device: GpuDevice) -> str:
    """Identifies a GPU across hosts and values of CUDA_VISIBLE_DEVICES."""
    return get_gpu_backend(device).get_device_uuid()


class Communicator:
    """One rank's connection to the others, which lasts until the process exits.

    All ranks must construct it, and call its methods, in the same order. Operations are enqueued on the device's
    stream, after the kernels that produce their operands, and work in place.
    """

    def __init__(self, device: GpuDevice, unique_id: bytes, rank: int, rank_count: int) -> None:
        self._nccl = _import_nccl()
        if not isinstance(unique_id, bytes) or len(unique_id) != UNIQUE_ID_BYTES:
            raise DefinitionError(f"uid must be the {UNIQUE_ID_BYTES} bytes from NCCL.new_uid(), got {unique_id!r:.40}")
        if rank >= rank_count:
            raise DefinitionError(f"the solver rank ({rank}) must be less than the solver count ({rank_count})")
        self.device = device
        self._backend = get_gpu_backend(device)
        self._device_arrays = weakref.WeakKeyDictionary[Buffer, Any]()
        with device, _translate_errors(f"connect rank {rank} of {rank_count} on {device}"):
            self._communicator = self._nccl.Communicator.init(
                nranks=rank_count, rank=rank, unique_id=self._nccl.UniqueId.from_bytes(unique_id)
            )

    def average_diffs(self, blobs: Sequence[Blob]) -> None:
        """Replace each blob's diff with its mean over the ranks."""
        with self._group_calls("average gradients", [(blob.diff_storage, blob.count) for blob in blobs]) as arrays:
            for array in arrays:
                self._communicator.allreduce(array, array, self._nccl.AVG, stream=self._backend.stream)

    def broadcast_data(self, blobs: Sequence[Blob]) -> None:
        """Replace each blob's data with that of rank 0."""
        with self._group_calls("broadcast parameters", [(blob.data_storage, blob.count) for blob in blobs]) as arrays:
            for array in arrays:
                self._communicator.broadcast(array, array, 0, stream=self._backend.stream)

    def is_equal_on_all_ranks(self, checksum: int) -> bool:
        """All ranks get the same answer. `checksum` must be exact in float64."""
        bounds = Blob([2], np.float64)
        bounds.write([checksum, -checksum])
        with self._group_calls("compare the ranks", [(bounds.data_storage, bounds.count)]) as (array,):
            self._communicator.allreduce(array, array, self._nccl.MAX, stream=self._backend.stream)
        maximum, negated_minimum = bounds.read()
        return bool(maximum == -negated_minimum)

    @contextmanager
    def _group_calls(self, operation: str, operands: Sequence[tuple[Storage, int]]) -> Iterator[list[Any]]:
        """Yield a device array for each (storage, count) that is not empty. NCCL launches the calls on them as one."""
        with self.device, _translate_errors(operation):
            arrays = [self._get_device_array(storage, count) for storage, count in operands if count]
            with self._nccl.group():
                yield arrays
        for storage, _ in operands:
            if storage.is_exported:  # a script holds a NumPy view of it
                storage.sync_to_views()

    def _get_device_array(self, storage: Storage, count: int) -> Any:
        """The first `count` elements, marked as written on the device. Unlike `Blob.gpu_data`, it does not block."""
        buffer = storage.export_pointer().buffer
        self._backend.acquire_buffer(buffer)
        if buffer not in self._device_arrays or self._device_arrays[buffer].size != count:
            self._device_arrays[buffer] = self._backend.get_array_view(buffer, (count,))
        return self._device_arrays[buffer]
