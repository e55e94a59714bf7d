"""Every layer type that computes its tops, from the cases in layer_cases."""

import numpy as np
import pytest
from layer_cases import collect_cases
from layer_harness import CaseHarness, assert_close

import jitcaffe
from jitcaffe.lab.checking import TOLERANCES
from jitcaffe.lab.gradients import check_harness_gradients
from jitcaffe.layer_types.registry import get_factory, layer_type_list

CASES, ERROR_CASES = collect_cases("CASES"), collect_cases("ERROR_CASES")
TESTED_ELSEWHERE = {"Input", "Python", "HDF5Output"} | {name for name in jitcaffe.layer_type_list() if "Data" in name}

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["float32", "float64"])
each_layout = pytest.mark.parametrize("is_channels_last", [False, True], ids=["plain", "channels_last"])


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", list(cases), ids=str)


def assert_all_close(actual, expected, case, dtype, description):
    for index, (actual_values, expected_values) in enumerate(zip(actual, expected, strict=True)):
        assert_close(actual_values, expected_values, TOLERANCES[np.dtype(dtype)] * case.slack, f"{description} {index}")


def check_forward(case, dtype, is_channels_last):
    harness = CaseHarness(case, dtype, is_channels_last)
    op_results = harness.check_ops(TOLERANCES[harness.dtype] * case.slack)
    tops = harness.forward()
    if case.top_shapes is not None:
        assert [top.shape for top in tops] == case.top_shapes
    if case.expected is None:
        assert all(values is not None for values in op_results), (
            "a case whose layer declares no ops must set `expected`"
        )
        assert_all_close(
            [*tops, *(blob.read() for blob in harness.layer.blobs)], op_results, case, dtype, "top or parameter"
        )
    else:
        expected = case.expected(*harness.inputs) if callable(case.expected) else case.expected
        assert_all_close(tops, expected, case, dtype, "top")
    return harness


@each_layout
@each_dtype
@parametrize_cases(CASES)
def test_forward_matches_references(case, dtype, is_channels_last):
    check_forward(case, dtype, is_channels_last)


@each_layout
@parametrize_cases(case for case in CASES if case.has_gradient)
def test_gradient_matches_finite_differences(case, is_channels_last):
    check_harness_gradients(CaseHarness(case, np.float64, is_channels_last), 1e-6 * case.slack)


@each_layout
@parametrize_cases(case for case in CASES if case.has_gradient)
def test_float32_gradient_matches_float64(case, is_channels_last):
    single, double = (CaseHarness(case, dtype, is_channels_last) for dtype in (np.float32, np.float64))
    single.forward()
    double.forward()
    assert_all_close(single.backward(), double.backward(), case, np.float32, "gradient")


@each_layout
@parametrize_cases(case for case in CASES if case.in_place)
def test_in_place_matches_out_of_place(case, is_channels_last):
    in_place, out_of_place = (CaseHarness(case, np.float32, is_channels_last, flag) for flag in (True, False))
    assert_all_close(in_place.forward(), out_of_place.forward(), case, np.float32, "top")
    if case.has_gradient:
        assert_all_close(in_place.backward(), out_of_place.backward(), case, np.float32, "gradient")


@parametrize_cases(case for case in CASES if case.bottoms and case.bottoms[0].shape)
def test_empty_batch_gives_finite_results_or_layer_error(case):
    """A layer may reject an empty batch, and must if its parameters span the first axis."""
    harness = CaseHarness(case, np.float32)
    before = harness.forward()
    batch = case.bottoms[0].shape[:1]
    is_batch = [index < len(case.bottoms) and x.shape[:1] == batch for index, x in enumerate(harness.inputs)]
    try:
        tops = harness.forward([x[:0] if flag else x for x, flag in zip(harness.inputs, is_batch, strict=True)])
        assert all(np.isfinite(values).all() for values in (*tops, *(harness.backward() if case.has_gradient else ())))
    except jitcaffe.Error as error:
        assert "layer 'subject'" in str(error)
    assert_all_close(harness.forward(), before, case, np.float32, "top")


@parametrize_cases(ERROR_CASES)
def test_invalid_layer_raises(case):
    with pytest.raises(case.error, match=f"layer 'subject'.*{case.message}"):
        CaseHarness(case, np.float32, in_place=case.in_place).forward()


def test_cases_cover_every_layer_type():
    built_in = {name for name in layer_type_list() if get_factory(name).__module__.startswith("jitcaffe.")}
    assert {case.type for case in CASES} == built_in - TESTED_ELSEWHERE
