"""`jitcaffe compute_image_mean`."""

import argparse

import numpy as np

from jitcaffe.cli.terminal import is_terminal, show_progress
from jitcaffe.data.database import Database
from jitcaffe.data.mean_image import compute_mean_image
from jitcaffe.formats import write_blob
from jitcaffe.logs import logger

_RECORDS_PER_LINE = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("database", metavar="DATABASE", help="holds images of one size")
    parser.add_argument("output", metavar="MEAN_FILE", nargs="?", help="the .binaryproto to write")
    parser.add_argument("--backend", default="lmdb", help="lmdb (the default) or leveldb")


def run(arguments: argparse.Namespace) -> None:
    database = Database(arguments.database, arguments.backend)
    count = 0
    with show_progress(None, "Averaging", "image", total=database.count) as bar:

        def advance(records: int) -> None:
            nonlocal count
            count += records
            bar.update(records)
            if count % _RECORDS_PER_LINE < records and not is_terminal():
                logger.info("Processed %d files.", count - count % _RECORDS_PER_LINE)

        mean = compute_mean_image(database, advance)
    if count % _RECORDS_PER_LINE or is_terminal():
        logger.info("Processed %d files.", count)
    logger.info("Number of channels: %d", len(mean))
    for channel, value in enumerate(mean.mean(axis=(1, 2))):
        logger.info("mean_value channel [%d]: %g", channel, value)
    if arguments.output:
        logger.info("Write to %s", arguments.output)
        write_blob(arguments.output, mean[np.newaxis].astype(np.float32))
