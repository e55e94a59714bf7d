"""Memory use is bounded in long runs. Each test measures the anonymous resident memory of a subprocess."""

import sys

import pytest
from processes import run_python, write_project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MEASUREMENT_SCRIPT = """
import re, numpy as np, jitcaffe
jitcaffe.init_log(2)
def read_resident_mebibytes():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
def print_growth(work, warm_up_count, measured_count):
    work(warm_up_count)
    before = read_resident_mebibytes()
    work(measured_count)
    print(read_resident_mebibytes() - before)
"""


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_measurement(script):
    return float(run_python(MEASUREMENT_SCRIPT + script, NUMBA_NUM_THREADS="1"))


def test_memory_is_bounded_over_iterations():
    write_project(1, "display: 100 average_loss: 10 test_iter: 1 test_interval: 500")
    assert run_measurement('print_growth(jitcaffe.get_solver("solver.prototxt").step, 2000, 100_000)') < 2


def test_memory_is_bounded_over_reshapes():
    script = """
from jitcaffe import layers as L
spec = jitcaffe.NetSpec()
spec.x = L.Input(shape=dict(dim=[1, 8, 70, 70]))
spec.y = L.Pooling(L.ReLU(L.Convolution(spec.x, num_output=8, kernel_size=3, stride=2), in_place=True), kernel_size=2)
param = spec.to_proto()
param.force_backward = True
net, random = jitcaffe.Net(param, jitcaffe.TEST), np.random.default_rng(0)
def run_iterations(count):
    for _ in range(count):
        net.blobs["x"].reshape(1, 8, *random.integers(10, 70, 2))
        net.forward(), net.backward()
print_growth(run_iterations, 500, 2000)
"""
    assert run_measurement(script) < 6


def test_memory_is_bounded_over_deleted_solvers():
    write_project(4, "", hidden=300)
    script = """
def run_iterations(count):
    for _ in range(count):
        jitcaffe.get_solver("solver.prototxt").step(2)
print_growth(run_iterations, 30, 200)
"""
    assert run_measurement(script) < 10  # each takes 3 MiB


def test_memory_is_bounded_over_database_writes_and_reads():
    script = """
from data_samples import build_data_net, generate_pixels
from jitcaffe.data.database import create_database
record = jitcaffe.io.array_to_datum(generate_pixels(3, 32, 32), 1).SerializeToString()
samples = []
with create_database("db", "lmdb") as put:
    for index in range(50_000):
        put(b"%08d" % index, record)
        samples += [read_resident_mebibytes()] if index % 500 == 0 else []
writing = max(samples[10:]) - max(samples[:10])
net = build_data_net("Data", 'data_param { source: "db" backend: LMDB batch_size: 100 }')
samples = [net.forward() and read_resident_mebibytes() for _ in range(500)]
print(max(writing, max(samples[50:]) - max(samples[:50])))
"""
    assert run_measurement(script) < 10  # of 200 MiB
