"""JPEG files without their end marker."""

import cv2
import numpy as np
import pytest
from data_samples import generate_pixels

from jitcaffe.errors import DataError
from jitcaffe.images.load import decode_image

each_encoding = pytest.mark.parametrize(
    "options",
    [[], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1], [cv2.IMWRITE_JPEG_RST_INTERVAL, 1], [cv2.IMWRITE_JPEG_OPTIMIZE, 1]],
    ids=["baseline", "progressive", "restart_markers", "optimized"],
)


def encode_jpeg(options, channel_count=3):
    image = cv2.resize(generate_pixels(5, 5, channel_count), (32, 32))
    return cv2.imencode(".jpg", image, options)[1].tobytes()


@each_encoding
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("missing_bytes", [1, 2])
def test_missing_end_marker_changes_no_pixel(options, channel_count, missing_bytes):
    content = encode_jpeg(options, channel_count)
    np.testing.assert_array_equal(decode_image(content[:-missing_bytes]), decode_image(content))


def test_end_marker_of_a_thumbnail_is_ignored():
    content, thumbnail = encode_jpeg([]), encode_jpeg([], channel_count=1)
    comment_segment = b"\xff\xfe" + (len(thumbnail) + 2).to_bytes(2) + thumbnail
    np.testing.assert_array_equal(decode_image(content[:2] + comment_segment + content[2:-2]), decode_image(content))


@each_encoding
def test_truncated_data_raises(options):
    content = encode_jpeg(options)
    for size in range(1, len(content) - 3):
        with pytest.raises(DataError, match="damaged"):
            decode_image(content[:size])
