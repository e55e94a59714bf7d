"""Rules for the recurrent layers. ONNX's own LSTM has no continuation flags, so the steps are a Scan."""

import numpy as np

from jitcaffe import ops
from jitcaffe.export.dynamic_sizes import require_static
from jitcaffe.export.graph import Tensor
from jitcaffe.export.rules import register_rule
from jitcaffe.ops.recurrent_cells import Cell


def _lstm_step(gates: Tensor, c: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
    *sigmoid_gates, candidate = gates.graph.add_multi_output("Split", 4, gates, axis=-1)
    i, f, o = (gate.apply("Sigmoid") for gate in sigmoid_gates)
    c = cont * f * c + i * candidate.apply("Tanh")
    return o * c.apply("Tanh"), c


@register_rule(ops.lstm_unit)
def _lstm_unit(c0: Tensor, gates: Tensor, cont: Tensor) -> dict[str, Tensor]:
    return dict(zip("hc", _lstm_step(gates, c0, cont.unsqueeze(2)), strict=True))


@register_rule(ops.recurrence)
def _recurrence(
    x: Tensor, cont: Tensor, w: Tensor, h0: Tensor, cell: Cell, c0: Tensor | None = None
) -> dict[str, Tensor]:
    graph, flags = x.graph, cont.unsqueeze(2)
    initial_states = [state.reshape(*require_static(*state.sizes[1:])) for state in (h0, c0) if state]
    start = len(graph.nodes)
    *states, inputs, flag = body_inputs = [
        Tensor(graph, graph.new_name("step")) for _ in range(len(initial_states) + 2)
    ]
    gates = inputs + (flag * states[0]) @ np.asarray(w.value).T
    next_states = _lstm_step(gates, states[1], flag) if cell.has_memory else (gates.apply("Tanh"),)
    body = graph.extract_subgraph(start, body_inputs, [*next_states, next_states[0]])
    *final_states, y = graph.add_multi_output(
        "Scan", len(initial_states) + 1, *initial_states, x, flags, body=body, num_scan_inputs=2
    )
    return {"y": y.as_declared(), **dict(zip(("h_last", "c_last"), final_states, strict=False))}
