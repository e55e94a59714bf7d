"""The copy op, and binary arithmetic on arrays of equal size."""

import math

import numpy as np

from jitcaffe.kernels.formula.inline import inline_formula
from jitcaffe.kernels.formula.primitives import Vector, at_least, where
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op, OpFunction
from jitcaffe.ops.elementwise import create_elementwise_op, lower_formula
from jitcaffe.ops.post_ops import Capability


def _create_copy_function(op: Op, src: str, dst: str) -> OpFunction:
    """A function that copies the operand `src` to `dst`. The graph eliminates it, so it has no steps."""
    return OpFunction(op, f"{op.name} {dst}", [src], [dst], lambda context: (), is_elementwise=True, is_copy=True)


copy = Op("copy", "x")
copy.forward = _create_copy_function(copy, "x", "y")
copy.backward = [_create_copy_function(copy, "dy", "dx")]
copy.reference = lambda x: x


def get_clamp_min(context: LoweringContext) -> float:
    """The lower bound of the output of a function with `Capability.RELU`."""
    return 0.0 if context.post_ops.activation else -math.inf


@inline_formula("a b clamp_min")
def _compute_sum(a: Vector, b: Vector, clamp_min: Vector) -> Vector:
    return at_least(a + b, clamp_min)


add = Op("add", "a b")
add.backward = [_create_copy_function(add, "dy", "da"), _create_copy_function(add, "dy", "db")]
add.reference = lambda a, b: a + b


@add.register_forward(is_elementwise=True, capabilities=Capability.RELU)
def _lower_add(context: LoweringContext) -> list[Step]:
    return lower_formula(context, _compute_sum, ["y"], clamp_min=get_clamp_min(context))


@inline_formula("a b a_weight b_weight")
def _compute_weighted_sum(a: Vector, b: Vector, a_weight: Vector, b_weight: Vector) -> Vector:
    return a * a_weight + b * b_weight


@inline_formula("dy a_weight")
def _compute_weighted_da(dy: Vector, a_weight: Vector) -> Vector:
    return dy * a_weight


@inline_formula("dy b_weight")
def _compute_weighted_db(dy: Vector, b_weight: Vector) -> Vector:
    return dy * b_weight


weighted_add = create_elementwise_op(
    "weighted_add",
    _compute_weighted_sum,
    lambda a, b, a_weight, b_weight: a * a_weight + b * b_weight,
    inputs="a b",
    da=_compute_weighted_da,
    db=_compute_weighted_db,
)


@inline_formula("a b")
def multiply_vectors(a: Vector, b: Vector) -> Vector:
    return a * b


@inline_formula("dy b")
def _compute_multiply_da(dy: Vector, b: Vector) -> Vector:
    return dy * b


@inline_formula("dy a")
def _compute_multiply_db(dy: Vector, a: Vector) -> Vector:
    return dy * a


multiply = create_elementwise_op(
    "multiply", multiply_vectors, lambda a, b: a * b, inputs="a b", da=_compute_multiply_da, db=_compute_multiply_db
)


@inline_formula("a b")
def _compute_maximum(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


@inline_formula("dy a b")
def _compute_maximum_da(dy: Vector, a: Vector, b: Vector) -> Vector:
    return where(a > b, dy, 0)


@inline_formula("dy a b")
def _compute_maximum_db(dy: Vector, a: Vector, b: Vector) -> Vector:
    return where(a > b, 0, dy)


# Where `a == b`, the gradient goes to `b`.
maximum = create_elementwise_op(
    "maximum",
    _compute_maximum,
    lambda a, b: np.maximum(a, b),
    inputs="a b",
    da=_compute_maximum_da,
    db=_compute_maximum_db,
)
