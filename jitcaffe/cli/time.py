"""`jitcaffe time`: each layer on its own, and then whole passes as they really run."""

import argparse

import numpy as np

from jitcaffe.cli.shared_flags import add_flags, load_net
from jitcaffe.cli.terminal import is_terminal, show_progress
from jitcaffe.lab.timeline import format_timeline, measure_timeline, write_trace
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_graph
from jitcaffe.profiling import time_layer_ranges
from jitcaffe.proto.caffe_pb2 import Phase

_WARM_UP_COUNT = 2  # the first pass builds a plan, which the first backward pass may then change
_ITERATIONS_PER_TIMELINE_PASS = 6  # each such pass runs the net twice
_MAX_TIMELINE_PASSES = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ["model"], ["gpu", "iterations", "phase", "weights", "level", "stage", "kernels"])
    parser.add_argument("--trace", metavar="FILE", help="write the kernels' times as a Chrome trace")


def run(arguments: argparse.Namespace) -> None:
    net = load_net(arguments, Phase.Value(arguments.phase))
    iterations = arguments.iterations
    for image in (net.blobs[name] for name in net.inputs[:1] if len(net.blobs[name].shape) == 4):
        image.write(np.random.default_rng(0).random(image.shape))  # kernels skip zeros, so a zero input is too fast
    whole_net = [(0, len(net.layers) - 1)]
    logger.info("Initial loss: %g", net._forward(*whole_net[0]))
    if not any(node.runs_backward for node in get_graph(net).nodes):
        logger.info("No layer needs a backward pass, so none is timed. `force_backward: true` asks for one.")
    logger.info("*** Benchmark begins ***")
    logger.info("Testing for %d iterations.", iterations)
    # Whole passes go first: a blob that was once read between layers is kept from then on.
    passes = _measure_milliseconds(net, whole_net, iterations, "Whole passes")[:, 0]
    spans = measure_timeline(net, min(1 + iterations // _ITERATIONS_PER_TIMELINE_PASS, _MAX_TIMELINE_PASSES))
    single_layers = [(index, index) for index in range(len(net.layers))]
    layers = _measure_milliseconds(net, single_layers, iterations, "Layers").mean(axis=0)
    for number, total_milliseconds in enumerate(() if is_terminal() else passes.sum(axis=1), 1):
        logger.info("Iteration: %d forward-backward time: %g ms.", number, total_milliseconds)
    logger.info("Average time per layer: ")
    for node, (forward, backward) in zip(get_graph(net).nodes, layers, strict=True):
        logger.info("%10s\tforward: %g ms.", node.param.name, forward)
        logger.info("%10s\tbackward: %g ms.", node.param.name, backward)
    logger.info("Layer by layer, nothing is fused: the sums are %g ms and %g ms.", *layers.sum(axis=0))
    logger.info("Kernels of a whole pass, and their share of this machine's peak:")
    for line in format_timeline(spans).splitlines():
        logger.info("%s", line)
    if arguments.trace:
        write_trace(spans, arguments.trace)
    logger.info("Average Forward pass: %g ms.", passes[:, 0].mean())
    logger.info("Average Backward pass: %g ms.", passes[:, 1].mean())
    logger.info("Average Forward-Backward: %g ms.", passes.sum() / iterations)
    logger.info("Total Time: %g ms.", passes.sum())
    logger.info("*** Benchmark ends ***")


def _measure_milliseconds(net: Net, layer_ranges: list[tuple[int, int]], iterations: int, label: str) -> np.ndarray:
    """Milliseconds by iteration, layer range and direction."""
    seconds = [time_layer_ranges(net, layer_ranges) for _ in show_progress(range(_WARM_UP_COUNT + iterations), label)]
    return 1000 * np.array(seconds[_WARM_UP_COUNT:])
