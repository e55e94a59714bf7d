"""Lazy package attributes, so that a command imports only the modules that it uses."""

import ast
import importlib
import sys
import threading
from typing import Any


def import_on_first_use(package_name: str) -> None:
    """Import each name in the package's `if TYPE_CHECKING:` block on its first access as an attribute."""
    package: Any = sys.modules[package_name]
    import_lock = threading.RLock()  # without it, concurrent threads could see numba partially initialized
    source_modules = {
        alias.name: statement.module or ""
        for block in ast.parse(package.__loader__.get_source(package_name)).body
        if isinstance(block, ast.If)
        for statement in block.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def import_attribute(name: str) -> Any:
        if name not in source_modules:
            raise AttributeError(f"module '{package_name}' has no attribute '{name}'", name=name, obj=package)
        if source_modules[name] == package_name:  # a submodule: taking the lock inside an import could deadlock
            return importlib.import_module(f"{package_name}.{name}")
        with import_lock:
            return vars(package).setdefault(name, getattr(importlib.import_module(source_modules[name]), name))

    package.__getattr__ = import_attribute
    package.__dir__ = lambda: sorted({*vars(package), *source_modules})
    package.__all__ = [name for name in source_modules if not name.startswith("_")]
