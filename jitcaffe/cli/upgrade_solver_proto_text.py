"""`jitcaffe upgrade_solver_proto_text`."""

import argparse

from jitcaffe.cli import upgrade_common
from jitcaffe.formats import read_text, upgrade_solver, write_text
from jitcaffe.proto.caffe_pb2 import SolverParameter

add_arguments = upgrade_common.add_arguments


def run(arguments: argparse.Namespace) -> None:
    upgrade_common.upgrade_and_write(arguments, read_text(arguments.old, SolverParameter), upgrade_solver, write_text)
