"""Binary protobuf files: .caffemodel, .solverstate and .binaryproto.

Values are copied directly between the file and their arrays. Of a layer, only the name and blobs are parsed, since
forks of Caffe give its other field numbers other meanings.
"""

import io
import math
import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO, cast

import numpy as np
from google.protobuf.message import DecodeError, Message

from jitcaffe.errors import DataError
from jitcaffe.formats import wire
from jitcaffe.formats.files import FilePath, atomic_write
from jitcaffe.formats.stored import SolverSnapshot, StoredBlob, StoredLayer, get_storage_dtype
from jitcaffe.proto.caffe_pb2 import (
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT,
    UINT,
    BlobProto,
    LayerParameter,
    NetParameter,
    SolverState,
    V0LayerParameter,
    V1LayerParameter,
)

_MAX_AXES = 32
_LEGACY_AXES = ("num", "channels", "height", "width")
_FLOAT, _DOUBLE = np.dtype("<f4"), np.dtype("<f8")
_DATA_FIELDS: dict[np.dtype, int] = {_DOUBLE: BlobProto.DOUBLE_DATA_FIELD_NUMBER, _FLOAT: BlobProto.DATA_FIELD_NUMBER}
_DIFF_FIELDS: dict[np.dtype, int] = {_DOUBLE: BlobProto.DOUBLE_DIFF_FIELD_NUMBER, _FLOAT: BlobProto.DIFF_FIELD_NUMBER}
# NVCaffe and OpenCV keep values as bytes, in a format that another field names.
_RAW_FIELDS = {BlobProto.RAW_DATA_FIELD_NUMBER: "raw_data_type", BlobProto.RAW_DIFF_FIELD_NUMBER: "raw_diff_type"}
_RAW_TYPES = {DOUBLE: "<f8", FLOAT: "<f4", FLOAT16: "<f2", INT: "<i4", UINT: "<u4"}
_VALUE_FIELDS = {*_DATA_FIELDS.values(), *_DIFF_FIELDS.values(), *_RAW_FIELDS}
_UNPACKED_VALUES = {
    (field_numbers[dtype], wire_type)
    for field_numbers in (_DATA_FIELDS, _DIFF_FIELDS)
    for dtype, wire_type in ((_FLOAT, wire.FIXED32), (_DOUBLE, wire.FIXED64))
}
_LAYER_CLASSES = {NetParameter.LAYER_FIELD_NUMBER: LayerParameter, NetParameter.LAYERS_FIELD_NUMBER: V1LayerParameter}


def blob_from_proto(proto: BlobProto) -> StoredBlob:
    return parse_blob(io.BytesIO(proto.SerializeToString()))


def blob_to_proto(data: np.ndarray, diff: np.ndarray | None = None) -> BlobProto:
    return BlobProto.FromString(b"".join(_encode_blob(StoredBlob(data, diff))))


def parse_blob(file: BinaryIO) -> StoredBlob:
    return _decode_blob(file, wire.get_root_field(file))


def parse_weights(file: BinaryIO) -> list[StoredLayer]:
    layers = []
    for field in wire.iterate_fields(file, wire.get_root_field(file)):
        if field.number == NetParameter.NAME_FIELD_NUMBER and field.wire_type == wire.VARINT:
            raise DataError("it looks like a solver state or a mean file")
        if field.number in _LAYER_CLASSES and field.wire_type == wire.DELIMITED:
            layers.append(_decode_layer(file, field, _LAYER_CLASSES[field.number]))
    if not layers:
        raise DataError(f"it holds no layers: {wire.CORRUPT_FILE_MESSAGE}")
    return layers


def parse_solver_state(file: BinaryIO) -> SolverSnapshot:
    state = SolverState()
    history = []
    learned_net = None
    for field in wire.iterate_fields(file, wire.get_root_field(file)):
        if field.wire_type == wire.VARINT:
            _merge_encoded(state, wire.read_encoded_field(file, field))
        elif field.number == SolverState.LEARNED_NET_FIELD_NUMBER:
            learned_net = field
        elif field.number == SolverState.HISTORY_FIELD_NUMBER:
            history.append(field)
    if not state.HasField("iter"):
        raise DataError("it has no iteration count; is it a weights file?")
    path = os.fsdecode(wire.read_payload(file, learned_net)) if learned_net else ""
    blobs = [_decode_blob(file, field) for field in history]
    return SolverSnapshot(state.iter, path, state.current_step, blobs, parse_resume_state(file))


def parse_resume_state(file: BinaryIO) -> bytes:
    for field in wire.iterate_fields(file, wire.get_root_field(file)):
        if field.number == SolverState.RESUME_STATE_FIELD_NUMBER:
            return wire.read_payload(file, field)
    return b""


def write_blob(path: FilePath, data: np.ndarray) -> None:
    # Scripts read a mean file's size from `blob.channels` and the like, so four axes go there too.
    _write_chunks(path, _encode_blob(StoredBlob(data, legacy=data.ndim == 4)))


def write_weights(path: FilePath, net_name: str, layers: Iterable[tuple[LayerParameter, Sequence[StoredBlob]]]) -> None:
    chunks: wire.Chunks = [NetParameter(name=net_name).SerializeToString()]
    for layer, blobs in layers:
        content = [layer.SerializePartialToString(), *_encode_blobs(LayerParameter.BLOBS_FIELD_NUMBER, blobs)]
        chunks += wire.encode_delimited(NetParameter.LAYER_FIELD_NUMBER, content)
    _write_chunks(path, chunks)


