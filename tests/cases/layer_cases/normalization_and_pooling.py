"""MVN, SPP, stochastic pooling, and LRN."""

from jitcaffe import TEST
from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, create_constant, create_uniform

STOCHASTIC = "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }"
POSITIVE = create_uniform((2, 19, 8, 7), 0.1, 2)
WITHIN_CHANNEL = "lrn_param { norm_region: WITHIN_CHANNEL %s }"

CASES = [
    Case("MVN", "", [(2, 3, 5, 7)], in_place=True),
    Case("MVN", "mvn_param { across_channels: true }", [(3, 37)], top_shapes=[(3, 37, 1, 1)]),
    Case("MVN", "mvn_param { normalize_variance: false }", [(2, 3, 41)], top_shapes=[(2, 3, 41, 1)]),
    Case(
        "MVN",
        "mvn_param { eps: 1 }",
        [create_constant([[[1, 7], [4, 4]]])],
        expected=[[-0.75, 0.75, 0, 0]],
        has_gradient=False,
    ),
    Case("SPP", "spp_param { pyramid_height: 3 }", [(2, 5, 13, 8)], top_shapes=[(2, 105)]),
    Case("SPP", "spp_param { pyramid_height: 2 pool: AVE }", [(2, 19, 5, 6)], top_shapes=[(2, 95)]),
    Case("SPP", "spp_param { pyramid_height: 1 }", [(2, 3, 4, 5)], top_shapes=[(2, 3, 1, 1)]),
    Case("SPP", "spp_param { pyramid_height: 2 }", [create_constant([[[[1, 4], [2, 3]]]])], expected=[[4, 1, 4, 2, 3]]),
    Case("SPP", "spp_param { pyramid_height: 2 pool: STOCHASTIC }", [create_uniform((2, 3, 4, 6), 0.1, 2)], phase=TEST),
    Case("Pooling", STOCHASTIC, [POSITIVE], top_shapes=[(2, 19, 4, 3)], phase=TEST),
    Case("Pooling", STOCHASTIC, [POSITIVE], top_shapes=[(2, 19, 4, 3)]),
    Case(
        "Pooling",
        "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }",
        [create_constant([[[[1, 3, 0, 0], [0, 0, 0, 0]]]])],
        phase=TEST,
        expected=[[2.5, 0]],
        has_gradient=False,
    ),
    Case("LRN", "lrn_param { local_size: 5 alpha: 2 }", [(2, 19, 3, 2)]),
    Case("LRN", "lrn_param { local_size: 7 alpha: 3 beta: 0.4 k: 2 }", [(2, 3, 4, 3)]),
    Case("LRN", WITHIN_CHANNEL % "local_size: 3", [(2, 19, 5, 6)], in_place=True),
    Case("LRN", WITHIN_CHANNEL % "local_size: 5 alpha: 3 beta: 0.4", [(2, 3, 4, 9)]),
    Case("LRN", WITHIN_CHANNEL % "local_size: 3 alpha: 2 beta: 1 k: 9", [create_constant([[[[3]]]])], expected=[1]),
]

ERROR_CASES = [
    ErrorCase("MVN", "", [(1, 2, 3, 4, 5)], ShapeError, "at most 4 axes"),
    ErrorCase("SPP", "", [(2, 3, 8, 8)], DefinitionError, "pyramid_height must be specified"),
    ErrorCase("SPP", "spp_param { pyramid_height: 3 }", [(2, 3, 5, 8)], ShapeError, "5 cannot be divided into 4 bins"),
    ErrorCase("SPP", "spp_param { pyramid_height: 2 }", [(2, 3, 8)], ShapeError, "must have 4 axes"),
    ErrorCase(
        "Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 3 pad: 1 }", [POSITIVE], DefinitionError, "padding"
    ),
]
