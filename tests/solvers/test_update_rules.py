"""The update rules and learning-rate policies, against float64 NumPy references."""

import math

import numpy as np
import pytest
from solver_samples import BATCH, SOLVER_TYPES, flatten_weights, format_regression_net, make_solver

MULTIPLIERS = "param { lr_mult: 0.5 decay_mult: 2 } param { lr_mult: 2 decay_mult: 0 }"


def compute_reference_update(param, gradient, history, rate, steps):
    first, second = history
    if param.type in ("SGD", "Nesterov"):
        before = first.copy()
        first[...] = param.momentum * first + rate * gradient
        return first.copy() if param.type == "SGD" else (1 + param.momentum) * first - param.momentum * before
    if param.type in ("AdaGrad", "RMSProp"):
        old, new = (1, 1) if param.type == "AdaGrad" else (param.rms_decay, 1 - param.rms_decay)
        first[...] = old * first + new * gradient**2
        return rate * gradient / (np.sqrt(first) + param.delta)
    if param.type == "AdaDelta":
        first[...] = param.momentum * first + (1 - param.momentum) * gradient**2
        update = gradient * np.sqrt((second + param.delta) / (first + param.delta))
        second[...] = param.momentum * second + (1 - param.momentum) * update**2
        return rate * update
    first[...] = param.momentum * first + (1 - param.momentum) * gradient
    second[...] = param.momentum2 * second + (1 - param.momentum2) * gradient**2
    return (
        rate
        * math.sqrt(1 - param.momentum2**steps)
        / (1 - param.momentum**steps)
        * first
        / (np.sqrt(second) + param.delta)
    )


def run_reference_solver(solver, iterations, lr_mults=(0.5, 2), decay_mults=(2, 0)):
    """Return the reference weights, the last updates and the history after `iterations`."""
    param = solver.param
    x, y = (solver.net.blobs[name].read().astype(float) for name in "xy")
    weights = [blob.read().astype(float) for blob in solver.net.params["fit"]]
    histories = [np.zeros((2, *array.shape)) for array in weights]
    for iteration in range(iterations):
        error = (x @ weights[0].T + weights[1] - y) / BATCH * param.iter_size
        sums = [error.T @ x * bool(lr_mults[0]), error.sum(axis=0) * bool(lr_mults[1])]
        norm = math.sqrt(sum((array**2).sum() for array in sums))
        scale = (param.clip_gradients / norm if 0 <= param.clip_gradients < norm else 1) / param.iter_size
        steps = []
        for w, total, history, lr_mult, decay_mult in zip(weights, sums, histories, lr_mults, decay_mults, strict=True):
            gradient = scale * total + param.weight_decay * decay_mult * (
                np.sign(w) if param.regularization_type == "L1" else w
            )
            steps.append(compute_reference_update(param, gradient, history, param.base_lr * lr_mult, iteration + 1))
            w -= steps[-1]
    return weights, steps, [history[index] for index in range(2) for history in histories]


def assert_matches(solver, expected, tolerance):
    blobs = solver.net.params["fit"]
    actual = [b.read() for b in blobs], [b.read_diff() for b in blobs], [b.read() for b in solver._update.history]
    for actual_arrays, expected_arrays in zip(actual, expected, strict=True):
        for a, b in zip(actual_arrays, expected_arrays, strict=False):
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-4), (np.float64, 1e-11)])
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "weight_decay: 0.1",
        'weight_decay: 0.1 regularization_type: "L1"',
        "weight_decay: 0.1 iter_size: 3 clip_gradients: 2",
        "clip_gradients: 1000",
    ],
)
@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_rule_matches_reference(solver_type, settings, dtype, tolerance):
    solver = make_solver(settings, format_regression_net(MULTIPLIERS), solver_type, dtype)
    expected = run_reference_solver(solver, 4)
    solver.step(4)
    assert_matches(solver, expected, tolerance)


def test_multi_task_update_matches_reference():
    solver = make_solver(
        "base_lr: 1e-5 clip_gradients: 1", format_regression_net(MULTIPLIERS, inputs=30011), dtype=np.float64
    )
    expected = run_reference_solver(solver, 2)
    solver.step(2)
    assert_matches(solver, expected, 1e-10)


