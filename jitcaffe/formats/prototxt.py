"""Protobuf text files: net and solver definitions."""

import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from jitcaffe.errors import DataError, DefinitionError, format_suggestion
from jitcaffe.formats.files import (
    HEAD_SIZE,
    FilePath,
    atomic_write,
    check_file_signature,
    decode_text,
    is_binary,
    is_utf16,
    open_for_reading,
)
from jitcaffe.formats.upgrade import upgrade_net, upgrade_solver
from jitcaffe.proto.caffe_pb2 import DESCRIPTOR, NetParameter, SolverParameter


class UnknownFieldError(DefinitionError):
    """A prototxt has a field that the schema lacks."""


def read_text[AnyMessage: Message](
    path: FilePath, message_class: type[AnyMessage], skips_unknown_fields: bool = False
) -> AnyMessage:
    message = message_class()
    with open_for_reading(path, f"a {message.DESCRIPTOR.name}") as file:
        content = file.read()
        check_file_signature(content[:HEAD_SIZE])
        try:
            text_format.Parse(decode_text(content), message, allow_unknown_field=skips_unknown_fields)
        except text_format.ParseError as error:
            if is_binary(content[:HEAD_SIZE]) and not is_utf16(content):
                raise DataError("it is a binary file where a prototxt belongs; are two arguments swapped?") from None
            error_class = UnknownFieldError if "has no field named" in str(error) else DefinitionError
            raise error_class(_format_parse_error(path, error)) from None
    if not message.IsInitialized():
        missing = ", ".join(message.FindInitializationErrors())  # type: ignore[attr-defined]
        raise DefinitionError(f"{path}: required fields are missing: {missing}")
    return message


def is_text_file(path: FilePath) -> bool:
    with open_for_reading(path, "a definition or weights") as file:
        head = file.read(HEAD_SIZE)
    return is_utf16(head) or not is_binary(head)


def write_text(path: FilePath, message: Message) -> None:
    with atomic_write(path) as file:
        file.write(text_format.MessageToString(message).encode())


def read_net(path: FilePath, skips_unknown_fields: bool = False) -> NetParameter:
    """A net definition of any version, upgraded to the current one."""
    return _apply_upgrade(path, read_text(path, NetParameter, skips_unknown_fields), upgrade_net)


def read_solver(path: FilePath) -> SolverParameter:
    """A solver definition, upgraded to the current version. `snapshot_prefix` defaults to the file's name."""
    solver = _apply_upgrade(path, read_text(path, SolverParameter), upgrade_solver)
    if not solver.HasField("snapshot_prefix"):
        solver.snapshot_prefix = os.path.splitext(path)[0]
    elif os.path.isdir(solver.snapshot_prefix):
        solver.snapshot_prefix = os.path.join(solver.snapshot_prefix, Path(path).stem)
    return solver


def _apply_upgrade[AnyMessage: Message](
    path: FilePath, message: AnyMessage, upgrade: Callable[[AnyMessage], AnyMessage]
) -> AnyMessage:
    try:
        return upgrade(message)
    except DefinitionError as error:
        raise DefinitionError(f"{path}: {error}") from None


def _format_parse_error(path: FilePath, error: text_format.ParseError) -> str:
    cause = re.sub(r"^\d+(:\d+)? : ", "", str(error))
    if unknown := re.search(r'Message type "caffe\.(\w+)" has no field named "(\w+)"', cause):
        message_name, field = unknown.groups()
        cause = f"{message_name} has no field '{field}'"
        cause += format_suggestion(field, DESCRIPTOR.message_types_by_name[message_name].fields_by_name)
    elif "surrogates not allowed" in cause:
        cause = "a string is not valid UTF-8"
    location = f"{path}, line {error.GetLine()}" if error.GetLine() else path
    return f"{location}: {textwrap.shorten(cause.encode(errors='replace').decode(), 400)}"
