"""Sums over each of the `rows` equal parts of an array, times a `factor`."""

from collections.abc import Callable, Iterator

import numpy as np

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import Input, MatrixView, PerRow
from jitcaffe.kernels.formula.inline import Formula, inline
from jitcaffe.kernels.formula.primitives import Vector, where
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op


def _create_reduction_op(
    name: str, term: Formula, gradient: Formula, reference: Callable[[np.ndarray], np.ndarray], reads_x: bool = True
) -> Op:
    """`gradient` takes `dy`, then `x` if `reads_x` is set, then the attribute `factor`."""
    op = Op(name, "x")
    op.reference = lambda x, rows, factor: factor * reference(x).reshape(rows, x.size // max(rows, 1)).sum(1)

    def get_column_count(context: LoweringContext) -> int:
        return context.count("x") // max(context.attributes["rows"], 1)

    def select_layout(context: LoweringContext) -> ChannelView | None:
        """Summation order within a row is free, so any layout that keeps each row contiguous needs no conversion."""
        layout = context.get_layout("x") if context.has_operand("x") else None
        return layout if layout and layout.outer % context.attributes["rows"] == 0 else None

    @op.register_forward()
    def _forward(context: LoweringContext) -> Iterator[Step]:
        inputs = (
            MatrixView(context.input("x", select_layout(context)), get_column_count(context)),
            context.attributes["factor"],
        )
        yield from context.backend.sum_rows(
            term, context.attributes["rows"], get_column_count(context), inputs, context.output("y")
        )

    @op.register_backward("dy x" if reads_x else "dy", "dx")
    def _backward(context: LoweringContext) -> Iterator[Step]:
        layout = select_layout(context)
        column_count = get_column_count(context)
        x = [MatrixView(context.input("x", layout), column_count)] if reads_x else []
        inputs: list[Input] = [PerRow(context.input("dy")), *x, context.attributes["factor"]]
        yield from context.backend.map_elementwise(
            gradient,
            context.attributes["rows"],
            column_count,
            inputs,
            [MatrixView(context.output("dx", layout), column_count)],
        )

    return op


@inline
def _scaled(value: Vector, factor: Vector) -> Vector:
    return value * factor


@inline
def _magnitude(x: Vector, factor: Vector) -> Vector:
    return abs(x) * factor


@inline
def _magnitude_gradient(dy: Vector, x: Vector, factor: Vector) -> Vector:
    return where(x > 0, dy * factor, where(x < 0, -dy * factor, 0))


@inline
def _square(x: Vector, factor: Vector) -> Vector:
    return x * x * factor


@inline
def _square_gradient(dy: Vector, x: Vector, factor: Vector) -> Vector:
    return 2 * factor * dy * x


sum_of_values = _create_reduction_op("sum_of_values", _scaled, _scaled, np.positive, reads_x=False)
sum_of_magnitudes = _create_reduction_op("sum_of_magnitudes", _magnitude, _magnitude_gradient, np.abs)
sum_of_squares = _create_reduction_op("sum_of_squares", _square, _square_gradient, np.square)
