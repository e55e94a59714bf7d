"""Loads the kernels named by the -kernels flag."""

import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

from jitcaffe.errors import DefinitionError, FileError, format_suggestion
from jitcaffe.net.kernel_selection import KernelScope, KernelSpec
from jitcaffe.ops.custom.implementation import Implementation


def load_kernels(entries: Iterable[str]) -> list[tuple[KernelScope, KernelSpec]]:
    """Each entry is a built-in kernel's name, `FILE.py:NAME` or `FILE.py`, with an optional `LAYER=` prefix."""
    requests: list[tuple[KernelScope, KernelSpec]] = []
    for entry in entries:
        layer, _, specifier = entry.rpartition("=")
        path, _, name = (specifier, "", "") if specifier.endswith(".py") else specifier.rpartition(":")
        kernels: list[KernelSpec] = [*_find_kernels(Path(path), name)] if path else [name]
        requests += [(layer or None, kernel) for kernel in kernels]
    return requests


def _find_kernels(path: Path, name: str) -> list[Implementation]:
    kernels = {
        key: value for key, value in vars(_import_file(path.resolve())).items() if isinstance(value, Implementation)
    }
    if not kernels or (name and name not in kernels):
        raise DefinitionError(
            f"{path} declares no kernel{f' called {name!r}' if name else ''}{format_suggestion(name, kernels)}"
        )
    return [kernels[name]] if name else list(kernels.values())


@cache
def _import_file(path: Path) -> ModuleType:
    """Import `path`. Exceptions from the user's code propagate unchanged."""
    spec = importlib.util.spec_from_file_location(f"jitcaffe_kernels_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise FileError(f"{path}: there is no such Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
