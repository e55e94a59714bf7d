"""The commands that create and read databases, and the demo."""

import gzip
import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from data_samples import build_data_net, generate_pixels, write_datums, write_images
from numpy.testing import assert_allclose, assert_array_equal

from jitcaffe.cli import main
from jitcaffe.data.database import Database
from jitcaffe.data.datums import DatumReader
from jitcaffe.data.digits import draw_digits
from jitcaffe.formats import read_blob
from jitcaffe.proto.caffe_pb2 import Datum

IMAGES = generate_pixels(20, 3, 6, 7)


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def assert_fails(capsys):
    def check(command, cause):
        before = sorted(os.listdir())
        assert main(command.split()) == 1
        assert re.search(f"error: .*{cause}", capsys.readouterr().err)
        assert sorted(os.listdir()) == before

    return check


def assert_succeeds(command):
    assert main(command.split()) == 0


def read_database(path="db", backend="lmdb"):
    database = Database(path, backend)
    images, labels = DatumReader(database).read(list(database))
    return [key.decode() for key, _ in database], np.array(images), list(labels)


def encode_idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


@pytest.mark.parametrize("flags, backend", [("", "lmdb"), ("-encoded", "lmdb"), ("--encode_type=bmp", "leveldb")])
def test_convert_imageset_stores_images_and_labels(tmp_path, flags, backend):
    write_images(tmp_path, IMAGES)
    assert_succeeds(f"convert_imageset {flags} -check_size ./ list.txt db -backend {backend}")
    keys, images, labels = read_database("db", backend)
    assert (keys[3], labels) == ("00000003_image 3.png", list(range(20)))
    assert_array_equal(images, IMAGES)
    assert Datum.FromString(next(iter(Database("db", backend)))[1]).encoded == bool(flags)


@pytest.mark.parametrize("flags", ["", "-encoded"])
def test_convert_imageset_shuffles_resizes_and_converts_to_grayscale(tmp_path, flags):
    write_images(tmp_path, IMAGES)
    assert_succeeds(f"convert_imageset {flags} --shuffle -gray -resize_height 4 -resize_width=5 ./ list.txt db")
    keys, images, labels = read_database()
    assert images.shape == (20, 1, 4, 5) and labels != sorted(labels) == list(range(20))
    assert keys == [f"{index:08}_image {label}.png" for index, label in enumerate(labels)]


def test_convert_imageset_skips_unreadable_images_only_with_flag(tmp_path, capsys, assert_fails):
    write_images(tmp_path, IMAGES[:3])
    os.truncate("image 1.png", 0)
    assert_fails("convert_imageset ./ list.txt db", "image 1.png.*-skip_unreadable")
    assert not os.path.exists("db")
    assert_succeeds("convert_imageset -skip_unreadable ./ list.txt db")
    assert read_database()[2] == [0, 2]
    assert re.search("image 1.png.*1 of the 3", capsys.readouterr().err, re.DOTALL)


def test_convert_imageset_truncates_labels_only_with_flag(tmp_path, assert_fails):
    write_images(tmp_path, IMAGES[:2])
    Path("list.txt").write_text("image 0.png 3.0\nimage 1.png 2.75\n")
    assert_fails("convert_imageset ./ list.txt db", "line 2: the label 2.75 is not an integer")
    assert_succeeds("convert_imageset -truncate_labels ./ list.txt db")
    assert read_database()[2] == [3, 2]


def test_convert_imageset_reports_invalid_input(tmp_path, assert_fails):
    write_images(tmp_path, [generate_pixels(3, 2, 2), generate_pixels(3, 2, 3)])
    assert_fails("convert_imageset -check_size ./ list.txt db", "image 1.png has the size")
    assert_fails("convert_imageset elsewhere list.txt db", "elsewhereimage 0.png")
    assert_fails("convert_imageset -skip_unreadable elsewhere list.txt db", "no image of list.txt")
    assert_fails("convert_imageset -encode_type text ./ list.txt db", "cannot encode")
    assert_fails("convert_imageset -resize_width 3 ./ list.txt db", "together")
    assert_fails("convert_imageset ./ list.txt no/db", "no/db")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_convert_mnist_data_validates_and_stores_records(pack, assert_fails):
    Path("images").write_bytes(pack(encode_idx(IMAGES[:, 0])))
    Path("labels").write_bytes(pack(encode_idx(np.arange(20))))
    Path("few").write_bytes(pack(encode_idx(np.arange(19))))
    Path("cut").write_bytes(Path("images").read_bytes()[:-20])
    assert_fails("convert_mnist_data labels images db", "swapped")
    assert_fails("convert_mnist_data images few db", "19 labels")
    assert_fails("convert_mnist_data cut labels db", "from cut")
    assert_succeeds("convert_mnist_data images labels db")
    keys, images, labels = read_database()
    assert (keys[-1], labels) == ("00000019", list(range(20)))
    assert_array_equal(images, IMAGES[:, :1])


