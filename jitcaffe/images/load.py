"""Image files as pycaffe's RGB floats."""

import os
from typing import BinaryIO

import numpy as np

from jitcaffe.errors import DataError, FileError
from jitcaffe.formats import FilePath, open_for_reading
from jitcaffe.images import jpeg
from jitcaffe.opencv import load_cv2

_LUMINANCE_WEIGHTS = np.array([0.2125, 0.7154, 0.0721], np.float32)  # scikit-image's weights, which are not OpenCV's.


def load_image(filename: FilePath | BinaryIO, color: bool = True) -> np.ndarray:
    """A path, URL or open file as float32 in [0, 1]: H x W x 3 in RGB order, or H x W x 1 without `color`."""
    pixels = _read_pixels(filename)
    full_scale = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    image = np.atleast_3d(pixels)[..., 2::-1].astype(np.float32) / np.float32(full_scale)
    if image.shape[2] == 1:
        return image.repeat(3, axis=2) if color else image
    return image if color else (image @ _LUMINANCE_WEIGHTS)[..., np.newaxis]


def _read_pixels(source: FilePath | BinaryIO) -> np.ndarray:
    if not isinstance(source, str | os.PathLike):
        return decode_image(source.read())
    if isinstance(source, str) and source.startswith(("http://", "https://", "ftp://", "file://")):
        from urllib.request import urlopen  # Slow to import, and seldom needed.

        try:
            with urlopen(source) as response:
                return decode_image(response.read())
        except (OSError, DataError) as error:
            raise FileError(f"cannot read an image from {source}: {error}") from error
    with open_for_reading(source, "an image") as file:
        return decode_image(file.read())


def decode_image(content: bytes, flags: int | None = None) -> np.ndarray:
    """An image file's pixels, in OpenCV's order. `flags` are those of `cv2.imdecode`."""
    cv2 = load_cv2()
    as_stored_without_alpha = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    flags = as_stored_without_alpha if flags is None else flags
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if pixels is None and content.startswith(jpeg.START_MARKER):
            pixels = jpeg.decode_without_end_marker(content, flags)
    except cv2.error as error:
        raise DataError("the image is empty or too large to decode") from error
    if pixels is None:
        raise DataError("the image is damaged, or in no format that OpenCV knows")
    return pixels
