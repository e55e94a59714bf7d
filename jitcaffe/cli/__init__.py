"""The `jitcaffe` command.

A command is a module of this package, listed in `COMMANDS`, with `add_arguments(parser)` and `run(arguments)`.
It declares flags as `--name`, reports through `jitcaffe.logs.logger` and `cli.terminal.show_progress`, and raises
our errors. `run` may return an exit status.
"""

import gc
import importlib
import io
import sys
from collections.abc import Sequence
from types import ModuleType

from jitcaffe.cli.flags import Parser, split_command
from jitcaffe.cli.terminal import configure_logging
from jitcaffe.errors import Error, format_suggestion
from jitcaffe.version import __version__

COMMANDS = {
    "train": "train or fine-tune a model",
    "test": "score a model",
    "time": "time a model, layer by layer and as a whole",
    "predict": "classify images, or find and draw boxes in them",
    "inspect": "list the layers, shapes and costs of a net, or what weights or a database hold",
    "draw": "draw a net",
    "plot": "plot loss and accuracy from training logs",
    "export": "write a net as an ONNX model",
    "device_query": "describe the device that kernels run on",
    "demo": "build an LMDB, train LeNet and score it",
    "convert_imageset": "make a database of listed image files",
    "convert_mnist_data": "make a database of MNIST-format files",
    "convert_cifar_data": "make the two databases of CIFAR-10",
    "compute_image_mean": "average the images of a database",
    "extract_features": "store a net's blobs in databases",
    "upgrade_net_proto_text": "rewrite an old net definition in today's format",
    "upgrade_net_proto_binary": "rewrite old weights in today's format",
    "upgrade_solver_proto_text": "rewrite an old solver definition in today's format",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a character of a class or layer name
        sys.stdout.reconfigure(errors="backslashreplace")
    name, tokens = split_command(sys.argv[1:] if argv is None else argv, COMMANDS)
    if name not in COMMANDS:
        return _print_usage(name, tokens)
    import_command = _import_without_gc if argv is None else importlib.import_module
    command = import_command(f"{__name__}.{name}")
    parser = Parser(prog=f"jitcaffe {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    arguments = parser.parse_flags(tokens)
    try:
        with configure_logging(arguments):
            return command.run(arguments) or 0
    except Error as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130


def _import_without_gc(module: str) -> ModuleType:
    """Import `module` and freeze its objects: collecting them, now and at exit, takes a sixth of a short run."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _print_usage(name: str | None, tokens: Sequence[str]) -> int:
    flags = {token.lstrip("-") for token in tokens}
    if "version" in flags:
        print(f"jitcaffe version {__version__}")
        return 0
    listing = "".join(f"  {command:27}{summary}\n" for command, summary in COMMANDS.items())
    usage = f"usage: jitcaffe COMMAND [flags]\n\ncommands:\n{listing}\n`jitcaffe COMMAND -help` lists its flags."
    if name == "help" or (name is None and flags & {"h", "help"}):
        print(usage)
        return 0
    unknown = f"jitcaffe: error: there is no command '{name}'{format_suggestion(name, COMMANDS)}\n\n" if name else ""
    print(unknown + usage, file=sys.stderr)
    return 2
