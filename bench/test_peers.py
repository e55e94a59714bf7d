"""The same nets in each other engine that is installed. Their rows are grouped with those of test_nets.py."""

import os
import subprocess
import time

import nets
import numpy as np
import pytest
from conftest import PEER_SCRIPT

import jitcaffe
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count


class PeerClock:
    """A timer that excludes the latency of the pipes to and from the peer's process."""

    excluded_seconds = 0.0

    @classmethod
    def now(cls):
        return time.perf_counter() - cls.excluded_seconds

    @classmethod
    def run_once(cls, process):
        start = time.perf_counter()
        print(file=process.stdin, flush=True)
        seconds = float(process.stdout.readline())
        cls.excluded_seconds += time.perf_counter() - start - seconds


@pytest.mark.peer
@pytest.mark.benchmark(timer=PeerClock.now)
@pytest.mark.parametrize("name, batch_size", nets.INFERENCE_WORKLOADS)
def test_peer(benchmark, model_directory, tmp_path, engine, name, batch_size):
    python, module = engine
    prototxt, caffemodel = nets.write_model_files(name, model_directory, batch_size)
    onnx_path = model_directory / f"{name}.onnx"
    net = jitcaffe.Net(prototxt, jitcaffe.TEST, weights=caffemodel)
    if module != "caffe" and not onnx_path.exists():
        pytest.importorskip("onnx")
        pytest.importorskip("jitcaffe.export").to_onnx(net, onnx_path, check=False)
    nets.write_random_inputs(net)
    np.save(tmp_path / "images.npy", net.blobs["data"].read())
    expected = net.forward()["prob"]
    threads = str(get_thread_count())
    command = [python, PEER_SCRIPT, module, prototxt, caffemodel, onnx_path, threads, "images.npy", "output.npy"]
    environment = {**os.environ, "GLOG_minloglevel": "2", "OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as process:
        PeerClock.run_once(process)
        output = np.load(tmp_path / "output.npy").reshape(expected.shape)
        np.testing.assert_allclose(output, expected, atol=0.01 * expected.max())
        benchmark.group = f"{name}, batch of {batch_size}"
        benchmark(PeerClock.run_once, process)
