"""The transition table of `Storage`, and `execute`."""

import numpy as np
import pytest

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.storage import PLAIN, Storage, StorageState, execute

ZERO, DISCARDED, DEFERRED, MATERIALIZED = StorageState
CHANNELS_LAST = ChannelView(1, 2, 3)
VALUES = np.arange(1.0, 7.0)
CHANNELS_LAST_VALUES = VALUES.reshape(2, 3).T.ravel()


def defer_values(storage):
    def compute(backend):
        storage.pointer(CHANNELS_LAST)[:] = CHANNELS_LAST_VALUES
        storage.mark_materialized(CHANNELS_LAST)

    storage.defer(compute)


def write_values(storage):
    storage.write()[:] = VALUES


def create_storage(state):
    """Its buffer has held other values, so that a missing transition shows as a stale read."""
    storage = Storage(6, np.dtype(np.float64))
    storage.write()[:] = -1
    TRANSITIONS_BY_STATE[state](storage)
    return storage


TRANSITIONS_BY_STATE = {
    ZERO: lambda storage: storage.clear(),
    DISCARDED: lambda storage: storage.defer(None),
    DEFERRED: defer_values,
    MATERIALIZED: write_values,
}
VALUES_BY_STATE = {ZERO: 0, DISCARDED: 0, DEFERRED: VALUES, MATERIALIZED: VALUES}


@pytest.mark.parametrize("final_state", StorageState)
@pytest.mark.parametrize("initial_state", StorageState)
def test_transition_replaces_value_and_preserves_captured_version(initial_state, final_state):
    storage = create_storage(initial_state)
    captured = storage.capture_version()
    TRANSITIONS_BY_STATE[final_state](storage)
    assert storage.state is final_state
    assert (storage.deferred_compute is not None) == (final_state is DEFERRED)
    np.testing.assert_array_equal(storage.read(), VALUES_BY_STATE[final_state])
    assert storage.state is (ZERO if final_state is ZERO else MATERIALIZED)
    np.testing.assert_array_equal(captured.storage.read(), VALUES_BY_STATE[initial_state])


@pytest.mark.parametrize("state", StorageState)
def test_exported_storage_is_materialized_even_after_clear(state):
    storage = create_storage(state)
    view = storage.export_view()
    assert storage.state is MATERIALIZED
    np.testing.assert_array_equal(view, VALUES_BY_STATE[state])
    storage.clear()
    assert storage.state is MATERIALIZED
    assert not view.any()


def test_execute_materializes_reads_and_synchronizes_views_after_an_error():
    src = create_storage(DEFERRED)
    dst = create_storage(ZERO)
    view = dst.export_view()

    def copy_and_raise():
        dst.pointer(CHANNELS_LAST)[:] = src.pointer(PLAIN)[:].reshape(2, 3).T.ravel()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        execute(copy_and_raise, reads=[(src, PLAIN)], writes=[(dst, CHANNELS_LAST)])
    np.testing.assert_array_equal(view, VALUES)
