"""`jitcaffe convert_imageset`."""

import argparse
import os
from collections.abc import Iterator

from jitcaffe.cli.terminal import is_terminal, show_progress
from jitcaffe.data.database import create_database
from jitcaffe.data.imageset import ConvertedImage, ImageConverter
from jitcaffe.data.listings import read_image_list
from jitcaffe.data.threads import parallel_map
from jitcaffe.errors import DefinitionError, FileError, ShapeError
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count
from jitcaffe.logs import logger
from jitcaffe.random_state import get_generator

_MAX_KEY_BYTES = 511  # LMDB's limit. The number that a key starts with keeps it unique.
_IMAGES_PER_THREAD = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT/", help="what to put before each path of the list")
    parser.add_argument("listing", metavar="LIST", help="a text file of `path label` lines")
    parser.add_argument("database", metavar="DATABASE", help="the database to make")
    parser.add_argument("--backend", default="lmdb", help="lmdb (the default) or leveldb")
    parser.add_argument("--gray", action="store_true", help="read the images as grey")
    parser.add_argument("--shuffle", action="store_true", help="store them in random order")
    parser.add_argument("--resize_height", type=int, default=0, metavar="N", help="resize them; needs -resize_width")
    parser.add_argument("--resize_width", type=int, default=0, metavar="N", help="resize them; needs -resize_height")
    parser.add_argument("--check_size", action="store_true", help="fail unless all have the same size")
    parser.add_argument("--encoded", action="store_true", help="store them compressed, each in its own format")
    parser.add_argument("--encode_type", default="", metavar="TYPE", help="store them compressed as png, jpg, ...")
    parser.add_argument("--skip_unreadable", action="store_true", help="omit unreadable images instead of failing")
    parser.add_argument("--truncate_labels", action="store_true", help="drop labels' fractions instead of failing")


def run(arguments: argparse.Namespace) -> None:
    height, width = max(arguments.resize_height, 0), max(arguments.resize_width, 0)
    if bool(height) != bool(width):
        raise DefinitionError("-resize_height and -resize_width must be specified together")
    is_encoded = arguments.encoded or bool(arguments.encode_type)
    convert = ImageConverter(not arguments.gray, height, width, is_encoded, arguments.encode_type)
    entries = read_image_list(arguments.listing, arguments.truncate_labels)
    if arguments.shuffle:
        logger.info("Shuffling data")
        get_generator().shuffle(entries)
    logger.info("A total of %d images.", len(entries))
    count = 0
    first_size = None
    with create_database(arguments.database, arguments.backend) as put:
        results = show_progress(
            _convert_images(arguments.root, entries, convert), "Converting", "image", total=len(entries)
        )
        for number, result in enumerate(results):
            if isinstance(result, FileError):
                if not arguments.skip_unreadable:
                    raise FileError(f"{result}; -skip_unreadable omits such images") from result
                logger.warning("Skipped: %s", result)
                continue
            name = entries[number][0]
            value, size = result
            first_size = first_size or size
            if arguments.check_size and size != first_size:
                raise ShapeError(f"{arguments.root}{name} has the size {size}, but the first image has {first_size}")
            put((b"%08d_%s" % (number, os.fsencode(name)))[:_MAX_KEY_BYTES], value)
            count += 1
            if count % 1000 == 0 and count < len(entries) and not is_terminal():
                logger.info("Processed %d files.", count)
        if not count:
            raise FileError(f"no image of {arguments.listing} could be read, as {arguments.root}{entries[0][0]} shows")
    logger.info("Processed %d files.", count)
    if count < len(entries):
        logger.warning("%d of the %d images could not be read, and were skipped.", len(entries) - count, len(entries))


def _convert_images(
    root: str, entries: list[tuple[str, int]], convert: ImageConverter
) -> Iterator[ConvertedImage | FileError]:
    def try_convert(entry: tuple[str, int]) -> ConvertedImage | FileError:
        try:
            return convert(root + entry[0], entry[1])
        except FileError as error:
            return error

    chunk_size = _IMAGES_PER_THREAD * get_thread_count()
    for start in range(0, len(entries), chunk_size):
        yield from parallel_map(try_convert, entries[start : start + chunk_size])
