"""Regenerate jitcaffe/proto/caffe_pb2.py from the schemas in this directory. Needs grpcio-tools.

protoc's own Python output refuses any protobuf older than itself and claims `caffe.proto` in the default pool,
so only its descriptor is used.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2

SCHEMA_DIRECTORY = Path(__file__).resolve().parent
EXTENSION_SCHEMAS = ("forks.proto", "resume.proto")  # each imports caffe.proto
OUTPUT_PATH = SCHEMA_DIRECTORY.parent / "jitcaffe" / "proto" / "caffe_pb2.py"

TEMPLATE = '''\
"""Caffe's protobuf classes. Generated from proto/*.proto by proto/generate.py: do not edit."""

from typing import TYPE_CHECKING, Any

from google.protobuf import descriptor_pool
from google.protobuf.internal import builder

_SCHEMA = b"{schema}"  # noqa: E501

# A pool of our own leaves the default one free for anyone else's caffe.proto.
_POOL = descriptor_pool.DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(_SCHEMA)
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
'''


def compile_schema() -> bytes:
    """All schemas as one serialized FileDescriptorProto."""
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "descriptors")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports"]
        subprocess.run(
            [*protoc, f"--descriptor_set_out={output}", *EXTENSION_SCHEMAS], cwd=SCHEMA_DIRECTORY, check=True
        )
        schema, *extensions = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    # Protobuf's own extensions would need brackets around their names in a prototxt.
    extended = {f"More{message.name}": message for message in schema.message_type}
    for extension in extensions:
        for message in extension.message_type:
            if message.name in extended:
                extended[message.name].field.extend(message.field)
            else:
                schema.message_type.append(message)
        schema.enum_type.extend(extension.enum_type)
    for message in schema.message_type:
        for field in message.field:
            field.ClearField("json_name")  # The runtime derives these.
    return schema.SerializeToString()


def generate_module_source() -> str:
    escaped = compile_schema().decode("latin-1").encode("unicode_escape").decode().replace('"', r"\x22")
    return TEMPLATE.format(schema=escaped)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_module_source())
