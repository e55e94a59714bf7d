"""Decoding and encoding images for the data layers and tools: uint8 pixels in OpenCV's BGR order."""

import numpy as np

from jitcaffe.errors import DataError
from jitcaffe.formats import FilePath, open_for_reading
from jitcaffe.images.load import decode_image
from jitcaffe.opencv import load_cv2


def decode_pixels(content: bytes, color: bool | None) -> np.ndarray:
    """H x W x C pixels, or H x W for grayscale. If `color` is None, the stored channels are kept."""
    cv2 = load_cv2()
    flags_by_color = {None: cv2.IMREAD_UNCHANGED, True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE}
    pixels = decode_image(content, flags_by_color[color])
    if pixels.dtype != np.uint8:
        raise DataError(f"the image holds {pixels.dtype}, not bytes; force_color or force_gray would convert it")
    return pixels


def read_image(path: FilePath, color: bool, height: int = 0, width: int = 0) -> np.ndarray:
    with open_for_reading(path, "an image") as file:
        pixels = decode_pixels(file.read(), color)
    return load_cv2().resize(pixels, (width, height)) if height and width else pixels


def encode_image(pixels: np.ndarray, extension: str) -> bytes:
    cv2 = load_cv2()
    try:
        succeeded, content = cv2.imencode(f".{extension}", pixels)
    except cv2.error:
        succeeded = False
    if not succeeded:
        raise DataError(f"OpenCV cannot encode this image as '{extension}'")
    return content.tobytes()


def to_channels_first(pixels: np.ndarray) -> np.ndarray:
    return pixels[np.newaxis] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
