"""`jitcaffe convert_cifar_data`."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from jitcaffe.cli.terminal import show_progress
from jitcaffe.data.database import create_database
from jitcaffe.data.datasets import read_cifar
from jitcaffe.logs import logger

_FILES = [*(("train", f"data_batch_{number}.bin") for number in range(1, 6)), ("test", "test_batch.bin")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT_DIRECTORY", type=Path, help="holds CIFAR-10's binary version")
    parser.add_argument("output", metavar="OUTPUT_DIRECTORY", type=Path, help="gets cifar10_train_* and cifar10_test_*")
    parser.add_argument("backend", metavar="BACKEND", help="lmdb or leveldb")


def run(arguments: argparse.Namespace) -> None:
    counts = {"train": 0, "test": 0}
    with ExitStack() as stack:  # neither database appears unless all files are sound
        paths = {split: arguments.output / f"cifar10_{split}_{arguments.backend}" for split in counts}
        writers = {
            split: stack.enter_context(create_database(path, arguments.backend)) for split, path in paths.items()
        }
        for split, name in show_progress(_FILES, "Converting", "file"):
            dataset = read_cifar(arguments.input / name)
            for key, value in dataset.records(5, counts[split]):
                writers[split](key, value)
            counts[split] += len(dataset.labels)
    for split, path in paths.items():
        logger.info("Wrote %d images to %s", counts[split], path)
