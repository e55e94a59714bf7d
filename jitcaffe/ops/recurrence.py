"""A cell applied over time: `gates[t] = x[t] + (cont[t] * y[t - 1]) @ w.T`, from which the cell computes `y[t]`.

`h0` and `c0` are the hidden and cell states before the first step, and `h_last` and `c_last` those after the last.
`gates`, `carried` (each GEMM's input) and `memories` (the cell state before each step) are saved for the backward pass.
"""

from collections.abc import Hashable, Iterator

import numpy as np

from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.descriptors.operands import Input, MatrixView, PerRow, broadcast_scalar
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, wrap_array
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op, PackFunction
from jitcaffe.ops.recurrent_cells import Cell

recurrence = Op("recurrence", "x cont w h0 c0", "y h_last c_last gates carried memories")


@recurrence.register_reference
def _reference(
    x: np.ndarray, cont: np.ndarray, w: np.ndarray, h0: np.ndarray, cell: Cell, c0: np.ndarray | None = None
) -> dict[str, np.ndarray | None]:
    y = np.zeros((*x.shape[:2], w.shape[1]))
    h = h0
    c = c0
    for t in range(len(x)):
        h, c = cell.reference(x[t] + (cont[t, :, None] * h) @ w.T, c, cont[t])
        y[t] = h
    return {"y": y, "h_last": h} | ({"c_last": c} if cell.has_memory else {})


class _SharedWeights:
    """Weights that are packed once for all time steps, even while they are being trained."""

    def __init__(self, context: LoweringContext) -> None:
        self._context = context
        self._packed_weights: dict[Hashable, Pointer] = {}
        self.is_constant = context.is_constant("w") or context.shapes["x"][0] > 1

    def plain(self) -> Pointer:
        return self._context.input("w")

    def get_packed_weights(self, key: Hashable, count: int, build: PackFunction) -> Pointer:
        if key not in self._packed_weights:
            self._packed_weights[key] = self._context.get_packed_weights("w", key, count, build)
        return self._packed_weights[key]


@inline
def _apply_continuation(h: Vector, cont: Vector) -> Vector:
    return h * cont


class _SequenceLowering:
    """The sizes of one recurrence, and the steps that its forward and backward passes share."""

    def __init__(self, context: LoweringContext) -> None:
        self._backend = context.backend
        self.cell: Cell = context.attributes["cell"]
        self.length, self.stream_count, self.width = context.shapes["y"]
        self.state_size = self.stream_count * self.width
        self.gates_size = self.cell.gates * self.state_size
        self._weights = _SharedWeights(context)
        self._cont = context.input("cont")
        self._one = wrap_array(np.ones(1, context.dtype))

    def cont(self, t: int) -> PerRow:
        """Return the continuation flags of step `t`, which are all 1 after the last step."""
        return PerRow(self._cont + t * self.stream_count) if t < self.length else broadcast_scalar(self._one)

    def state(self, start: Pointer, t: int = 0) -> MatrixView:
        return MatrixView(start + t * self.state_size, self.width)

    def gates(self, start: Pointer, t: int) -> list[MatrixView]:
        return self.cell.split_gates(start + t * self.gates_size, self.width)

    def copy(self, dst: Pointer, src: Pointer) -> list[Step]:
        """A null `src` counts as zeros, and a null `dst` is skipped."""
        size = self.state_size if dst else 0
        if not src:
            return self._backend.fill_strided(dst, [(size, 1)])
        return self._backend.copy_strided(dst, src, [(size, 1, 1)])

    def mask_initial_state(self, dst: Pointer, src: Pointer) -> list[Step]:
        inputs = self.state(src), self.cont(0)
        return self._backend.map_elementwise(
            _apply_continuation, self.stream_count, self.width, inputs, [self.state(dst)]
        )

    def project_to_gates(self, state: Pointer, gates: Pointer, input_gates: Pointer) -> list[Step]:
        """`gates = state @ w.T + input_gates`."""
        state_matrix, gates_matrix = self._get_matrices(state, gates)
        epilogue = Epilogue.none(state)._replace(residual=input_gates)
        return self._backend.multiply_by_weights(gates_matrix, state_matrix, self._weights, False, epilogue)

    def project_to_state(self, state: Pointer, gates: Pointer) -> list[Step]:
        """`state = gates @ w`, which propagates the gates' gradient to the previous step."""
        state_matrix, gates_matrix = self._get_matrices(state, gates)
        return self._backend.multiply_by_weights(state_matrix, gates_matrix, self._weights, True, Epilogue.none(state))

    def _get_matrices(self, state: Pointer, gates: Pointer) -> tuple[StridedMatrix, StridedMatrix]:
        state_matrix = StridedMatrix.dense(state, self.stream_count, self.width)
        gates_matrix = StridedMatrix.dense(gates, self.stream_count, self.cell.gates * self.width)
        return state_matrix, gates_matrix


