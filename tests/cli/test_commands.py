"""The command line: flags, `train`, `test`, `time`, `device_query` and the upgrade tools."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import NO_GPU_VARIABLES, create_environment
from solver_samples import create_solver_definition

from jitcaffe import formats
from jitcaffe.cli import COMMANDS, main
from jitcaffe.cli.flags import Parser
from jitcaffe.kernels.cpu.runtime.jit import compile_listeners
from jitcaffe.proto.caffe_pb2 import NetParameter, SolverParameter, V1LayerParameter
from jitcaffe.solvers import Solver

NET = """
layer { name: "feed" type: "DummyData" top: "x" top: "y"
        dummy_data_param { shape { dim: 2 dim: 5 } shape { dim: 2 dim: 1 } data_filler { value: 1 } } }
layer { name: "fit" type: "InnerProduct" bottom: "x" top: "guess" inner_product_param { num_output: 1 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "guess" bottom: "y" top: "loss" }
layer { name: "extra" type: "ReLU" bottom: "y" top: "extra" include { stage: "more" min_level: 1 } }
"""
GLOG_LINE = re.compile(r"[IW]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] ")


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "jitcaffe")
    Path("net.prototxt").write_text(NET)
    formats.write_text("solver.prototxt", create_solver_definition("max_iter: 4 display: 2", NET))


@pytest.fixture
def run_command(capsys):
    def command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr().err

    return command


def call_at_iteration(monkeypatch, iteration, action):
    update = Solver.apply_update
    monkeypatch.setattr(Solver, "apply_update", lambda self: (self.iter == iteration and action(), update(self)))


def list_snapshot_iterations():
    return sorted(int(path.stem.split("_")[-1]) for path in Path().glob("*.solverstate"))


@pytest.mark.parametrize(
    "command_line, size, shuffle",
    [
        ("a -size 3 b -shuffle", 3, True),
        ("--size=-3 --shuffle=false a b", -3, False),
        ("-size=3 a --shuffle -noshuffle b", 3, False),
        ("--size -3 -shuffle=1 -logtostderr=1 a b", -3, True),
    ],
)
def test_flags_accept_gflags_syntax(command_line, size, shuffle):
    parser = Parser()
    parser.add_argument("--size", type=int)
    parser.add_argument("--shuffle", action="store_true")
    parser.add_argument("paths", nargs=2)
    parsed = parser.parse_flags(command_line.split())
    assert (parsed.size, parsed.shuffle, parsed.paths) == (size, shuffle, ["a", "b"])


@pytest.mark.parametrize(
    "line, cause",
    [
        ("train", "--solver"),
        ("train -solver", "expected one argument"),
        ("train -sovler x", "did you mean 'solver'"),
        ("time -model x -iterations 0", "at least 1"),
        ("time -model x -logtostderr=maybe", "true or false"),
    ],
)
def test_invalid_flag_prints_one_error_line(line, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "-help"])
    assert f"usage: jitcaffe {name}" in capsys.readouterr().out


def test_unknown_command_suggests_nearest(run_command):
    assert "did you mean 'train'" in run_command("trian", status=2)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("train -solver nowhere.prototxt", "nowhere.prototxt"),
        ("-gpu 0,1 train -solver solver.prototxt", "mpiexec -n 2 jitcaffe train -solver solver.prototxt -gpu 0,1"),
        ("train -solver solver.prototxt -snapshot a -weights b", "not both"),
        ("train -solver solver.prototxt -log_dir nowhere", "nowhere"),
        ("test -model net.prototxt -weights=", "-weights is empty"),
        ("upgrade_net_proto_binary net.prototxt out", "net.prototxt"),
    ],
)
def test_error_is_last_log_line(run_command, line, cause):
    assert re.fullmatch(rf"jitcaffe \w+: error: .*{cause}.*", run_command(line, status=1).splitlines()[-1])


def test_test_command_reproduces_training_loss(run_command):
    log = run_command("train --solver=solver.prototxt -log_dir .")
    assert all(map(GLOG_LINE.match, log.splitlines()))
    assert Path("caffe.INFO").read_text().endswith(log)
    [loss] = re.findall(r"Iteration 4, loss = (\S+)", log)
    test_log = run_command(
        "test -model net.prototxt -weights run_iter_4.caffemodel -iterations 2 -stage a,more -level 1"
    )
    assert f"Batch 1, loss = {loss}\n" in test_log
    assert f"] loss = {loss} (* 1 = {loss} loss)\n" in test_log
    assert "] extra = 1\n" in test_log
    assert f"iters), loss = {loss}\n" in run_command("train -solver solver.prototxt -weights run_iter_4.caffemodel")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "name, flags, iterations",
    [
        ("SIGINT", "", [2]),
        ("SIGINT", "-sigint_effect none", [4]),
        ("SIGINT", "-sigint_effect snapshot", [2, 4]),
        ("SIGHUP", "", [2, 4]),
        ("SIGHUP", "-sighup_effect stop", [2]),
        ("SIGTERM", "", [2]),
    ],
)
def test_signal_triggers_configured_effect(run_command, monkeypatch, name, flags, iterations):
    signal_number = getattr(signal, name)
    handler = signal.getsignal(signal_number)
    call_at_iteration(monkeypatch, 1, lambda: signal.raise_signal(signal_number))
    run_command(f"train -solver solver.prototxt {flags}", status=143 if name == "SIGTERM" else 0)
    assert list_snapshot_iterations() == iterations
    assert signal.getsignal(signal_number) == handler


def test_snapshot_latest_starts_at_zero_then_resumes_highest_iteration(run_command):
    formats.write_text("solver.prototxt", create_solver_definition("max_iter: 10 snapshot: 9", NET))
    assert "starting at iteration 0" in run_command("train -solver solver.prototxt -snapshot latest")
    assert "Resuming from run_iter_10.solverstate" in run_command("train -solver solver.prototxt -snapshot latest")


def test_tty_shows_progress_bar_and_one_compilation_notice(run_command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    call_at_iteration(monkeypatch, 1, lambda: [listener(name) for listener in compile_listeners for name in "ab"])
    output = run_command("train -solver solver.prototxt")
    assert "Training" in output and "Iteration 4, loss" in output and not GLOG_LINE.search(output)
    assert output.count("Compiling kernels") == 1


def test_gpu_solver_mode_falls_back_to_cpu_with_warning():
    formats.write_text("solver.prototxt", create_solver_definition("max_iter: 1 solver_mode: GPU", NET))
    command = [sys.executable, "-m", "jitcaffe", "train", "-solver", "solver.prototxt"]
    variables = create_environment(GLOG_minloglevel="1", **NO_GPU_VARIABLES)
    [line] = subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stderr.splitlines()
    assert GLOG_LINE.match(line) and "running on the CPU" in line
    assert list_snapshot_iterations() == [1]


def test_time_reports_per_layer_and_total_timings(run_command):
    log = run_command("time -model net.prototxt -iterations 2")
    rows = re.findall(r"(\w+)\t(\w+): \S+ ms\.", log)
    assert rows == [(name, direction) for name in ("feed", "fit", "loss") for direction in ("forward", "backward")]
    assert re.findall(r"Average (.*): \S+ ms", log) == ["Forward pass", "Backward pass", "Forward-Backward"]


def test_device_query_reports_thread_count(run_command):
    assert re.search(r"Threads: +[1-9]", run_command("device_query"))


def test_upgrade_commands_convert_v1_nets(run_command):
    old = NetParameter(layers=[{"name": "fit", "type": V1LayerParameter.INNER_PRODUCT, "blobs": [{"data": [1, 2]}]}])
    Path("old.caffemodel").write_bytes(old.SerializeToString())
    formats.write_text("old.prototxt", old)
    run_command("upgrade_net_proto_binary old.caffemodel new.caffemodel")
    run_command("upgrade_net_proto_text old.prototxt old.prototxt")
    expected = NetParameter(layer=[{"name": "fit", "type": "InnerProduct", "blobs": [{"data": [1, 2]}]}])
    assert NetParameter.FromString(Path("new.caffemodel").read_bytes()) == expected
    assert formats.read_text("old.prototxt", NetParameter) == expected
    assert "already in the latest format" in run_command("upgrade_net_proto_text old.prototxt again.prototxt")


@pytest.mark.parametrize("seed", range(6))
def test_wire_level_upgrade_matches_parsed_upgrade(run_command, seed):
    random = np.random.default_rng(seed)
    old = NetParameter(name="net")
    for index in range(4):
        blobs = [{"num": 1, "data": random.random(random.integers(300)).tolist()} for _ in range(random.integers(3))]
        if seed % 3 == 0:
            old.layers.add(layer={"name": str(index), "type": "conv", "blobs": blobs})
        elif seed % 3 == 1:
            old.layers.add(name=str(index), type="CONVOLUTION", blobs=blobs)
        else:
            old.layer.add(name=str(index), type="Convolution", blobs=blobs)
    Path("old").write_bytes(old.SerializeToString())
    run_command("upgrade_net_proto_binary old new")
    assert Path("new").read_bytes() == formats.upgrade_net(old).SerializeToString()
    Path("old").write_bytes(old.SerializeToString()[:-1])
    assert "truncated" in run_command("upgrade_net_proto_binary old new", status=1)


def test_solver_upgrade_adds_no_fields(run_command):
    Path("old.prototxt").write_text("solver_type: ADAGRAD")
    run_command("upgrade_solver_proto_text old.prototxt new.prototxt")
    assert formats.read_text("new.prototxt", SolverParameter) == SolverParameter(type="AdaGrad")
