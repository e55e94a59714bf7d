"""The exceptions that jitcaffe raises. Catch `Error` to catch them all."""

import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

# setup.cfg omits these packages from their extras on Python 3.15.
_MODULES_WITHOUT_PYTHON_315_WHEEL = {"h5py", "nccl", "numba_cuda", "onnxruntime", "plyvel_next"}


class Error(Exception):
    """The base of every error that bad input or a missing resource causes."""


class FileError(Error, OSError):
    """A file or database is missing, unreadable, unwritable or malformed."""


class DefinitionError(Error, ValueError):
    """The definition of a net, layer or solver, or an argument, is invalid or unsupported."""


class ShapeError(DefinitionError):
    """A blob or array has a shape that does not fit its use."""


class DataError(Error, ValueError):
    """A record, image, label or index holds a value that cannot be used."""


class TrainingError(Error, ArithmeticError):
    """Training cannot continue, for example because the loss is not finite."""


class KernelError(Error, RuntimeError):
    """A requested kernel cannot run, or a kernel or layer fails its check."""


class ResourceError(Error, RuntimeError):
    """Memory, a device or an optional package is unavailable."""


class OutOfMemoryError(ResourceError, MemoryError):
    """An allocation on the host or on a GPU has failed."""


class ConcurrencyError(Error, RuntimeError):
    """Two threads use one net at the same time."""


class add_error_context:  # noqa: N801  (used like a function)
    """A context manager that prefixes the message of any `Error` with `location`, such as a file and a layer."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __enter__(self) -> None:
        return None

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self._location and not str(error).startswith(self._location):
            error.args = (f"{self._location}: {error}",)


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """A "did you mean" suffix with the closest of `known_names` to `name`, or "" if none is similar."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known_names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"; did you mean '{by_lower_case[matches[0]]}'?" if matches else ""


def import_optional(module: str, purpose: str, extra: str) -> ModuleType:
    """Import a package that only one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"pip install 'jitcaffe[{extra}]'"
        if sys.version_info >= (3, 15) and module.partition(".")[0] in _MODULES_WITHOUT_PYTHON_315_WHEEL:
            advice = f"it has no wheel for Python 3.15, so use Python 3.14 and {advice}"
        raise ResourceError(f"{purpose} needs {module} ({error}): {advice}") from error
