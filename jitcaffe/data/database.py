"""Reading and writing an LMDB or a LevelDB, with errors that name the database."""

import itertools
import os
import shutil
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from jitcaffe.data.backends import BACKENDS, DatabaseBackend, Reader, Record, get_error_message
from jitcaffe.errors import DefinitionError, FileError, format_suggestion
from jitcaffe.formats import FilePath
from jitcaffe.formats.files import try_to_sync

_BYTES_PER_COMMIT = 4 << 20

# A LevelDB opens only once in a process, so its reader is shared, by the device and inode of its directory.
_readers: weakref.WeakValueDictionary[tuple[int, int], Reader] = weakref.WeakValueDictionary()
_open_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_open_lock.acquire, after_in_parent=_open_lock.release, after_in_child=_open_lock.release
    )


class Database:
    """An existing database. It stays open for as long as this object or one of its cursors lives."""

    def __init__(self, path: FilePath, backend: str) -> None:
        database_backend = _get_backend(backend)
        directory = Path(path)
        self.name = f"{database_backend.display_name} {os.fspath(path)}"
        with _report_os_errors(f"cannot read the {self.name}"), _open_lock:
            _check_is_database(directory, database_backend)
            self.reader = _open_reader(directory.absolute(), database_backend)
        self.count = self.reader.count
        try:
            self.start_pass()
        except self.reader.error as error:
            raise self.create_read_error(error) from error

    def start_pass(self) -> Iterator[Record]:
        """The reader's records. Raises `FileError` if there are none, as after a writer has deleted them."""
        records = self.reader.records()
        first_record = next(records, None)
        if first_record is None:
            raise FileError(f"the {self.name} holds no records")
        return itertools.chain([first_record], records)

    def __iter__(self) -> Iterator[Record]:
        try:
            yield from self.reader.records()
        except self.reader.error as error:
            raise self.create_read_error(error) from error

    def create_read_error(self, error: Exception) -> FileError:
        if isinstance(error, FileError):
            return error
        return FileError(f"cannot read the {self.name}: {get_error_message(error)}")

    def describe(self, record: Record) -> str:
        return f"record '{record[0].decode(errors='backslashreplace')}' of the {self.name}"


class Cursor:
    """Every `step`-th record from index `start` on, counted from `first_key`. It wraps around at the end."""

    def __init__(self, database: Database, start: int = 0, step: int = 1, first_key: bytes = b"") -> None:
        self._database = database
        self._stride = step
        self._last_batch = deque[Record](maxlen=0)
        self._position = (first_key, start % (database.count or start + 1))  # a key, and the records to skip from it
        self._records: Iterator[Record] | None = None

    def take(self, count: int) -> list[Record]:
        """The next `count` records. After an exception, the next call starts at the same record."""
        # Each record replaces an old one. Freeing them all at once would return their pages to the system.
        if self._last_batch.maxlen != count:
            self._last_batch = deque(maxlen=count)
        # An iterator that has raised yields nothing more, so it is stored again only on success.
        records, self._records = self._records, None
        try:
            records = records or self._iterate_from(*self._position)
            self._last_batch.extend(itertools.islice(records, count))
        except self._database.reader.error as error:
            raise self._database.create_read_error(error) from error
        last_key, _ = self._last_batch[-1]
        self._position = (last_key, self._stride)
        self._records = records
        return list(self._last_batch)

    def _iterate_from(self, first_key: bytes, skip_count: int) -> Iterator[Record]:
        first_pass = self._database.reader.records(first_key)
        passes = itertools.chain([first_pass], iter(self._database.start_pass, None))
        return itertools.islice(itertools.chain.from_iterable(passes), skip_count, None, self._stride)


@contextmanager
def create_database(path: FilePath, backend: str) -> Iterator[Callable[[bytes, bytes], None]]:
    """Yield `put(key, value)`. The database appears at `path` only if the block completes without an exception."""
    database_backend = _get_backend(backend)
    final_path = Path(os.path.realpath(path))
    error_prefix = f"cannot write the {database_backend.display_name} {os.fspath(path)}"
    temporary_path = final_path.parent / f".{os.urandom(8).hex()}.partial"
    pending: list[Record] = []
    pending_bytes = 0

    def put(key: bytes, value: bytes) -> None:
        nonlocal pending_bytes
        pending.append((key, value))
        pending_bytes += len(key) + len(value)
        if pending_bytes >= _BYTES_PER_COMMIT:
            with _report_os_errors(error_prefix):
                writer.write(pending)
            pending.clear()
            pending_bytes = 0

    with _report_os_errors(error_prefix):
        if final_path.exists() and (not final_path.is_dir() or any(final_path.iterdir())):
            raise OSError("it already exists; remove it, or choose another name")
        temporary_path.mkdir()
        try:
            with closing(database_backend.writer(temporary_path)) as writer:
                yield put
                writer.write(pending)
            if final_path.exists():
                final_path.rmdir()
            temporary_path.rename(final_path)
            try_to_sync(final_path.parent)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def _open_reader(directory: Path, backend: DatabaseBackend) -> Reader:
    if backend is BACKENDS["lmdb"]:
        return backend.reader(directory)
    status = directory.stat()
    identity = status.st_dev, status.st_ino
    reader = _readers[identity] = _readers.get(identity) or backend.reader(directory)
    return reader


def _get_backend(name: str) -> DatabaseBackend:
    if name.lower() not in BACKENDS:
        raise DefinitionError(f"the backend must be lmdb or leveldb, not '{name}'{format_suggestion(name, BACKENDS)}")
    return BACKENDS[name.lower()]


def _check_is_database(directory: Path, database_backend: DatabaseBackend) -> None:
    """Check before opening: the libraries may create files in a directory that holds no database."""
    if directory.is_file():
        raise OSError("it is a file, but a database is a directory")
    file_names = os.listdir(directory)
    if database_backend.marker_file not in file_names:
        for name, other_backend in BACKENDS.items():
            if other_backend.marker_file in file_names:
                raise OSError(f"it is in {other_backend.display_name}'s format; set the backend to {name.upper()}")
        raise OSError(f"the directory has no {database_backend.marker_file}")


@contextmanager
def _report_os_errors(error_prefix: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"{error_prefix}: {error.strerror or error}") from error
