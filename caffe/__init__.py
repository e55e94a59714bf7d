"""`import caffe` gives jitcaffe, and `caffe.x` the very same module as `jitcaffe.x`."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import jitcaffe


class _AliasImporter:
    """Without this, Python would run each submodule again under its second name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("caffe.") and importlib.util.find_spec(f"jit{name}"):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module object, as `exec_module` replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"jit{module.__name__}")


sys.meta_path.insert(0, _AliasImporter())
sys.modules[__name__] = jitcaffe