def write_solver_state(path: FilePath, snapshot: SolverSnapshot) -> None:
    chunks = [SolverState(iter=snapshot.iteration, current_step=snapshot.current_step).SerializeToString()]
    if snapshot.learned_net:
        chunks += wire.encode_delimited(SolverState.LEARNED_NET_FIELD_NUMBER, [os.fsencode(snapshot.learned_net)])
    if snapshot.resume_state:
        chunks += wire.encode_delimited(SolverState.RESUME_STATE_FIELD_NUMBER, [snapshot.resume_state])
    _write_chunks(path, chunks + _encode_blobs(SolverState.HISTORY_FIELD_NUMBER, snapshot.history))


def _write_chunks(path: FilePath, chunks: wire.Chunks) -> None:
    with atomic_write(path) as file:
        file.writelines(chunks)


def _merge_encoded(message: Message, encoded: bytes) -> None:
    try:
        message.MergeFromString(encoded)
    except DecodeError as error:
        raise DataError(wire.CORRUPT_FILE_MESSAGE) from error


def _decode_layer(file: BinaryIO, layer: wire.Field, layer_class: type[LayerParameter]) -> StoredLayer:
    name = ""
    blobs = []
    for field in wire.iterate_fields(file, layer):
        if field.wire_type != wire.DELIMITED:
            continue
        if layer_class is V1LayerParameter and field.number == V1LayerParameter.LAYER_FIELD_NUMBER:
            return _decode_layer(file, field, V0LayerParameter)
        if field.number == layer_class.NAME_FIELD_NUMBER:
            name = wire.read_payload(file, field).decode(errors="replace")
        elif field.number == layer_class.BLOBS_FIELD_NUMBER:
            blobs.append(field)
    try:
        return name, [_decode_blob(file, field) for field in blobs]
    except DataError as error:
        raise DataError(f"layer '{name}': {error}") from error


def _decode_blob(file: BinaryIO, blob: wire.Field) -> StoredBlob:
    header = BlobProto()
    segments_by_field: dict[int, list[wire.Field]] = {}
    for field in wire.iterate_fields(file, blob):
        if (field.number, field.wire_type) in _UNPACKED_VALUES:
            # Some writers leave the values unpacked. Protobuf repacks them far faster than Python parses them.
            _merge_encoded(repacked := BlobProto(), wire.read_payload(file, blob))
            return blob_from_proto(repacked)
        if field.number not in _VALUE_FIELDS:
            _merge_encoded(header, wire.read_encoded_field(file, field))
        elif field.wire_type == wire.DELIMITED and field.size:
            segments_by_field.setdefault(field.number, []).append(field)
    legacy = any(header.HasField(axis) for axis in _LEGACY_AXES)
    shape = tuple(getattr(header, axis) for axis in _LEGACY_AXES) if legacy else tuple(header.shape.dim)
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
        raise DataError(f"a blob has the impossible shape {shape[: _MAX_AXES + 1]}")

    def read_array(field_numbers: dict[np.dtype, int], raw_field_number: int) -> np.ndarray | None:
        if raw_field_number in segments_by_field:
            if not header.HasField(_RAW_FIELDS[raw_field_number]):
                raise DataError(f"a blob has raw bytes, but no known {_RAW_FIELDS[raw_field_number]}")
            dtype = np.dtype(_RAW_TYPES[getattr(header, _RAW_FIELDS[raw_field_number])])
            values = _read_values(file, segments_by_field[raw_field_number], dtype, shape)
            return values.astype(get_storage_dtype(dtype), copy=False)
        for dtype, number in field_numbers.items():
            if number in segments_by_field:
                return _read_values(file, segments_by_field[number], dtype, shape)
        return None

    data = read_array(_DATA_FIELDS, BlobProto.RAW_DATA_FIELD_NUMBER)
    diff = read_array(_DIFF_FIELDS, BlobProto.RAW_DIFF_FIELD_NUMBER)
    if data is None:
        data = _read_values(file, [], _FLOAT, shape)  # raises unless the blob is empty
    return StoredBlob(data, diff, legacy)


def _read_values(file: BinaryIO, segments: list[wire.Field], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    size = sum(segment.size for segment in segments)
    if size != math.prod(shape) * dtype.itemsize:
        raise DataError(f"a blob of shape {shape} needs {math.prod(shape)} values but has {size // dtype.itemsize}")
    values = np.empty(shape, dtype)
    remaining = _view_as_bytes(values)
    for segment in segments:
        file.seek(segment.start)
        if cast(io.BufferedIOBase, file).readinto(remaining[: segment.size]) != segment.size:
            raise DataError(wire.CORRUPT_FILE_MESSAGE)
        remaining = remaining[segment.size :]
    return values


def _encode_blobs(number: int, blobs: Iterable[StoredBlob]) -> wire.Chunks:
    return [chunk for blob in blobs for chunk in wire.encode_delimited(number, _encode_blob(blob))]


def _encode_blob(blob: StoredBlob) -> wire.Chunks:
    legacy_axes = dict(zip(_LEGACY_AXES, blob.shape, strict=True)) if blob.legacy else {}
    chunks: wire.Chunks = [BlobProto(shape={"dim": blob.shape}, **legacy_axes).SerializeToString()]
    dtype = get_storage_dtype(blob.data.dtype)
    for values, field_numbers in ((blob.data, _DATA_FIELDS), (blob.diff, _DIFF_FIELDS)):
        if values is not None:
            chunks += wire.encode_delimited(field_numbers[dtype], [_view_as_bytes(np.ascontiguousarray(values, dtype))])
    return chunks


def _view_as_bytes(contiguous: np.ndarray) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
