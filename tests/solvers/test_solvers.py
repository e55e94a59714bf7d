"""The training loop: tests, the log, snapshots and errors."""

import gc
import os
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from solver_samples import SOLVER_TYPES, create_solver_definition, flatten_weights, format_regression_net, make_solver

import jitcaffe
from jitcaffe.errors import DefinitionError, FileError, TrainingError
from jitcaffe.formats import read_solver_state, read_weights, write_text


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "jitcaffe")


def parse_logged_values(pattern, caplog):
    return [float(match[1]) for line in caplog.messages if (match := re.search(pattern, line))]


def test_solve_tests_displays_and_snapshots_on_schedule(caplog):
    solver = make_solver("max_iter: 6 display: 2 snapshot: 4 test_iter: 2 test_interval: 3 test_compute_loss: true")
    solver.solve()
    assert solver.iter == 6
    assert parse_logged_values(r"Iteration (\d+), Testing net \(#0\)", caplog) == [0, 3, 6]
    assert parse_logged_values(r"Iteration (\d+).*, loss = ", caplog) == [0, 2, 4, 6]
    assert parse_logged_values(r"Iteration (\d+), lr = 0.01$", caplog) == [0, 2, 4]
    test_losses = parse_logged_values(r"Test net output #0: loss = (\S+) \(\* 1 = \S+ loss\)", caplog)
    assert test_losses == parse_logged_values(r"Test loss: (\S+)", caplog)
    assert test_losses[::2] == pytest.approx(parse_logged_values(r"Iteration .*, loss = (\S+)", caplog)[::3], rel=1e-4)
    assert sorted(os.listdir()) == [f"run_iter_{n}.{end}" for n in (4, 6) for end in ("caffemodel", "solverstate")]


def test_test_net_shares_weights_from_first_evaluation():
    solver = make_solver("test_iter: 1 test_interval: 2 test_initialization: false")
    untrained = flatten_weights(solver.test_nets[0])
    solver.step(2)
    np.testing.assert_array_equal(flatten_weights(solver.test_nets[0]), untrained)
    solver.step(1)
    np.testing.assert_array_equal(flatten_weights(solver.test_nets[0]), flatten_weights(solver.net))
    assert solver.run_test()["loss"] == pytest.approx(solver.net.forward()["loss"])


def test_net_states_select_layers():
    extra = "".join(
        f'layer {{ name: "{name}" type: "ReLU" bottom: "x" top: "{name}" include {{ stage: "{name}" }} }}'
        for name in "abc"
    )
    settings = 'train_state { stage: "a" } test_interval: 1 test_iter: [1, 1] test_state { stage: "b" } test_state {}'
    solver = make_solver(settings, format_regression_net() + extra + 'state { stage: "c" }')
    assert [net.outputs for net in (solver.net, *solver.test_nets)] == [
        [*stage_outputs, "c", "loss"] for stage_outputs in ("a", "b", "")
    ]


def test_average_loss_smooths_logged_loss(caplog):
    make_solver("display: 1 average_loss: 2").step(3)
    a, b, c = parse_logged_values(r"Train net output #0: loss = (\S+)", caplog)
    assert parse_logged_values(r"iters\), loss = (\S+)", caplog) == pytest.approx(
        [a, (a + b) / 2, (b + c) / 2], rel=1e-4
    )


def test_debug_info_logs_magnitudes_and_changes_nothing(caplog):
    debug_solver, default_solver = make_solver("display: 2 debug_info: true"), make_solver()
    magnitude = np.abs(default_solver.net.params["fit"][0].read()).mean()
    debug_solver.step(3)
    default_solver.step(3)
    logged = parse_logged_values(r"\[Forward\] Layer fit, param blob 0 data: (\S+)", caplog)
    assert logged[0] == pytest.approx(magnitude, rel=1e-4)
    assert (
        len(logged) == len(parse_logged_values(r"\[Backward\] Layer loss, bottom blob guess diff: (\S+)", caplog)) == 2
    )
    np.testing.assert_allclose(flatten_weights(debug_solver.net), flatten_weights(default_solver.net), atol=1e-6)


def test_callbacks_surround_the_passes_and_may_change_gradients():
    solver = make_solver("iter_size: 2")
    calls = []
    before = flatten_weights(solver.net)
    solver.add_callback(lambda: calls.append(solver.iter), solver.net.clear_param_diffs)
    solver.step(2)
    assert calls == [0, 1]
    np.testing.assert_array_equal(flatten_weights(solver.net), before)


def test_stop_request_ends_only_current_solve():
    solver = make_solver("max_iter: 5")
    solver.add_callback(lambda: solver.iter == 1 and solver.request_stop(), lambda: None)
    solver.solve()
    assert read_solver_state("run_iter_2.solverstate").iteration == solver.iter == 2
    solver.solve()
    assert solver.iter == 5


@pytest.mark.parametrize("snapshot_format, suffix", [("BINARYPROTO", ""), ("HDF5", ".h5")])
@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_resumed_training_is_bitwise_identical(solver_type, snapshot_format, suffix):
    settings = f"snapshot_format: {snapshot_format} "
    settings += 'snapshot: 3 max_iter: 5 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 2]'
    uninterrupted, resumed = (
        make_solver(settings, solver_type=solver_type),
        make_solver(settings, solver_type=solver_type),
    )
    uninterrupted.solve()
    resumed.step(1)
    resumed.solve(Path(f"run_iter_3.solverstate{suffix}"))
    np.testing.assert_array_equal(flatten_weights(resumed.net), flatten_weights(uninterrupted.net))


