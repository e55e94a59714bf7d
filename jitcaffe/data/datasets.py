"""Readers for the binary files of MNIST and CIFAR-10.

Importing NumPy would take a third of the time that converting MNIST does, so the pixels stay bytes.
"""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from jitcaffe.data.backends import Record
from jitcaffe.errors import DataError
from jitcaffe.formats import FilePath, open_for_reading
from jitcaffe.formats.files import HEAD_SIZE, check_file_signature
from jitcaffe.proto.caffe_pb2 import Datum

_GZIP_SIGNATURE = b"\x1f\x8b"
_IDX_UINT8_SIGNATURE = b"\0\0\x08"  # the number of axes follows
_CIFAR_SHAPE = 3, 32, 32


class Dataset(NamedTuple):
    """Images of one C x H x W `shape`, whose pixels are at `image_offsets` in `content`."""

    shape: tuple[int, ...]
    content: bytes
    image_offsets: range
    labels: bytes

    def records(self, digits: int, first: int = 0) -> Iterator[Record]:
        """Serialized raw Datums. The keys count up from `first`, and are zero-padded to `digits` digits."""
        channels, height, width = self.shape
        image_size = math.prod(self.shape)
        content = self.content
        template = Datum(channels=channels, height=height, width=width, data=bytes(image_size))
        prefix = template.SerializeToString()[:-image_size]
        suffixes_by_label = [Datum(label=label).SerializeToString() for label in range(256)]
        key_format = b"%%0%dd" % digits
        for index, (offset, label) in enumerate(zip(self.image_offsets, self.labels, strict=True), first):
            yield key_format % index, prefix + content[offset : offset + image_size] + suffixes_by_label[label]


def read_mnist(image_path: FilePath, label_path: FilePath) -> Dataset:
    """From a pair of IDX files, plain or gzipped."""
    (count, height, width), content, data_offset = _read_idx(image_path, "MNIST images", 3)
    (label_count,), labels, label_offset = _read_idx(label_path, "MNIST labels", 1)
    if count != label_count:
        raise DataError(f"{image_path} has {count} images, but {label_path} has {label_count} labels")
    image_offsets = range(data_offset, len(content), height * width)[:count]
    return Dataset((1, height, width), content, image_offsets, labels[label_offset : label_offset + count])


def read_cifar(path: FilePath) -> Dataset:
    """From one file of CIFAR-10's binary version."""
    with open_for_reading(path, "CIFAR-10 images") as file:
        content = file.read()
        record_size = 1 + math.prod(_CIFAR_SHAPE)
        check_file_signature(content[:1])
        if len(content) % record_size:
            raise DataError(f"its {len(content):,} bytes are not whole records of {record_size:,}; is it truncated?")
    return Dataset(_CIFAR_SHAPE, content, range(1, len(content), record_size), content[::record_size])


def _read_idx(path: FilePath, description: str, axis_count: int) -> tuple[tuple[int, ...], bytes, int]:
    """The shape, the decompressed file, and the offset of its values."""
    with open_for_reading(path, description) as file:
        content = file.read()
        data_offset = 4 + 4 * axis_count
        if content.startswith(_GZIP_SIGNATURE):
            try:
                content = gzip.decompress(content)
            except (EOFError, zlib.error) as error:
                raise DataError(f"the archive is truncated or damaged ({error})") from error
        check_file_signature(content[:HEAD_SIZE])
        if not content.startswith(_IDX_UINT8_SIGNATURE) or len(content) < data_offset:
            raise DataError("it is not an IDX file of bytes")
        if content[3] != axis_count:
            raise DataError(f"it has {content[3]} axes, not {axis_count}; are the image and label files swapped?")
        shape = struct.unpack_from(f">{axis_count}I", content, 4)
        if not 0 < math.prod(shape) <= len(content) - data_offset:
            raise DataError(f"its header gives the shape {shape}, but {len(content) - data_offset:,} bytes follow")
    return shape, content, data_offset
