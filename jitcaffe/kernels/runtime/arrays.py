"""Descriptors of the arrays that a user's kernel receives. Their addresses are known once the executable is built."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer


class Array(NamedTuple):
    start: Pointer
    shape: tuple[int, ...]
    is_written: bool = False


class Arrays(tuple[Array, ...]):
    """An operand that consists of several arrays."""


def map_arrays(argument: Any, convert: Callable[[Array], Any]) -> Any:
    """`argument`, with each `Array` in it replaced by the result of `convert`."""
    if isinstance(argument, Arrays):
        return tuple(map_arrays(item, convert) for item in argument)
    return convert(argument) if isinstance(argument, Array) else argument
