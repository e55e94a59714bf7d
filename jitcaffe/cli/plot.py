"""`jitcaffe plot`."""

import argparse

from jitcaffe.cli.flags import create_image_path_parser, parse_list
from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.formats import atomic_write
from jitcaffe.logs import logger
from jitcaffe.visualization.training_curves import create_figure, read_curves


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", nargs="+", help="training logs, ours or Caffe's")
    parse_output_path = create_image_path_parser("svg", "png", "pdf")
    parser.add_argument(
        "--output", metavar="FILE", type=parse_output_path, required=True, help="the .svg, .png or .pdf to write"
    )
    parser.add_argument(
        "--blobs", metavar="NAMES", type=parse_list, default=[], help="the outputs to plot (default: all)"
    )
    parser.add_argument("--log_scale", action="store_true", help="give losses a logarithmic axis")


def run(arguments: argparse.Namespace) -> None:
    logs = {path: read_curves(path) for path in arguments.logs}
    known_outputs = {curve.output for curves in logs.values() for curve in curves}
    for name in set(arguments.blobs) - known_outputs:
        raise DefinitionError(f"no log has an output '{name}'{format_suggestion(name, known_outputs)}")
    selected_outputs = arguments.blobs or known_outputs
    logs = {
        path: {curve: curves[curve] for curve in curves if curve.output in selected_outputs}
        for path, curves in logs.items()
    }
    with atomic_write(arguments.output) as file:
        create_figure(logs, arguments.log_scale).savefig(file, format=arguments.output.suffix[1:].lower(), dpi=120)
    logger.info("Wrote %s", arguments.output)
