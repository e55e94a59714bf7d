"""Blobs, their layouts and storage versions, and the views that users hold."""

import numpy as np
import pytest

from jitcaffe import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.storage import Storage

LAYOUTS = [None, ChannelView(2, 3, 4), ChannelView(1, 4, 6)]


def test_new_blob_is_zero_and_c_contiguous():
    blob = Blob((2, 3), np.float64)
    for array in blob.data, blob.diff:
        assert (array.shape, array.dtype, array.flags.carray, array.any()) == ((2, 3), np.float64, True, False)
    assert (blob.count, blob.num, blob.channels, blob.height, blob.width) == (6, 2, 3, 1, 1)
    assert (Blob().count, Blob().data.shape) == (1, ())


@pytest.mark.parametrize("sizes", [(2, 3), ((2, 3),), ([2, 3],), (np.array([2, 3]),), (np.int32(2), np.uint8(3))])
def test_reshape_accepts_varargs_sequences_and_numpy_integers(sizes):
    blob = Blob()
    blob.reshape(*sizes)
    assert blob.shape == (2, 3) and {type(size) for size in blob.shape} == {int}


@pytest.mark.parametrize("shape", [(-1, 2), (-1, -1), (1,) * 33, (2**16, 2**15)])
def test_invalid_shape_leaves_blob_unchanged(shape):
    blob = Blob((2,))
    with pytest.raises(ShapeError):
        blob.reshape(shape)
    assert blob.data.shape == (2,)


def test_invalid_dtype_axis_and_sharing_raise():
    with pytest.raises(DefinitionError, match="float16"):
        Blob((1,), np.float16)
    with pytest.raises(ShapeError, match="at most 4 axes"):
        _ = Blob((1,) * 5).num
    with pytest.raises(ShapeError, match="axis -3"):
        Blob((1, 1)).axis(-3)
    with pytest.raises(ShapeError, match="cannot share"):
        Blob((2,)).share_data(Blob((3,)))


def test_contents_and_views_survive_reshape_within_capacity():
    blob = Blob((6,))
    view = blob.data
    view[...] = range(6)
    blob.reshape(2, 2)
    view[0] = 9
    assert blob.data.tolist() == [[9, 1], [2, 3]]
    blob.reshape(7)
    assert not blob.data.any() and view.tolist() == [9, 1, 2, 3, 4, 5]


def test_failed_write_keeps_contents():
    blob = Blob((2,))
    blob.write([1, 2])
    for values in [1, 2, 3], ["a", "b"]:
        with pytest.raises(ValueError, match="broadcast|convert"):
            blob.write(values)
    assert blob.read().tolist() == [1, 2] and not blob.read().flags.writeable


def test_share_data_does_not_share_diffs():
    owner, other = Blob((2, 2)), Blob((4,))
    other.share_data(owner)
    owner.data, owner.diff = 1, 2
    assert (other.data.tolist(), other.diff.any()) == ([1] * 4, False)


def convert_layout(values, layout):
    return values.reshape(layout).transpose(0, 2, 1).ravel() if layout else values


@pytest.mark.parametrize("seed", range(100))
def test_storage_matches_array_model_under_random_operations(seed):
    """Apply a random sequence of the operations that kernels, plans and users perform on a storage."""
    random = np.random.default_rng(seed)
    storage = Storage(24, np.dtype(np.float64))
    expected = np.zeros(24)
    views = []
    snapshots = []
    actions = [
        "kernel reads",
        "kernel writes",
        "kernel is elided",
        "clear",
        "export view",
        "user writes",
        "drop",
        "snapshot",
    ]
    for action in random.choice(actions, 40):
        layout = LAYOUTS[random.integers(3)]
        values = random.normal(size=24)
        if action == "kernel reads":
            storage.ensure_layout(layout)
            np.testing.assert_array_equal(storage.pointer(layout)[:], convert_layout(expected, layout))
        elif action == "kernel writes":
            storage.overwrite(layout)
            storage.pointer(layout)[:], expected = convert_layout(values, layout), values
            if storage.is_exported:
                storage.sync_to_views()
        elif action == "kernel is elided" and not storage.is_retained:

            def recompute(backend, layout=layout, values=values):
                storage.mark_materialized(layout)
                storage.pointer(layout)[:] = convert_layout(values, layout)

            storage.defer(recompute)
            expected = values
        elif action == "clear":
            storage.clear()
            expected = np.zeros(24)
        elif action == "export view":
            views.append(storage.export_view()[::1])
        elif action == "user writes" and views:
            views[0][...] = expected = values
        elif action == "drop":
            views.clear()
        elif action == "snapshot":
            snapshots = [*snapshots[-2:], (storage.capture_version(), expected)]
        assert all(np.array_equal(view, expected) for view in views)
        assert not (storage.is_zero and expected.any())
    np.testing.assert_array_equal(storage.read(), expected)
    for snapshot, expected_values in snapshots:
        np.testing.assert_array_equal(snapshot.storage.read(), expected_values)
