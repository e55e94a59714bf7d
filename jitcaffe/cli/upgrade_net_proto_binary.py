"""`jitcaffe upgrade_net_proto_binary`."""

import argparse

from jitcaffe.cli import upgrade_common
from jitcaffe.errors import DataError
from jitcaffe.formats import atomic_write, open_for_reading, upgrade_net
from jitcaffe.formats.detached_blobs import DetachedBlobNet
from jitcaffe.formats.files import HEAD_SIZE, check_file_signature
from jitcaffe.proto.caffe_pb2 import NetParameter

add_arguments = upgrade_common.add_arguments


def run(arguments: argparse.Namespace) -> None:
    with open_for_reading(arguments.old, "a binary NetParameter") as file:
        content = file.read()
        check_file_signature(content[:HEAD_SIZE])
        skeleton = DetachedBlobNet(content)
        if not skeleton.net.layer and not skeleton.net.layers:
            raise DataError("it holds no layers")

    def write(path: str, net: NetParameter) -> None:
        with atomic_write(path) as file:
            file.writelines(skeleton.encode(net))

    upgrade_common.upgrade_and_write(arguments, skeleton.net, upgrade_net, write)
