"""What the three upgrade tools have in common."""

import argparse
from collections.abc import Callable

from google.protobuf.message import Message

from jitcaffe.errors import add_error_context
from jitcaffe.logs import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", help="the file to read")
    parser.add_argument("new", help="the file to write, which may be the same")


def upgrade_and_write[AnyMessage: Message](
    arguments: argparse.Namespace,
    old: AnyMessage,
    upgrade: Callable[[AnyMessage], AnyMessage],
    write: Callable[[str, AnyMessage], None],
) -> None:
    with add_error_context(arguments.old):
        new = upgrade(old)
    if new == old:
        logger.warning("%s is already in the latest format.", arguments.old)
    write(arguments.new, new)
    logger.info("Wrote upgraded %s to %s", new.DESCRIPTOR.name, arguments.new)
