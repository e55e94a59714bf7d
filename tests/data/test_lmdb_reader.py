"""The LMDB reader against the `lmdb` package, with and without a concurrent writer."""

import os
import random
import subprocess
import sys

import lmdb
import pytest

from jitcaffe.data.database import Cursor, Database
from jitcaffe.errors import FileError

MAP_SIZE = 256 << 20
both_formats = pytest.mark.parametrize("lib_version", [0, 1])


def open_environment(path, **options):
    return lmdb.open(str(path), map_size=MAP_SIZE, sync=False, **options)


def put_records(environment, records):
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(records)


def generate_records(count, seed=0):
    """Long keys of odd and even size give a deep tree. Values are empty, inline, or span overflow pages."""
    generator = random.Random(seed)
    keys = [b"%06d" % index + b"k" * generator.randrange(300) for index in range(count)]
    return [(key, generator.randbytes(generator.choice([0, 1, 70, 801, 2100, 9000]))) for key in keys]


@both_formats
@pytest.mark.parametrize("count", [1, 3, 40, 3000])
def test_records_equal_those_written(tmp_path, lib_version, count):
    records = generate_records(count)
    with open_environment(tmp_path, lib_version=lib_version) as environment:
        put_records(environment, random.Random(0).sample(records, count))
        assert environment.stat()["depth"] >= (3 if count > 1000 else 1)
    database = Database(tmp_path, "lmdb")
    assert database.count == count
    assert list(database) == records
    for index in range(0, count, 37):
        key, _ = records[index]
        assert next(database.reader.records(key)) == records[index]
        assert list(database.reader.records(key + b"z"))[:1] == records[index + 1 : index + 2]


@pytest.mark.parametrize("key_order", ["integerkey", "reverse_key"])
def test_seek_follows_the_key_order_of_the_database(tmp_path, key_order):
    with open_environment(tmp_path, max_dbs=1) as environment:
        named = environment.open_db(b"named", **{key_order: True})
        with environment.begin(named, write=True) as transaction:
            for index in range(2000):
                transaction.put(index.to_bytes(4, sys.byteorder), bytes(20))
        expected = list(environment.begin(named).cursor())
        tree_header = environment.begin().get(b"named")
        page_size = environment.stat()["psize"]
    # Only LMDB's C interface sets such flags on the main database, so both meta pages get the named one's tree.
    with open(tmp_path / "data.mdb", "r+b") as file:
        for meta_offset in 0, page_size:
            file.seek(meta_offset + 88)
            file.write(tree_header)
    reader = Database(tmp_path, "lmdb").reader
    for index in 0, 300, 1999:
        assert list(reader.records(expected[index][0])) == expected[index:]


@pytest.mark.parametrize("readonly", [True, False])
def test_script_opens_the_database_before_or_after_a_reader(tmp_path, readonly):
    records = generate_records(10)
    with open_environment(tmp_path) as environment:
        put_records(environment, records)
    first_reader = Database(tmp_path, "lmdb")
    with open_environment(tmp_path, readonly=readonly) as environment:
        assert list(Database(tmp_path, "lmdb")) == list(environment.begin().cursor()) == records
    assert list(first_reader) == records


@both_formats
@pytest.mark.parametrize("commits_between_batches", [1, 2, 3, 7])
def test_commits_between_batches_neither_skip_nor_repeat_records(tmp_path, lib_version, commits_between_batches):
    records = generate_records(600)
    generator = random.Random(1)
    with open_environment(tmp_path, lib_version=lib_version) as environment:
        put_records(environment, records)
        cursor = Cursor(Database(tmp_path, "lmdb"))
        actual = []
        for _ in range(120):
            actual += cursor.take(10)
            for _ in range(commits_between_batches):
                put_records(environment, generator.sample(records, 40))
    assert actual == 2 * records


@both_formats
def test_concurrent_writer_process_does_not_corrupt_records(tmp_path, lib_version):
    writer_script = f"""
import lmdb, random, sys
environment = lmdb.open(sys.argv[1], map_size={MAP_SIZE}, sync=False)
records, generator = list(environment.begin().cursor()), random.Random(0)
for _ in range(3000):
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(generator.sample(records, 10))
"""
    records = generate_records(300)
    with open_environment(tmp_path, lib_version=lib_version) as environment:
        put_records(environment, records)
    database = Database(tmp_path, "lmdb")
    with subprocess.Popen([sys.executable, "-c", writer_script, tmp_path]) as writer:
        while writer.poll() is None:
            assert list(database) == records
    assert writer.returncode == 0


def test_records_appended_beyond_the_mapping_are_read_in_the_next_pass(tmp_path):
    records = generate_records(500)
    with open_environment(tmp_path) as environment:
        put_records(environment, records[:5])
        database = Database(tmp_path, "lmdb")
        put_records(environment, records[5:])
    assert list(database) == records


def test_emptied_database_raises_instead_of_hanging(tmp_path):
    with open_environment(tmp_path) as environment:
        put_records(environment, generate_records(3))
        cursor = Cursor(Database(tmp_path, "lmdb"))
        with environment.begin(write=True) as transaction:
            transaction.drop(environment.open_db(txn=transaction), delete=False)
    with pytest.raises(FileError, match="holds no records"):
        cursor.take(5)


def test_reader_creates_no_file_and_releases_its_descriptors(tmp_path):
    with open_environment(tmp_path, lock=False) as environment:
        put_records(environment, generate_records(3))
    descriptor_count = len(os.listdir("/dev/fd"))
    Cursor(Database(tmp_path, "lmdb")).take(2)
    assert os.listdir(tmp_path) == ["data.mdb"]
    assert len(os.listdir("/dev/fd")) <= descriptor_count


@both_formats
def test_corrupt_pages_raise_file_error(tmp_path, lib_version):
    with open_environment(tmp_path, lib_version=lib_version) as environment:
        put_records(environment, generate_records(60))
        page_size = environment.stat()["psize"]
    original = (tmp_path / "data.mdb").read_bytes()
    generator = random.Random(0)
    error_count = 0
    for _ in range(300):
        content = bytearray(original)
        for _ in range(10):
            page_start = page_size * generator.randrange(len(content) // page_size)
            content[(page_start + generator.randrange(-200, 160)) % len(content)] = generator.randrange(256)
        (tmp_path / "data.mdb").write_bytes(content)
        try:
            list(Database(tmp_path, "lmdb"))
        except FileError:
            error_count += 1
    assert 0 < error_count < 300
