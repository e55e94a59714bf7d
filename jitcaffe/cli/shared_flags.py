"""The flags of the `caffe` program. Each of its commands accepts them all, and scripts count on that."""

import argparse
from collections.abc import Collection
from typing import Any

from jitcaffe.cli.device_flags import use_flagged_device, validate_gpu_list
from jitcaffe.cli.flags import parse_list, parse_positive_int
from jitcaffe.lab.loading import load_kernels
from jitcaffe.net import Net
from jitcaffe.proto.caffe_pb2 import NetState

_EFFECTS = ("snapshot", "stop", "none")


_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"metavar": "FILE", "help": "the solver definition"},
    "model": {"metavar": "FILE", "help": "the net definition"},
    "weights": {"metavar": "FILES", "type": parse_list, "default": [], "help": "weights to load, separated by commas"},
    "snapshot": {"metavar": "FILE", "help": "the solver state to resume from, or `latest`"},
    "phase": {"choices": ("TRAIN", "TEST"), "default": "TRAIN", "help": "the net's phase (default: TRAIN)"},
    "level": {"metavar": "N", "type": int, "help": "the net's level"},
    "stage": {"metavar": "NAMES", "type": parse_list, "default": [], "help": "the net's stages, separated by commas"},
    "iterations": {"metavar": "N", "type": parse_positive_int, "default": 50, "help": "batches to run (default: 50)"},
    "sigint_effect": {"choices": _EFFECTS, "default": "stop", "help": "what Ctrl-C does (default: stop)"},
    "sighup_effect": {"choices": _EFFECTS, "default": "snapshot", "help": "what SIGHUP does (default: snapshot)"},
    "kernels": {
        "metavar": "LIST",
        "type": parse_list,
        "default": [],
        "help": "kernels to use, each as [LAYER=]NAME or [LAYER=]FILE.py:NAME",
    },
    "gpu": {"metavar": "LIST", "type": validate_gpu_list, "help": "the GPU's number, several with commas, or `all`"},
}


def add_flag(parser: argparse.ArgumentParser, name: str, **overrides: Any) -> None:
    """Declare the shared flag `name`. `overrides` replace its arguments to `add_argument`."""
    parser.add_argument(f"--{name}", **_FLAGS[name] | overrides)


def add_flags(parser: argparse.ArgumentParser, required: Collection[str], optional: Collection[str]) -> None:
    """Declare every shared flag. `-help` lists only the `required` and the `optional` ones."""
    for name in _FLAGS:
        if name in required or name in optional:
            add_flag(parser, name, required=name in required)
        else:
            add_flag(parser, name, help=argparse.SUPPRESS)


def apply_state_flags(arguments: argparse.Namespace, state: NetState) -> None:
    """Set the level of `state` to `-level`, if that has a value, and add the stages of `-stage`."""
    if arguments.level is not None:
        state.level = arguments.level
    state.stage.extend(arguments.stage)


def load_net(arguments: argparse.Namespace, phase: int) -> Net:
    use_flagged_device(arguments)
    net = Net(arguments.model, phase, arguments.level or 0, arguments.stage, kernels=load_kernels(arguments.kernels))
    net.copy_from(*arguments.weights)
    return net
