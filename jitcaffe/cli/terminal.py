"""What a command shows: plain lines and progress bars on a terminal, and Caffe's log lines anywhere else."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from jitcaffe import logs, ranks
from jitcaffe.errors import Error, FileError
from jitcaffe.logs import compile_listeners, logger


def is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def show_progress(items: Iterable[Any] | None = None, label: str = "", unit: str = "it", **options: Any) -> Any:
    """A tqdm bar, which shows only on a terminal. Iterate over it, or give no items and `update` it in a `with`."""
    if not is_terminal():  # importing tqdm takes longer than some commands do
        return nullcontext(SimpleNamespace(update=lambda count=1: None)) if items is None else items
    from tqdm import tqdm

    return tqdm(items, label, unit=unit, dynamic_ncols=True, leave=False, **options)


def _print_line(line: str) -> None:
    """Print above any progress bar."""
    from tqdm import tqdm

    with suppress(OSError):  # the terminal may have been closed under a long run
        tqdm.write(line, sys.stderr)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_line(("" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: ") + record.getMessage())


@contextmanager
def configure_logging(arguments: argparse.Namespace) -> Iterator[None]:
    """Set the log's handlers and level for the duration of one command."""
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(setattr, logger, "handlers", logger.handlers)
        logger.propagate = False
        logger.handlers = [_TerminalHandler() if is_terminal() else logs.console]
        if arguments.minloglevel is not None:
            logs.set_level(arguments.minloglevel)
        if is_terminal():
            stack.enter_context(_announce_compilation())
        if arguments.log_dir and ranks.detect_launch()[0] == 0:
            stack.enter_context(_log_to_file(arguments.log_dir))
        yield


@contextmanager
def _announce_compilation() -> Iterator[None]:
    compiled: list[str] = []

    def announce(kernel: str) -> None:
        if not compiled:
            _print_line("Compiling kernels for this machine. Later runs load them from the cache.")
        compiled.append(kernel)

    compile_listeners.append(announce)
    try:
        yield
    finally:
        compile_listeners.remove(announce)


@contextmanager
def _log_to_file(directory: str) -> Iterator[None]:
    """Named and headed as glog's are, with the link `caffe.INFO` to the newest."""
    name = f"caffe.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}"
    link = os.path.join(directory, "caffe.INFO")
    try:
        handler = logging.FileHandler(os.path.join(directory, name), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise FileError(f"cannot write a log in {directory}: {error.strerror}") from error
    print(f"Log file created at: {time.strftime('%Y/%m/%d %H:%M:%S')}", file=handler.stream)
    with suppress(OSError):  # not every file system has links
        if os.path.islink(link):
            os.unlink(link)
        os.symlink(name, link)
    handler.setFormatter(logs.GlogFormatter())
    logger.addHandler(handler)
    try:
        yield
    except Error as error:
        handler.handle(logger.makeRecord(logger.name, logging.CRITICAL, __file__, 0, "%s", (error,), None))
        raise
    finally:
        handler.close()
