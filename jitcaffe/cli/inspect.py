"""`jitcaffe inspect`."""

import argparse
import os

from jitcaffe.cli.flags import parse_positive_int
from jitcaffe.cli.net_flags import add_net_flags, read_flagged_definition
from jitcaffe.formats.prototxt import is_text_file
from jitcaffe.net.shape_inference import infer_shapes
from jitcaffe.tables import escape_control_characters
from jitcaffe.visualization.file_summary import describe_database, describe_weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="PATH", help="a net definition, a file of weights, or a database")
    add_net_flags(parser, has_phase=True)
    explanation = "how many of a database's records to read (default: 10000)"
    parser.add_argument("--records", metavar="N", type=parse_positive_int, default=10_000, help=explanation)


def run(arguments: argparse.Namespace) -> None:
    path = arguments.model
    if os.path.isdir(path):
        print(describe_database(path, arguments.records))
    elif not is_text_file(path):
        print(describe_weights(path))
    else:
        param, shapes = read_flagged_definition(arguments)
        summary = infer_shapes(param, path, shapes)
        print(summary.create_table().text(), summary.format_totals(), sep="\n\n")
        for row in summary.rows:
            if row.error:
                print(
                    escape_control_characters(
                        f"Layer '{row.param.name}' ({row.param.type}): {' '.join(row.error.split())}"
                    )
                )
