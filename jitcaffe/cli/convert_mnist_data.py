"""`jitcaffe convert_mnist_data`."""

import argparse

from jitcaffe.cli.terminal import show_progress
from jitcaffe.data.database import create_database
from jitcaffe.data.datasets import Dataset, read_mnist
from jitcaffe.formats import FilePath
from jitcaffe.logs import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="an IDX file of images, plain or gzipped")
    parser.add_argument("labels", metavar="LABELS", help="the IDX file of their labels")
    parser.add_argument("database", metavar="DATABASE", help="the database to make")
    parser.add_argument("--backend", default="lmdb", help="lmdb (the default) or leveldb")


def run(arguments: argparse.Namespace) -> None:
    dataset = read_mnist(arguments.images, arguments.labels)
    logger.info("A total of %d items.", len(dataset.labels))
    logger.info("Rows: %d Cols: %d", *dataset.shape[1:])
    write_database(arguments.database, arguments.backend, dataset)
    logger.info("Processed %d files.", len(dataset.labels))


def write_database(path: FilePath, backend: str, dataset: Dataset) -> None:
    with create_database(path, backend) as put:
        for key, value in show_progress(dataset.records(8), "Converting", "image", total=len(dataset.labels)):
            put(key, value)
