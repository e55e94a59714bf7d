"""pycaffe's `io` module."""

from io import BytesIO

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitcaffe import io
from jitcaffe.errors import DataError, DefinitionError, FileError, ShapeError
from jitcaffe.opencv import load_cv2
from jitcaffe.proto.caffe_pb2 import Datum


def generate_image(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_blobs_are_stored_as_float32_and_returned_as_float64():
    array = np.arange(6.0).reshape(2, 3)
    blob = io.array_to_blobproto(array, -array)
    assert (list(blob.data), list(blob.double_data)) == (list(range(6)), [])
    assert_array_equal(io.blobproto_to_array(blob, return_diff=True), -array, strict=True)
    arrays = io.blobprotovector_str_to_arraylist(io.arraylist_to_blobprotovector_str([array, array.T]))
    assert [restored.tolist() for restored in arrays] == [array.tolist(), array.T.tolist()]


@pytest.mark.parametrize("dtype, content", [(np.uint8, {"data": bytes(range(6))}), (float, {"float_data": range(6)})])
def test_datum_round_trips(dtype, content):
    array = np.asfortranarray(np.arange(6, dtype=dtype).reshape(1, 2, 3))
    datum = io.array_to_datum(array, np.int64(4))
    assert datum == Datum(channels=1, height=2, width=3, label=4, **content)
    assert not io.array_to_datum(array).HasField("label")
    assert_array_equal(io.datum_to_array(datum), array, strict=True)
    assert io.datum_to_array(datum).flags.writeable


def test_datum_to_array_rejects_encoded_datum():
    with pytest.raises(DataError, match="encoded"):
        io.datum_to_array(Datum(data=b"png", encoded=True))


@pytest.mark.parametrize(
    "stored, rgb, gray",
    [
        (np.uint8([0, 0, 255]), [1, 0, 0], 0.2125),
        (np.uint8([255, 0, 0, 9]), [0, 0, 1], 0.0721),
        (np.uint8([51]), [0.2] * 3, 0.2),
        (np.uint16([0, 65535, 0]), [0, 1, 0], 0.7154),
    ],
)
def test_load_image_returns_float_rgb_or_grayscale(tmp_path, stored, rgb, gray):
    path = tmp_path / "猫.png"
    path.write_bytes(load_cv2().imencode(".png", np.tile(stored, (2, 5, 1)))[1])
    for source in (path, str(path), path.as_uri(), BytesIO(path.read_bytes())):
        assert_array_equal(io.load_image(source), np.tile(np.float32(rgb), (2, 5, 1)), strict=True)
    assert_array_equal(io.load_image(path, color=False), np.full((2, 5, 1), gray, np.float32), strict=True)


@pytest.mark.parametrize("content", [b"", b"not an image"])
def test_invalid_image_error_names_file(tmp_path, content):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(FileError, match="bad.png"):
        io.load_image(tmp_path / "bad.png")


@pytest.mark.parametrize(
    "channels, order, expected",
    [
        (3, 0, [10, 10, 14, 14]),
        (3, 1, [10, 11, 13, 13]),  # The border fades toward the darkest value.
        (3, 3, [10, 10.90625, 13.46875, 13.46875]),
        (2, 1, [10, 34 / 3, 38 / 3, 14]),  # The corners align.
    ],
)
def test_upscaling_interpolates_by_order(channels, order, expected):
    row = np.float32([10, 14]).reshape(1, 2, 1).repeat(channels, axis=2)
    assert_allclose(io.resize_image(row, (1, 4), order)[0, :, -1], expected, rtol=1e-6)
    assert_allclose(io.resize_image(row.swapaxes(0, 1), (4, 1), order)[:, 0, 0], expected, rtol=1e-6)


def test_downscaling_is_antialiased():
    stripes = np.tile([0.0, 1.0], (4, 30))[..., None]
    assert_allclose(io.resize_image(stripes, (4, 20))[:, 2:-2], 0.5, atol=0.01)


@pytest.mark.parametrize("order", range(6))
def test_spline_interpolation_preserves_source_pixels(order):
    image = generate_image(4, 6, 2)
    assert_allclose(io.resize_image(image, (7, 16), order)[::2, ::3], image, atol=1e-6)


def test_oversample_returns_ten_crops_per_image():
    image = np.arange(20).reshape(4, 5, 1)
    crops = io.oversample([image, image + 100], (2, 2))
    assert (crops.shape, crops.dtype) == ((20, 2, 2, 1), np.float32)
    assert crops[:11, 0, 0, 0].tolist() == [0, 3, 10, 13, 6, 1, 4, 11, 14, 7, 100]
    with pytest.raises(ShapeError):
        io.oversample([image], (5, 5))


@pytest.mark.parametrize("order", [(1, 2, 0), (0,)])
def test_transformer_preprocess_and_deprocess_round_trip(order):
    image = generate_image(4, 5, len(order))
    mean = np.arange(len(order)) + 7.0
    transformer = io.Transformer({"x": (1, len(order), 4, 5)})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_channel_swap("x", order)
    transformer.set_raw_scale("x", 255)
    transformer.set_mean("x", mean)
    transformer.set_input_scale("x", 0.5)
    result = transformer.preprocess("x", image)
    assert_allclose(result, ((image[..., order] * 255 - mean) * 0.5).transpose(2, 0, 1), atol=1e-4)
    assert_allclose(transformer.deprocess("x", result[None]), image, atol=1e-6)


def test_transformer_resizes_without_modifying_input():
    transformer = io.Transformer({"x": (1, 3, 4, 5)})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_mean("x", np.full((3, 9, 9), 2.0))
    for size in ((4, 5), (8, 3)):
        image = np.full((*size, 3), 5, np.float32)
        assert_array_equal(transformer.preprocess("x", image), np.full((3, 4, 5), 3, np.float32), strict=True)
        assert (image == 5).all()


@pytest.mark.parametrize(
    "setting, name, value",
    [("raw_scale", "y", 1), ("transpose", "x", (1, 0)), ("channel_swap", "x", (0,)), ("mean", "x", np.ones(2))],
)
def test_transformer_rejects_invalid_setting(setting, name, value):
    with pytest.raises(DefinitionError, match=f"'{name}'"):
        getattr(io.Transformer({"x": (1, 3, 4, 5)}), f"set_{setting}")(name, value)
