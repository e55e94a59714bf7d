"""Recurrent layers. Their inputs have time on the first axis, and independent streams on the second."""

import math
from typing import ClassVar

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.layer import Blobs, Layer, between, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.ops.recurrent_cells import LSTM_CELL, TANH_CELL, Cell


class Recurrent(Layer):
    """Base class of RNN and LSTM.

    Bottoms: the input, the continuation flags, an optional static input, and the initial state if `expose_hidden`.
    """

    cell: ClassVar[Cell]
    label_bottoms = (1,)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.recurrent_param
        if not param.num_output:
            raise DefinitionError("num_output must be above 0")
        self._state_names = ("h", "c") if self.cell.has_memory else ("h",)
        exposed_count = len(self._state_names) * param.expose_hidden
        if len(bottom) - exposed_count not in (2, 3) or len(top) != 1 + exposed_count:
            expected_counts = f"{2 + exposed_count} or {3 + exposed_count} bottoms and {1 + exposed_count} tops"
            raise DefinitionError(
                f"{'with' if exposed_count else 'without'} expose_hidden the layer needs {expected_counts}"
            )
        self.carried_states: dict[str, Blob] = {}  # the state between passes, unless it is exposed
        self._parameter_count = 0
        gates_size = self.cell.gates * param.num_output
        self._input_weights = self._create_weights(gates_size, math.prod(bottom[0].shape[2:]))
        self._bias = self._create_bias(gates_size)
        self._static_weights = None
        if len(bottom) - exposed_count == 3:
            self._static_weights = self._create_weights(gates_size, math.prod(bottom[2].shape[1:]))
        self._state_weights = self._create_weights(gates_size, param.num_output)

    def _create_weights(self, output_size: int, input_size: int) -> Blob:
        if not input_size:
            raise ShapeError("an input must have at least one value for each stream")
        self._parameter_count += 1
        return self.parameter(
            self._parameter_count - 1, (output_size, input_size), self.param.recurrent_param.weight_filler
        )

    def _create_bias(self, output_size: int) -> Blob:
        self._parameter_count += 1
        return self.parameter(self._parameter_count - 1, [output_size], self.param.recurrent_param.bias_filler)

    def _apply_projection(self, name: str, x: Blob, axis: int, weights: Blob, bias: Blob | None) -> Blob:
        output_size, input_size = weights.shape
        if math.prod(x.shape[axis:]) != input_size:
            raise ShapeError(f"the weights need {input_size} inputs from axis {axis} on, but the shape is {x.shape}")
        y = self.hidden(name, (*x.shape[:axis], output_size))
        self.apply(ops.inner_product, x=x, w=weights, bias=bias, y=y, axis=axis, transposed=False)
        return y

    def _apply_input_projections(self, bottom: Blobs) -> Blob:
        """Declare the inputs' contribution to the gate pre-activations, for all time steps at once."""
        x, cont = bottom[:2]
        if len(x.shape) < 2 or cont.shape != x.shape[:2]:
            raise ShapeError(f"the flags' shape {cont.shape} must be the (steps, streams) of the input's {x.shape}")
        input_gates = self._apply_projection("varying", x, 2, self._input_weights, self._bias)
        if not self._static_weights:
            return input_gates
        if bottom[2].shape[:1] != x.shape[1:2]:
            raise ShapeError(f"the static input needs {x.shape[1]} streams on axis 0, but has shape {bottom[2].shape}")
        static_gates = self._apply_projection("static", bottom[2], 1, self._static_weights, None)
        summed_gates = self.hidden("both", input_gates.shape)
        self.apply(
            ops.affine,
            x=input_gates,
            bias=static_gates,
            y=summed_gates,
            view=ChannelView.from_shape(summed_gates.shape, 1, 2),
        )
        return summed_gates

    def _apply_recurrence(self, bottom: Blobs, top: Blobs, y: Blob) -> None:
        param = self.param.recurrent_param
        x = self._apply_input_projections(bottom)
        y.reshape(*x.shape[:2], param.num_output)
        state_shape = (1, *y.shape[1:])
        operands: dict[str, Blob] = {}
        for index, name in enumerate(self._state_names, -len(self._state_names)):
            if param.expose_hidden:
                initial_state = bottom[index]
                final_state = top[index]
            else:  # each pass starts from the final state of the previous pass
                initial_state = final_state = self.hidden(name, state_shape)
            if initial_state.shape != state_shape:
                raise ShapeError(f"the initial state must have shape {state_shape}, not {initial_state.shape}")
            final_state.reshape(state_shape)
            if not param.expose_hidden:
                self.carried_states[name] = final_state
            operands |= {f"{name}0": initial_state, f"{name}_last": final_state}
        operands |= {"gates": self.hidden("gates", x.shape), "carried": self.hidden("carried", y.shape)}
        memories = self.hidden("memories", y.shape) if self.cell.has_memory else None
        self.apply(
            ops.recurrence,
            x=x,
            cont=bottom[1],
            w=self._state_weights,
            y=y,
            memories=memories,
            cell=self.cell,
            **operands,
        )


@register_layer("LSTM")
class LSTM(Recurrent):
    """Long short-term memory over a batch of sequences."""

    bottoms = between(2, 5)
    tops = between(1, 3)
    cell = LSTM_CELL

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._apply_recurrence(bottom, top, top[0])


@register_layer("RNN")
class RNN(Recurrent):
    """A tanh recurrence over a batch of sequences, followed by a tanh output layer."""

    bottoms = between(2, 4)
    tops = between(1, 2)
    cell = TANH_CELL

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        hidden_size = self.param.recurrent_param.num_output
        self._output_weights = self._create_weights(hidden_size, hidden_size)
        self._output_bias = self._create_bias(hidden_size)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        states = self.hidden("states", (*bottom[0].shape[:2], self.param.recurrent_param.num_output))
        self._apply_recurrence(bottom, top, states)
        top[0].reshape(states.shape)
        projection = self._apply_projection("output", states, 2, self._output_weights, self._output_bias)
        self.apply(ops.tanh, x=projection, y=top[0])


@register_layer("LSTMUnit")
class LSTMUnit(Layer):
    """One LSTM step: from the cell state, gate pre-activations and flags to the new cell state and the output."""

    bottoms = exactly(3)
    tops = exactly(2)
    label_bottoms = (2,)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = [blob.shape for blob in bottom]
        stream_count, hidden_size = (0, 0, *shapes[0])[-2:]
        if shapes != [(1, stream_count, hidden_size), (1, stream_count, 4 * hidden_size), (1, stream_count)]:
            raise ShapeError(f"the bottoms must have shapes (1, N, D), (1, N, 4 D) and (1, N), not {shapes}")
        for y in top:
            y.reshape(shapes[0])
        self.apply(ops.lstm_unit, c0=bottom[0], gates=bottom[1], cont=bottom[2], c=top[0], h=top[1])
