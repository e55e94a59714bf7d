"""Reads the B+tree of an LMDB's `data.mdb` without a lock, safely while a writer is active.

The `lmdb` package cannot do this. It opens a database only once per process, so a script and a Data layer would
exclude each other, and without the lock file it aborts the process when a writer reuses a page.

A writer never changes a page of the current snapshot. Commits alternate between two meta pages, and the pages of
snapshot `n` are reused only after commit `n + 2` has overwritten that snapshot's meta page. So bytes are valid if the
meta page is unchanged after they were copied. Otherwise the reader continues after its last key in the newest snapshot.
"""

import bisect
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

Record = tuple[bytes, bytes]  # key and value

_MAGIC = 0xBEEFC0DE
# Magic, version, page size, the main database's flags, depth, record count and root, last page, transaction ID.
_META = struct.Struct("=II16xI44x4xHH24xQQQQ")
# A leaf node's value size, flags and key size. In a branch node, the first two hold the child's page number.
_NODE = struct.Struct("=IHH")
_PAGE_NUMBER = struct.Struct("=Q")
_MIN_PAGE_SIZE = 256
_MAX_DEPTH = 32
# Bytes copied between two checks of the meta page. More would seldom fit between the commits of a fast writer.
_GROUP_SIZE = 32 << 10
_RECORD_OVERHEAD = 2 << 10  # the bytes that could be copied in the time that parsing a node takes
_BRANCH_PAGE, _LEAF_PAGE = 0x01, 0x02
_OVERFLOW_NODE = 0x01
_REVERSE_KEYS, _DUPLICATE_KEYS, _INTEGER_KEYS = 0x02, 0x04, 0x08


class _Format(NamedTuple):
    page_header: struct.Struct  # page number, flags, and the end of the table of node offsets
    offset_base: int  # the position in a page to which its offsets are relative
    key_padding_mask: int  # 1 if keys are padded to an even size


_FORMATS_BY_VERSION = {
    1: _Format(struct.Struct("=Q2xHH2x"), offset_base=0, key_padding_mask=0),  # LMDB 0.9
    3: _Format(struct.Struct("=Q10xHH2x"), offset_base=24, key_padding_mask=1),  # LMDB 1.0
}


class _Meta(NamedTuple):
    magic: int
    version: int
    page_size: int
    flags: int
    depth: int
    record_count: int
    root_page: int
    last_page: int
    transaction_id: int


class _SnapshotExpiredError(Exception):
    """A writer may have reused the snapshot's pages."""