def test_convert_cifar_data_validates_and_stores_records(assert_fails):
    rows = generate_pixels(6, 2, 3073)
    for index in range(5):
        rows[index].tofile(f"data_batch_{index + 1}.bin")
    rows[5, :, 1:].tofile("test_batch.bin")
    assert_fails("convert_cifar_data . . lmdb", "test_batch.bin.*truncated")
    rows[5].tofile("test_batch.bin")
    assert_succeeds("convert_cifar_data . . lmdb")
    keys, images, labels = read_database("cifar10_train_lmdb")
    assert (keys[-1], labels) == ("00009", rows[:5, :, 0].ravel().tolist())
    assert_array_equal(images, rows[:5, :, 1:].reshape(10, 3, 32, 32))
    assert read_database("cifar10_test_lmdb")[0] == ["00000", "00001"]


@pytest.mark.parametrize("scale, extension", [(1, None), (0.5, None), (1, ".png")])
def test_compute_image_mean_matches_numpy(scale, extension, capsys):
    images = np.maximum(generate_pixels(600, 3, 2, 2), 250) * scale
    write_datums("db", images, extension=extension)
    assert_succeeds("compute_image_mean db mean")
    assert_allclose(read_blob("mean").data, images.mean(axis=0, keepdims=True), 1e-7)
    logged = re.findall(r"mean_value channel \[\d\]: (.*)", capsys.readouterr().err)
    assert_allclose(np.array(logged, float), images.mean(axis=(0, 2, 3)), 1e-5)


def test_compute_image_mean_rejects_mixed_sizes(assert_fails):
    write_datums("db", [generate_pixels(1, 2, 3), generate_pixels(1, 3, 2)])
    assert_fails("compute_image_mean db mean", "record '00000001'")


def test_extract_features_stores_blob_values(assert_fails):
    write_datums("db", IMAGES)
    inner_product = 'name: "fc" type: "InnerProduct" bottom: "data" top: "fc"'
    inner_product += ' inner_product_param { num_output: 2 weight_filler { type: "xavier" } }'
    net = build_data_net(
        "Data", 'data_param { source: "db" backend: LMDB batch_size: 4 }', extra_layers=f"layer {{ {inner_product} }}"
    )
    net.save("weights")
    assert_fails("extract_features weights net.prototxt fc1 out 1 lmdb", "did you mean 'fc'")
    assert_fails("extract_features weights net.prototxt fc,data out,./out 1 lmdb", "its own database")
    assert_succeeds("extract_features weights net.prototxt fc,data one,two 2 leveldb CPU DEVICE_ID=0")
    keys, features, _ = read_database("one", "leveldb")
    assert keys[-1] == "0000000007" and features.shape == (8, 2, 1, 1)
    assert_allclose(features[..., 0, 0], IMAGES[:8].reshape(8, -1) @ net.params["fc"][0].data.T, atol=1e-3)
    assert_array_equal(read_database("two", "leveldb")[1], IMAGES[:8])


def test_demo_trains_on_synthetic_digits_and_removes_its_files(capsys):
    assert_succeeds("demo -iterations 100")
    report = capsys.readouterr().out
    assert "drew itself" in report and float(re.search(r"([\d.]+)%", report)[1]) > 85
    assert os.listdir() == []


def test_demo_reads_mnist_directory_and_keeps_output(capsys, assert_fails):
    assert_fails("demo .", "no train-images-idx3-ubyte")
    images, labels = draw_digits(130, np.random.default_rng(0))
    for part in ("train", "t10k"):
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(images[:, 0])))
        Path(f"{part}-labels.idx1-ubyte").write_bytes(encode_idx(labels))
    assert_fails("demo . -output .", "not empty")
    assert_succeeds("demo . -iterations 2 -output kept")
    assert "130 test images from the files in ." in capsys.readouterr().out
    assert {"lenet_iter_2.caffemodel", "solver.prototxt", "train_lmdb"} <= set(os.listdir("kept"))
