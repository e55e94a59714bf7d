"""LMDB, LevelDB, Datums and list files."""

import itertools
import os
import shutil

import numpy as np
import pytest
from data_samples import generate_pixels, write_datums, write_values
from numpy.testing import assert_array_equal

from jitcaffe.data.database import Cursor, Database, create_database
from jitcaffe.data.datums import DatumReader
from jitcaffe.data.listings import read_class_names, read_file_list, read_image_list
from jitcaffe.errors import DataError, DefinitionError, FileError
from jitcaffe.io import array_to_datum, datum_to_array
from jitcaffe.proto.caffe_pb2 import Datum

both_backends = pytest.mark.parametrize("backend", ["lmdb", "leveldb"])


@both_backends
def test_records_are_read_in_key_order(tmp_path, backend):
    with create_database(tmp_path / "db", backend) as put:
        put(b"b", b"second")
        put(b"a", b"first")
    assert list(Database(tmp_path / "db", backend)) == [(b"a", b"first"), (b"b", b"second")]
    assert os.listdir(tmp_path) == ["db"]


def test_lmdb_grows_beyond_initial_map_size(tmp_path):
    database = Database(write_values(tmp_path / "db", [bytes(1 << 20)] * 70), "lmdb")
    assert [len(value) for _, value in database] == [1 << 20] * 70


@both_backends
@pytest.mark.parametrize("start, step", [(0, 1), (1, 2), (12, 7)])
def test_cursor_wraps_around(tmp_path, backend, start, step):
    cursor = Cursor(Database(write_values(tmp_path / "db", [b"x"] * 5, backend), backend), start, step)
    keys = [int(key) for _ in range(3) for key, _ in cursor.take(4)]
    assert keys == [(start + step * index) % 5 for index in range(12)]


@both_backends
def test_cursors_are_independent_across_path_aliases(tmp_path, backend):
    path = write_values(tmp_path / "db", [b"0", b"1"], backend)
    (tmp_path / "link").symlink_to(path)
    first, second = Cursor(Database(path, backend)), Cursor(Database(tmp_path / "link", backend))
    assert [cursor.take(1)[0][1] for cursor in (first, second, first)] == [b"0", b"0", b"1"]


def test_recreated_lmdb_is_reopened(tmp_path):
    old = Database(write_values(tmp_path / "db", [b"old"]), "lmdb")
    shutil.rmtree(tmp_path / "db")
    new = Database(write_values(tmp_path / "db", [b"new"]), "lmdb")
    assert [next(iter(database))[1] for database in (old, new)] == [b"old", b"new"]


@both_backends
def test_failed_write_leaves_no_files(tmp_path, backend):
    with pytest.raises(KeyboardInterrupt), create_database(tmp_path / "db", backend) as put:
        put(b"key", bytes(5 << 20))
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


@both_backends
def test_existing_database_is_not_overwritten(tmp_path, backend):
    path = write_values(tmp_path / "db", [b"old"], backend)
    with pytest.raises(FileError, match="db: it already exists"):
        write_values(path, [b"new"], backend)
    assert [value for _, value in Database(path, backend)] == [b"old"]


@both_backends
def test_invalid_database_path_raises_and_is_not_modified(tmp_path, backend):
    other = "lmdb" if backend == "leveldb" else "leveldb"
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    write_values(tmp_path / "empty", [], backend)
    write_values(tmp_path / "other", [b"x"], other)
    causes = {"none": "No such", "directory": "has no", "file": "a file", "empty": "no records", "other": other.upper()}
    for name, cause in causes.items():
        with pytest.raises(FileError, match=f"{name}.*{cause}"):
            Database(tmp_path / name, backend)
    assert not (tmp_path / "none").exists() and not os.listdir(tmp_path / "directory")


def test_unknown_backend_suggests_nearest_name():
    with pytest.raises(DefinitionError, match="did you mean 'lmdb'"):
        Database("db", "lmbd")


@pytest.mark.parametrize("size", [0, 100, 20_000])
def test_truncated_lmdb_raises(tmp_path, size):
    os.truncate(write_values(tmp_path / "db", [bytes(1000)] * 100) / "data.mdb", size)
    with pytest.raises(FileError, match="cannot read the LMDB"):
        Database(tmp_path / "db", "lmdb")


def test_corrupt_leveldb_raises(tmp_path):
    (log,) = write_values(tmp_path / "db", [bytes(1000)] * 100, "leveldb").glob("*.log")
    with log.open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(FileError, match="cannot read the LevelDB.*Corruption"):
        Database(tmp_path / "db", "leveldb")


@both_backends
def test_cursor_counts_from_first_key(tmp_path, backend):
    database = Database(write_values(tmp_path / "db", [b"x"] * 5, backend), backend)
    cursor = Cursor(database, start=1, step=2, first_key=b"00000002")
    assert [int(key) for key, _ in cursor.take(4)] == [3, 0, 2, 4]


@both_backends
def test_interrupted_cursor_continues_at_the_same_record(tmp_path, backend, monkeypatch):
    database = Database(write_values(tmp_path / "db", [b"x"] * 9, backend), backend)
    read_records = database.reader.records

    def read_until_interrupt(first_key=b""):
        yield from itertools.islice(read_records(first_key), 5)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(database.reader, "records", read_until_interrupt)
    cursor = Cursor(database, step=2)
    assert [int(key) for key, _ in cursor.take(2)] == [0, 2]
    with pytest.raises(KeyboardInterrupt):
        cursor.take(2)
    assert [int(key) for key, _ in cursor.take(4)] == [4, 6, 8, 1]


