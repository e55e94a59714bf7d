"""Using one net from two threads at once raises, and does not disturb the thread that came first."""

import copy
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from google.protobuf import text_format
from solver_samples import flatten_weights, make_solver

import jitcaffe
from jitcaffe.errors import ConcurrencyError
from jitcaffe.kernels.cpu.runtime.executable import CpuExecutable
from jitcaffe.proto.caffe_pb2 import NetParameter

TIMEOUT_SECONDS = 120
DEFINITION = """
force_backward: true
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 2 dim: 3 } } }
layer { name: "scale" type: "Scale" bottom: "data" top: "scaled" scale_param { filler { value: 2 } } }
layer { name: "relu" type: "ReLU" bottom: "scaled" top: "output" }
"""
ONES = np.ones((2, 3), np.float32)


class ThreadedCopy(jitcaffe.Layer):
    """Fills its top from a worker thread, as pycaffe's data layers may."""

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        with ThreadPoolExecutor(1) as worker:
            worker.submit(lambda: np.copyto(top[0].data, bottom[0].data)).result()


def build_net(extra_layers=""):
    return jitcaffe.Net(text_format.Parse(DEFINITION + extra_layers, NetParameter()), jitcaffe.TEST)


@contextmanager
def pause_in_kernels(function, monkeypatch):
    """Run `function` in another thread, which stays in its first kernel list during the block. Yields its future."""
    has_paused = threading.Event()
    may_resume = threading.Event()
    run_kernels = CpuExecutable.__call__

    def pause_once(executable):
        if not has_paused.is_set():
            has_paused.set()
            assert may_resume.wait(TIMEOUT_SECONDS)
        run_kernels(executable)

    monkeypatch.setattr(CpuExecutable, "__call__", pause_once)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        try:
            assert has_paused.wait(TIMEOUT_SECONDS)
            yield future
        finally:
            may_resume.set()


CONFLICTING_CALLS = {
    "forward": lambda net: net.forward(data=5 * ONES),
    "forward_all": lambda net: net.forward_all(data=5 * ONES),
    "backward": lambda net: net.backward(output=ONES),
    "deepcopy": copy.deepcopy,
    "reshape": lambda net: net.reshape(),
    "share_with": lambda net: net.share_with(build_net()),
    "clear_param_diffs": lambda net: net.clear_param_diffs(),
    "blob_data": lambda net: net.blobs["scaled"].data,
    "blob_write": lambda net: net.blobs["data"].write(5),
    "blob_reshape": lambda net: net.blobs["data"].reshape(9, 3),
    "parameter_data": lambda net: net.params["scale"][0].data,
}


@pytest.mark.parametrize("call_name", CONFLICTING_CALLS)
def test_second_thread_raises_and_first_completes(call_name, monkeypatch):
    net = build_net()
    with pause_in_kernels(lambda: net.forward(data=ONES), monkeypatch) as future:
        for _ in range(2):  # a rejected call must not release the guard
            with pytest.raises(ConcurrencyError, match="net: .* another thread"):
                CONFLICTING_CALLS[call_name](net)
    np.testing.assert_array_equal(future.result()["output"], 2 * ONES)
    np.testing.assert_array_equal(net.forward(data=3 * ONES)["output"], 6 * ONES)


def test_pass_raises_while_another_thread_recomputes_elided_blob(monkeypatch):
    net = build_net()
    net.forward(data=ONES)
    with pause_in_kernels(net.blobs["scaled"].read, monkeypatch) as future, pytest.raises(ConcurrencyError):
        net.forward(data=5 * ONES)
    np.testing.assert_array_equal(future.result(), 2 * ONES)


@pytest.mark.parametrize(
    "call", [lambda solver: solver.step(1), lambda solver: flatten_weights(solver.net), copy.deepcopy]
)
def test_solver_is_exclusive_between_passes_of_step(call):
    solver = make_solver("")

    def call_from_other_thread():
        with ThreadPoolExecutor(1) as executor, pytest.raises(ConcurrencyError):
            executor.submit(call, solver).result()

    solver.add_callback(call_from_other_thread, call_from_other_thread)
    solver.step(2)
    assert solver.iter == 2


def test_dnn_net_rejects_input_during_pass(monkeypatch):
    net = jitcaffe.dnn.readNetFromCaffe(DEFINITION.replace('type: "Scale"', 'type: "AbsVal"').encode())
    net.setInput(ONES)
    with pause_in_kernels(net.forward, monkeypatch) as future, pytest.raises(ConcurrencyError):
        net.setInput(5 * ONES)
    np.testing.assert_array_equal(future.result(), ONES)


def test_other_net_with_shared_weights_runs_concurrently(monkeypatch):
    net, replica = build_net(), build_net()
    replica.share_with(net)
    with pause_in_kernels(lambda: net.forward(data=ONES), monkeypatch):
        np.testing.assert_array_equal(replica.forward(data=3 * ONES)["output"], 6 * ONES)


def test_python_layer_may_use_its_blobs_from_worker_threads():
    settings = f'python_param {{ module: "{__name__}" layer: "ThreadedCopy" }}'
    net = build_net(f'layer {{ name: "copy" type: "Python" bottom: "output" top: "copy" {settings} }}')
    np.testing.assert_array_equal(net.forward(data=ONES)["copy"], 2 * ONES)


def test_error_in_pass_releases_guard():
    net = build_net()
    with pytest.raises(jitcaffe.errors.ShapeError):
        net.forward(data=np.ones(7))
    with ThreadPoolExecutor(1) as executor:
        np.testing.assert_array_equal(executor.submit(net.forward, data=ONES).result()["output"], 2 * ONES)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_child_does_not_inherit_ownership(monkeypatch):
    net = build_net()

    def check_forward():
        np.testing.assert_array_equal(net.forward(data=3 * ONES)["output"], 6 * ONES)

    with pause_in_kernels(lambda: net.forward(data=ONES), monkeypatch):
        child = multiprocessing.get_context("fork").Process(target=check_forward, daemon=True)
        child.start()
        child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
