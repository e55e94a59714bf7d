"""Cases for the element-wise activations, Dropout and Softmax."""

import math

import numpy as np

from jitcaffe import TEST
from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, create_constant, create_uniform

MAP_SHAPE = (2, 5, 3, 7)
POSITIVE = create_uniform(MAP_SHAPE, 0.5, 3)
EXTREMES = create_constant([-math.inf, -1e30, -800, -20, -1e-20, 0, 1e-20, 20, 800, math.nan])
SIGNS = create_constant([-2, -1, 0, 1, 2])

CASES = [
    Case("ReLU", "", [MAP_SHAPE], in_place=True),
    Case("ReLU", "relu_param { negative_slope: 0.25 }", [SIGNS], expected=[[-0.5, -0.25, 0, 1, 2]], in_place=True),
    Case("Sigmoid", "", [MAP_SHAPE], in_place=True),
    Case("Sigmoid", "", [()]),
    Case("TanH", "", [MAP_SHAPE], in_place=True),
    Case("TanH", "", [create_uniform((9,), -1e-6, 1e-6)]),
    Case("ELU", "elu_param { alpha: 0.5 }", [MAP_SHAPE], in_place=True),
    Case("AbsVal", "", [MAP_SHAPE], in_place=True),
    Case("BNLL", "", [MAP_SHAPE], in_place=True),
    Case("Exp", "", [MAP_SHAPE], in_place=True),
    Case("Exp", "exp_param { base: 2 scale: 3 shift: 1 }", [SIGNS], expected=lambda x: [2 ** (3 * x + 1)]),
    Case("Log", "", [POSITIVE], in_place=True),
    Case("Log", "log_param { base: 10 scale: 2 shift: 5 }", [SIGNS], expected=lambda x: [np.log10(2 * x + 5)]),
    Case("Log", "", [SIGNS], has_gradient=False),
    *(Case(name, "", [EXTREMES], has_gradient=False) for name in ("Sigmoid", "TanH", "ELU", "BNLL", "Exp")),
    Case("Power", "power_param { scale: -2 shift: 1 }", [MAP_SHAPE]),
    Case("Power", "power_param { power: 2 scale: 0.5 shift: 1 }", [MAP_SHAPE], in_place=True),
    Case("Power", "power_param { power: 3 }", [SIGNS], expected=[[-8, -1, 0, 1, 8]], in_place=True),
    Case("Power", "power_param { power: -2 scale: -1 }", [POSITIVE]),
    Case("Power", "power_param { power: -1 shift: 1 }", [POSITIVE]),
    Case("Power", "power_param { power: 0.5 }", [POSITIVE]),
    Case("Power", "power_param { power: 1.75 scale: 2 }", [POSITIVE]),
    Case("Power", "power_param { power: 1.75 }", [SIGNS], has_gradient=False),
    Case("Power", "power_param { power: 0 }", [SIGNS], expected=[[1] * 5]),
    Case("Power", "power_param { power: 3 scale: 0 shift: 2 }", [SIGNS], expected=[[8] * 5]),
    Case("Threshold", "threshold_param { threshold: 0.5 }", [MAP_SHAPE], in_place=True),
    Case("Threshold", "", [SIGNS], expected=[[0, 0, 0, 1, 1]], has_gradient=False),
    Case("Clip", "clip_param { min: -1 max: 0.5 }", [MAP_SHAPE], in_place=True),
    Case("Clip", "clip_param { min: -1.5 max: 1 }", [SIGNS], expected=[[-1.5, -1, 0, 1, 1]]),
    Case("Swish", "", [MAP_SHAPE], in_place=True),
    Case("Swish", "swish_param { beta: 1.5 }", [SIGNS], expected=lambda x: [x / (1 + np.exp(-1.5 * x))]),
    Case("Dropout", "dropout_param { dropout_ratio: 0.3 }", [MAP_SHAPE], in_place=True),
    Case("Dropout", "dropout_param { dropout_ratio: 0 }", [SIGNS], expected=lambda x: [x]),
    Case("Dropout", "", [MAP_SHAPE], phase=TEST, expected=lambda x: [x], in_place=True),
    Case("Softmax", "", [MAP_SHAPE], in_place=True),
    Case("Softmax", "", [(2, 37, 2, 3)], in_place=True),
    Case("Softmax", "", [(300, 70)]),
    Case("Softmax", "", [(2, 3, 60, 70)]),
    Case("Softmax", "softmax_param { axis: -1 }", [(3, 5, 7)]),
    Case("Softmax", "softmax_param { axis: 0 }", [(3, 5, 7)]),
    Case("Softmax", "", [create_constant([[1000, 1000, -1000]])], expected=[[0.5, 0.5, 0]]),
]

ERROR_CASES = [
    ErrorCase("ReLU", "", [MAP_SHAPE, MAP_SHAPE], DefinitionError, "number of bottoms must be 1"),
    ErrorCase("Exp", "exp_param { base: 0 }", [MAP_SHAPE], DefinitionError, "base must be positive"),
    ErrorCase("Log", "log_param { base: -2 }", [MAP_SHAPE], DefinitionError, "base must be positive"),
    ErrorCase("Log", "log_param { base: 1 }", [MAP_SHAPE], DefinitionError, "base 1"),
    ErrorCase("Clip", "", [MAP_SHAPE], DefinitionError, "both min and max"),
    ErrorCase("Dropout", "dropout_param { dropout_ratio: 1 }", [MAP_SHAPE], DefinitionError, "below 1, but is 1"),
    ErrorCase("Softmax", "", [(4,)], ShapeError, "axis 1 is out of range"),
]
