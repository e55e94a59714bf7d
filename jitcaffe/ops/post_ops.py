"""The operations that fusion appends to an op function, and the capabilities that permit each fusion."""

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Relu:
    negative_slope: float = 0


@dataclass(frozen=True)
class BoundedRelu:
    upper_bound: float


@dataclass(frozen=True)
class ParametricRelu:
    """The negative slope of each channel is in the operand `slopes`."""


Activation = Relu | BoundedRelu | ParametricRelu


@dataclass(frozen=True)
class PostOps:
    """`output = activation(result + residual)`. The residual is an operand with the output's shape."""

    has_residual: bool = False
    activation: Activation | None = None


NO_POST_OPS = PostOps()


class Capability(enum.Flag):
    """What the graph passes may fuse into an op function."""

    NONE = 0
    RESIDUAL = enum.auto()
    RELU = enum.auto()  # `Relu` with a negative slope of zero
    PARAMETRIC_ACTIVATION = enum.auto()  # every other `Activation`
    AFFINE_FOLDING = enum.auto()  # a per-channel gain and bias, into the operands `w` and `bias`
    FULL_EPILOGUE = RESIDUAL | RELU | PARAMETRIC_ACTIVATION | AFFINE_FOLDING
