"""LMDB and LevelDB behind common `Reader` and `Writer` interfaces. Write errors are raised as OSError."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol

from jitcaffe.data.lmdb_reader import LmdbReader, Record
from jitcaffe.errors import import_optional
from jitcaffe.formats.files import try_to_sync


class Reader(Protocol):
    """An open database, which is closed when this object is finalized."""

    count: int | None  # of records, where that is known without reading them
    error: type[Exception]

    def records(self, first_key: bytes = b"") -> Iterator[Record]:
        """One pass in key order, from `first_key` on. It raises `error`, as a wrapper would double a record's cost."""


class Writer(Protocol):
    def write(self, records: list[Record]) -> None: ...

    def close(self) -> None:
        """Flush all records to the disk, and close the database."""


class DatabaseBackend(NamedTuple):
    display_name: str
    marker_file: str  # a file that every such database has
    reader: Callable[[Path], Reader]
    writer: Callable[[Path], Writer]


@contextmanager
def _translate_errors(library: ModuleType) -> Iterator[None]:
    try:
        yield
    except library.Error as error:
        raise OSError(get_error_message(error)) from error


def get_error_message(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return os.fsdecode(error.args[0] if error.args else type(error).__name__)


def _import_lmdb() -> ModuleType:
    import lmdb

    return lmdb


def _import_plyvel() -> ModuleType:
    return import_optional("plyvel_next", "a LevelDB", "leveldb")


class LmdbWriter:
    def __init__(self, directory: Path) -> None:
        with _translate_errors(_import_lmdb()):
            # Caffe aborts on the newer file format.
            self._environment = _import_lmdb().open(
                str(directory), map_size=64 << 20, sync=False, lock=False, lib_version=0
            )
        self._data_path = directory / "data.mdb"
        self._sync_thread = threading.Thread()

    def write(self, records: list[Record]) -> None:
        with _translate_errors(_import_lmdb()):
            while True:
                try:
                    with self._environment.begin(write=True) as transaction:
                        transaction.cursor().putmulti(records)
                    break
                except _import_lmdb().MapFullError:
                    self._environment.set_mapsize(2 * self._environment.info()["map_size"])
        if not self._sync_thread.is_alive():  # flushing in the background shortens `close`
            self._sync_thread = threading.Thread(target=try_to_sync, args=(self._data_path,))
            self._sync_thread.start()

    def close(self) -> None:
        with _translate_errors(_import_lmdb()), self._environment:
            self._environment.sync(True)


class LevelDbReader:
    count: int | None = None

    def __init__(self, directory: Path) -> None:
        self.error = _import_plyvel().Error
        with _translate_errors(_import_plyvel()):
            # Without the checks, LevelDB silently drops corrupt records.
            self._database = _import_plyvel().DB(str(directory), paranoid_checks=True, **_LEVELDB_OPTIONS)

    def records(self, first_key: bytes = b"") -> Iterator[Record]:
        return self._database.iterator(start=first_key, verify_checksums=True, fill_cache=False)


class LevelDbWriter:
    def __init__(self, directory: Path) -> None:
        with _translate_errors(_import_plyvel()):
            self._database = _import_plyvel().DB(str(directory), create_if_missing=True, **_LEVELDB_OPTIONS)

    def write(self, records: list[Record]) -> None:
        with _translate_errors(_import_plyvel()), self._database.write_batch(transaction=True) as batch:
            for key, value in records:
                batch.put(key, value)

    def close(self) -> None:
        with _translate_errors(_import_plyvel()), self._database:
            self._database.write_batch(sync=True).write()


_LEVELDB_OPTIONS = {"block_size": 64 << 10, "write_buffer_size": 256 << 20, "max_open_files": 100}  # as Caffe's

BACKENDS = {
    "lmdb": DatabaseBackend("LMDB", "data.mdb", LmdbReader, LmdbWriter),
    "leveldb": DatabaseBackend("LevelDB", "CURRENT", LevelDbReader, LevelDbWriter),
}