@pytest.mark.parametrize("seed", range(20))
def test_batch_datum_decoding_matches_protobuf(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = []
    for _ in range(12):
        shape = (2, 3, 4) if seed % 2 else random.permutation([2, 3, 4])
        datum = array_to_datum(generate_pixels(*shape, seed=random).astype(np.uint8 if seed % 5 else float))
        if random.random() < 0.8:
            datum.label = random.choice([-1, 0, 3, 127, 128, 70_000])
        if random.random() < 0.3:
            datum.encoded = False
        repeated_fields = (
            Datum(data=bytes(24)) if seed % 3 == 0 and random.random() < 0.2 else Datum()
        )  # the last occurrence of a field takes precedence
        values.append(datum.SerializeToString() + repeated_fields.SerializeToString())
    database = Database(write_values(tmp_path / "db", values), "lmdb")
    reader = DatumReader(database)
    for _ in range(2):
        images, labels = reader.read(list(database))
        for image, label, datum in zip(images, labels, map(Datum.FromString, values), strict=True):
            assert_array_equal(image, datum_to_array(datum))
            assert label == datum.label


@pytest.mark.parametrize(
    "value, cause",
    [
        (b"\xff\xd8 a bare JPEG", "not a Datum"),
        (b"", "not a Datum"),
        (array_to_datum(generate_pixels(1, 2, 2)).SerializeToString()[:-1], "damaged"),
        (Datum(channels=1, height=2, width=2, data=b"123").SerializeToString(), "holds 3 values"),
        (Datum(data=b"no image", encoded=True).SerializeToString(), "damaged"),
    ],
)
def test_invalid_record_error_names_key(tmp_path, value, cause):
    valid_record = array_to_datum(generate_pixels(1, 2, 2)).SerializeToString()
    database = Database(write_values(tmp_path / "db", [valid_record, value]), "lmdb")
    with pytest.raises(DataError, match=f"record '00000001' of the LMDB .*db: .*{cause}"):
        DatumReader(database).read(list(database))


@pytest.mark.parametrize("stored, color, channels", [(1, None, 1), (4, None, 4), (1, True, 3), (3, False, 1)])
def test_color_flag_sets_decoded_channel_count(tmp_path, stored, color, channels):
    database = Database(write_datums(tmp_path / "db", [generate_pixels(stored, 5, 6)], extension=".png"), "lmdb")
    assert DatumReader(database, color).first_image.shape == (channels, 5, 6)


@pytest.mark.parametrize(
    "content",
    [
        "a b.png 1\né.png 2".encode(),
        "a b.png 1\r\n\r\né.png 2\r\n".encode("utf-8-sig"),
        "a b.png 1\r\né.png 2\r\n".encode("utf-16"),
        " a b.png\t1 \ré.png   2.0\n\n".encode(),
    ],
)
def test_image_list_accepts_common_encodings_and_line_endings(tmp_path, content):
    (tmp_path / "list").write_bytes(content)
    assert read_image_list(tmp_path / "list") == [("a b.png", 1), ("é.png", 2)]


def test_image_list_label_defaults_to_zero(tmp_path):
    (tmp_path / "list").write_text("12.png\na b.png\n")
    assert read_image_list(tmp_path / "list") == [("12.png", 0), ("a b.png", 0)]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b" \n", "empty"),
        (b"a 1\nb 0.75", "line 2: the label 0.75 is not an integer"),
        (b"a 1\n\nb cat\n", "line 3"),
        (b"a 1e99", "32 bits"),
        (b"\x89HDF\r\n\x1a\n\0", "binary"),
    ],
)
def test_invalid_image_list_raises(tmp_path, content, cause):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(FileError, match=f"list: .*{cause}"):
        read_image_list(tmp_path / "list")


def test_file_list_accepts_spaces_within_and_between_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a b.h5", "c.h5", "d.h5"):
        (tmp_path / name).touch()
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfa b.h5\r\n\r\nc.h5 d.h5\r\n")
    assert read_file_list("list") == ["a b.h5", "c.h5", "d.h5"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["tabby cat\ncafé", "tabby cat \r\ncafé\r\n\r\n", "\rtabby cat\r\rcafé\r"])
def test_class_names_accept_common_encodings_and_line_endings(tmp_path, text, encoding):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    assert read_class_names(tmp_path / "labels", 2) == ["tabby cat", "café"]


def test_blank_line_denotes_unnamed_class(tmp_path):
    (tmp_path / "labels").write_text("\ncat\n")
    assert read_class_names(tmp_path / "labels", 2) == ["", "cat"]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"name\ncat\ndog\n", "names 3 classes, but the net has 2"),
        (b"cat\n", "names 1 classes, but the net has 2"),
        ("cat\ncafé\n".encode("cp1252"), "line 2 is not valid UTF-8"),
        ("cat\ndog".encode("utf-16")[:-1], "line 2 is not valid UTF-8 or UTF-16"),
        ("cat\ndog".encode("utf-16-le"), "byte-order mark"),
        (b"<!DOCTYPE html>\n<html>", "a web page"),
    ],
)
def test_invalid_class_names_raise(tmp_path, content, cause):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises((DataError, FileError), match=f"labels.txt.*{cause}"):
        read_class_names(tmp_path / "labels.txt", 2)
