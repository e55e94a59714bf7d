"""Parsing serialized Datums into arrays."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from jitcaffe.data.backends import Record
from jitcaffe.data.database import Database
from jitcaffe.data.image_codec import decode_pixels, to_channels_first
from jitcaffe.errors import DataError
from jitcaffe.io import datum_to_array
from jitcaffe.proto.caffe_pb2 import Datum

_MAX_CACHED_LABELS = 1 << 16
_FLOAT_TAG = Datum(float_data=[0]).SerializeToString()[:1]
_TAGGED_FLOAT_SIZE = 5  # bytes


class DatumReader:
    """Reads the records of one database. `color` applies to encoded images; None keeps their stored channels.

    A raw Datum is a prefix that depends only on its shape, then its pixels, then a suffix that depends only on its
    label. So protobuf parses each distinct suffix once, and the pixels are sliced from the record.
    """

    def __init__(self, database: Database, color: bool | None = None) -> None:
        self.describe = database.describe
        self._color = color
        self.first = next(iter(database))
        self._float_tags = b""
        self.first_image, _ = self._read_record(self.first)
        datum = _parse_datum(self.first[1])
        self._float_tags = _FLOAT_TAG * len(datum.float_data)
        self.is_encoded = datum.encoded
        self._shape = self.first_image.shape
        unlabelled = Datum(channels=datum.channels, height=datum.height, width=datum.width, data=datum.data)
        self._pixels_end = unlabelled.ByteSize()
        self._pixels_start = self._pixels_end - len(datum.data)
        self._prefix = (
            unlabelled.SerializeToString()[: self._pixels_start] if datum.data and not datum.encoded else None
        )
        self._labels_by_suffix: dict[bytes, int] = {}

    def read(self, records: Sequence[Record]) -> tuple[np.ndarray | list[np.ndarray], Sequence[int]]:
        """The images, each C x H x W, and their labels."""
        if self._prefix and (result := self._read_raw([value for _, value in records], self._prefix)):
            return result
        pairs = [self._read_record(record) for record in records]
        return [image for image, _ in pairs], [label for _, label in pairs]

    def _read_raw(self, values: list[bytes], prefix: bytes) -> tuple[np.ndarray, list[int]] | None:
        """The fast path for raw Datums that start with `prefix`. Returns None if any of `values` is different."""
        sizes = set(map(len, values))
        start, end = self._pixels_start, self._pixels_end
        if min(sizes) < end:
            return None
        max_size = max(sizes)
        joined = b"".join(values if len(sizes) == 1 else [value.ljust(max_size) for value in values])
        rows = np.ndarray((len(values), max_size), np.uint8, joined)
        if rows[:, :start].tobytes() != prefix * len(values):
            return None
        try:
            labels = [self._labels_by_suffix[value[end:]] for value in values]
        except KeyError:
            labels = [self._parse_label(value[end:]) for value in values]  # type: ignore[misc]
            if None in labels:
                return None
        return rows[:, start:end].reshape(len(values), *self._shape), labels

    def _parse_label(self, suffix: bytes) -> int | None:
        """The label in `suffix`, the bytes after a raw Datum's pixels. Returns None if it has other fields too."""
        if (label := self._labels_by_suffix.get(suffix)) is not None:
            return label
        try:
            datum = Datum.FromString(suffix)
        except DecodeError:
            return None
        if datum.encoded or {field.name for field, _ in datum.ListFields()} - {"label", "encoded"}:
            return None
        if len(self._labels_by_suffix) > _MAX_CACHED_LABELS:
            self._labels_by_suffix = {}
        self._labels_by_suffix[suffix] = datum.label
        return datum.label

    def _read_record(self, record: Record) -> tuple[np.ndarray, int]:
        try:
            if self._float_tags and (result := self._read_floats(record[1])):
                return result
            datum = _parse_datum(record[1])
            if datum.encoded:
                return to_channels_first(decode_pixels(datum.data, self._color)), datum.label
            image = datum_to_array(datum)
            if not image.size:
                raise DataError("it is not a Datum, or one without channels, height and width")
        except DataError as error:
            raise DataError(f"{self.describe(record)}: {error}") from error
        return image if datum.data else image.astype(np.float32), datum.label

    def _read_floats(self, value: bytes) -> tuple[np.ndarray, int] | None:
        """The fast path for a Datum of the first one's shape that ends in unpacked floats. Otherwise returns None."""
        count = len(self._float_tags)
        start = len(value) - _TAGGED_FLOAT_SIZE * count
        if start < 0 or value[start::_TAGGED_FLOAT_SIZE] != self._float_tags:
            return None
        try:
            datum = Datum.FromString(value[:start])
        except DecodeError:
            return None
        shape = datum.channels, datum.height, datum.width
        if shape != self._shape or datum.data or datum.float_data or datum.encoded:
            return None
        return np.ndarray(count, "<f4", value, start + 1, (_TAGGED_FLOAT_SIZE,)).reshape(self._shape), datum.label


def _parse_datum(value: bytes) -> Datum:
    try:
        return Datum.FromString(value)
    except DecodeError:
        raise DataError("it is damaged, or not a Datum") from None
