"""`jitcaffe export`."""

import argparse

from jitcaffe.cli.flags import parse_list
from jitcaffe.cli.net_flags import add_trained_net_flags, load_trained_net
from jitcaffe.logs import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trained_net_flags(parser)
    parser.add_argument("--output", metavar="FILE", required=True, help="the ONNX file to write")
    parser.add_argument(
        "--blobs", metavar="NAMES", type=parse_list, help="the blobs to end at (default: the net's outputs)"
    )
    parser.add_argument("--check", action="store_true", default=True, help="compare in ONNX Runtime; -nocheck skips it")


def run(arguments: argparse.Namespace) -> None:
    from jitcaffe.export import to_onnx  # only now, so that -help works without the extra

    net, shapes = load_trained_net(arguments, arguments.blobs or None)
    graph = to_onnx(net, arguments.output, shapes=shapes, outputs=arguments.blobs, check=arguments.check).graph
    for side, value_infos in ("Input", graph.input), ("Output", graph.output):
        for value_info in value_infos:
            sizes = [str(dim.dim_param or dim.dim_value) for dim in value_info.type.tensor_type.shape.dim]
            logger.info("%s %s: (%s)", side, value_info.name, ", ".join(sizes))
    logger.info("Wrote %s", arguments.output)
