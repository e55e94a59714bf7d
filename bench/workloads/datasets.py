"""The data files that the benchmarks read, written into the working directory."""

from pathlib import Path

import h5py
import numpy as np

from jitcaffe.data.database import create_database
from jitcaffe.formats import write_blob
from jitcaffe.io import array_to_datum
from jitcaffe.opencv import load_cv2
from jitcaffe.proto.caffe_pb2 import Datum

rng = np.random.default_rng(0)
cv2 = load_cv2()


def generate_noise(*shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def generate_image(height, width):
    """Return smooth noise, which compresses like a photo."""
    return cv2.resize(generate_noise(height // 9, width // 10, 3), (width, height), interpolation=cv2.INTER_CUBIC)


def write_database(name, datums):
    with create_database(name, name.rpartition("_")[2]) as put:
        for index, datum in enumerate(datums):
            put(b"%08d" % index, datum.SerializeToString())


def write_arrays(name, images):
    write_database(name, (array_to_datum(image, index % 10) for index, image in enumerate(images)))


def write_jpegs():
    """Write 64 JPEG files and their list, images.txt. Return the file names."""
    jpeg_names = [f"{index}.jpg" for index in range(64)]
    for name in jpeg_names:
        cv2.imwrite(name, generate_image(375, 500))
    Path("images.txt").write_text("".join(f"{name} 1\n" for name in jpeg_names))
    return jpeg_names


def write_data_layer_files():
    jpeg_names = write_jpegs()
    windows = "3 375 500 2\n1 0.9 20 30 300 250\n1 0.1 200 100 499 374\n"
    Path("windows.txt").write_text("".join(f"# {index}\n{name}\n{windows}" for index, name in enumerate(jpeg_names)))
    write_arrays("mnist_lmdb", generate_noise(5000, 1, 28, 28))
    write_arrays("mnist_leveldb", generate_noise(5000, 1, 28, 28))
    write_arrays("cifar_lmdb", generate_noise(5000, 3, 32, 32))
    write_arrays("imagenet_lmdb", generate_noise(256, 3, 256, 256))
    write_arrays("floats_lmdb", rng.random((1000, 4096, 1, 1)))
    write_database("jpeg_lmdb", (Datum(data=Path(name).read_bytes(), encoded=True) for name in jpeg_names))
    thumbnails = (cv2.imencode(".png", generate_image(32, 32))[1].tobytes() for _ in range(1000))
    write_database("png_lmdb", (Datum(data=content, encoded=True) for content in thumbnails))
    write_blob("mean", generate_noise(1, 3, 256, 256).astype(np.float32))
    write_blob("cifar_mean", generate_noise(1, 3, 32, 32).astype(np.float32))
    for name in "a.h5", "b.h5":
        with h5py.File(name, "w") as root:
            root.update(data=rng.random((2000, 3, 32, 32), np.float32), label=np.zeros(2000, np.float32))
    Path("one_file.txt").write_text("a.h5")
    Path("two_files.txt").write_text("a.h5\nb.h5")
