"""Test cases for every layer type. Each module defines `CASES`, which must run, and `ERROR_CASES`, which must raise."""

import importlib
import pkgutil


def collect_cases(list_name):
    modules = (
        importlib.import_module(f"{__name__}.{module_info.name}") for module_info in pkgutil.iter_modules(__path__)
    )
    return [case for module in modules for case in getattr(module, list_name, ())]
