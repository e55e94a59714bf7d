"""One pass of each layer type except the data layers, in a single-layer net."""

import pytest
from workloads.layer_cases import LAYER_CASES, run_pass

import jitcaffe


@pytest.mark.parametrize(
    ("case", "direction"),
    [
        pytest.param(case, direction, id=f"{case.name}-{direction}")
        for case in LAYER_CASES
        for direction in case.directions
    ],
)
def test_layer(benchmark, case, direction):
    benchmark.group = direction
    benchmark(run_pass, case.create_net(jitcaffe, direction), direction)