@recurrence.register_forward()
def _forward(context: LoweringContext) -> Iterator[Step]:
    sequence = _SequenceLowering(context)
    x = context.input("x")
    y = context.output("y")

    def allocate_history(name: str, size: int) -> list[Pointer]:
        """Return a pointer per step and one for the final state. Steps share scratch unless `name` is saved."""
        saved = context.get_optional_output(name)
        scratch = allocate_scratch(size, context.dtype)
        return [saved + t * size if saved else scratch for t in range(sequence.length)] + [scratch]

    gates = allocate_history("gates", sequence.gates_size)
    carried = allocate_history("carried", sequence.state_size)
    memories = allocate_history("memories", sequence.state_size)
    yield from sequence.mask_initial_state(carried[0], context.input("h0"))
    if sequence.cell.has_memory:
        yield from sequence.copy(memories[0], context.input("c0"))
    for t in range(sequence.length):
        yield from sequence.project_to_gates(carried[t], gates[t], x + t * sequence.gates_size)
        inputs: list[Input] = [sequence.cont(t + 1), *sequence.gates(gates[t], 0)]
        outputs = [sequence.state(y, t), sequence.state(carried[t + 1])]
        if sequence.cell.has_memory:
            inputs += sequence.state(memories[t]), sequence.cont(t)
            outputs.append(sequence.state(memories[t + 1]))
        yield from context.backend.map_elementwise(
            sequence.cell.step, sequence.stream_count, sequence.width, inputs, outputs
        )
    yield from sequence.copy(context.get_optional_output("h_last"), carried[-1])
    yield from sequence.copy(context.get_optional_output("c_last"), memories[-1])


@recurrence.register_backward("dy dh_last dc_last cont w gates carried memories", "dx dw dh0 dc0")
def _backward(context: LoweringContext) -> Iterator[Step]:
    sequence = _SequenceLowering(context)
    dy = context.input("dy")
    dx = context.output("dx")
    dh_recurrent = allocate_scratch(sequence.state_size, context.dtype)
    dc = allocate_scratch(sequence.state_size, context.dtype)
    yield from sequence.copy(dh_recurrent, context.input("dh_last"))
    if sequence.cell.has_memory:
        yield from sequence.copy(dc, context.input("dc_last"))
    for t in reversed(range(sequence.length)):
        inputs: list[Input] = [sequence.state(dy, t), sequence.state(dh_recurrent), sequence.cont(t + 1)]
        inputs += sequence.gates(context.input("gates"), t)
        outputs = sequence.gates(dx, t)
        if sequence.cell.has_memory:
            inputs += sequence.state(context.input("memories"), t), sequence.cont(t), sequence.state(dc)
            outputs.append(sequence.state(dc))
        yield from context.backend.map_elementwise(
            sequence.cell.gradient, sequence.stream_count, sequence.width, inputs, outputs
        )
        if t > 0 or context.has_operand("dh0"):
            yield from sequence.project_to_state(dh_recurrent, dx + t * sequence.gates_size)
    if context.has_operand("dh0"):
        yield from sequence.mask_initial_state(context.output("dh0"), dh_recurrent)
    yield from sequence.copy(context.get_optional_output("dc0"), dc)
    if context.has_operand("dw"):
        row_count = sequence.length * sequence.stream_count
        gates_width = sequence.cell.gates * sequence.width
        gate_gradients = StridedMatrix.dense(dx, row_count, gates_width).transposed()
        states = StridedMatrix.dense(context.input("carried"), row_count, sequence.width)
        dw = StridedMatrix.dense(context.output("dw"), gates_width, sequence.width)
        yield from context.backend.multiply_matrices(dw, gate_gradients, states)
