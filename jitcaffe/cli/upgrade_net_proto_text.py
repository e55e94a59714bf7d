"""`jitcaffe upgrade_net_proto_text`."""

import argparse

from jitcaffe.cli import upgrade_common
from jitcaffe.formats import read_text, upgrade_net, write_text
from jitcaffe.proto.caffe_pb2 import NetParameter

add_arguments = upgrade_common.add_arguments


def run(arguments: argparse.Namespace) -> None:
    upgrade_common.upgrade_and_write(arguments, read_text(arguments.old, NetParameter), upgrade_net, write_text)
