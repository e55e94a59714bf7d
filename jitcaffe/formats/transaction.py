"""Changing a file in place so that a full disk leaves it as it was."""

import io
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def modify_file(file: io.FileIO) -> Iterator["FileTransaction"]:
    """A transaction on `file`, which is committed unless the block raises. Ctrl-C takes effect after that."""
    with _defer_sigint():
        transaction = FileTransaction(file)
        try:
            yield transaction
            transaction.commit()
        except BaseException:
            file.truncate(transaction.original_size)
            raise


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """A KeyboardInterrupt inside a method of the file object would reach its caller as a failed write."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received_signals = []
    signal.signal(signal.SIGINT, lambda number, frame: received_signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received_signals:
            signal.raise_signal(signal.SIGINT)


class FileTransaction(io.RawIOBase):
    """A file object that keeps changes to existing bytes in memory until `commit`, which also raises any write error.

    The HDF5 library cannot recover from a failed write: it leaves the file corrupt, and crashes the process at exit.
    Through this object, it never sees one.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.original_size = file.seek(0, os.SEEK_END)
        self._size = self.original_size
        self._position = 0
        self._writes: list[tuple[int, bytes]] = []  # offset and content, oldest first
        self._write_error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, buffer: Any) -> int:
        content = memoryview(buffer).cast("B")
        # Bytes beyond the original end go to the file at once, since truncating it undoes them.
        deferred_size = max(0, self.original_size - self._position)
        if self._write_error is None:
            try:
                self._write_to_file(self._position + deferred_size, content[deferred_size:])
            except OSError as error:
                self._write_error = error.with_traceback(None)  # its frames refer to the caller's buffer
        deferred_content = content if self._write_error else content[:deferred_size]
        if deferred_content:
            self._writes.append((self._position, bytes(deferred_content)))
        self._position += len(content)
        self._size = max(self._size, self._position)
        return len(content)

    def readinto(self, buffer: Any) -> int:
        start = self._position
        destination = memoryview(buffer).cast("B")[: max(0, self._size - start)]
        end = start + len(destination)
        self._file.seek(start)
        read_count = self._file.readinto(destination) or 0
        destination[read_count:] = bytes(len(destination) - read_count)
        for offset, content in self._get_writes_between(start, end):
            destination[offset - start : offset - start + len(content)] = content
        self._position = end
        return len(destination)

    def commit(self) -> None:
        if self._write_error:
            raise self._write_error
        self._file.truncate(max(self._size, self.original_size))  # extending can fail, so it goes first
        for offset, content in self._writes:
            self._write_to_file(offset, memoryview(content))
        self._file.truncate(self._size)

    def _write_to_file(self, offset: int, content: memoryview) -> None:
        self._file.seek(offset)
        while content:
            content = content[self._file.write(content) :]

    def _get_writes_between(self, start: int, end: int) -> list[tuple[int, memoryview]]:
        """The parts of the writes that lie from offset `start` up to `end`."""
        return [
            (max(start, offset), memoryview(content)[max(0, start - offset) : end - offset])
            for offset, content in self._writes
            if offset < end and offset + len(content) > start
        ]
