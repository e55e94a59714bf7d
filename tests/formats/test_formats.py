"""Weights, solver states and blobs, verified with protobuf's parser and with h5py."""

import os
import struct
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from processes import needs_h5py

from jitcaffe import formats
from jitcaffe.errors import FileError
from jitcaffe.formats import SolverSnapshot, StoredBlob
from jitcaffe.proto.caffe_pb2 import BlobProto, LayerParameter, NetParameter, SolverState

BLOB = {"shape": {"dim": [2]}, "data": [1, 2]}


def generate_values(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(dtype)


def write_protobuf(path, layers):
    formats.write_weights(path, "net", layers)


both_weight_writers = pytest.mark.parametrize("write", [write_protobuf, formats.write_weights_hdf5])
both_state_writers = pytest.mark.parametrize("write", [formats.write_solver_state, formats.write_solver_state_hdf5])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 1, 3, 1, 40)])
@pytest.mark.parametrize("dtype, prefix", [(np.float32, ""), (np.float64, "double_")])
def test_blob_proto_round_trips(shape, dtype, prefix):
    data = generate_values(*shape, dtype=dtype).T
    expected = {"shape": {"dim": data.shape}, f"{prefix}data": data.ravel(), f"{prefix}diff": -data.ravel()}
    assert formats.blob_to_proto(data, -data) == BlobProto(**expected)
    if data.size:
        blob = formats.blob_from_proto(BlobProto(**expected))
        assert_array_equal(blob.data, data, strict=True)
        assert_array_equal(blob.diff, -data, strict=True)


@pytest.mark.parametrize(
    "shape, fits", [((2, 3), True), ((1, 1, 2, 3), True), ((3, 2), False), ((2, 3, 1), False), ((1, 1, 1, 2, 3), False)]
)
def test_legacy_shapes_align_at_the_last_axis(shape, fits):
    legacy = formats.blob_from_proto(BlobProto(num=1, channels=1, height=2, width=3, data=range(6)))
    assert legacy.fits(shape) == fits
    assert StoredBlob(legacy.data).fits(shape) == (shape == (1, 1, 2, 3))


@pytest.mark.parametrize("encoding", [b"\x2d%b\x2d%b", b"\x2a\x04%b\x2a\x04%b"], ids=["unpacked", "two runs"])
def test_unpacked_and_split_encodings_are_read(path, encoding):
    header = BlobProto(shape={"dim": [2]}).SerializeToString()
    path.write_bytes(header + encoding % (struct.pack("<f", 1), struct.pack("<f", 2)))
    assert formats.read_blob(path).data.tolist() == [1, 2]


def test_mean_file_has_legacy_shape_fields(path):
    formats.write_blob(path, generate_values(1, 3, 4, 5))
    proto = BlobProto.FromString(path.read_bytes())
    assert (proto.num, proto.channels, proto.height, proto.width) == (1, 3, 4, 5)
    assert_array_equal(formats.read_blob(path).data, generate_values(1, 3, 4, 5))


@pytest.mark.parametrize(
    "net",
    [
        {"layer": [{"name": "fc", "blobs": [BLOB]}]},
        {"layers": [{"name": "fc", "type": "INNER_PRODUCT", "blobs": [BLOB]}]},
        {"layers": [{"top": ["y"], "layer": {"name": "fc", "blobs": [BLOB]}}]},
    ],
    ids=["current", "V1", "V0"],
)
def test_v0_v1_and_current_weights_are_read(path, net):
    path.write_bytes(NetParameter(**net).SerializeToString())
    [(name, [blob])] = formats.read_weights(path)
    assert (name, blob.data.tolist(), blob.diff) == ("fc", [1, 2], None)


def test_conflicting_fork_field_number_is_ignored(path):
    not_an_input_param = b"\xfa\x08\x02\xff\xff"
    layer = LayerParameter(name="fc", blobs=[BLOB]).SerializeToString() + not_an_input_param
    path.write_bytes(b"\xa2\x06" + bytes([len(layer)]) + layer)
    assert formats.read_weights(path)[0][1][0].data.tolist() == [1, 2]


def test_written_weights_parse_as_net_parameter(path):
    layer = {"name": "fc", "type": "InnerProduct", "inner_product_param": {"num_output": 2}}
    formats.write_weights(path, "net", [(LayerParameter(**layer), [StoredBlob(np.float32([1, 2]))])])
    assert NetParameter.FromString(path.read_bytes()) == NetParameter(name="net", layer=[{**layer, "blobs": [BLOB]}])


@both_weight_writers
def test_special_layer_names_round_trip(path, write):
    names = ["a", "a/b", "a_b", "/data", "", ".", "..", "0", "卷积", "a"]
    write(path, [(LayerParameter(name=name), [StoredBlob(np.array(index))]) for index, name in enumerate(names)])
    assert sorted((blob.data.item(), name) for name, [blob] in formats.read_weights(path)) == list(enumerate(names))


@both_weight_writers
def test_large_weights_are_never_copied(path, write):
    data = generate_values(1000, 1000)
    tracemalloc.start()
    try:
        write(path, [(LayerParameter(name="fc"), [StoredBlob(data)])])
        writing_peak = tracemalloc.get_traced_memory()[1]
        [(_, [blob])] = formats.read_weights(path)
        reading_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert writing_peak < 0.2 * data.nbytes and reading_peak < 1.2 * data.nbytes
    assert blob.data.flags.aligned and blob.data.flags.writeable
    assert_array_equal(blob.data, data)


