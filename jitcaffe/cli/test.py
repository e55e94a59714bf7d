"""`jitcaffe test`."""

import argparse

from jitcaffe.cli.shared_flags import add_flags, load_net
from jitcaffe.cli.terminal import is_terminal, show_progress
from jitcaffe.errors import DefinitionError
from jitcaffe.logs import logger
from jitcaffe.net import get_graph
from jitcaffe.net.weights import require_learned_weights
from jitcaffe.proto.caffe_pb2 import TEST
from jitcaffe.solvers.scores import OutputAverager


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model", "weights"], ["gpu", "iterations", "level", "stage", "kernels"])


def run(arguments: argparse.Namespace) -> None:
    if not arguments.weights:
        raise DefinitionError("-weights is empty, so there is nothing to score")
    net = load_net(arguments, TEST)
    require_learned_weights(get_graph(net), ", ".join(arguments.weights))
    logger.info("Running for %d iterations.", arguments.iterations)
    scores = OutputAverager(net)
    for batch in show_progress(range(arguments.iterations), "Testing", "batch"):
        scores.run_batch()
        for line in () if is_terminal() else OutputAverager(net).add_batch().format_lines(with_weights=False):
            logger.info("Batch %d, %s", batch, line)
    logger.info("Loss: %g", scores.loss)
    for line in scores.format_lines():
        logger.info("%s", line)
