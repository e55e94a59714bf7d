"""Nets embedded in applications: threads, child processes, containers and Ctrl-C."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from processes import TIMEOUT_SECONDS, create_environment, run_python, write_project

import jitcaffe
from jitcaffe.kernels.cpu.runtime.machine import read_cpu_quota
from jitcaffe.proto.caffe_pb2 import NetParameter

NET = """force_backward: true input: "x" input_shape { dim: 4 dim: 8 dim: 24 dim: 24 }
layer { name: "conv" type: "Convolution" bottom: "x" top: "y" convolution_param { num_output: 8 kernel_size: 3 } }
layer { name: "relu" type: "ReLU" bottom: "y" top: "y" }"""
RELU_SCRIPT = """
import jitcaffe
spec = jitcaffe.NetSpec()
spec.x = jitcaffe.layers.Input(shape=dict(dim=[2]))
spec.y = jitcaffe.layers.ReLU(spec.x)
print(jitcaffe.Net(spec.to_proto(), jitcaffe.TEST).forward(x=[-1, 2])["y"])
"""


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_checksums(seed):
    """Return checksums of 30 forward and backward passes with changing weights and shapes."""
    net = jitcaffe.Net(text_format.Parse(NET, NetParameter()), jitcaffe.TEST)
    random = np.random.default_rng(seed)
    results = []
    for iteration in range(30):
        net.blobs["x"].reshape(4 - iteration // 10, 8, 24, 24)
        net.params["conv"][0].data[...] = random.normal(size=(8, 8, 3, 3))
        y = net.forward(x=random.normal(size=net.blobs["x"].shape))["y"]
        results += y.sum(), net.backward(y=y)["x"].sum()
    return results


def test_nets_run_concurrently_in_threads():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(compute_checksums, range(8))) == list(map(compute_checksums, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_match_parent_results(method):
    expected = list(map(compute_checksums, range(2)))
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as children:
        assert list(children.map(compute_checksums, range(2), timeout=TIMEOUT_SECONDS)) == expected


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({}, None),
    ],
)
def test_cpu_quota_is_read_from_cgroup_files(tmp_path, files, cores):
    os.mkdir("cpu")
    for name, text in files.items():
        Path(name).write_text(text + "\n")
    assert read_cpu_quota(tmp_path) == cores


def test_unwritable_home_directory_is_tolerated(tmp_path):
    Path("home").touch()  # even root cannot create a directory under a regular file
    assert run_python(RELU_SCRIPT, HOME=str(tmp_path / "home"), XDG_CACHE_HOME="", JITCAFFE_CACHE_DIR="") == "[0. 2.]\n"


def test_shared_kernel_cache_recovers_from_corruption():
    variables = create_environment(JITCAFFE_CACHE_DIR="cache", NUMBA_NUM_THREADS="1")
    writers = [
        subprocess.Popen([sys.executable, "-c", RELU_SCRIPT], env=variables, stdout=subprocess.PIPE) for _ in "ab"
    ]
    assert [writer.communicate(timeout=TIMEOUT_SECONDS)[0] for writer in writers] == [b"[0. 2.]\n"] * 2
    files = sorted(Path("cache").glob("*/*"))
    assert len(files) >= 2
    for index, path in enumerate(files):
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted" if index else b"")
    logging_script = "from jitcaffe.kernels.cpu.runtime import jit; jit.compile_listeners.append(print)\n" + RELU_SCRIPT
    for compiled_count in len(files), 0:
        lines = run_python(logging_script, JITCAFFE_CACHE_DIR="cache", NUMBA_NUM_THREADS="1").splitlines()
        assert lines[compiled_count:] == ["[0. 2.]"]


def is_open(path):
    """Whether this process has a file descriptor for `path`."""
    return Path(path).resolve() in {link.resolve() for link in Path("/proc/self/fd").iterdir()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_deleted_net_releases_thread_and_database_immediately():
    write_project(5000, "")
    jitcaffe.Net("net.prototxt", jitcaffe.TRAIN).forward()  # numba's compiler keeps its callers' frames in cycles
    gc.collect()
    gc.disable()
    try:
        before = set(threading.enumerate())
        net = jitcaffe.Net("net.prototxt", jitcaffe.TRAIN)
        net.forward()
        loaders = [thread for thread in set(threading.enumerate()) - before if thread.name == "jitcaffe loader"]
        assert loaders and is_open("db/data.mdb")
        del net
        assert not any(thread.is_alive() for thread in loaders)
        assert not is_open("db/data.mdb")
    finally:
        gc.enable()


def test_solver_continues_after_keyboard_interrupt():
    write_project(4, "")
    script = """
import os, signal, threading, jitcaffe
signal.signal(signal.SIGINT, signal.default_int_handler)
solver = jitcaffe.get_solver("solver.prototxt")
solver.step(2)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    solver.step(10**9)
except KeyboardInterrupt:
    interrupted_iteration = solver.iter
solver.step(3)
print(solver.iter - interrupted_iteration)
"""
    assert run_python(script) == "3\n"
