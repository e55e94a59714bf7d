"""The ImageData and WindowData layers."""

import os
from pathlib import Path

import numpy as np
import pytest
from data_samples import build_data_net, generate_pixels, read_batches, write_images
from numpy.testing import assert_array_equal

import jitcaffe
from jitcaffe.errors import Error, FileError
from jitcaffe.formats import write_blob
from jitcaffe.opencv import load_cv2

IMAGES = generate_pixels(5, 3, 80, 90)


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, IMAGES)


def build_image_net(extra_settings=""):
    return build_data_net(
        "ImageData", f'image_data_param {{ source: "list.txt" root_folder: "./" batch_size: 4 {extra_settings} }}'
    )


def resize_image(image, height, width):
    return load_cv2().resize(image.transpose(1, 2, 0), (width, height)).transpose(2, 0, 1)


def test_images_are_ordered_and_wrap_around():
    data, labels = read_batches(build_image_net(), 3)
    assert_array_equal(labels, np.arange(12) % 5)
    assert_array_equal(data, IMAGES[np.arange(12) % 5])


def test_image_data_resizes_and_converts_to_grayscale():
    assert_array_equal(read_batches(build_image_net("new_height: 7 new_width: 9"))[0][1], resize_image(IMAGES[1], 7, 9))
    assert read_batches(build_image_net("is_color: false"))[0].shape == (4, 1, 80, 90)
    with pytest.raises(Error, match="together"):
        build_image_net("new_height: 7")


def test_each_epoch_is_reshuffled():
    jitcaffe.set_random_seed(0)
    data, labels = read_batches(build_image_net("shuffle: true"), 5)
    epochs = labels.reshape(4, 5).tolist()
    assert all(sorted(epoch) == list(range(5)) for epoch in epochs) and len(set(map(tuple, epochs))) > 1
    assert_array_equal(data, IMAGES[labels.astype(int)])


@pytest.mark.parametrize("corrupt", [os.remove, lambda name: os.truncate(name, 0), lambda name: os.truncate(name, 40)])
def test_invalid_image_error_names_file(corrupt):
    corrupt("image 3.png")
    with pytest.raises(FileError, match="image 3.png"):
        build_image_net().forward()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_continues_at_parent_position():
    net = build_image_net("new_height: 300 new_width: 300")
    net.forward()
    if not (child := os.fork()):
        try:
            os._exit(read_batches(net, 10)[1].tolist() != [index % 5 for index in range(4, 44)])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def build_window_net(windows, extra_settings="", transform="crop_size: 8"):
    lines = ["# 0", "image 0.png", "3 80 90 0", "# 1", "image 1.png", "3", "80", "90", str(len(windows)), *windows]
    Path("windows").write_text("\r\n".join(lines), "utf-8-sig")
    settings = (
        f'window_data_param {{ source: "windows" batch_size: 4 {extra_settings} }} transform_param {{ {transform} }}'
    )
    return build_data_net("WindowData", settings)


@pytest.mark.parametrize("cache", [False, True])
def test_background_windows_precede_foreground_windows(cache):
    mean = np.arange(300, dtype=np.float32).reshape(1, 3, 10, 10)
    write_blob("mean", mean)
    windows = ["7 0.9 10 20 29 49", "7 0.1 0 0 15 15", "7 0.4 5 5 6 6"]
    net = build_window_net(
        windows, f"scale: 2 bg_threshold: 0.3 cache_images: {cache}", 'crop_size: 8 mean_file: "mean"'
    )
    data, labels = read_batches(net)
    expected = [resize_image(IMAGES[1][:, :16, :16], 8, 8)] * 3 + [resize_image(IMAGES[1][:, 20:50, 10:30], 8, 8)]
    assert labels.tolist() == [0, 0, 0, 7]
    assert_array_equal(data, (expected - mean[..., 1:9, 1:9]) * 2)


def test_out_of_bounds_context_is_zero_and_is_mirrored():
    jitcaffe.set_random_seed(0)
    net = build_window_net(["1 1 0 0 19 19"], "fg_fraction: 1 context_pad: 2", "crop_size: 8 mirror: true")
    expected = np.zeros((3, 8, 8), np.float32)
    expected[:, 2:, 2:] = resize_image(IMAGES[1][:, :31, :31], 6, 6)
    assert {crop.tobytes() for crop in read_batches(net, 8)[0]} == {expected.tobytes(), expected[..., ::-1].tobytes()}


@pytest.mark.parametrize(
    "windows, extra_settings, cause",
    [
        (["1 1 0 0 9"], "", "image 1.png should have 1 windows"),
        (["1 1 0 0 9 9"], "", "below bg_threshold"),
        (["1 0 0 0 9 9"], "", "reaches fg_threshold"),
        (["0 1 0 0 9 9"], "", "label above 0"),
        (["1 1 95 0 99 9"], "fg_fraction: 1", "image 1.png: window .* has no pixels"),
        ([], "context_pad: 4", "crop_size above 8"),
        ([], 'crop_mode: "squre"', "crop_mode"),
    ],
)
def test_invalid_window_file_raises(windows, extra_settings, cause):
    with pytest.raises(Error, match=cause):
        build_window_net(windows, extra_settings).forward()
