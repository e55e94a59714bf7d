"""Protobuf's wire format, for parsing and writing a large message without holding it in memory."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from jitcaffe.errors import DataError

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
CORRUPT_FILE_MESSAGE = "it is truncated, damaged, or another type of file"

Chunks = list[bytes | memoryview]


class Field(NamedTuple):
    """One field. Its payload is `size` bytes from `start` in the file."""

    number: int
    wire_type: int
    start: int
    size: int


def get_root_field(file: BinaryIO) -> Field:
    """A field whose payload is the whole file."""
    return Field(0, DELIMITED, 0, file.seek(0, 2))


def iterate_fields(file: BinaryIO, message: Field) -> Iterator[Field]:
    """The fields of `message`, without reading their payloads. The caller may seek between them."""
    position = message.start
    end = message.start + message.size
    while position < end:
        file.seek(position)
        number, wire_type = divmod(_read_varint(file), 8)
        start = file.tell()
        if wire_type == VARINT:
            _read_varint(file)
            size = file.tell() - start
        elif wire_type == DELIMITED:
            size = _read_varint(file)
            start = file.tell()
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise DataError(CORRUPT_FILE_MESSAGE)
        position = start + size
        if number == 0 or position > end:
            raise DataError(CORRUPT_FILE_MESSAGE)
        yield Field(number, wire_type, start, size)


def read_payload(file: BinaryIO, field: Field) -> bytes:
    file.seek(field.start)
    return file.read(field.size)


def read_encoded_field(file: BinaryIO, field: Field) -> bytes:
    """A field with its tag, for a protobuf class to parse."""
    return _encode_header(field.number, field.wire_type, field.size) + read_payload(file, field)


def encode_delimited(number: int, chunks: Chunks) -> Chunks:
    """The chunks as the payload of one field."""
    return [_encode_header(number, DELIMITED, sum(map(len, chunks))), *chunks]


def _encode_header(number: int, wire_type: int, size: int) -> bytes:
    return _encode_varint(number * 8 + wire_type) + (_encode_varint(size) if wire_type == DELIMITED else b"")


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DataError(CORRUPT_FILE_MESSAGE)


def _encode_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
