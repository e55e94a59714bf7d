"""Recurrent cells: the element-wise part of one time step, applied to the gate pre-activations.

A cell's `step` returns its output `h`, and `h` times the next step's continuation flag, which is the input of that
step's GEMM. In `gradient`, `dh_recurrent` is the gradient with respect to that GEMM input.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.descriptors.operands import MatrixView, PerRow
from jitcaffe.kernels.formula.inline import Formula, inline
from jitcaffe.kernels.formula.logistic import hyperbolic_tangent, logistic
from jitcaffe.kernels.formula.primitives import Vector
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op


class Cell(NamedTuple):
    gates: int
    has_memory: bool  # if so, the formulas also take the cell state and this step's flag, and return the new state
    step: Formula
    gradient: Formula
    reference: Callable[..., tuple[np.ndarray, np.ndarray]]  # (gates, cell state, flag) -> (h, cell state)

    def split_gates(self, start: Pointer, width: int) -> list[MatrixView]:
        return [MatrixView(start + gate * width, self.gates * width) for gate in range(self.gates)]


@inline
def _tanh_step(next_cont: Vector, gate: Vector) -> tuple[Vector, Vector]:
    h = hyperbolic_tangent(gate)
    return h, h * next_cont


@inline
def _tanh_gradient(dh: Vector, dh_recurrent: Vector, next_cont: Vector, gate: Vector) -> Vector:
    h = hyperbolic_tangent(gate)
    return (dh + dh_recurrent * next_cont) * (1 - h * h)


TANH_CELL = Cell(1, False, _tanh_step, _tanh_gradient, lambda gates, c, cont: (np.tanh(gates), c))


@inline
def _activate_gates(i: Vector, f: Vector, o: Vector, g: Vector, cont: Vector) -> tuple[Vector, ...]:
    return logistic(i), cont * logistic(f), logistic(o), hyperbolic_tangent(g)


@inline
def _lstm_step(
    next_cont: Vector, i: Vector, f: Vector, o: Vector, g: Vector, c: Vector, cont: Vector
) -> tuple[Vector, ...]:
    i, f, o, g = _activate_gates(i, f, o, g, cont)
    c = f * c + i * g
    h = o * hyperbolic_tangent(c)
    return h, h * next_cont, c


@inline
def _lstm_gradient(
    dh: Vector,
    dh_recurrent: Vector,
    next_cont: Vector,
    i: Vector,
    f: Vector,
    o: Vector,
    g: Vector,
    c: Vector,
    cont: Vector,
    dc: Vector,
) -> tuple[Vector, ...]:
    """As in Caffe, the forget gate's gradient is exact only for flags of 0 and 1."""
    i, f, o, g = _activate_gates(i, f, o, g, cont)
    tanh_c = hyperbolic_tangent(f * c + i * g)
    dh = dh + dh_recurrent * next_cont
    dc = dc + dh * o * (1 - tanh_c * tanh_c)
    di = dc * g * i * (1 - i)
    df = dc * c * f * (1 - f)
    do = dh * tanh_c * o * (1 - o)
    dg = dc * i * (1 - g * g)
    return di, df, do, dg, dc * f


def _lstm_reference(gates: np.ndarray, c: np.ndarray, cont: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    *sigmoid_gates, candidate = np.split(gates, 4, -1)
    i, f, o = (0.5 + 0.5 * np.tanh(gate / 2) for gate in sigmoid_gates)
    c = cont[..., None] * f * c + i * np.tanh(candidate)
    return o * np.tanh(c), c


LSTM_CELL = Cell(4, True, _lstm_step, _lstm_gradient, _lstm_reference)

lstm_unit = Op("lstm_unit", "c0 gates cont", "c h")
lstm_unit.reference = lambda c0, gates, cont: dict(zip("hc", _lstm_reference(gates, c0, cont), strict=True))


def _get_unit_inputs(context: LoweringContext) -> list[MatrixView | PerRow]:
    width = context.shapes["c0"][-1]
    return [
        *LSTM_CELL.split_gates(context.input("gates"), width),
        MatrixView(context.input("c0"), width),
        PerRow(context.input("cont")),
    ]


@lstm_unit.register_forward()
def _lower_unit_forward(context: LoweringContext) -> Iterator[Step]:
    width = context.shapes["c0"][-1]
    outputs = [
        MatrixView(start, width)
        for start in (
            context.get_optional_output("h"),
            get_null_pointer(context.dtype),
            context.get_optional_output("c"),
        )
    ]
    yield from context.backend.map_elementwise(
        _lstm_step, context.count("cont"), width, [0, *_get_unit_inputs(context)], outputs
    )


@lstm_unit.register_backward("dh dc c0 gates cont", "dc0 dgates")
def _lower_unit_backward(context: LoweringContext) -> Iterator[Step]:
    width = context.shapes["c0"][-1]
    inputs = (
        MatrixView(context.input("dh"), width),
        0,
        0,
        *_get_unit_inputs(context),
        MatrixView(context.input("dc"), width),
    )
    outputs = [
        *LSTM_CELL.split_gates(context.get_optional_output("dgates"), width),
        MatrixView(context.get_optional_output("dc0"), width),
    ]
    yield from context.backend.map_elementwise(_lstm_gradient, context.count("cont"), width, inputs, outputs)
