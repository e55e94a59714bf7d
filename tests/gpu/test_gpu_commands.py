"""`-gpu` and `solver_mode: GPU`, in one process and under MPI."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from processes import TRAIN_COMMAND, read_flat_weights, run_process

from jitcaffe import cluster, devices
from jitcaffe.cli import device_flags, main
from jitcaffe.data.image_codec import encode_image
from jitcaffe.errors import ResourceError
from jitcaffe.kernels.runtime.device_context import current_device
from jitcaffe.proto.caffe_pb2 import SolverParameter

LAYERS = """
layer { name: "fit" type: "InnerProduct" bottom: "x" top: "guess"
        inner_product_param { num_output: 2 weight_filler { type: "gaussian" std: 0.1 } } }
"""
NET = f"""
layer {{ name: "feed" type: "DummyData" top: "x" top: "y"
         dummy_data_param {{ shape {{ dim: [2, 3, 1, 2] }} shape {{ dim: [2, 2] }}
                            data_filler {{ type: "uniform" }} }} }}
{LAYERS}
layer {{ name: "loss" type: "EuclideanLoss" bottom: "guess" bottom: "y" top: "loss" }}
"""
WEIGHTS = "run_iter_3.caffemodel"


def write_solver(extra_settings=""):
    settings = 'base_lr: 0.1 momentum: 0.9 lr_policy: "fixed" max_iter: 3 random_seed: 1 snapshot_prefix: "run"'
    Path("solver.prototxt").write_text(f'net: "net.prototxt" {settings} {extra_settings}')


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "jitcaffe")
    Path("net.prototxt").write_text(NET)
    write_solver()
    monkeypatch.setattr(devices._device_selection, "number", 0)
    devices.warn_cpu_fallback.cache_clear()


@pytest.fixture
def run_command(capsys):
    def command(line, status=0):
        devices.set_mode_cpu()
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize("flag, setting", [("-gpu 0", "solver_mode: CPU"), ("", "solver_mode: GPU device_id: 0")])
def test_gpu_training_matches_cpu_weights(run_command, cuda_device, flag, setting):
    assert "Use CPU." in run_command("train -solver solver.prototxt") and current_device.gpu is None
    expected = read_flat_weights(Path(WEIGHTS).rename("cpu.caffemodel"))
    write_solver(setting)
    log = run_command(f"train -solver solver.prototxt {flag}")
    assert "Using GPUs 0\n" in log and f"GPU 0: {cuda_device.name}\n" in log and current_device.gpu is cuda_device
    np.testing.assert_allclose(read_flat_weights(WEIGHTS), expected, atol=1e-5)


def test_inference_commands_accept_gpu_flag(run_command, cuda_device):
    run_command("train -solver solver.prototxt")
    Path("deploy.prototxt").write_text(f'input: "x" input_shape {{ dim: [1, 3, 1, 2] }} {LAYERS}')
    Path("a.png").write_bytes(encode_image(np.full((1, 2, 3), 9, np.uint8), "png"))
    predict = f"predict a.png -model deploy.prototxt -weights {WEIGHTS}"
    for line, expected in {
        f"test -model net.prototxt -weights {WEIGHTS} -iterations 1 -gpu 0,1": "] loss = ",
        f"extract_features {WEIGHTS} net.prototxt guess db 1 lmdb GPU DEVICE_ID=0": "features of 2 query images",
        f"{predict} -gpu 0": run_command(predict).splitlines()[-1],
        "device_query -gpu 0": f"Number of multiprocessors:     {cuda_device.multiprocessors}\n",
    }.items():
        output = run_command(line)
        assert expected in output and "Use GPU with device ID 0" in output and current_device.gpu is cuda_device
    assert run_command("device_query -gpu all").count("Total global memory:") == devices.get_gpu_count()


def test_time_synchronizes_device_and_lists_kernels(run_command, cuda_device, monkeypatch):
    clock, wait = [0], cuda_device.synchronize
    monkeypatch.setattr(cuda_device, "synchronize", lambda: clock.append(clock[-1] + 1) or wait())
    monkeypatch.setattr("jitcaffe.timer.time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    monkeypatch.setattr("jitcaffe.lab.peak._measure_gpu_peaks", lambda *_: [1e9, 1e9])
    log = run_command("time -model net.prototxt -iterations 1 -gpu 0 -trace trace.json")
    assert "Average Forward pass: 1000 ms." in log and "Average Backward pass: 1000 ms." in log
    assert "inner_product.dw" in {event["cat"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}


@pytest.mark.parametrize(
    "line, setting, cause",
    [
        ("train -solver solver.prototxt -gpu 99", "", "there is no GPU 99"),
        ("train -solver solver.prototxt", "solver_mode: GPU device_id: 99", "there is no GPU 99"),
        (
            "train -solver solver.prototxt -gpu 0,0,0",
            "",
            "mpiexec -n 3 jitcaffe train -solver solver.prototxt -gpu 0,0,0",
        ),
        ("time -model net.prototxt -gpu 99", "", "there is no GPU 99"),
        ("device_query -gpu 0,99", "", "there is no GPU 99"),
        ("extract_features w net.prototxt guess db 1 lmdb GPU 99", "", "there is no GPU 99"),
    ],
)
def test_unavailable_gpu_raises(run_command, line, setting, cause):
    write_solver(setting)
    assert re.fullmatch(rf"jitcaffe \w+: error: .*{cause}.*", run_command(line, status=1).splitlines()[-1])


@pytest.mark.parametrize("gpu_list", ["first", "0,", "-1", "0.5", "0,all"])
def test_malformed_gpu_list_is_rejected(gpu_list, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["device_query", "-gpu", gpu_list])
    assert "must be `all`, or GPUs' numbers" in capsys.readouterr().err


def test_missing_gpu_fails_flag_but_not_solver_mode(run_command, monkeypatch):
    monkeypatch.setattr("numba.cuda.gpus", [])
    assert "detects no GPU" in run_command("train -solver solver.prototxt -gpu all", status=1)
    write_solver("solver_mode: GPU device_id: 2")
    assert (
        run_command("train -solver solver.prototxt").count("running on the CPU: the NVIDIA driver detects no GPU") == 1
    )
    assert current_device.gpu is None and Path(WEIGHTS).exists()


@pytest.mark.parametrize("flag", ["", "-gpu 7", "-gpu all"])
def test_cpu_only_variable_overrides_gpu_selection(run_command, monkeypatch, flag):
    monkeypatch.setenv("JITCAFFE_CPU_ONLY", "1")
    write_solver("solver_mode: GPU")
    log = run_command(f"train -solver solver.prototxt {flag}")
    assert (
        log.count("running on the CPU: JITCAFFE_CPU_ONLY is set") == 1
        and "Use CPU." in log
        and current_device.gpu is None
    )


@pytest.mark.parametrize(
    "flag, settings, expected",
    [
        ("3,1", {}, [3, 1]),
        ("2,2", {}, [2, 2]),
        ("all", {}, [0, 1]),
        (None, {"solver_mode": "GPU", "device_id": 2}, [2, 3]),
        (None, {}, []),
    ],
)
def test_local_ranks_get_one_gpu_each(flag, settings, expected, monkeypatch, caplog):
    selected_ids = []
    monkeypatch.setattr(devices, "get_gpu_count", lambda: 4)
    monkeypatch.setattr(devices, "set_device", selected_ids.append)
    for rank in range(2):
        monkeypatch.setattr(cluster, "_joined_cluster", SimpleNamespace(count=6, local_rank=rank, local_count=2))
        device_flags.use_training_device(SimpleNamespace(gpu=flag), SolverParameter(**settings))
    assert selected_ids == expected
    assert ("stay idle: 2, 3" in caplog.text) == (flag == "all")
    with pytest.raises(ResourceError, match="this host has 2 ranks, but -gpu 0 gives 1"):
        device_flags.use_training_device(SimpleNamespace(gpu="0"), SolverParameter())


def test_two_gpu_ranks_match_two_cpu_ranks():
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    assert mpiexec, "this test needs mpiexec: pip install mpich"
    weights = []
    for flags, expected_line in ([], "Use CPU."), (["-gpu", "0,0"], "Using GPUs 0"):
        result = run_process([mpiexec, "-n", "2", *TRAIN_COMMAND, *flags], GLOG_minloglevel="0")
        assert result.returncode == 0 and expected_line in result.stderr, result.stderr
        weights.append(read_flat_weights(Path(WEIGHTS).rename(f"{len(weights)}.caffemodel")))
    np.testing.assert_allclose(*weights, atol=1e-5)
