"""The log, in glog's format, which scripts parse. It is the standard logger called "jitcaffe"."""

import logging
import os
import sys
from collections.abc import Callable
from datetime import datetime

logger = logging.getLogger("jitcaffe")
_GLOG_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

# Each is called with a kernel's name before that kernel is compiled.
compile_listeners: list[Callable[[str], None]] = []


class GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        severity = "F" if record.levelno >= logging.CRITICAL else record.levelname[0]
        timestamp = datetime.fromtimestamp(record.created)
        location = f"{record.filename}:{record.lineno}"
        return f"{severity}{timestamp:%m%d %H:%M:%S.%f} {record.process:5} {location}] {super().format(record)}"


class _StderrHandler(logging.Handler):
    """Prints only if the root logger has no handlers, so that no record appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None and not (logger.propagate and logging.root.handlers):
            try:
                print(self.format(record), file=sys.stderr, flush=True)
            except (OSError, ValueError):  # a closed terminal or pipe must not end a training run
                self.handleError(record)


def set_level(level: int) -> None:
    """Set glog's minimum `level`: 0 logs everything, 1 warnings and errors, 2 errors, 3 nothing."""
    logger.setLevel(_GLOG_LEVELS[min(max(level, 0), 3)])


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Drop lines below glog's `level`. Without `stderr`, only errors are printed."""
    if level is not None:
        set_level(level)
    console.setLevel(logging.NOTSET if stderr else logging.ERROR)


def log(message: str) -> None:
    logger.info("%s", message, stacklevel=2)


console = _StderrHandler()
console.setFormatter(GlogFormatter())
logger.addHandler(console)
if not logger.level:
    _requested_level = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112  (glog spells it so)
    set_level(int(_requested_level) if _requested_level.isdecimal() else 0)
