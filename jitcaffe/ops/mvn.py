"""Mean-variance normalisation of each of the `rows` equal parts of an array."""

from collections.abc import Sequence

import numpy as np

from jitcaffe.kernels.descriptors.operands import Input, MatrixView, PerRow, broadcast_row
from jitcaffe.kernels.formula.inline import Formula, inline
from jitcaffe.kernels.formula.primitives import Vector, sqrt
from jitcaffe.kernels.runtime.memory import allocate_scratch
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op


class _RowLowering:
    """Collects the steps of row-wise reductions and maps over operands in the plain layout."""

    def __init__(self, context: LoweringContext) -> None:
        self._context = context
        self.steps: list[Step] = []
        self.count = context.attributes["rows"]
        self._column_count = context.count("x") // max(self.count, 1)

    def input(self, name: str) -> MatrixView:
        return MatrixView(self._context.input(name), self._column_count)

    def compute_mean(self, term: Formula, *inputs: Input) -> PerRow:
        """Add the steps that average `term` over each row. Its last argument is the weight, 1 / row length."""
        means = allocate_scratch(self.count, self._context.dtype)
        self.steps += self._context.backend.sum_rows(
            term, self.count, self._column_count, [*inputs, 1 / max(self._column_count, 1)], means
        )
        return PerRow(means)

    def write_output(self, formula: Formula, inputs: Sequence[Input], name: str) -> list[Step]:
        output = MatrixView(self._context.output(name), self._column_count)
        return [
            *self.steps,
            *self._context.backend.map_elementwise(formula, self.count, self._column_count, inputs, [output]),
        ]


def _reshape_to_rows(x: np.ndarray, rows: int) -> np.ndarray:
    return x.reshape(rows, x.size // max(rows, 1))


@inline
def _value_term(x: Vector, weight: Vector) -> Vector:
    return x * weight


@inline
def _normalize(x: Vector, mean: Vector, gain: Vector) -> Vector:
    return (x - mean) * gain


def _lower_centering(context: LoweringContext, src_name: str, dst_name: str) -> list[Step]:
    rows = _RowLowering(context)
    mean = rows.compute_mean(_value_term, rows.input(src_name))
    return rows.write_output(_normalize, [rows.input(src_name), mean, 1], dst_name)


center_rows = Op("center_rows", "x")
center_rows.reference = lambda x, rows: _reshape_to_rows(x, rows) - _reshape_to_rows(x, rows).mean(1, keepdims=True)
center_rows.register_forward()(lambda context: _lower_centering(context, "x", "y"))
center_rows.register_backward("dy", "dx")(lambda context: _lower_centering(context, "dy", "dx"))

# As in Caffe, `eps` is added to the standard deviation, not the variance, and the gradient neglects it.
standardize_rows = Op("standardize_rows", "x", "y gain")


@standardize_rows.register_reference
def _standardize_reference(x: np.ndarray, rows: int, eps: float) -> dict[str, np.ndarray]:
    gain = 1 / (_reshape_to_rows(x, rows).std(1) + eps)
    return {"y": center_rows.reference(x, rows) * gain[:, None], "gain": gain}


@inline
def _variance_term(x: Vector, mean: Vector, weight: Vector) -> Vector:
    return (x - mean) * (x - mean) * weight


@inline
def _inverse_std(variance: Vector, eps: Vector) -> Vector:
    return 1 / (sqrt(variance) + eps)


@standardize_rows.register_forward()
def _standardize_forward(context: LoweringContext) -> list[Step]:
    rows = _RowLowering(context)
    x = rows.input("x")
    gain = context.output("gain")
    mean = rows.compute_mean(_value_term, x)
    variance = broadcast_row(rows.compute_mean(_variance_term, x, mean).start)
    rows.steps += context.backend.map_elementwise(
        _inverse_std, 1, rows.count, [variance, context.attributes["eps"]], [broadcast_row(gain)]
    )
    return rows.write_output(_normalize, [x, mean, PerRow(gain)], "y")


@inline
def _product_term(dy: Vector, y: Vector, weight: Vector) -> Vector:
    return dy * y * weight


@inline
def _gradient(dy: Vector, y: Vector, mean_dy: Vector, mean_dy_y: Vector, gain: Vector) -> Vector:
    return (dy - mean_dy - y * mean_dy_y) * gain


@standardize_rows.register_backward("dy y gain", "dx")
def _standardize_backward(context: LoweringContext) -> list[Step]:
    rows = _RowLowering(context)
    dy, y = rows.input("dy"), rows.input("y")
    means = rows.compute_mean(_value_term, dy), rows.compute_mean(_product_term, dy, y)
    return rows.write_output(_gradient, [dy, y, *means, PerRow(context.input("gain"))], "dx")
