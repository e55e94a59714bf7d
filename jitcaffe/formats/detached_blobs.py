"""A binary net with its blobs left as bytes, so that rewriting its definition copies no weights."""

import io
import itertools
from collections.abc import Callable
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from jitcaffe.errors import DataError
from jitcaffe.formats import wire
from jitcaffe.proto.caffe_pb2 import BlobProto, LayerParameter, NetParameter, V0LayerParameter, V1LayerParameter

_LAYER_DESCRIPTORS = {layer_class.DESCRIPTOR for layer_class in (LayerParameter, V1LayerParameter, V0LayerParameter)}
_MAX_SCANNED_FIELDS = 64  # a blob with more has unpacked values, which protobuf validates far faster


class DetachedBlobNet:
    """A parsed `net` in which each blob is a placeholder. Its `num` is the index of the serialized blob."""

    def __init__(self, content: bytes) -> None:
        self._blobs: list[memoryview] = []
        file = io.BytesIO(content)

        def detach_blob(blob: wire.Field) -> bytes:
            self._blobs.append(memoryview(content)[blob.start : blob.start + blob.size])
            if next(itertools.islice(wire.iterate_fields(file, blob), _MAX_SCANNED_FIELDS, None), None):
                BlobProto.FromString(self._blobs[-1])
            return BlobProto(num=len(self._blobs) - 1).SerializeToString()

        try:
            chunks = _replace_blobs(file, wire.get_root_field(file), detach_blob)
            self.net = NetParameter.FromString(b"".join(chunks))
        except DecodeError as error:
            raise DataError(wire.CORRUPT_FILE_MESSAGE) from error

    def encode(self, net: NetParameter) -> wire.Chunks:
        """Serialize `net`, which derives from `self.net`, with the original blobs in place of the placeholders."""
        file = io.BytesIO(net.SerializeToString())

        def restore_blob(blob: wire.Field) -> memoryview:
            return self._blobs[BlobProto.FromString(wire.read_payload(file, blob)).num]

        return _replace_blobs(file, wire.get_root_field(file), restore_blob)


def _replace_blobs(
    file: BinaryIO,
    message: wire.Field,
    replace: Callable[[wire.Field], bytes | memoryview],
    descriptor: Any = NetParameter.DESCRIPTOR,
) -> wire.Chunks:
    chunks: wire.Chunks = []
    for field in wire.iterate_fields(file, message):
        field_descriptor = descriptor.fields_by_number.get(field.number) if field.wire_type == wire.DELIMITED else None
        if field_descriptor and field_descriptor.message_type in _LAYER_DESCRIPTORS:
            chunks += wire.encode_delimited(
                field.number, _replace_blobs(file, field, replace, field_descriptor.message_type)
            )
        elif field_descriptor and field_descriptor.name == "blobs":
            chunks += wire.encode_delimited(field.number, [replace(field)])
        else:
            chunks.append(wire.read_encoded_field(file, field))
    return chunks