@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_frozen_parameter_and_history_match_reference(solver_type):
    solver = make_solver(
        "weight_decay: 0.1 clip_gradients: 2", format_regression_net("param { lr_mult: 0 }"), solver_type, np.float64
    )
    expected = run_reference_solver(solver, 3, (0, 1), (1, 1))
    solver.step(3)
    assert_matches(solver, expected, 1e-11)


def test_frozen_parameter_is_not_written():
    solver = make_solver("weight_decay: 0.1", format_regression_net("param { lr_mult: 0 }"))
    storage = solver.net.params["fit"][0].data_storage
    before = storage.capture_version()
    solver.step(2)
    assert storage.capture_version() is before


def test_frozen_parameter_applies_restored_momentum(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moving, frozen = make_solver(), make_solver(net=format_regression_net("param { lr_mult: 0 }"))
    moving.step(1)
    moving.snapshot()
    frozen.step(1)
    frozen.restore("run_iter_1.solverstate")
    frozen.step(1)
    weights = moving.net.params["fit"][0]
    np.testing.assert_allclose(frozen.net.params["fit"][0].data, weights.data - 0.875 * weights.diff, atol=1e-7)


def test_history_decays_to_zero_and_not_to_a_subnormal_number():
    solver = make_solver()
    solver.step(1)
    for _ in range(800):
        solver.net.clear_param_diffs()
        solver.apply_update()
    assert not any(blob.read().any() for blob in solver._update.history)


def test_held_views_are_read_and_written():
    solver = make_solver()
    blob = solver.net.params["fit"][0]
    data, diff = blob.data, blob.diff
    data[...], diff[...] = 1, 2
    solver.apply_update()
    np.testing.assert_allclose(data, 0.98)
    np.testing.assert_allclose(diff, 0.02)


def test_settings_may_change_between_steps():
    solver = make_solver()
    solver.step(1)
    solver.param.base_lr, solver.param.momentum, solver.param.weight_decay = 0.5, 0, 1
    before = flatten_weights(solver.net)
    solver.net.clear_param_diffs()
    solver.apply_update()
    np.testing.assert_allclose(flatten_weights(solver.net), before / 2)


def test_update_follows_shared_parameter_storage():
    solver, owner, reference = make_solver(), make_solver(), make_solver()
    for current_solver in solver, owner, reference:
        current_solver.step(1)
    solver.net.share_with(owner.net)
    solver.step(1)
    reference.step(1)
    np.testing.assert_array_equal(flatten_weights(owner.net), flatten_weights(reference.net))


@pytest.mark.parametrize(
    "settings, factors",
    [
        ('lr_policy: "fixed"', [1, 1, 1, 1]),
        ('lr_policy: "step" gamma: 0.5 stepsize: 2', [1, 1, 0.5, 0.5, 0.25]),
        ('lr_policy: "multistep" gamma: 0.5 stepvalue: 1 stepvalue: 1 stepvalue: 4', [1, 0.5, 0.25, 0.25, 0.125]),
        ('lr_policy: "exp" gamma: 0.5', [1, 0.5, 0.25]),
        ('lr_policy: "inv" gamma: 1 power: 2', [1, 1 / 4, 1 / 9]),
        ('lr_policy: "poly" power: 0.5 max_iter: 2', [1, math.sqrt(0.5), 0, 0]),
        ('lr_policy: "sigmoid" gamma: 1 stepsize: 1', [1 / (1 + math.e), 0.5, 1 / (1 + 1 / math.e)]),
        ('lr_policy: "sigmoid" gamma: -1000 stepsize: 1', [1, 0.5, 0]),
    ],
)
def test_lr_policy_gives_expected_rates(settings, factors):
    solver = make_solver(settings)
    solver.param.momentum = 0
    for factor in factors:
        assert solver.lr == solver.lr == pytest.approx(0.01 * factor)
        solver.net.params["fit"][1].write_diff(1)
        solver.apply_update()
        assert solver.net.params["fit"][1].diff == pytest.approx(0.01 * factor)
