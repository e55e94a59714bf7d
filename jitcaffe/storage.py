"""The memory behind a blob, and the state machine that keeps its copies coherent.

A `Storage` holds one value in up to two buffers: one in the plain layout (Caffe's axis order), and one that all
channels-last layouts share. It records which layouts are current. Coherence between the host and a GPU is the job of
each `Buffer`.

| Transition | From | To | Current layouts afterwards |
|---|---|---|---|
| construction | | ZERO | none |
| `ensure_layout` | ZERO, MATERIALIZED | unchanged | the requested one is added, by zero fill or conversion |
| `ensure_layout` | DISCARDED | MATERIALIZED | the requested one, filled with zeros |
| `ensure_layout` | DEFERRED | MATERIALIZED | the one that `deferred_compute` writes, and the requested one |
| `overwrite` | any | MATERIALIZED | only the written one |
| `defer` with a function | any | DEFERRED | none |
| `defer` with None | any | DISCARDED | none |
| `mark_materialized` | DEFERRED | MATERIALIZED | only the written one |
| `clear` | any | ZERO, or MATERIALIZED if exported | none, or plain if exported |
| `export_view` | any | MATERIALIZED, and exported | only plain |

`read` and `sync_to_views` are `ensure_layout` of the plain layout. `write` and `adopt` are `overwrite` of it, and
`export_pointer` is both. `execute` makes the transitions around a list of kernels.

Two flags are orthogonal to the state:

| Flag | Set by | Cleared by | While it is set |
|---|---|---|---|
| `is_exported` | `export_view` | the first use with no live view | `ensure_layout` trusts only plain |
| `has_captured_version` | `capture_version` | `overwrite`, `defer`, `clear` | they copy the value first |

A KeyboardInterrupt may end a method after any statement. So each transition increments `version` first, invalidates a
layout before writing to it, and assigns the state together with its fields in one statement.
"""

import enum
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Final

import numpy as np

from jitcaffe.devices import get_backend
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView
from jitcaffe.kernels.runtime.memory import Pointer, allocate_zeros, wrap_array
from jitcaffe.kernels.runtime.steps import Executable

PLAIN: Final = None  # the layout with Caffe's axis order
_MAX_CACHED_CONVERSIONS = 32
_COMPARISON_CHUNK_SIZE = 1 << 14  # elements
_change_counter = itertools.count(1)


class StorageState(enum.Enum):
    """Where the value of a `Storage` is. The module's docstring lists the transitions."""

    ZERO = enum.auto()  # known to be all zeros, so a plan may overwrite instead of accumulating
    DISCARDED = enum.auto()  # dropped because it is about to be overwritten; it reads as zeros
    DEFERRED = enum.auto()  # in no buffer yet; `deferred_compute` computes it on demand
    MATERIALIZED = enum.auto()  # in the buffer of each current layout


