"""RNN, LSTM and LSTMUnit."""

import math

import numpy as np

from jitcaffe import TEST
from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, Values, create_constant, create_labels

DEFAULT_PARAMS = "recurrent_param { num_output: 5 }"
EXPOSED_STATE_PARAMS = "recurrent_param { num_output: 5 expose_hidden: true }"


def create_reset_flags(steps, streams):
    """Continuation flags that reset every stream at step 0, so that passes are independent."""
    shape = steps, streams
    return Values(shape, lambda random: (random.random(shape) < 0.8) * (np.arange(steps) > 0)[:, None])


def create_sequence_cases(type_name, states):
    wide_params = "recurrent_param { num_output: 37 }"
    exposed_options = {"tops": 1 + states, "top_shapes": [(4, 3, 5), *[(1, 3, 5)] * states]}
    return [
        Case(
            type_name,
            wide_params,
            [(5, 9, 2, 3), create_reset_flags(5, 9)],
            top_shapes=[(5, 9, 37)],
            parameter_range=(-0.3, 0.3),
        ),
        Case(type_name, DEFAULT_PARAMS, [(6, 1, 4), create_reset_flags(6, 1), (1, 3)]),
        Case(type_name, DEFAULT_PARAMS, [(4, 3), create_reset_flags(4, 3), (3, 2, 2)], phase=TEST),
        Case(
            type_name,
            EXPOSED_STATE_PARAMS,
            [(4, 3, 2), create_constant(np.ones((4, 3))), *[(1, 3, 5)] * states],
            **exposed_options,
        ),
        Case(
            type_name,
            EXPOSED_STATE_PARAMS,
            [(4, 3, 2), create_labels((4, 3), 2), (3, 7), *[(1, 3, 5)] * states],
            **exposed_options,
        ),
        Case(
            type_name,
            EXPOSED_STATE_PARAMS,
            [(1, 2, 2), create_constant([[1, 0]]), *[(1, 2, 5)] * states],
            tops=1 + states,
        ),
    ]


CASES = [
    *create_sequence_cases("RNN", 1),
    *create_sequence_cases("LSTM", 2),
    Case("LSTMUnit", "", [(1, 3, 19), (1, 3, 76), create_constant([[1, 0, 1]])], tops=2, top_shapes=[(1, 3, 19)] * 2),
    Case(
        "LSTMUnit",
        "",
        [create_constant([[[4], [4]]]), create_constant([[[1000, 0, 0, -1000]] * 2]), create_constant([[1, 0]])],
        tops=2,
        expected=[[1, -1], [math.tanh(1) / 2, -math.tanh(1) / 2]],
    ),
]

ERROR_CASES = [
    ErrorCase("LSTM", "", [(4, 3, 2), (4, 3)], DefinitionError, "num_output must be above 0"),
    ErrorCase("LSTM", DEFAULT_PARAMS, [(4, 3, 2), (3, 4)], ShapeError, "flags' shape"),
    ErrorCase("LSTM", DEFAULT_PARAMS, [(4,), (4,)], ShapeError, "flags' shape"),
    ErrorCase("LSTM", DEFAULT_PARAMS, [(4, 3, 0), (4, 3)], ShapeError, "at least one value"),
    ErrorCase("LSTM", DEFAULT_PARAMS, [(4, 3, 2), (4, 3), (4, 2)], ShapeError, "needs 3 streams"),
    ErrorCase("LSTM", EXPOSED_STATE_PARAMS, [(4, 3, 2), (4, 3)], DefinitionError, "4 or 5 bottoms and 3 tops"),
    ErrorCase(
        "RNN", EXPOSED_STATE_PARAMS, [(4, 3, 2), (4, 3), (3, 5)], ShapeError, r"must have shape \(1, 3, 5\)", tops=2
    ),
    ErrorCase("LSTMUnit", "", [(1, 3, 5), (1, 3, 15), (1, 3)], ShapeError, "must have shapes", tops=2),
]
