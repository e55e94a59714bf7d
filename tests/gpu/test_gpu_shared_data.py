"""The diffs of overwritten aliases, which the host moves, reach the GPU's backward pass."""

import pytest
from net import test_shared_data


@pytest.mark.parametrize("name", ["unused_top", "weight_before_overwrite", "weight_on_overwriter"])
def test_solver_steps_match_manual_gradient_descent(name, tmp_path):
    test_shared_data.test_solver_steps_match_manual_gradient_descent(name, tmp_path)


def test_gradient_matches_finite_differences():
    net = test_shared_data.build_net(test_shared_data.NETS["automatic_split"])
    test_shared_data.assert_gradients_match_finite_differences(net)
