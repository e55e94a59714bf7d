"""A KeyboardInterrupt at any line leaves a net consistent."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from layer_harness import assert_close
from random_nets import create_random_net
from resume_samples import create_database_layer, create_hdf5_layer, create_image_layer, create_solver, read_labels
from solver_samples import flatten_weights, make_solver

import jitcaffe
from jitcaffe.proto.caffe_pb2 import NetParameter

PACKAGE_DIRECTORY = str(Path(jitcaffe.__file__).parent)
# Kernel selection and compilation account for most executed lines, but hold none of a net's state.
STATELESS_DIRECTORIES = tuple(
    str(Path(PACKAGE_DIRECTORY, name)) for name in ("ops", "kernels/cpu", "kernels/descriptors", "kernels/formula")
)
STATEFUL_DIRECTORY = str(Path(PACKAGE_DIRECTORY, "kernels/cpu/runtime"))
STATELESS_FILES = "jit.py", "disk_cache.py", "vector.py", "vector_type.py", "tiles.py", "elementary.py", "atomics.py"
STATELESS_FILES += "backend.py", "composites.py"

SMALL_NET = """
force_backward: true
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 2 dim: 4 dim: 5 dim: 7 } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "tanh" type: "TanH" bottom: "conv" top: "tanh" }
layer { name: "loss" type: "Power" bottom: "tanh" top: "loss" loss_weight: 0.5 }
"""


class Interrupter:
    """Raises KeyboardInterrupt at one visit to a line of jitcaffe. A visit is (file, line number, prior visits)."""

    def __init__(self, target_visit=None):
        self.target_visit = target_visit
        self.visit_counts = {}

    def run(self, function):
        """Call `function`. Returns whether it was interrupted."""
        previous_tracer = sys.gettrace()
        sys.settrace(self._trace_call)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous_tracer)
        return False

    def _trace_call(self, frame, event, argument):
        path = frame.f_code.co_filename
        is_in_stateless_directory = path.startswith(STATELESS_DIRECTORIES) and not path.startswith(STATEFUL_DIRECTORY)
        is_stateless = is_in_stateless_directory or Path(path).name in STATELESS_FILES
        is_generator_expression = frame.f_code.co_name == "<genexpr>"  # Python ignores an error in one that it closes
        is_traced = path.startswith(PACKAGE_DIRECTORY) and not is_stateless and not is_generator_expression
        return self._trace_line if is_traced else None

    def _trace_line(self, frame, event, argument):
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            visit_count = self.visit_counts.get(line, 0)
            self.visit_counts[line] = visit_count + 1
            if (*line, visit_count) == self.target_visit:
                raise KeyboardInterrupt
        return self._trace_line


class Scenario:
    """A net that has run, and the actions that can be interrupted. Equal arguments give equal states."""

    ACTIONS = (
        "first_forward",
        "forward",
        "forward_after_weight_edit",
        "forward_after_edit_through_held_view",
        "grow",
        "shrink",
        "return_to_cached_shape",
        "backward",
        "read_blobs",
    )

    def __init__(self, definition, phase, action_name):
        self.random = np.random.default_rng(0)
        jitcaffe.set_random_seed(0)
        self.net = jitcaffe.Net(definition, phase, dtype=np.float64)
        self.shape = self.net.blobs["data"].shape
        self.parameters = [blob for blobs in self.net.params.values() for blob in blobs]
        if action_name != "first_forward":
            self.forward()
            self.forward()
        self.action = getattr(self, f"prepare_{action_name}")()

    def forward(self):
        self.net.blobs["data"].reshape(self.shape)
        self.net.forward(data=self.random.normal(size=self.shape))

    def prepare_forward(self):
        return self.forward

    prepare_first_forward = prepare_forward

    def prepare_forward_after_weight_edit(self):
        for blob in self.parameters:
            blob.data[...] *= 1.25
        return self.forward

    def prepare_forward_after_edit_through_held_view(self):
        self.views = [blob.data for blob in self.parameters]
        self.forward()
        for view in self.views:
            view *= 1.25
        del self.views[::2]
        return self.forward

    def prepare_grow(self):
        self.shape = 3, self.shape[1], 13, 7
        return self.forward

    def prepare_shrink(self):
        self.shape = 1, self.shape[1], 5, 7
        return self.forward

    def prepare_return_to_cached_shape(self):
        original_shape = self.shape
        self.prepare_shrink()()
        self.shape = original_shape
        return self.forward

    def prepare_backward(self):
        return self.net.backward

    def prepare_read_blobs(self):
        return lambda: [blob.data for blob in self.net.blobs.values()]

    def compute_results(self, repeats_passes):
        """The data of all blobs and parameters, and after `repeats_passes` their diffs too."""
        if repeats_passes:
            self.random = np.random.default_rng(1)
            jitcaffe.set_random_seed(1)
            self.forward()
            self.net.clear_param_diffs()
            self.net.backward()
        blobs = [*self.net.blobs.values(), *self.parameters]
        return [blob.read() for blob in blobs] + [blob.read_diff() for blob in blobs if repeats_passes]


def create_random_definition(seed):
    """BatchNorm uses stored statistics, as an interrupted pass may or may not have updated running ones."""
    definition = create_random_net(np.random.default_rng(seed))
    for layer in definition.layer:
        if layer.type == "BatchNorm":
            layer.batch_norm_param.use_global_stats = True
    return definition


def check_interrupts(definition, phase, action_name, select_lines, random):
    """Interrupt the action at a random visit to each selected line, and compare with an uninterrupted run."""
    repeats_passes = action_name != "read_blobs"
    for _ in range(2):  # the first run may load kernels, and so visit other lines
        reference = Scenario(definition, phase, action_name)
        counter = Interrupter()
        counter.run(reference.action)
        expected_results = reference.compute_results(repeats_passes)

    interrupt_count = 0
    with ThreadPoolExecutor(1) as other_thread:
        for line in select_lines(sorted(counter.visit_counts)):
            scenario = Scenario(definition, phase, action_name)
            visit = *line, random.integers(counter.visit_counts[line])
            interrupt_count += Interrupter(visit).run(scenario.action)
            for blob in scenario.net.blobs.values():
                assert blob.count <= min(blob.data_storage.capacity, blob.diff_storage.capacity), visit
            if random.random() < 0.25:  # the values are unspecified, but reading them must work
                scenario.compute_results(repeats_passes=False)
            # Another thread also proves that the interrupted one no longer owns the net.
            results = other_thread.submit(scenario.compute_results, repeats_passes).result()
            for actual, expected in zip(results, expected_results, strict=True):
                assert_close(actual, expected, 1e-9, f"after an interrupt at {visit}")
    assert interrupt_count


@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST])
@pytest.mark.parametrize("action_name", Scenario.ACTIONS)
def test_net_is_consistent_after_interrupt_at_each_state_transition(action_name, phase):
    stateful_files = (
        "blob.py",
        "storage.py",
        "net_guard.py",
        "executable.py",
        "recompute.py",
        "compiler.py",
        "fillers.py",
        "net/graph.py",
    )

    def select_lines(lines):
        return [line for line in lines if any(map(Path(line[0]).match, stateful_files))]

    definition = text_format.Parse(SMALL_NET, NetParameter())
    check_interrupts(definition, phase, action_name, select_lines, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(18))
def test_random_net_is_consistent_after_interrupt_at_random_lines(seed):
    random = np.random.default_rng(seed)

    def select_lines(lines):
        return [lines[index] for index in random.permutation(len(lines))[:12]]

    action_name = Scenario.ACTIONS[seed % len(Scenario.ACTIONS)]
    phase = (jitcaffe.TRAIN, jitcaffe.TEST)[seed % 2]
    check_interrupts(create_random_definition(seed), phase, action_name, select_lines, random)


def list_visits(function, file_names):
    """The first and the last visit to each line of these files in a call of `function`."""
    counter = Interrupter()
    counter.run(function)
    lines = [line for line in sorted(counter.visit_counts) if Path(line[0]).name in file_names]
    return [(*line, count) for line in lines for count in sorted({0, counter.visit_counts[line] - 1})]


@pytest.mark.parametrize("create_layer", [create_database_layer, create_image_layer, create_hdf5_layer])
def test_interrupted_data_layer_repeats_or_completes_its_batch(create_layer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = create_solver(create_layer()).net
    layer = net.layers[0]
    net.forward()
    start = layer.get_position()
    expected_labels = read_labels(net, 3)
    batch_size = len(expected_labels) // 3
    layer.seek(start)
    file_names = "prefetch.py", "prefetching.py", "batches.py", "database_cursor.py", "hdf5_rows.py", "hdf5_data.py"
    for visit in list_visits(net.forward, file_names):
        layer.seek(start)
        Interrupter(visit).run(net.forward)
        assert read_labels(net, 2) in (expected_labels[:-batch_size], expected_labels[batch_size:]), visit


def test_solver_trains_after_interrupted_update():
    for visit in list_visits(lambda: make_solver("").step(1), ["update.py"]):
        solver = make_solver("")
        Interrupter(visit).run(lambda solver=solver: solver.step(1))
        previous_weights = flatten_weights(solver.net)
        solver.step(1)
        assert (flatten_weights(solver.net) != previous_weights).any(), visit
