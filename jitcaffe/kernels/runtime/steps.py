"""The steps that ops are lowered to, and the executable that runs a list of them."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

# A `PythonStep`, or a backend's own named tuple of a kernel and its arguments. `pointers_among` finds its memory.
Step = tuple[Any, ...]
Steps = list[Any]  # of `Step`; `Any` lets a backend return a list of its own step type


class StepRole(enum.Enum):
    """How a GPU may reorder a step in Python, so that it does not split a graph of launches."""

    ORDERED = enum.auto()
    INPUT = enum.auto()  # it reads no results, and writes memory that no earlier step uses: it may run earlier
    CHECK = enum.auto()  # it only raises, and only if the value at its first pointer is NaN: it may run later


class PythonStep(NamedTuple):
    """A call of `function(*arguments)` in the interpreter, for code that may raise or needs Python state."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]
    role: StepRole = StepRole.ORDERED


class Executable(Protocol):
    steps: list[Any]

    def __call__(self) -> None: ...

    def measure_step_seconds(self) -> list[float]: ...
