"""The HDF5Output layer, and HDF5 files that a script holds open."""

import copy
import os
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
from data_samples import build_data_net
from layer_types.test_forks import build_net, format_layer
from processes import needs_h5py, run_python

import jitcaffe
from jitcaffe.data.hdf5_writer import Hdf5Writer
from jitcaffe.errors import FileError, ShapeError
from jitcaffe.formats.transaction import FileTransaction

DEFINITION = (
    format_layer("data", "Input", "", "input_param { shape { dim: [2, 3] } }")
    + format_layer("label", "Input", "", "input_param { shape { dim: 2 } }")
    + 'layer { type: "HDF5Output" bottom: "data" bottom: "label" hdf5_output_param { file_name: "out.h5" } }'
)


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_batch(net, label):
    net.forward(data=np.full(net.blobs["data"].shape, label + 0.5), label=[label, label])


def read_labels(path="out.h5"):
    """One label per batch, after checking that the data belongs to the labels."""
    with h5py.File(path) as root:
        data, labels = root["data"][...], root["label"][...]
    assert len(data) == len(labels) and labels.shape[1:] == (1, 1, 1)
    assert np.all(data == labels + 0.5)
    return labels.ravel()[::2].tolist()


def test_file_is_complete_after_every_pass():
    net = build_net(DEFINITION)
    for label in range(100):  # enough chunks to split a node of their index
        write_batch(net, label)
        assert read_labels() == list(range(label + 1))
    assert os.listdir() == ["out.h5"]


def test_second_net_keeps_the_rows_of_the_first():
    first_net, second_net = build_net(DEFINITION), build_net(DEFINITION)
    for net, label in (first_net, 1), (second_net, 2), (first_net, 3), (second_net, 4), (build_net(DEFINITION), 5):
        write_batch(net, label)
    assert [read_labels(path) for path in ("out.h5.backup1", "out.h5.backup2", "out.h5")] == [[1, 3], [2, 4], [5]]


def test_copied_writer_has_its_own_file():
    writer = Hdf5Writer("out.h5")
    for each_writer in writer, copy.deepcopy(writer), writer:
        each_writer.append({"rows": np.ones((1, 2))})
    for path, row_count in ("out.h5.backup1", 2), ("out.h5", 1):
        with h5py.File(path) as root:
            assert len(root["rows"]) == row_count


def test_script_may_hold_the_output_open():
    net = build_net(DEFINITION)
    write_batch(net, 1)
    with h5py.File("out.h5"):
        write_batch(net, 2)
    assert read_labels() == [1, 2]


def test_changed_row_shape_leaves_the_file_unchanged():
    net = build_net(DEFINITION)
    write_batch(net, 1)
    net.blobs["label"].reshape(2, 2)
    with pytest.raises(ShapeError, match=r"rows of 'label'.*\(1, 1, 1\), got \(2, 1, 1\)"):
        net.forward()
    assert read_labels() == [1]


def test_deleted_file_raises():
    net = build_net(DEFINITION)
    write_batch(net, 1)
    os.remove("out.h5")
    with pytest.raises(FileError, match="out.h5: it was deleted"):
        write_batch(net, 2)


def test_directory_is_not_renamed():
    os.mkdir("out.h5")
    with pytest.raises(FileError, match="out.h5: it exists, and is not a regular file"):
        write_batch(build_net(DEFINITION), 1)


@needs_h5py
def test_full_disk_raises_and_keeps_earlier_rows():
    script = """
import resource
from layer_types.test_hdf5_output import DEFINITION, FileError, build_net, write_batch
net = build_net(DEFINITION)
net.blobs["data"].reshape(2, 100_000)
write_batch(net, 0)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
for label in 1, 2:
    try:
        write_batch(net, label)
    except FileError as error:
        print(label, error)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
write_batch(net, 3)
"""
    output = run_python(script)
    assert output.startswith("2 ") and "out.h5: File too large" in output
    assert read_labels() == [0, 1, 3]


def test_sigint_during_a_write_takes_effect_after_it(monkeypatch):
    net = build_net(DEFINITION)
    write = FileTransaction.write
    write_batch(net, 1)

    def write_with_sigint(transaction, buffer):
        signal.raise_signal(signal.SIGINT)
        return write(transaction, buffer)

    monkeypatch.setattr(FileTransaction, "write", write_with_sigint)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            write_batch(net, 2)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert read_labels() == [1, 2]


def test_transaction_behaves_as_a_file():
    generator = np.random.default_rng(0)
    expected = bytearray(generator.bytes(100))
    original = bytes(expected)
    Path("file").write_bytes(original)
    with open("file", "r+b", buffering=0) as file:
        transaction = FileTransaction(file)
        for write_offset, read_offset, size in generator.integers(1, [300, 350, 40], (60, 3)).tolist():
            content = generator.bytes(size)
            transaction.seek(write_offset)
            transaction.write(content)
            expected = expected.ljust(write_offset, b"\0")
            expected[write_offset : write_offset + size] = content
            transaction.seek(read_offset)
            assert transaction.read(50) == expected[read_offset : read_offset + 50]
        assert Path("file").read_bytes().startswith(original)
        transaction.commit()
    assert Path("file").read_bytes() == expected


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("locking", [None, False, True, "best-effort"])
def test_data_and_weights_load_while_the_script_holds_them_open(mode, locking):
    with h5py.File("rows.h5", "w") as root:
        root["data"], root["label"] = np.ones((2, 3)), [5, 6]
    Path("list").write_text("rows.h5")
    source = 'hdf5_data_param { source: "list" batch_size: 2 }'
    scale = format_layer("y", "Scale", "data", "scale_param { filler { value: %d } }")
    build_data_net("HDF5Data", source, extra_layers=scale % 7).save_hdf5("weights.h5")
    with h5py.File("rows.h5", mode, locking=locking) as root, h5py.File("weights.h5", mode, locking=locking):
        net = build_data_net("HDF5Data", source, jitcaffe.TEST, extra_layers=scale % 1)
        net.copy_from("weights.h5")
        outputs = net.forward()
        assert outputs["label"].tolist() == root["label"][...].tolist() == [5, 6]
    np.testing.assert_array_equal(outputs["y"], 7)
