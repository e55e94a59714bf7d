"""pycaffe's `io`: arrays to and from Caffe's messages, and the preparation of images."""

from collections.abc import Iterable

import numpy as np

from jitcaffe.errors import DataError, ShapeError
from jitcaffe.formats import blob_from_proto, blob_to_proto, wire
from jitcaffe.images.load import load_image
from jitcaffe.images.preprocess import Transformer, oversample
from jitcaffe.images.resize import resize_image
from jitcaffe.proto import caffe_pb2

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize_image",
]


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> np.ndarray:
    """The blob's data, or its diff, as float64."""
    stored = blob_from_proto(blob)
    values = stored.diff if return_diff else stored.data
    if values is None:
        raise DataError("the blob has no diff")
    return values.astype(float, copy=False)


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> caffe_pb2.BlobProto:
    """A blob of float32 values, whatever the array's type."""
    return blob_to_proto(arr.astype(np.float32, copy=False), diff)


def arraylist_to_blobprotovector_str(arraylist: Iterable[np.ndarray]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[np.ndarray]:
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: np.ndarray, label: int | None = None) -> caffe_pb2.Datum:
    """A K x H x W array as a Datum: of bytes if it is uint8, else of floats."""
    if arr.ndim != 3:
        raise ShapeError(f"a Datum is channels x height x width, but the array has shape {arr.shape}")
    datum = caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2], label=label)
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        # Parsing the values as one packed field is many times faster than appending them.
        packed_field = wire.encode_delimited(datum.FLOAT_DATA_FIELD_NUMBER, [arr.astype("<f4").tobytes()])
        datum.MergeFromString(b"".join(packed_field))
    return datum


def datum_to_array(datum: caffe_pb2.Datum) -> np.ndarray:
    """A Datum's values as a K x H x W array: uint8 or float64."""
    shape = datum.channels, datum.height, datum.width
    values = np.frombuffer(bytearray(datum.data), np.uint8) if datum.data else np.array(datum.float_data, float)
    if min(shape) < 0 or values.size != shape[0] * shape[1] * shape[2]:
        hint = "; it is an encoded image, which cv2.imdecode can read" if datum.encoded else ""
        raise DataError(f"a Datum of shape {shape} holds {values.size} values{hint}")
    return values.reshape(shape)
