"""Fixtures for every test."""

import importlib.util
import os
import shutil
import sys
import types

import pytest

# numba reads this when it is imported.
_HAS_GPU = importlib.util.find_spec("numba_cuda") and shutil.which("nvidia-smi")
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "0" if _HAS_GPU else "1")


class MissingModule(types.ModuleType):
    """A stub for a package that is not installed. It skips any test that uses it."""

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # introspection, not use
            raise AttributeError(name)
        pytest.skip(f"{self.__name__} has no wheel for this Python")


# On Python 3.14, the `test` extra installs these, so their absence is a failure.
if sys.version_info >= (3, 15):
    for module_name in "h5py", "onnxruntime", "plyvel_next":
        if importlib.util.find_spec(module_name) is None:
            sys.modules[module_name] = MissingModule(module_name)
