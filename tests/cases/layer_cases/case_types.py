"""The types of layer cases. A bottom is a `Values`, or a shape for uniform values between -2 and 2."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from jitcaffe import TRAIN


class Values(NamedTuple):
    shape: tuple[int, ...]
    draw: Callable  # from a random generator to an array


def create_uniform(shape, low, high):
    return Values(shape, lambda random: random.uniform(low, high, shape))


def create_labels(shape, classes, *extra_labels):
    """Integer labels below `classes`, mixed with the values in `extra_labels`."""
    return Values(shape, lambda random: random.choice([*range(classes), *extra_labels], shape))


def create_constant(values):
    return Values(np.shape(values), lambda random: np.array(values))


@dataclass
class LayerDefinition:
    type: str
    params: str  # prototxt
    bottoms: Sequence
    _: KW_ONLY
    tops: int = 1
    phase: int = TRAIN
    parameter_range: tuple[float, float] = (-1, 1)

    def __post_init__(self):
        self.bottoms = [
            bottom if isinstance(bottom, Values) else create_uniform(bottom, -2, 2) for bottom in self.bottoms
        ]

    def __str__(self):
        shapes = ["x".join(map(str, bottom.shape)) for bottom in self.bottoms]
        return "-".join([self.type, *self.params.replace(": ", "=").replace("{", "").replace("}", "").split(), *shapes])


@dataclass(kw_only=True)
class Case(LayerDefinition):
    """A valid layer and its expected results."""

    top_shapes: Sequence | None = None
    # The expected tops: a list, or a function of the bottoms followed by the parameters. Required only for a
    # layer that declares no ops.
    expected: Sequence | Callable | None = None
    in_place: bool = False  # the results are the same if the first top is the first bottom
    has_gradient: bool = True
    constant_bottoms: tuple[int, ...] = ()  # bottoms without a gradient, in addition to `label_bottoms`
    constant_tops: tuple[int, ...] = ()  # tops that propagate no gradient
    constant_parameters: tuple[int, ...] = ()  # statistics, which have no gradient
    is_data_shaped: bool = False  # the tops are the valid rows of the last op's output
    slack: float = 1  # multiplies the tolerances, for an algorithm that is less exact


@dataclass
class ErrorCase(LayerDefinition):
    """A layer that raises `error` by the end of its first forward pass. `message` is a regular expression."""

    error: type
    message: str
    _: KW_ONLY
    in_place: bool = False
