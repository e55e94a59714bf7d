"""Every layer case, exported and run in ONNX Runtime at its declared batch size and at a second one."""

import dataclasses
import re

import numpy as np
import onnx
import pytest
from layer_cases import collect_cases
from layer_harness import CaseHarness, assert_close

from jitcaffe import TEST
from jitcaffe.errors import DefinitionError
from jitcaffe.export import to_onnx, verification

UNSUPPORTED_TYPES = {"Accuracy", "Filter", "DummyData"}


def is_unsupported(case):
    return (
        case.type in UNSUPPORTED_TYPES
        or case.type.endswith("Loss")
        or re.search(r"\beta:|sample_weights_test", case.params)
    )


def is_empty(case):
    return any(0 in values.shape for values in case.bottoms) or not case.tops


def create_loaded_harness(case):
    if case.type in ("BatchNorm", "BN"):  # in the TEST phase, stored variances are used
        case = dataclasses.replace(case, parameter_range=(0.5, 1.5))
    harness = CaseHarness(dataclasses.replace(case, phase=TEST), np.float32)
    for blob, values in zip(harness.input_blobs, harness.inputs, strict=True):
        blob.write(values)
    return harness


@pytest.mark.parametrize(
    "case", [c for c in collect_cases("CASES") if not is_unsupported(c) and not is_empty(c)], ids=str
)
def test_exported_layer_matches_net(case):
    harness = create_loaded_harness(case)
    model = to_onnx(harness.net, outputs=[f"y{index}" for index in range(case.tops)], check=False)
    onnx.checker.check_model(model, full_check=True)
    has_dynamic_batch = any(
        value_info.type.tensor_type.shape.dim[0].dim_param for value_info in model.graph.input if case.bottoms[0].shape
    )
    count = len(case.bottoms)
    for repeats in (1, 3) if has_dynamic_batch else (1,):
        bottoms = [np.concatenate([x] * repeats) if x.ndim else x for x in harness.inputs[:count]]
        actual = verification.run_model(
            model, {f"x{index}": np.asarray(x, np.float32) for index, x in enumerate(bottoms)}
        )
        for actual_top, expected in zip(actual, harness.forward(bottoms + harness.inputs[count:]), strict=True):
            assert actual_top.shape == expected.shape
            assert_close(actual_top, expected, 5e-5 * case.slack, "the top")


@pytest.mark.parametrize(
    "case", {c.type: c for c in collect_cases("CASES") if is_unsupported(c) and c.tops}.values(), ids=str
)
def test_unsupported_layer_error_names_layer(case):
    with pytest.raises(DefinitionError, match=rf"cannot be exported:\s+layer 'subject' \({case.type}\)"):
        to_onnx(create_loaded_harness(case).net)