class StorageVersion:
    """A copy-on-write reference to a storage's value at one time. `storage` is the original until that changes."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: "Storage") -> None:
        self.storage = storage


class _ViewOwner:
    """The base object of every exported array. A weak reference to it tells whether any view is still alive."""

    __slots__ = ("__array_interface__", "__weakref__", "array")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


def _dead_reference() -> Any:
    """Behaves as a weak reference whose referent is gone."""


class Storage:
    """`capacity` elements of `dtype`, initially zero. Buffers are allocated on first use."""

    # Increases with the `version` of any tracked storage, so that one comparison shows that none has changed.
    last_tracked_change: ClassVar[int] = 0

    def __init__(self, capacity: int, dtype: np.dtype) -> None:
        self.capacity = capacity
        self.dtype = dtype
        self.state = StorageState.ZERO
        self.deferred_compute: Callable[[Backend], None] | None = None  # set exactly in the DEFERRED state
        self.version = 0  # increases whenever the value may have changed, and when a plan must re-examine the storage
        self.is_tracked = False  # whether `version` also advances `last_tracked_change`
        self.is_retained = False  # it is read between passes, so plans must not elide it
        self.is_exported = False  # a user may have written through a view since the last synchronization
        self.has_captured_version = False
        self.last_written_layout: ChannelView | None = PLAIN  # plans prefer it, to avoid a conversion
        self._pointers: dict[bool, Pointer] = {}  # keyed by whether the layout is plain
        self._current_layouts: tuple[ChannelView | None, ...] = ()  # a channels-last layout precedes the plain one
        self._conversions: dict[tuple[ChannelView | None, ChannelView | None, object], Executable] = {}
        self._view_owner: Callable[[], _ViewOwner | None] = _dead_reference
        self._captured_version: Callable[[], StorageVersion | None] = _dead_reference

    def __deepcopy__(self, memo: dict[int, Any]) -> "Storage":
        """A storage with the same value, and no views or captured versions. A deferred value is computed first."""
        if self.is_exported:
            self._sync_from_views()
        duplicate = Storage(self.capacity, self.dtype) if self.is_zero else self._clone()
        duplicate.is_retained = self.is_retained
        duplicate.last_written_layout = self.last_written_layout
        return duplicate

    @property
    def is_zero(self) -> bool:
        return self.state is StorageState.ZERO

    @property
    def has_external_view(self) -> bool:
        return self._view_owner() is not None

    @property
    def has_contents(self) -> bool:
        """Whether memory holds a value other than the initial zeros. A write whose allocation failed leaves none."""
        buffers = [self.pointer(layout).buffer for layout in self._current_layouts]
        return not self.is_zero and any(not buffer.is_unallocated for buffer in buffers)

    def find_view_offset(self, array: np.ndarray) -> int | None:
        """The byte offset of `array` in this storage, or None if it is not a view of it."""
        owner = self._view_owner()
        if owner is None or not np.may_share_memory(array, owner.array):
            return None
        return int(array.ctypes.data - owner.array.ctypes.data)

    def pointer(self, layout: ChannelView | None) -> Pointer:
        """The pointer to the buffer for `layout`, whether or not that is current. It never changes."""
        is_plain = layout is PLAIN
        if is_plain not in self._pointers:
            self._pointers[is_plain] = allocate_zeros(self.capacity, self.dtype)
        return self._pointers[is_plain]

    def retain(self) -> None:
        """Make all later passes write this storage, instead of deferring its value."""
        if not self.is_retained:
            self._increment_version()
            self.is_retained = True

    def ensure_layout(self, layout: ChannelView | None, retain_if_deferred: bool = True) -> None:
        """Make the value current in `layout`. With `retain_if_deferred`, a deferred storage becomes retained."""
        if self.deferred_compute and retain_if_deferred:
            self.retain()
        if self.is_exported:
            self._sync_from_views()
        if layout not in self._current_layouts:
            self._materialize_layout(layout)

    def overwrite(self, layout: ChannelView | None) -> None:
        """Record that the caller is about to write a new value in `layout`."""
        self._release_value()
        self.last_written_layout = layout
        self.state, self.deferred_compute, self._current_layouts = StorageState.MATERIALIZED, None, (layout,)

    def defer(self, compute: Callable[[Backend], None] | None) -> None:
        """Drop the value. If a new one is ever needed, `compute` must write it and call `mark_materialized`.

        `compute` receives the backend of the thread that needs the value.
        """
        self._release_value()
        state = StorageState.DISCARDED if compute is None else StorageState.DEFERRED
        self.state, self.deferred_compute, self._current_layouts = state, compute, ()

    def mark_materialized(self, layout: ChannelView | None) -> None:
        """Record that the deferred value has been written in `layout`. A captured version stays valid."""
        self._increment_version()
        self.last_written_layout = layout
        self.state, self.deferred_compute, self._current_layouts = StorageState.MATERIALIZED, None, (layout,)

    def clear(self) -> None:
        """Set the value to zero. Unless the storage is exported, no memory is written until the value is read."""
        self.defer(None)
        if self.is_exported:
            self.sync_to_views()
        else:
            self.state = StorageState.ZERO

    def sync_to_views(self) -> None:
        """Make the host's plain buffer, which exported views alias, current after a write."""
        if PLAIN not in self._current_layouts:
            self._materialize_layout(PLAIN)
        self.pointer(PLAIN).buffer.read()

    def capture_version(self) -> StorageVersion:
        """Capture the current value. Calls return the same object for as long as the value is unchanged."""
        if self.is_exported:
            self._sync_from_views()
        captured = self._captured_version()
        if captured is None:
            # A write through a view cannot be intercepted, so an exported value is copied immediately.
            captured = StorageVersion(self._clone() if self.is_exported else self)
            if self.deferred_compute:
                self._increment_version()
            self._captured_version, self.has_captured_version = weakref.ref(captured), True
        return captured

    def read(self) -> np.ndarray:
        """The flat value in the plain layout. The caller must not write to the array, or keep it."""
        self.ensure_layout(PLAIN)
        return self.pointer(PLAIN).buffer.read()

    def write(self) -> np.ndarray:
        """The flat plain buffer, which the caller must overwrite immediately."""
        self.overwrite(PLAIN)
        return self.pointer(PLAIN).buffer.overwrite()

    def adopt(self, values: np.ndarray) -> None:
        """Set the value to `values`. If possible, that array becomes the plain buffer, which saves a copy."""
        is_compatible = values.size == self.capacity and values.dtype == self.dtype and values.flags.carray
        if is_compatible and not self._pointers:
            self.overwrite(PLAIN)
            self._pointers[True] = wrap_array(values)
        else:
            self.write()[: values.size] = values.reshape(-1)

    def export_view(self) -> np.ndarray:
        """A flat view of the value in the plain layout, which a user may keep, and read or write at any time."""
        self.retain()
        self.sync_to_views()
        self._detach_captured_version()
        self._increment_version()
        self.state, self.is_exported, self._current_layouts = StorageState.MATERIALIZED, True, (PLAIN,)
        array = self.pointer(PLAIN).buffer.read_for_write()
        owner = self._view_owner()
        if owner is None:
            owner = _ViewOwner(array)
            self._view_owner = weakref.ref(owner)
        return np.asarray(owner)

    def export_pointer(self) -> Pointer:
        """A pointer to the plain value on whichever device has it. It may be read and written until the next pass."""
        self.retain()
        self.ensure_layout(PLAIN)
        self.overwrite(PLAIN)
        return self.pointer(PLAIN)

    def _increment_version(self) -> None:
        self.version += 1
        if self.is_tracked:
            Storage.last_tracked_change = next(_change_counter)

    def _sync_from_views(self) -> None:
        """Invalidate every copy of the value that a write through an exported view may have outdated."""
        has_external_view = self.has_external_view
        self._current_layouts = (PLAIN,)
        array = self.pointer(PLAIN).buffer.read_for_write()
        if has_external_view:
            self._increment_version()
        captured = self._captured_version()
        if captured and not _is_bitwise_equal(captured.storage.read(), array):
            self._captured_version = _dead_reference
            captured = None
        self.is_exported = has_external_view
        if captured and not has_external_view:
            captured.storage = self  # frees the copy

    def _detach_captured_version(self) -> None:
        """Copy the value for the captured version, if that still refers to this storage."""
        captured = self._captured_version()
        if captured and captured.storage is self:
            captured.storage = self._clone()

    def _release_value(self) -> None:
        """The common first step of the transitions that replace the value."""
        if self.has_captured_version:
            self._detach_captured_version()
        self._increment_version()
        self._captured_version, self.has_captured_version = _dead_reference, False
        if self.is_exported:
            self._current_layouts = (PLAIN,)
            self.is_exported = self.has_external_view

    def _clone(self) -> "Storage":
        clone = Storage(self.capacity, self.dtype)
        if self.deferred_compute:
            self.deferred_compute(get_backend())
        if self._current_layouts:
            layout = self._current_layouts[-1]
            clone.overwrite(layout)
            clone._pointers[layout is PLAIN] = Pointer(self.pointer(layout).buffer.copy())
        return clone

    def _materialize_layout(self, layout: ChannelView | None) -> None:
        """Add `layout` to the current layouts."""
        if self.deferred_compute:
            self.deferred_compute(get_backend())
        if layout in self._current_layouts:
            return
        if not self._current_layouts:
            self._fill_with_zeros(layout)
        elif layout is PLAIN:
            src_layout = self._current_layouts[0]
            self._convert_layout(src_layout, PLAIN)
            self._current_layouts = (src_layout, PLAIN)
        else:
            self._materialize_layout(PLAIN)
            self._current_layouts = (PLAIN,)  # all channels-last layouts share one buffer
            self._convert_layout(PLAIN, layout)
            self._current_layouts = (layout, PLAIN)

    def _fill_with_zeros(self, layout: ChannelView | None) -> None:
        is_reused = (layout is PLAIN) in self._pointers  # a new buffer is zero already
        buffer = self.pointer(layout).buffer
        if is_reused:
            buffer.overwrite()[:] = 0
        state = StorageState.ZERO if self.is_zero else StorageState.MATERIALIZED
        self.state, self._current_layouts = state, (layout,)

    def _convert_layout(self, src_layout: ChannelView | None, dst_layout: ChannelView | None) -> None:
        backend = get_backend()
        key = src_layout, dst_layout, backend
        if key not in self._conversions:
            dst = TensorView(self.pointer(dst_layout), dst_layout)
            src = TensorView(self.pointer(src_layout), src_layout)
            steps = backend.convert_layout(dst, src, self.capacity)
            if len(self._conversions) >= _MAX_CACHED_CONVERSIONS:
                oldest_key = next(iter(self._conversions))
                del self._conversions[oldest_key]
            self._conversions[key] = backend.build_executable(steps)
        self._conversions[key]()


StorageAccess = tuple[Storage, ChannelView | None]  # a storage, and the layout in which kernels use it


def execute(executable: Callable[[], None], reads: Sequence[StorageAccess], writes: Sequence[StorageAccess]) -> None:
    """Run `executable` under the coherence protocol. A storage that it updates in place belongs in both lists.

    The `reads` are made current first. Exported views of the `writes` are synchronized even if `executable` raises.
    """
    for storage, layout in reads:
        storage.ensure_layout(layout)
    for storage, layout in writes:
        storage.overwrite(layout)
    try:
        executable()
    finally:
        for storage, _ in writes:
            if storage.is_exported:
                storage.sync_to_views()


def _is_bitwise_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare in chunks and return early, as values that differ usually do so in the first chunk."""
    bits_dtype = f"u{first.itemsize}"
    first_bits = first.view(bits_dtype)
    second_bits = second.view(bits_dtype)
    for start in range(0, first.size, _COMPARISON_CHUNK_SIZE):
        chunk = slice(start, start + _COMPARISON_CHUNK_SIZE)
        if not (first_bits[chunk] == second_bits[chunk]).all():
            return False
    return True
