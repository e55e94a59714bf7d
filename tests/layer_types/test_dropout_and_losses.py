"""Behaviour of Dropout, the losses and Power that a layer case cannot express."""

import os
import subprocess
import sys

import numpy as np
import pytest
from layer_cases.case_types import Case, create_constant, create_labels
from layer_harness import CaseHarness

from jitcaffe.formats import write_blob


def create_dropout_harness(ratio, shape):
    return CaseHarness(
        Case("Dropout", f"dropout_param {{ dropout_ratio: {ratio} }}", [create_constant(np.ones(shape))]), np.float32
    )


@pytest.mark.parametrize("ratio", [0.125, 0.5, 0.75])
def test_dropout_draws_independently_at_its_ratio(ratio):
    harness = create_dropout_harness(ratio, (200, 1024))
    [first] = harness.forward()
    second = harness.net.forward()["y0"]
    assert set(np.unique(first)) == {0, np.float32(1 / (1 - ratio))}
    assert (first == 0).mean() == pytest.approx(ratio, abs=0.005)
    for other in second, np.roll(first, 1, 0), np.roll(first, 1, 1):
        assert ((first == 0) & (other == 0)).mean() == pytest.approx(ratio**2, abs=0.005)


def test_dropout_mask_is_independent_of_thread_count():
    script = """
import zlib
from layer_types.test_dropout_and_losses import create_dropout_harness
print(zlib.crc32(create_dropout_harness(0.5, (7, 100003)).forward()[0]))
"""

    def compute_checksum(threads):
        environment = os.environ | {"NUMBA_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert compute_checksum(1) == compute_checksum(3)


def test_infogain_reads_its_matrix_from_a_file(tmp_path):
    bottoms = [(4, 3), create_labels((4,), 3)]
    matrix = np.arange(9.0).reshape(1, 1, 3, 3)
    write_blob(tmp_path / "matrix", matrix)
    from_file = CaseHarness(Case("InfogainLoss", f'infogain_loss_param {{ source: "{tmp_path}/matrix" }}', bottoms))
    from_bottom = CaseHarness(Case("InfogainLoss", "", [*bottoms, create_constant(matrix)]))
    assert from_file.forward() == from_bottom.forward()
    np.testing.assert_array_equal(from_file.backward(), from_bottom.backward())


def test_stale_labels_after_reshape_give_zero_gradient():
    harness = CaseHarness(
        Case("MultinomialLogisticLoss", "", [create_constant(np.ones((2, 50))), create_constant([3, 49])])
    )
    harness.forward()
    harness.bottoms[0].reshape(2, 2)
    harness.net.reshape()
    np.testing.assert_array_equal(harness.backward()[0], np.zeros((2, 2)))


def test_in_place_linear_power_has_true_gradient():
    harness = CaseHarness(Case("Power", "power_param { scale: -3 }", [(4,)]), in_place=True)
    harness.forward()
    np.testing.assert_allclose(harness.backward()[0], -3 * harness.top_diffs()[0])
