"""Image files as Datums, for `convert_imageset`."""

from pathlib import Path
from typing import NamedTuple

from jitcaffe.data.image_codec import decode_pixels, encode_image, read_image, to_channels_first
from jitcaffe.formats import open_for_reading
from jitcaffe.io import array_to_datum
from jitcaffe.proto.caffe_pb2 import Datum

ConvertedImage = tuple[bytes, tuple[int, ...]]  # a serialised Datum, and its image's height and width


class ImageConverter(NamedTuple):
    """Converts an image file to a Datum. A `height` of 0 keeps its size, and an `encode_type` of "" its format."""

    color: bool
    height: int
    width: int
    is_encoded: bool
    encode_type: str

    def __call__(self, path: str, label: int) -> ConvertedImage:
        source_format = Path(path).suffix[1:].lower()
        output_format = self.encode_type.lower() or source_format
        is_same_format = output_format.replace("jpeg", "jpg") == source_format.replace("jpeg", "jpg")
        if self.is_encoded and not self.height and is_same_format:
            with open_for_reading(path, "an image") as file:
                content = file.read()
                pixels = decode_pixels(content, color=False)  # only for validation, and grayscale is faster
            datum = Datum(data=content, label=label, encoded=True)
        else:
            pixels = read_image(path, self.color, self.height, self.width)
            if self.is_encoded:
                datum = Datum(data=encode_image(pixels, output_format), label=label, encoded=True)
            else:
                datum = array_to_datum(to_channels_first(pixels), label)
                datum.encoded = False  # Caffe sets the field, so this keeps the records byte-identical
        return datum.SerializeToString(), pixels.shape[:2]
