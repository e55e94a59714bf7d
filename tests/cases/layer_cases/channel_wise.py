"""BatchNorm, Scale, Bias and PReLU."""

import numpy as np

from jitcaffe import TEST
from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, create_uniform

MAP_SHAPE = (3, 19, 4, 5)


def create_batch_norm_case(params, bottom, **options):
    return Case("BatchNorm", f"batch_norm_param {{ {params} }}", [bottom], parameter_range=(0.5, 2), **options)


CASES = [
    create_batch_norm_case("", MAP_SHAPE, in_place=True),
    create_batch_norm_case("", MAP_SHAPE, phase=TEST, in_place=True),
    create_batch_norm_case("moving_average_fraction: 0.5", (7, 5)),
    create_batch_norm_case("", (9,)),
    # A large mean exposes cancellation in the variance.
    create_batch_norm_case("", create_uniform((8, 3, 20, 20), 99, 101), slack=10),
    create_batch_norm_case(
        "use_global_stats: false eps: 0.5",
        (7, 5),
        phase=TEST,
        expected=lambda x, *_: [(x - x.mean(0)) / np.sqrt(x.var(0) + 0.5)],
    ),
    create_batch_norm_case(
        "use_global_stats: true eps: 0.5",
        (7, 5),
        expected=lambda x, mean, variance, weight: [(x - mean / weight) / np.sqrt(variance / weight + 0.5)],
    ),
    Case("Scale", "", [MAP_SHAPE], in_place=True),
    Case("Scale", "scale_param { bias_term: true }", [MAP_SHAPE], in_place=True),
    Case("Scale", "scale_param { bias_term: true }", [(1, 5)], expected=lambda x, gain, bias: [x * gain + bias]),
    Case("Scale", "scale_param { axis: 2 num_axes: -1 }", [MAP_SHAPE], expected=lambda x, gain: [x * gain]),
    Case("Scale", "scale_param { num_axes: 0 }", [MAP_SHAPE]),
    Case("Scale", "scale_param { axis: 0 }", [MAP_SHAPE, (3, 19)], in_place=True),
    Case("Scale", "scale_param { bias_term: true }", [MAP_SHAPE, (19, 4)]),
    Case("Scale", "", [MAP_SHAPE, ()]),
    Case("Bias", "", [MAP_SHAPE], in_place=True),
    Case("Bias", "bias_param { axis: -1 }", [MAP_SHAPE], expected=lambda x, bias: [x + bias]),
    Case("Bias", "bias_param { axis: 0 }", [MAP_SHAPE, MAP_SHAPE]),
    Case("Bias", "", [MAP_SHAPE, ()]),
    Case("PReLU", "", [MAP_SHAPE], in_place=True),
    Case("PReLU", "", [(4, 7)]),
    Case("PReLU", "prelu_param { channel_shared: true }", [MAP_SHAPE], in_place=True),
]

ERROR_CASES = [
    ErrorCase("BatchNorm", "param { lr_mult: 1 }", [MAP_SHAPE], DefinitionError, "lr_mult: 0"),
    ErrorCase("Scale", "", [MAP_SHAPE, (4,)], ShapeError, "does not match"),
    ErrorCase("Scale", "scale_param { num_axes: 4 }", [MAP_SHAPE], ShapeError, "num_axes"),
    ErrorCase("Bias", "bias_param { num_axes: -2 }", [MAP_SHAPE], ShapeError, "num_axes"),
    ErrorCase("Bias", "bias_param { axis: 3 }", [MAP_SHAPE, (5, 2)], ShapeError, "does not match"),
    ErrorCase("PReLU", "", [(4,)], ShapeError, "axis 1"),
]
