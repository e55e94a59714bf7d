"""Caffe's Blob: an N-dimensional array of data, and another of its gradient."""

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitcaffe.devices import find_gpu_backend
from jitcaffe.errors import DefinitionError, ResourceError, ShapeError
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.net_guard import NetGuard
from jitcaffe.storage import Storage

MAX_AXES = 32
MAX_ELEMENTS = 2**31 - 1  # as in Caffe, whose files cannot hold more

Shape = tuple[int, ...]
_change_counter = itertools.count(1)


def check_float_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise DefinitionError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)


class Blob:
    """`data` and `diff` are contiguous arrays in Caffe's axis order. Views of them stay live, as in pycaffe."""

    # Increases when any blob changes its shape or storage, so that one comparison shows that none has.
    last_change: ClassVar[int] = 0

    def __init__(
        self, shape: Iterable[SupportsIndex] = (), dtype: DTypeLike = np.float32, *, guard: NetGuard | None = None
    ) -> None:
        self.dtype = check_float_dtype(dtype)
        self.guard = guard or NetGuard()  # shared by the blobs of one net
        self.shape: Shape = (0,)
        self.count = 0
        self._seen_failure_count = self.guard.allocation_failure_count
        self._exported_device_arrays: dict[int, Any] = {}  # by address; kept alive for their consumers
        self.data_storage = Storage(0, self.dtype)
        self.diff_storage = Storage(0, self.dtype)
        self.reshape(shape)

    def __repr__(self) -> str:
        return f"Blob({self.shape}, {self.dtype})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has exported no memory."""
        return vars(self) | {"_exported_device_arrays": {}}

    def reshape(self, *sizes: Any) -> None:
        """Set the shape from sizes, or from one sequence of them. The values are kept if the capacity suffices."""
        requested = sizes[0] if len(sizes) == 1 and hasattr(sizes[0], "__len__") else sizes
        if type(requested) is tuple and requested == self.shape:
            return
        shape = tuple(map(operator.index, requested))
        if shape == self.shape:
            return
        count = math.prod(shape)
        if len(shape) > MAX_AXES or count > MAX_ELEMENTS or min(shape, default=0) < 0:
            limits = f"at most {MAX_AXES} axes and {MAX_ELEMENTS:,} elements, and no negative size"
            raise ShapeError(f"a blob cannot have shape {shape}: it may have {limits}")
        self.guard.access_blob(lambda: self._set_shape(shape, count))

    def _set_shape(self, shape: Shape, count: int) -> None:
        # After the net has run out of memory, a smaller batch would not help if its blobs kept their capacity.
        failure_count = self.guard.allocation_failure_count
        shrinks = count < self.count and self._seen_failure_count != failure_count
        data_storage = self._fit_storage(self.data_storage, count, shrinks)
        diff_storage = self._fit_storage(self.diff_storage, count, shrinks)
        Blob.last_change = next(_change_counter)
        # One statement, so that no KeyboardInterrupt can leave `count` above the capacity.
        self.shape, self.count, self.data_storage, self.diff_storage = shape, count, data_storage, diff_storage
        self._seen_failure_count = failure_count

    def _fit_storage(self, storage: Storage, count: int, shrinks: bool) -> Storage:
        """`storage`, or a new one for `count` elements. One that a user has a view of never shrinks."""
        shrinks = shrinks and not storage.has_external_view
        if count <= storage.capacity and not shrinks:
            return storage
        fitted = Storage(count, self.dtype)
        fitted.is_retained = storage.is_retained
        if shrinks and storage.has_contents:
            with use_device(None):  # the GPU may have no memory left for a layout conversion
                fitted.write()[:] = storage.read()[:count]
        return fitted

    @property
    def data(self) -> np.ndarray:
        return self._reshape_flat(self.guard.access_blob(self.data_storage.export_view))

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self.data[...] = values

    @property
    def diff(self) -> np.ndarray:
        return self._reshape_flat(self.guard.access_blob(self.diff_storage.export_view))

    @diff.setter
    def diff(self, values: ArrayLike) -> None:
        self.diff[...] = values

    @property
    def gpu_data(self) -> Any:
        """The data, as numba's array on the thread's GPU. It is current until jitcaffe next uses the blob."""
        return self._export_to_device(self.data_storage)

    @property
    def gpu_diff(self) -> Any:
        return self._export_to_device(self.diff_storage)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if find_gpu_backend() is None:
            raise AttributeError("a blob has __cuda_array_interface__ only in GPU mode")
        array = self.gpu_data
        interface = array.__cuda_array_interface__
        self._exported_device_arrays[interface["data"][0]] = array  # a consumer references only the blob
        return interface

    def read(self) -> np.ndarray:
        """A read-only array of the data, valid until the next pass. Unlike `data`, it exports no live view."""
        return self._read_storage(self.data_storage)

    def read_diff(self) -> np.ndarray:
        return self._read_storage(self.diff_storage)

    def write(self, values: ArrayLike) -> None:
        """`data[...] = values`, without materializing the old value first."""
        self._write(self.data_storage, values)

    def write_diff(self, values: ArrayLike) -> None:
        self._write(self.diff_storage, values)

    def share_data(self, owner: "Blob") -> None:
        self._check_shareable(owner)
        if self.data_storage is not owner.data_storage:
            Blob.last_change = next(_change_counter)
            self.data_storage = owner.data_storage

    def share_diff(self, owner: "Blob") -> None:
        self._check_shareable(owner)
        if self.diff_storage is not owner.diff_storage:
            Blob.last_change = next(_change_counter)
            self.diff_storage = owner.diff_storage

    def axis(self, index: int) -> int:
        """Normalize the axis `index`, which counts from the end if it is negative."""
        if not -len(self.shape) <= index < len(self.shape):
            raise ShapeError(f"axis {index} is out of range for a blob of shape {self.shape}")
        return index % len(self.shape)

    @property
    def legacy_shape(self) -> Shape:
        """(num, channels, height, width)."""
        if len(self.shape) > 4:
            raise ShapeError(f"num, channels, height and width need at most 4 axes, but the shape is {self.shape}")
        return (*self.shape, 1, 1, 1, 1)[:4]

    num = property(lambda self: self.legacy_shape[0])
    channels = property(lambda self: self.legacy_shape[1])
    height = property(lambda self: self.legacy_shape[2])
    width = property(lambda self: self.legacy_shape[3])

    def _export_to_device(self, storage: Storage) -> Any:
        backend = find_gpu_backend()
        if backend is None:
            raise ResourceError("gpu_data and gpu_diff need GPU mode: call set_mode_gpu() first")
        return self.guard.access_blob(lambda: backend.export_array(storage.export_pointer().buffer, self.shape))

    def _reshape_flat(self, flat: np.ndarray) -> np.ndarray:
        return flat[: self.count].reshape(self.shape)

    def _read_storage(self, storage: Storage) -> np.ndarray:
        array = self._reshape_flat(self.guard.access_blob(storage.read))
        array.flags.writeable = False
        return array

    def _write(self, storage: Storage, values: ArrayLike) -> None:
        array = np.asarray(values)
        if array.shape != self.shape or array.dtype.kind not in "fiub":  # fail before the old value is dropped
            source, array = array, np.empty(self.shape, self.dtype)
            array[...] = source
        self._reshape_flat(self.guard.access_blob(storage.write))[...] = array

    def _check_shareable(self, owner: "Blob") -> None:
        if (owner.count, owner.dtype) != (self.count, self.dtype):
            raise ShapeError(f"{self} cannot share memory with {owner}")
