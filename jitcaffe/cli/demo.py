"""`jitcaffe demo`: the whole workflow, from raw images to a scored snapshot."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from jitcaffe.cli.convert_mnist_data import write_database
from jitcaffe.cli.flags import parse_positive_int
from jitcaffe.cli.train import solve
from jitcaffe.data.datasets import Dataset, read_mnist
from jitcaffe.data.digits import draw_digits
from jitcaffe.errors import FileError
from jitcaffe.formats import write_text
from jitcaffe.net import Net
from jitcaffe.net_spec import NetSpec, layers, params
from jitcaffe.proto.caffe_pb2 import TEST, NetParameter, SolverParameter
from jitcaffe.solvers import get_solver

_TRAIN_BATCH, _TEST_BATCH = 64, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIRECTORY", nargs="?", type=Path, help="holds MNIST's or Fashion-MNIST's files"
    )
    parser.add_argument(
        "--iterations", metavar="N", type=parse_positive_int, default=1000, help="to train for (default: 1000)"
    )
    parser.add_argument("--output", metavar="DIRECTORY", type=Path, help="keep the databases, nets and snapshot there")


def run(arguments: argparse.Namespace) -> None:
    if arguments.directory:
        train, test = _read_dataset(arguments.directory, "train"), _read_dataset(arguments.directory, "t10k")
        origin = f"from the files in {arguments.directory}"
    else:
        generator = np.random.default_rng(0)
        train, test = _draw_dataset(12_000, generator), _draw_dataset(2_000, generator)
        origin = "of digits that the demo drew itself (give it a directory of MNIST-format files to use those)"
    print(f"Data: {len(train.labels):,} training and {len(test.labels):,} test images {origin}.", flush=True)
    with nullcontext(arguments.output) if arguments.output else tempfile.TemporaryDirectory() as name:
        directory = Path(name).absolute()
        start_time = time.perf_counter()
        _write_training_files(directory, train, test, arguments.iterations)
        solve(get_solver(directory / "solver.prototxt"))
        snapshot = directory / f"lenet_iter_{arguments.iterations}.caffemodel"
        accuracy = _measure_accuracy(Net(directory / "test.prototxt", TEST, weights=snapshot), len(test.labels))
    print(f"Built two LMDBs and trained LeNet for {arguments.iterations:,} iterations", end=" ")
    print(f"in {time.perf_counter() - start_time:.1f} s.")
    print(f"Test accuracy of the snapshot {snapshot.name}: {accuracy:.2%}")
    print(f"The files are in {directory}." if arguments.output else "To keep the files, add -output DIRECTORY.")


def _draw_dataset(count: int, generator: np.random.Generator) -> Dataset:
    images, labels = draw_digits(count, generator)
    return Dataset(images.shape[1:], images.tobytes(), range(0, images.size, images[0].size), bytes(labels.tolist()))


def _read_dataset(directory: Path, split: str) -> Dataset:
    def find_file(file_type: str) -> Path:
        # Some unpackers turn the last hyphen of the name into a dot.
        names = [f"{split}-{file_type}-ubyte{end}".replace("-idx", dot + "idx") for dot in "-." for end in ("", ".gz")]
        for name in names:
            if (directory / name).is_file():
                return directory / name
        raise FileError(f"there is no {names[0]}, plain or .gz, in {directory}")

    return read_mnist(find_file("images-idx3"), find_file("labels-idx1"))


def _write_training_files(directory: Path, train: Dataset, test: Dataset, iterations: int) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot create the directory {directory}: {error.strerror}") from error
    if any(directory.iterdir()):
        raise FileError(f"{directory} is not empty; give -output a new directory")
    class_count = max(train.labels + test.labels) + 1
    for split, images, batch_size in (("train", train, _TRAIN_BATCH), ("test", test, _TEST_BATCH)):
        write_database(directory / f"{split}_lmdb", "lmdb", images)
        write_text(directory / f"{split}.prototxt", _create_lenet(directory / f"{split}_lmdb", batch_size, class_count))
    solver = SolverParameter(
        train_net=str(directory / "train.prototxt"),
        max_iter=iterations,
        base_lr=0.02,
        lr_policy="poly",
        power=1,
        momentum=0.9,
        weight_decay=0.0005,
        display=200,
        average_loss=20,
        random_seed=1,
        snapshot_prefix=str(directory / "lenet"),
    )
    write_text(directory / "solver.prototxt", solver)


def _create_lenet(database: Path, batch_size: int, class_count: int) -> NetParameter:
    net = NetSpec()
    filler_options = {"weight_filler": {"type": "xavier"}}
    pooling_options = {"pool": params.Pooling.MAX, "kernel_size": 2, "stride": 2}
    net.data, net.label = layers.Data(
        source=str(database), backend=params.Data.LMDB, batch_size=batch_size, transform_param={"scale": 2**-8}, ntop=2
    )
    net.conv1 = layers.Convolution(net.data, num_output=20, kernel_size=5, **filler_options)
    net.pool1 = layers.Pooling(net.conv1, **pooling_options)
    net.conv2 = layers.Convolution(net.pool1, num_output=50, kernel_size=5, **filler_options)
    net.pool2 = layers.Pooling(net.conv2, **pooling_options)
    net.hidden = layers.InnerProduct(net.pool2, num_output=500, **filler_options)
    net.relu = layers.ReLU(net.hidden, in_place=True)
    net.scores = layers.InnerProduct(net.relu, num_output=class_count, **filler_options)
    net.loss = layers.SoftmaxWithLoss(net.scores, net.label)
    definition = net.to_proto()
    definition.name = "LeNet"
    return definition


def _measure_accuracy(net: Net, count: int) -> float:
    """Each image counts once, though the last batch may wrap around."""
    batches = (net.forward(["scores", "label"]) for _ in range(0, count, _TEST_BATCH))
    return float(np.concatenate([batch["scores"].argmax(axis=1) == batch["label"] for batch in batches])[:count].mean())
