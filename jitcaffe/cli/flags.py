"""Flags as Caffe's tools take them: one dash or two, `=` or a space, and `-noname` or `-name=false` for switches."""

import argparse
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jitcaffe.errors import format_suggestion

_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_BOOLEAN_VALUES = dict.fromkeys(("1", "t", "true", "y", "yes"), True) | dict.fromkeys(
    ("0", "f", "false", "n", "no"), False
)
# glog's flags that change nothing here, since the log always goes to standard error.
_IGNORED_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr")
_IGNORED_OPTIONS = ("stderrthreshold", "logbufsecs", "v")


def split_command(tokens: Sequence[str], commands: Collection[str]) -> tuple[str | None, list[str]]:
    """The command, which may follow flags, and the other tokens."""
    if tokens and not tokens[0].startswith("-"):
        return tokens[0], list(tokens[1:])
    for index, token in enumerate(tokens):
        if token in commands and tokens[index - 1].lstrip("-") != "stage":
            return token, [*tokens[:index], *tokens[index + 1 :]]
    return None, list(tokens)


def parse_list(text: str) -> list[str]:
    """An argument type, for a comma-separated list."""
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_positive_int(text: str) -> int:
    """An argument type, for an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")
    return int(text)


def create_image_path_parser(*extensions: str) -> Callable[[str], Path]:
    """An argument type, for a file with one of these extensions."""

    def parse_path(text: str) -> Path:
        if Path(text).suffix[1:].lower() not in extensions:
            raise argparse.ArgumentTypeError(f"must end in .{' or .'.join(extensions)}, but is '{text}'")
        return Path(text)

    return parse_path


class Parser(argparse.ArgumentParser):
    """Declare flags as `--name`, and switches with `action="store_true"`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        log = self.add_argument_group("log")
        log_directory = os.environ.get("GLOG_log_dir")  # noqa: SIM112  (glog spells it so)
        log.add_argument(
            "--log_dir", default=log_directory, metavar="DIRECTORY", help="also write the log to a file there"
        )
        log.add_argument("--minloglevel", type=int, metavar="N", help="1 shows only warnings, 2 only errors")
        for name in _IGNORED_SWITCHES:
            log.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)
        for name in _IGNORED_OPTIONS:
            log.add_argument(f"--{name}", help=argparse.SUPPRESS)

    def parse_flags(self, tokens: Sequence[str]) -> argparse.Namespace:
        switches: dict[str, bool] = {}
        arguments = self.parse_intermixed_args(list(self._translate_tokens(iter(tokens), switches)))
        vars(arguments).update(switches)
        return arguments

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} -help`)\n")

    def _translate_tokens(self, tokens: Iterator[str], switches: dict[str, bool]) -> Iterator[str]:
        """Yield `tokens` in argparse's syntax. Boolean flags go into `switches` instead."""
        actions = {option.lstrip("-"): action for action in self._actions for option in action.option_strings}
        for token in tokens:
            if not (match := _FLAG.fullmatch(token)):
                yield from (token, *tokens) if token == "--" else (token,)
                continue
            name, value = match.groups()
            if name not in actions and value is None and getattr(actions.get(name.removeprefix("no")), "nargs", 1) == 0:
                name, value = name.removeprefix("no"), "false"
            if name not in actions:
                self.error(f"there is no flag '{name}'{format_suggestion(name, actions)}")
            if actions[name].dest == "help":
                yield "--help"
            elif actions[name].nargs != 0:
                value = next(tokens, None) if value is None else value
                yield f"--{name}" if value is None else f"--{name}={value}"
            elif (is_enabled := _BOOLEAN_VALUES.get("true" if value is None else value.lower())) is None:
                self.error(f"-{name} must be true or false, not '{value}'")
            else:
                switches[actions[name].dest] = is_enabled
