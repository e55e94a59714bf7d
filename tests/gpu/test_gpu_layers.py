"""The layer cases on the GPU: forward against the references, and backward against the CPU in float64."""

import math

import numpy as np
import pytest
from layer_cases import collect_cases
from layer_harness import CaseHarness
from layer_types.test_layers import assert_all_close, check_forward

from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.runtime.device_context import use_device

_MAX_SIMULATED_ELEMENTS = 1500  # elements in a case's bottoms


def _count_elements(case):
    if case.type == "PriorBox":  # it reads only its bottoms' shapes
        return 0
    return sum(math.prod(values.shape) for values in case.bottoms)


CASES = [
    case for case in collect_cases("CASES") if not IS_SIMULATED or _count_elements(case) <= _MAX_SIMULATED_ELEMENTS
]


def test_cases_cover_every_layer_type():
    assert {case.type for case in CASES} == {case.type for case in collect_cases("CASES")}


@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES)), ids=list(map(str, CASES)))
def test_layer_matches_reference_and_cpu_gradient(index, case):
    """Each case gets one dtype and layout, since each variant of a kernel takes a second to compile."""
    dtype, is_channels_last = np.float64 if index % 4 == 3 else np.float32, index % 3 == 1
    harness = check_forward(case, dtype, is_channels_last)
    if case.has_gradient:
        with use_device(None):
            reference = CaseHarness(case, np.float64, is_channels_last)
            reference.forward()
            expected = reference.backward()
        assert_all_close(harness.backward(), expected, case, dtype, "gradient")
