"""Functions that kernels call. Each backend compiles them into its own kernels."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

from jitcaffe.kernels.runtime import disk_cache

# An `@inline` function that takes one vector for each input, and returns one for each output.
Formula = Callable[..., Any]


class Inline:
    """A function that kernels call, compiled into each of them."""

    def __init__(self, function: Callable[..., Any], input_names: tuple[str, ...] | None = None) -> None:
        if input_names is not None and len(input_names) != function.__code__.co_argcount:
            raise TypeError(f"input_names {input_names} must name each parameter of {function.__qualname__}")
        self.function = function
        self.input_names = input_names

    def __repr__(self) -> str:
        return get_cache_identity(self.function)


def inline[Function](function: Function) -> Function:
    return cast(Function, Inline(cast(Callable[..., Any], function)))


def inline_formula(input_names: str) -> Callable[[Callable[..., Any]], Any]:
    """Like `inline`, for a formula whose inputs are looked up by name: operands, gradients or attributes.

    `input_names` lists them in the order of the formula's parameters, separated by spaces.
    """
    return lambda function: Inline(function, tuple(input_names.split()))


def get_input_names(formula: Any) -> tuple[str, ...]:
    if formula.input_names is None:
        raise TypeError(f"{formula.function.__qualname__} must declare its inputs with @inline_formula")
    return formula.input_names


@cache
def get_cache_identity(function: Callable[..., Any]) -> str:
    """A name for cache keys. It covers the source of a function outside the `kernels` package."""
    name = f"{function.__module__}.{function.__qualname__}"
    source_path = Path(inspect.getfile(function))
    if disk_cache.is_fingerprinted(source_path):
        return name
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return f"{name}{closure!r}{source_path.read_bytes()!r}"
