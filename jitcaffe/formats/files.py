"""Opening files with errors that name them, and writing them atomically."""

import codecs
import errno
import io
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jitcaffe.errors import DataError, FileError, ResourceError

FilePath = str | os.PathLike[str]
HEAD_SIZE = 4096  # the bytes from which a file's type is detected

# Files that are often downloaded by mistake, by their lower-case signatures.
_WRONG_FILE_SIGNATURES = {
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the real file with `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "a web page; download the file itself",
    (b"pk\x03\x04", b"\x1f\x8b\x08"): "a compressed archive; unpack it first",
}


class InMemoryFile:
    """A file's content, which the readers accept in place of a path."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def __fspath__(self) -> str:
        return "<buffer>"

    __str__ = __fspath__


def is_binary(head: bytes) -> bool:
    """Whether a file's first bytes hold control characters that text does not."""
    return re.search(rb"[\x00-\x08\x0e-\x1f]", head) is not None


def is_utf16(head: bytes) -> bool:
    """Whether a file starts with a UTF-16 byte-order mark, as the output of Windows PowerShell's `>` does."""
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decode_text(content: bytes) -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte-order mark, and with a line feed for every line ending.

    Invalid UTF-8 becomes surrogate escapes, which are harmless in a comment and valid in a path. Invalid UTF-16
    becomes U+FFFD.
    """
    encoding, errors = ("utf-16", "replace") if is_utf16(content) else ("utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(io.BytesIO(content), encoding, errors).read()


def check_file_signature(head: bytes) -> None:
    """Raise `DataError` if `head`, a file's first bytes, is empty or has the signature of a wrong file type."""
    if not head:
        raise DataError("the file is empty")
    for signatures, description in _WRONG_FILE_SIGNATURES.items():
        if head.lstrip().lower().startswith(signatures):
            raise DataError(f"it is {description}")


@contextmanager
def open_for_reading(path: FilePath, description: str) -> Iterator[BinaryIO]:
    """Open `path`. An OSError or DataError in the block becomes a FileError with `description` and `path`."""
    error_prefix = f"cannot read {description} from {path}"
    try:
        with io.BytesIO(path.content) if isinstance(path, InMemoryFile) else open(os.fspath(path), "rb") as file:
            yield file
    except OSError as error:
        raise FileError(f"{error_prefix}: {error.strerror or error}") from error
    except DataError as error:
        raise FileError(f"{error_prefix}: {error}") from error
    except MemoryError as error:
        raise ResourceError(f"{error_prefix}: out of memory") from error


@contextmanager
def report_write_errors(path: FilePath) -> Iterator[None]:
    """An OSError in the block becomes a FileError that names `path`."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def require_writable(path: FilePath) -> None:
    """Raise `PermissionError` if `path` exists and is read-only. A rename would ignore its permissions."""
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the existing file is read-only")


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only after the block has succeeded and the content is on the disk."""
    with report_write_errors(path):
        require_writable(path)
        # Renaming over a device or pipe, such as /dev/stdout, would destroy it.
        is_special = os.path.exists(path) and not os.path.isfile(path)
        with open(path, "wb") if is_special else _write_and_rename(Path(os.path.realpath(path))) as file:
            yield file


@contextmanager
def _write_and_rename(path: Path) -> Iterator[BinaryIO]:
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(temporary_path, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    try_to_sync(path.parent)


def create_with_backup(path: Path) -> io.FileIO:
    """A new, empty file at `path`. An existing file gets a backup name, even if another process has just made it."""
    while True:
        try:
            return io.FileIO(path, "x+")
        except FileExistsError:
            require_writable(path)
            if path.exists() and not path.is_file():
                raise OSError("it exists, and is not a regular file") from None
            _move_to_backup(path)


def _move_to_backup(path: Path) -> None:
    """Rename `path` to the first free name of `path.backup1`, `path.backup2` and so on."""
    for number in itertools.count(1):
        backup_path = path.with_name(f"{path.name}.backup{number}")
        with suppress(FileExistsError):
            backup_path.touch(exist_ok=False)  # reserves the name against other processes
            break
    try:
        path.replace(backup_path)
    except FileNotFoundError:  # another process has renamed it
        backup_path.unlink()
    else:
        logging.getLogger(__name__).warning("Renamed the existing %s to %s", path, backup_path)


def try_to_sync(path: Path) -> None:
    """Flush a file or directory to the disk, so that a power failure cannot reorder it with later writes."""
    with suppress(OSError):  # not every OS can open a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
