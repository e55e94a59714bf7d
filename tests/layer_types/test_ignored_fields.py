"""Transform fields without effect are an error when training from scratch, and stay ignored with existing weights."""

import pytest
import resume_samples as samples
from resume_samples import create_solver

from jitcaffe.errors import DefinitionError


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def insert_field(layer, message_name, field):
    opening = f" {message_name} {{" if f" {message_name} {{" in layer else f"}}{message_name} {{"
    if opening in layer:
        return layer.replace(opening, f"{opening} {field}")
    return layer.removesuffix("}") + f" {message_name} {{ {field} }} }}"


def create_misplaced_scale_layer():
    return insert_field(samples.create_database_layer(), "data_param", "scale: 0.5")


@pytest.mark.parametrize(
    "create_layer, message_name, field",
    [
        (samples.create_database_layer, "data_param", "scale: 0.5"),
        (samples.create_database_layer, "data_param", 'mean_file: "mean"'),
        (samples.create_database_layer, "transform_param", "force_gray: true"),
        (samples.create_image_layer, "image_data_param", "crop_size: 2"),
        (samples.create_image_layer, "transform_param", "force_gray: true"),
        (samples.create_window_layer, "window_data_param", "crop_size: 2"),
        (samples.create_window_layer, "transform_param", "scale: 0.5"),
        (samples.create_memory_layer, "transform_param", "mean_value: 100"),
        (samples.create_dummy_layer, "transform_param", "mirror: true"),
    ],
)
def test_training_from_scratch_rejects_ignored_field(create_layer, message_name, field):
    solver = create_solver(insert_field(create_layer(), message_name, field))
    solver.net.forward()
    expected_message = f"layer 'source'.* ignores {field.split(':')[0]} in {message_name}"
    for train in solver.solve, solver.apply_update, lambda: solver.step(1):
        with pytest.raises(DefinitionError, match=expected_message):
            train()
    assert solver.iter == 0


def test_ignored_field_of_test_net_is_rejected():
    train_layer = insert_field(samples.create_database_layer(), "include", "phase: TRAIN")
    test_layer = insert_field(create_misplaced_scale_layer(), "include", "phase: TEST")
    with pytest.raises(DefinitionError, match="ignores scale in data_param"):
        create_solver(train_layer + test_layer, "test_iter: 1 test_interval: 1").step(1)


@pytest.mark.parametrize(
    "create_layer, message_name, field",
    [
        (samples.create_database_layer, "data_param", "scale: 1"),
        (samples.create_database_layer, "data_param", "crop_size: 4"),  # as in its transform_param
        (samples.create_database_layer, "transform_param", "force_color: true"),
        (samples.create_memory_layer, "transform_param", "mirror: false"),
    ],
)
def test_field_that_would_change_nothing_is_accepted(create_layer, message_name, field):
    solver = create_solver(insert_field(create_layer(), message_name, field))
    solver.step(1)
    assert solver.iter == 1


@pytest.mark.parametrize("method", ["weights_field", "copy_from", "restore", "share_with", "assignment"])
def test_field_stays_ignored_with_existing_weights(method):
    trained = create_solver(samples.create_database_layer(), "snapshot: 1")
    trained.step(1)
    settings = 'weights: "run_iter_1.caffemodel"' if method == "weights_field" else ""
    solver = create_solver(create_misplaced_scale_layer(), settings)
    match method:
        case "copy_from":
            solver.net.copy_from("run_iter_1.caffemodel")
        case "restore":
            solver.restore("run_iter_1.solverstate")
        case "share_with":
            solver.net.share_with(trained.net)
        case "assignment":
            solver.net.params["scores"][0].data[...] = trained.net.params["scores"][0].data
    solver.step(1)
    assert 0.5 < solver.net.blobs["data"].data.max() <= 255 * 0.004 + 1e-6