class LmdbReader:
    """An LMDB that stays open until this object is dropped. It holds no lock and creates no file."""

    error: type[Exception] = OSError

    def __init__(self, directory: Path) -> None:
        self._descriptor = os.open(directory / "data.mdb", os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._memory: mmap.mmap | bytes = b""
        self._require_size(_MIN_PAGE_SIZE)
        self._format = _detect_format(self._map(_MIN_PAGE_SIZE))
        self._page_size = _Meta(*_META.unpack_from(self._memory, self._format.page_header.size)).page_size
        if self._page_size < _MIN_PAGE_SIZE:
            raise OSError(f"data.mdb is corrupt: its page size is {self._page_size}")
        self._require_size(2 * self._page_size)
        meta = self._open_snapshot().meta
        self._require_size((meta.last_page + 1) * self._page_size)
        self.count: int | None = meta.record_count

    def records(self, first_key: bytes = b"") -> Iterator[Record]:
        """One pass in key order, from `first_key` on."""
        last_key = None
        while True:
            try:
                for records in self._open_snapshot().read_records(last_key or first_key):
                    if records[0][0] == last_key:  # it was yielded from the previous snapshot
                        del records[0]
                    if records:
                        last_key = records[-1][0]
                        yield from records
                return
            except _SnapshotExpiredError:
                continue
            except struct.error as error:
                raise OSError("data.mdb is corrupt: a page or node is out of bounds") from error

    def _open_snapshot(self) -> "_Snapshot":
        memory = self._map(2 * self._page_size)
        first_offset = self._format.page_header.size
        candidates = []
        for offset in first_offset, first_offset + self._page_size:
            meta_bytes = memory[offset : offset + _META.size]
            candidates.append((_Meta(*_META.unpack(meta_bytes)), meta_bytes, offset))
        meta, meta_bytes, offset = max(candidates, key=lambda candidate: candidate[0].transaction_id)
        if meta.magic != _MAGIC or meta.page_size != self._page_size or meta.depth > _MAX_DEPTH:
            raise OSError("data.mdb is corrupt: its newest meta page is invalid")
        if meta.flags & _DUPLICATE_KEYS:
            raise OSError("it was created with dupsort, but each key must have one value")
        memory = self._map((meta.last_page + 1) * self._page_size)
        return _Snapshot(memory, self._format, meta, meta_bytes, offset)

    def _map(self, size: int) -> mmap.mmap | bytes:
        """A mapping of the first `size` bytes, as far as they exist. The file may be sparse and far larger."""
        if size > len(self._memory):
            size = min(size, os.fstat(self._descriptor).st_size)
            self._memory = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        return self._memory

    def _require_size(self, expected_size: int) -> None:
        file_size = os.fstat(self._descriptor).st_size
        if file_size < expected_size:
            raise OSError(f"data.mdb is truncated: it has {file_size:,} of {expected_size:,} bytes")


class _Snapshot:
    """The tree of one committed transaction. Its methods raise `_SnapshotExpiredError` instead of misreading."""

    def __init__(
        self, memory: mmap.mmap | bytes, file_format: _Format, meta: _Meta, meta_bytes: bytes, meta_offset: int
    ) -> None:
        self.meta = meta
        self._memory = memory
        self._format = file_format
        self._meta_bytes = meta_bytes
        self._meta_slice = slice(meta_offset, meta_offset + _META.size)
        self._sort_key = _get_sort_key(meta.flags)

    def read_records(self, first_key: bytes) -> Iterator[list[Record]]:
        """The records from `first_key` on, in non-empty groups of about `_GROUP_SIZE` bytes."""
        if not self.meta.depth:
            return
        memory = self._memory
        page_size = self.meta.page_size
        page_header, offset_base, key_padding_mask = self._format
        unpack_node = _NODE.unpack_from
        key_offset = offset_base + _NODE.size
        records: list[Record] = []
        group_size = 0
        for page_number in self._find_leaves(self.meta.root_page, self.meta.depth, first_key):
            page, offsets = self._read_page(page_number, _LEAF_PAGE)
            if first_key:
                offsets = offsets[self._bisect_nodes(bisect.bisect_left, page, offsets, first_key) :]
                first_key = b""
            for offset in offsets:
                value_size, flags, key_size = unpack_node(page, offset + offset_base)
                key_start = offset + key_offset
                key_end = key_start + key_size
                value_start = key_end + (key_size & key_padding_mask)
                if flags & _OVERFLOW_NODE:
                    (overflow_page,) = _PAGE_NUMBER.unpack_from(page, value_start)
                    value_start = overflow_page * page_size + page_header.size
                    value = memory[value_start : value_start + value_size]
                else:
                    value = page[value_start : value_start + value_size]
                if len(value) < value_size:
                    raise OSError(f"data.mdb is corrupt: a value of page {page_number} is out of bounds")
                records.append((page[key_start:key_end], value))
                group_size += value_size + _RECORD_OVERHEAD
                if group_size >= _GROUP_SIZE:
                    self._require_unexpired()
                    yield records
                    records = []
                    group_size = 0
        if records:
            self._require_unexpired()
            yield records

    def _find_leaves(self, page_number: int, depth: int, first_key: bytes) -> Iterator[int]:
        """The page numbers of a subtree's leaves, from the one where `first_key` belongs."""
        if depth == 1:
            yield page_number
            return
        page, offsets = self._read_page(page_number, _BRANCH_PAGE)
        # The first node of a branch has no key.
        first_index = self._bisect_nodes(bisect.bisect_right, page, offsets[1:], first_key) if first_key else 0
        for offset in offsets[first_index:]:
            low_bits, high_bits, _ = _NODE.unpack_from(page, offset + self._format.offset_base)
            child_page = high_bits << 32 | low_bits
            if depth == 2:
                yield child_page
            else:
                yield from self._find_leaves(child_page, depth - 1, first_key)
                first_key = b""

    def _bisect_nodes(self, search: Callable[..., int], page: bytes, offsets: tuple[int, ...], key: bytes) -> int:
        def get_node_key(offset: int) -> Any:
            node_start = offset + self._format.offset_base
            _, _, key_size = _NODE.unpack_from(page, node_start)
            return self._sort_key(page[node_start + _NODE.size :][:key_size])

        return search(offsets, self._sort_key(key), key=get_node_key)

    def _read_page(self, page_number: int, page_type: int) -> tuple[bytes, tuple[int, ...]]:
        """A copy of the page, and the offsets of its nodes."""
        header, offset_base, _ = self._format
        page_size = self.meta.page_size
        page = self._memory[page_number * page_size : (page_number + 1) * page_size]
        self._require_unexpired()
        stored_number, flags, table_end = header.unpack_from(page)
        node_count = (table_end + offset_base - header.size) >> 1
        if stored_number != page_number or not flags & page_type or node_count < 1:
            raise OSError(f"data.mdb is corrupt: page {page_number} has an invalid header")
        return page, _get_offset_table(node_count).unpack_from(page, header.size)

    def _require_unexpired(self) -> None:
        """If this returns, all bytes copied so far belong to the snapshot."""
        if self._memory[self._meta_slice] != self._meta_bytes:
            raise _SnapshotExpiredError


def _detect_format(memory: mmap.mmap | bytes) -> _Format:
    for version, file_format in _FORMATS_BY_VERSION.items():
        if _META.unpack_from(memory, file_format.page_header.size)[:2] == (_MAGIC, version):
            return file_format
    raise OSError("data.mdb is not in the 64-bit format of LMDB 0.9 or 1.0")


def _get_sort_key(database_flags: int) -> Callable[[bytes], Any]:
    if database_flags & _INTEGER_KEYS:
        return lambda key: int.from_bytes(key, sys.byteorder)
    if database_flags & _REVERSE_KEYS:
        return lambda key: key[::-1]
    return bytes


@cache
def _get_offset_table(node_count: int) -> struct.Struct:
    return struct.Struct(f"={node_count}H")
