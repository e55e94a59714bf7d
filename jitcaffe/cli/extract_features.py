"""`jitcaffe extract_features`."""

import argparse
import os
from contextlib import ExitStack

from jitcaffe.cli.device_flags import use_first_gpu
from jitcaffe.cli.flags import parse_positive_int
from jitcaffe.cli.terminal import is_terminal, show_progress
from jitcaffe.data.database import create_database
from jitcaffe.errors import DefinitionError, add_error_context
from jitcaffe.io import array_to_datum
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_graph
from jitcaffe.net.weights import require_learned_weights
from jitcaffe.proto.caffe_pb2 import TEST

_REPORT = "Extracted features of %d query images for feature blob %s"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="the trained weights")
    parser.add_argument("model", metavar="MODEL", help="the net definition, with a data layer")
    parser.add_argument("blobs", metavar="BLOBS", help="the blobs to store, separated by commas")
    parser.add_argument("databases", metavar="DATABASES", help="the database to make for each, separated by commas")
    parser.add_argument("batches", metavar="BATCHES", type=parse_positive_int, help="how many batches to run")
    parser.add_argument("backend", metavar="BACKEND", help="lmdb or leveldb")
    parser.add_argument("mode", metavar="CPU|GPU", nargs="?", default="CPU")
    # Caffe's usage line shows `DEVICE_ID=0`, and people type just that.
    parser.add_argument("device", metavar="DEVICE", nargs="?", default="0", type=_parse_device_id)


def run(arguments: argparse.Namespace) -> None:
    names, paths = arguments.blobs.split(","), arguments.databases.split(",")
    if not len(names) == len(paths) == len(set(map(os.path.realpath, paths))):
        raise DefinitionError(f"each of the {len(names)} blobs needs its own database, but got {arguments.databases}")
    use_first_gpu([arguments.device] if arguments.mode == "GPU" else [])
    net = Net(arguments.model, TEST, weights=arguments.weights)
    require_learned_weights(get_graph(net), arguments.weights, names)
    counts = [0] * len(names)
    with ExitStack() as stack:
        writers = [stack.enter_context(create_database(path, arguments.backend)) for path in paths]
        for _ in show_progress(range(arguments.batches), "Extracting", "batch"):
            features = net.forward(names)
            for index, (name, put) in enumerate(zip(names, writers, strict=True)):
                with add_error_context(f"{arguments.model}: blob '{name}'"):
                    rows = features[name].reshape(net.blobs[name].legacy_shape)
                for row in rows:
                    put(b"%010d" % counts[index], array_to_datum(row).SerializeToString())
                    counts[index] += 1
                    if counts[index] % 1000 == 0 and not is_terminal():
                        logger.info(_REPORT, counts[index], name)
    for name, count in zip(names, counts, strict=True):
        logger.info(_REPORT, count, name)
    logger.info("Successfully extracted the features!")


def _parse_device_id(text: str) -> int:
    return int(text.removeprefix("DEVICE_ID="))