def test_float64_snapshot_is_lossless():
    solver = make_solver("snapshot_diff: true", dtype=np.float64)
    solver.step(1)
    solver.snapshot()
    stored = dict(read_weights("run_iter_1.caffemodel"))["fit"][0]
    np.testing.assert_array_equal(stored.data, solver.net.params["fit"][0].data)
    np.testing.assert_array_equal(read_solver_state("run_iter_1.solverstate").history[0].data, stored.diff)


def test_moved_snapshot_restores_only_with_weights():
    os.mkdir("first")
    solver, resumed = make_solver('snapshot_prefix: "first/run" snapshot: 1'), make_solver()
    solver.step(1)
    shutil.move("first", "second")
    resumed.restore("second/run_iter_1.solverstate")
    np.testing.assert_array_equal(flatten_weights(resumed.net), flatten_weights(solver.net))
    os.remove("second/run_iter_1.caffemodel")
    with pytest.raises(FileError, match="needs the weights first/run_iter_1.caffemodel"):
        resumed.restore("second/run_iter_1.solverstate")


@pytest.mark.parametrize("other", [{"solver_type": "Adam"}, {"net": format_regression_net(inputs=5)}])
def test_incompatible_snapshot_leaves_solver_unchanged(other):
    make_solver("snapshot: 1", **other).step(1)
    solver = make_solver()
    before = flatten_weights(solver.net)
    with pytest.raises(DefinitionError, match="run_iter_1.solverstate is not a snapshot of this net"):
        solver.restore("run_iter_1.solverstate")
    assert solver.iter == 0
    np.testing.assert_array_equal(flatten_weights(solver.net), before)


def test_weights_load_in_order():
    trained = make_solver("snapshot: 1")
    trained.step(2)
    solver = make_solver('weights: "run_iter_1.caffemodel, run_iter_2.caffemodel" test_iter: 1 test_interval: 1')
    for net in solver.net, *solver.test_nets:
        np.testing.assert_array_equal(flatten_weights(net), flatten_weights(trained.net))


def test_unwritable_snapshot_prefix_raises_before_training():
    with pytest.raises(FileError, match="nowhere/run"):
        make_solver('snapshot: 100 snapshot_prefix: "nowhere/run"')
    solver = make_solver('max_iter: 3 snapshot_prefix: "nowhere/run"')
    with pytest.raises(FileError, match="nowhere/run"):
        solver.solve()
    assert solver.iter == 0


def test_non_finite_loss_names_layer_and_skips_update():
    solver = make_solver("snapshot: 1")
    solver.step(1)
    solver.net.params["fit"][1].data[0] = np.nan
    with pytest.raises(TrainingError, match="loss is nan at iteration 1.*layer 'fit'.*parameter 1"):
        solver.step(1)
    assert np.isfinite(solver.net.params["fit"][0].data).all()
    assert len(os.listdir()) == 2


def test_diverged_weights_are_not_snapshotted():
    solver = make_solver("snapshot: 1")
    solver.add_callback(lambda: None, lambda: solver.net.params["fit"][0].write_diff(np.inf))
    with pytest.raises(TrainingError, match="diverged"):
        solver.step(1)
    assert not os.listdir()


@pytest.mark.parametrize(
    "settings, cause",
    [
        ('type: "adam"', "did you mean 'Adam'"),
        ('lr_policy: "multi_step"', "did you mean 'multistep'"),
        ('lr_policy: ""', "lr_policy must be one of"),
        ('lr_policy: "step"', "positive stepsize"),
        ('lr_policy: "poly"', "positive max_iter"),
        ('lr_policy: "exp" gamma: -1', "negative gamma"),
        ("iter_size: 0", "iter_size must be at least 1"),
        ("base_lr: nan", "base_lr must be a finite number"),
        ('weight_decay: 1 regularization_type: "l2"', "'L1' or 'L2'"),
        ('type: "AdaGrad" momentum: 0.9', "cannot use momentum"),
        ('type: "RMSProp" rms_decay: 1', "rms_decay"),
        ('type: "Adam" momentum: 1', "below 1"),
        ('train_net: "other.prototxt"', "net_param and train_net"),
        ('test_net: "other.prototxt"', "test_iter"),
        ("test_iter: 1", "test_interval"),
        ("test_iter: 1 test_interval: 1 test_state {} test_state {}", "2 test_state"),
    ],
)
def test_invalid_setting_error_names_file_and_cause(settings, cause):
    write_text("solver.prototxt", create_solver_definition(settings))
    with pytest.raises(DefinitionError, match=f"^solver.prototxt: .*{cause}"):
        jitcaffe.get_solver("solver.prototxt").step(1)


def test_solver_class_overrides_type_field():
    assert type(jitcaffe.get_solver(create_solver_definition("solver_type: ADAM"))).type == "Adam"
    solver = jitcaffe.SGDSolver(create_solver_definition('type: "Adam"'))
    solver.snapshot()
    assert len(read_solver_state("run_iter_0.solverstate").history) == 2


def test_deleted_solver_is_freed_immediately_and_net_stays_usable():
    solver = make_solver("display: 1 debug_info: true")
    solver.step(1)
    net = solver.net
    get_update = weakref.ref(solver._update)
    gc.disable()
    try:
        del solver
        assert get_update() is None
    finally:
        gc.enable()
    assert np.isfinite(net.forward()["loss"])
