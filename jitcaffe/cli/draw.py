"""`jitcaffe draw`."""

import argparse

from jitcaffe.cli.flags import create_image_path_parser
from jitcaffe.cli.net_flags import add_net_flags, read_flagged_definition
from jitcaffe.draw import render_graph
from jitcaffe.formats import atomic_write
from jitcaffe.logs import logger
from jitcaffe.net.shape_inference import infer_shapes
from jitcaffe.visualization.diagram import create_diagram


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the net definition")
    parser.add_argument(
        "output",
        metavar="IMAGE",
        type=create_image_path_parser("svg", "png", "pdf", "dot"),
        help="the file to write: .svg, .png, .pdf or .dot",
    )
    parser.add_argument("--rankdir", choices=("TB", "BT", "LR", "RL"), default="TB", help="the direction (default: TB)")
    add_net_flags(parser, has_phase=True)


def run(arguments: argparse.Namespace) -> None:
    param, shapes = read_flagged_definition(arguments)
    extension = arguments.output.suffix[1:].lower()
    graph = create_diagram(infer_shapes(param, arguments.model, shapes), arguments.rankdir)
    image = render_graph(graph, "raw" if extension == "dot" else extension)
    with atomic_write(arguments.output) as file:
        file.write(image)
    logger.info("Wrote %s", arguments.output)