def test_hdf5_layout_omits_shared_parameters(path):
    bias = StoredBlob(generate_values(3, dtype=np.float64), diff=np.ones(3))
    formats.write_weights_hdf5(path, [(LayerParameter(name="fc"), [None, bias])])
    with h5py.File(path) as root:
        assert list(root["data/fc"]) == list(root["diff/fc"]) == ["1"]
    [(_, [shared, stored])] = formats.read_weights(path)
    assert shared is None
    assert_array_equal(stored.data, bias.data, strict=True)


def test_hdf5_nested_groups_are_read_as_slashed_layer_names(path):
    with h5py.File(path, "w") as root:
        root["data/conv/0"], root["data/conv/bn/0"] = [1], [2]
    assert {name: blob.data.item() for name, [blob] in formats.read_weights(path)} == {"conv": 1, "conv/bn": 2}


@both_state_writers
@pytest.mark.parametrize("learned_net", ["", "données/a.caffemodel"])
def test_solver_state_round_trips(path, write, learned_net):
    write(path, SolverSnapshot(300, learned_net, 2, [StoredBlob(np.full(2, index)) for index in range(12)]))
    state = formats.read_solver_state(path)
    assert (state.iteration, state.learned_net, state.current_step) == (300, learned_net, 2)
    assert [blob.data[0] for blob in state.history] == list(range(12))


def test_written_solver_state_parses_with_protobuf(path):
    formats.write_solver_state(path, SolverSnapshot(0, "w", 1, [StoredBlob(np.float32([1, 2]))]))
    expected = SolverState(iter=0, learned_net="w", current_step=1, history=[BLOB])
    assert SolverState.FromString(path.read_bytes()) == expected


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b'name: "net"\nlayer { }', "swapped"),
        (NetParameter(name="net").SerializeToString(), "no layers"),
        (SolverState(iter=1).SerializeToString(), "solver state"),
        (NetParameter(layer=[{"name": "fc", "blobs": [{**BLOB, "data": [1]}]}]).SerializeToString(), "'fc'.*2 values"),
        (NetParameter(layer=[{"blobs": [{"shape": {"dim": [0, 2**62]}}]}]).SerializeToString(), "impossible shape"),
    ],
)
def test_invalid_weights_error_names_file_and_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(FileError, match=f"model.bin.*{cause}"):
        formats.read_weights(path)


@both_weight_writers
def test_weights_are_rejected_as_solver_state_or_blob(path, write):
    write(path, [(LayerParameter(name="fc"), [StoredBlob(generate_values(2))])])
    for read in (formats.read_solver_state, formats.read_blob):
        with pytest.raises(FileError, match="model.bin"):
            read(path)


@both_weight_writers
def test_truncated_weights_raise(path, write):
    write(path, [(LayerParameter(name="fc"), [StoredBlob(generate_values(20))])])
    content = path.read_bytes()
    for size in range(1, len(content), len(content) // 60):
        path.write_bytes(content[:size])
        with pytest.raises(FileError, match="model.bin"):
            formats.read_weights(path)


def test_mutated_weights_load_or_raise_file_error(path):
    write_protobuf(path, [(LayerParameter(name="fc"), [StoredBlob(generate_values(1, 2), generate_values(1, 2))] * 2)])
    original = np.frombuffer(path.read_bytes(), np.uint8)
    random = np.random.default_rng(0)
    error_count = 0
    for _ in range(300):
        content = original.copy()
        content[random.integers(len(content), size=2)] = random.integers(256, size=2)
        path.write_bytes(content)
        try:
            formats.read_weights(path)
        except FileError:
            error_count += 1
    assert 0 < error_count < 300


def test_interrupted_write_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), formats.atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
        raise KeyboardInterrupt
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
@pytest.mark.parametrize("writer", ["write_solver_state", pytest.param("write_solver_state_hdf5", marks=needs_h5py)])
def test_full_disk_keeps_the_old_file(path, writer):
    path.write_bytes(b"old")
    script = f"""
import resource, sys, numpy
from jitcaffe import errors, formats
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    formats.{writer}(sys.argv[1], formats.SolverSnapshot(1, "", 0, [formats.StoredBlob(numpy.ones(10_000))]))
except errors.FileError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True, text=True, check=True)
    assert f"cannot write {path}" in result.stdout
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")
def test_writing_keeps_links_modes_and_pipes(path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    path.touch(0o600)
    link.symlink_to(path)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for target in (link, pipe):
            with formats.atomic_write(target) as file:
                file.write(b"new")
        assert reader.read() == path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o600


def test_read_only_file_is_not_replaced(path, monkeypatch):
    path.write_bytes(b"old")
    path.chmod(0o444)
    monkeypatch.setattr(os, "access", lambda name, mode: bool(os.stat(name).st_mode & 0o200))  # as for a non-root user
    with pytest.raises(FileError, match="cannot write.*model.bin: the existing file is read-only"):
        formats.write_blob(path, generate_values(2))
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [b"old"]


def test_missing_file_or_directory_raises(path):
    with pytest.raises(FileError, match="cannot read.*model.bin"):
        formats.read_weights(path)
    with pytest.raises(FileError, match="cannot write.*model.bin"):
        formats.write_blob(path / "mean", generate_values(2))
