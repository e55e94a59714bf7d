"""Cases for Split, Slice, Concat and Eltwise."""

import numpy as np

from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase

MAP_SHAPE = (2, 6, 3, 5)

CASES = [
    Case("Split", "", [MAP_SHAPE], expected=lambda x: [x]),
    Case("Split", "", [MAP_SHAPE], tops=3, expected=lambda x: [x, x, x]),
    Case("Slice", "", [MAP_SHAPE], tops=3, top_shapes=[(2, 2, 3, 5)] * 3),
    Case("Slice", "", [MAP_SHAPE], expected=lambda x: [x]),
    Case(
        "Slice", "slice_param { slice_point: [1, 4] }", [MAP_SHAPE], tops=3, expected=lambda x: np.split(x, [1, 4], 1)
    ),
    Case("Slice", "slice_param { slice_dim: 0 }", [MAP_SHAPE], tops=2),
    Case("Slice", "slice_param { axis: -1 slice_point: 2 }", [MAP_SHAPE], tops=2),
    Case("Concat", "", [MAP_SHAPE, (2, 1, 3, 5), (2, 19, 3, 5)], top_shapes=[(2, 26, 3, 5)]),
    Case("Concat", "", [MAP_SHAPE], expected=lambda x: [x]),
    Case("Concat", "", [(3, 4), (3, 0), (3, 2)]),
    Case("Concat", "concat_param { concat_dim: 0 }", [MAP_SHAPE, (1, 6, 3, 5)]),
    Case("Concat", "concat_param { axis: -2 }", [MAP_SHAPE, (2, 6, 4, 5)]),
    Case("Eltwise", "", [MAP_SHAPE] * 2, in_place=True),
    Case("Eltwise", "", [MAP_SHAPE] * 3, expected=lambda a, b, c: [a + b + c]),
    Case("Eltwise", "eltwise_param { coeff: [2, -1, 1] }", [MAP_SHAPE] * 3, expected=lambda a, b, c: [2 * a - b + c]),
    Case(
        "Eltwise",
        "eltwise_param { operation: PROD }",
        [MAP_SHAPE] * 3,
        expected=lambda *x: [np.prod(x, 0)],
        in_place=True,
    ),
    Case(
        "Eltwise",
        "eltwise_param { operation: MAX }",
        [MAP_SHAPE] * 3,
        expected=lambda *x: [np.max(x, 0)],
        in_place=True,
    ),
]

ERROR_CASES = [
    ErrorCase("Slice", "", [MAP_SHAPE], ShapeError, "cannot evenly share", tops=4),
    ErrorCase("Slice", "slice_param { slice_point: [4, 2] }", [MAP_SHAPE], ShapeError, "rising slice points", tops=3),
    ErrorCase("Slice", "slice_param { slice_point: 7 }", [MAP_SHAPE], ShapeError, "within 6", tops=2),
    ErrorCase("Slice", "slice_param { axis: 1 slice_dim: 1 }", [MAP_SHAPE], DefinitionError, "not both", tops=2),
    ErrorCase("Concat", "", [MAP_SHAPE, (2, 6, 3, 4)], ShapeError, "only on axis 1"),
    ErrorCase("Concat", "concat_param { axis: 1 concat_dim: 1 }", [MAP_SHAPE] * 2, DefinitionError, "not both"),
    ErrorCase("Eltwise", "", [MAP_SHAPE], DefinitionError, "at least 2"),
    ErrorCase("Eltwise", "", [MAP_SHAPE, (2, 90)], ShapeError, "one shape"),
    ErrorCase("Eltwise", "eltwise_param { coeff: 1 }", [MAP_SHAPE] * 2, DefinitionError, "once for each"),
]
