"""Small databases and image directories for the tests of the data layers and commands."""

from pathlib import Path

import numpy as np

import jitcaffe
from jitcaffe.data.database import create_database
from jitcaffe.io import array_to_datum
from jitcaffe.opencv import load_cv2
from jitcaffe.proto.caffe_pb2 import Datum


def generate_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def encode_image(image, extension=".png"):
    """Encode the C x H x W array `image` in the file format of `extension`."""
    return load_cv2().imencode(extension, image.transpose(1, 2, 0))[1].tobytes()


def write_values(path, values, backend="lmdb"):
    with create_database(path, backend) as put:
        for index, value in enumerate(values):
            put(b"%08d" % index, value)
    return path


def write_datums(path, images, backend="lmdb", extension=None):
    """Write `images` to a database at `path`, each with its index as its label."""
    datums = (
        Datum(data=encode_image(image, extension), label=label, encoded=True)
        if extension
        else array_to_datum(image, label)
        for label, image in enumerate(images)
    )
    return write_values(path, (datum.SerializeToString() for datum in datums), backend)


def write_images(directory, images, extension=".png"):
    """Write `images` to `directory`, each with its index as its label. Return the path of the list file."""
    for index, image in enumerate(images):
        (directory / f"image {index}{extension}").write_bytes(encode_image(image, extension))
    list_file = directory / "list.txt"
    list_file.write_text("".join(f"image {index}{extension} {index}\n" for index in range(len(images))))
    return list_file


def build_data_net(layer_type, settings, phase=0, dtype=np.float32, extra_layers=""):
    """Build a net whose first layer has `layer_type` and `settings`. Writes net.prototxt to the working directory."""
    layer = f'layer {{ name: "source" type: "{layer_type}" top: "data" top: "label" {settings} }}'
    Path("net.prototxt").write_text(layer + extra_layers)
    return jitcaffe.Net("net.prototxt", phase, dtype=dtype)


def read_batches(net, count=1):
    """Run `count` forward passes, and return their concatenated data and labels."""
    passes = [{name: values.copy() for name, values in net.forward().items()} for _ in range(count)]
    return [np.concatenate([outputs[name] for outputs in passes]) for name in ("data", "label")]
