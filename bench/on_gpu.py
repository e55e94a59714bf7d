"""Check jitcaffe on this machine's GPU, and compare it with PyTorch and cuDNN, in under ten minutes.

    python bench/on_gpu.py [--torch /path/to/python] [--profile]

The checks run first and concurrently, which also compiles most kernels. Then the engines run one at a time.
The exit status is 1 if a check fails, the engines' outputs differ, or a process times out.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpu_comparison_tables as tables
from gpu_comparison_jitcaffe import NETS, create_workload

from jitcaffe import devices
from jitcaffe.errors import Error

ROOT = Path(__file__).resolve().parents[1]
TRAINING_BATCH_SIZES = {"alexnet": 256, "googlenet": 128, "resnet50": 64, "vgg16": 64}
_CHECKS_TIME_FRACTION = 0.45
_MAX_TEST_SHARDS = 8  # each uses about half a gigabyte of GPU memory
_FAILURE_LOG_LINES = 25
_SANITIZER_COMMAND = "compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"
_SANITIZER_TOOLS = "memcheck", "racecheck"


class BackgroundProcess:
    """Runs `command` in `cwd` with additional environment variables, and logs its output in `log_directory`."""

    def __init__(self, name, command, log_directory, cwd=ROOT, **environment):
        self.name = name
        self._log_path = log_directory / f"{name}.log"
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=cwd, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until(self, deadline):
        """Wait for the exit, or kill the process at `deadline`. Print the outcome, and return whether it succeeded."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.time(), 0))
        status = self._process.poll()
        self.kill()
        verdict = {0: "passed", None: "UNFINISHED"}.get(status, "FAILED")
        line_count = 1 if status == 0 else _FAILURE_LOG_LINES
        last_lines = self._log_path.read_text(errors="replace").splitlines()[-line_count:]
        print(f"{self.name}: {verdict}", *last_lines, sep="\n    ", flush=True)
        return status == 0

    def kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def start_engine(name, workloads, options, directory, arithmetic=None, wrapper=(), **config_overrides):
    """Start jitcaffe with `arithmetic`, or PyTorch if that is None, under the command `wrapper`.

    The process runs in `directory`, because the repository's `caffe` package would shadow an installed one.
    """
    config = {
        "name": name,
        "engine": "gpu_comparison_jitcaffe" if arithmetic else "gpu_comparison_torch",
        "workloads": workloads,
        "results_directory": str(directory),
        "seconds": options.seconds,
        "may_use_cpu": options.tiny,
        "profile": options.profile,
    }
    config_path = directory / f"{name}.json"
    config_path.write_text(json.dumps(config | config_overrides))
    python = sys.executable if arithmetic else options.torch
    command = [*wrapper, python, ROOT / "bench" / "gpu_comparison.py", config_path]
    return BackgroundProcess(name, command, directory, cwd=directory, JITCAFFE_GPU_ARITHMETIC=arithmetic or "")


def create_test_commands(options):
    """Return a pytest command for each shard. Shards are contiguous, since adjacent tests tend to share kernels."""
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest.append("--ignore=tests/gpu/test_gpu_machine_code.py")  # it takes minutes, and uses no GPU
    selection = ["tests/gpu"]
    if options.tiny:
        selection += ["-k", "timer_synchronizes or each_thread_starts"]
    collection = subprocess.run([*pytest, "--collect-only", *selection], cwd=ROOT, capture_output=True, text=True)
    test_ids = [line for line in collection.stdout.splitlines() if line.startswith("tests/") and "::" in line]
    if collection.returncode or not test_ids:
        return [pytest + selection]  # this fails too, and logs the cause
    shard_count = min(len(os.sched_getaffinity(0)), _MAX_TEST_SHARDS)
    shard_size = math.ceil(len(test_ids) / shard_count)
    return [pytest + test_ids[start : start + shard_size] for start in range(0, len(test_ids), shard_size)]


def create_workloads(name, training_batch_size):
    return [create_workload(name, training_batch_size, is_training=True), create_workload(name, 1, is_training=False)]


def start_checks(options, directory):
    """Yield the process of each check."""
    if "checks" in options.skip:
        return
    untimed = {"seconds": 0, "profile": False, "results_directory": str(directory / "untimed")}
    if options.runs_comparison:
        # Small batches show that each net runs, and compile its kernels into the disk cache.
        workloads = [workload for name in options.nets for workload in create_workloads(name, 2)]
        for arithmetic in options.arithmetic:
            yield start_engine(f"small batches in {arithmetic}", workloads, options, directory, arithmetic, **untimed)
    for number, command in enumerate(create_test_commands(options), 1):
        yield BackgroundProcess(f"tests, part {number}", command, directory)
    if not options.tiny:
        yield BackgroundProcess("LeNet", [sys.executable, ROOT / "bench" / "gpu_lenet.py"], directory)
    for number, arguments in enumerate(options.check, 1):
        command = [sys.executable, *shlex.split(arguments)]
        yield BackgroundProcess(f"outside check {number}", command, directory, cwd=Path.cwd())
    if not shutil.which(_SANITIZER_COMMAND[0]):
        print("compute-sanitizer is not on PATH, so no memory check is run.")
        return
    workloads = [create_workload("tiny", 2, is_training=True), *create_workloads("small", 4)]
    for arithmetic, tool in itertools.product(options.arithmetic, _SANITIZER_TOOLS):
        wrapper = *_SANITIZER_COMMAND, "--tool", tool
        yield start_engine(f"{tool} in {arithmetic}", workloads, options, directory, arithmetic, wrapper, **untimed)


def print_results(directory, workloads, arithmetics):
    """Print the profiles and the tables, and return whether the engines' outputs agree."""
    for workload, arithmetic in itertools.product(workloads, arithmetics):
        result = tables.load_result(directory, workload, arithmetic)
        if "profile" in result:
            print(f"\n{workload['name']} in {arithmetic}\n{result['profile']}")
    error_table, outputs_agree = tables.check_agreement(directory, workloads, arithmetics)
    reference_engine = tables.load_result(directory, workloads[0], tables.REFERENCE_VARIANT).get("engine", "PyTorch")
    print(f"\nRelative errors against {reference_engine}, in float32\n{error_table}")
    print(f"\n{tables.format_time_table(directory, workloads, arithmetics)}")
    return outputs_agree


def run_comparison(options, directory, deadline, exit_stack):
    """Run the engines one at a time, and return whether all succeeded and their outputs agree."""
    workloads = []
    for name in options.nets:
        batch_size = 2 if options.tiny else TRAINING_BATCH_SIZES.get(name, 64)
        workloads.append(create_workload(name, batch_size, is_training=True))
    workloads += [create_workload(name, 1, is_training=False) for name in options.nets]
    arithmetics = [None, *options.arithmetic]  # None selects PyTorch
    all_succeeded = True
    for index, arithmetic in enumerate(arithmetics):
        process = start_engine(arithmetic or "PyTorch", workloads, options, directory, arithmetic)
        exit_stack.callback(process.kill)
        time_fraction = min(1, 2 / (len(arithmetics) - index))  # so an engine that hangs leaves time for the others
        timeout = (deadline - time.time()) * time_fraction
        all_succeeded &= process.wait_until(time.time() + timeout)
    outputs_agree = print_results(directory, workloads, options.arithmetic)
    return all_succeeded and outputs_agree


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--torch", default=sys.executable, metavar="PYTHON", help="an interpreter with PyTorch (default: this one)")
    add("--check", action="append", default=[], metavar="'SCRIPT [FLAGS]'", help="an extra check; may be repeated")
    add("--skip", choices=("checks", "race"), action="append", default=[], help="race is the comparison with PyTorch")
    add("--nets", nargs="+", choices=NETS, help=f"default: {' '.join(TRAINING_BATCH_SIZES)}")
    add("--arithmetic", nargs="+", choices=devices.ARITHMETIC_MODES, help="default: the GPU's default")
    add("--profile", action="store_true", help="also list the time of each of jitcaffe's passes")
    add("--minutes", type=float, default=9.5, help="the timeout of the whole run (default: 9.5)")
    add("--seconds", type=float, help="how long each variant is timed (default: 1)")
    add(
        "--folder",
        metavar="DIRECTORY",
        type=Path,
        help="the parent of the directory of logs and results (default: the temporary one)",
    )
    add("--tiny", action="store_true", help="test this script on a tiny net; it also runs with NUMBA_ENABLE_CUDASIM=1")
    options = parser.parse_args()
    options.runs_comparison = "race" not in options.skip
    if not options.nets:
        options.nets = ["tiny"] if options.tiny else list(TRAINING_BATCH_SIZES)
    if options.seconds is None:
        options.seconds = 0.0 if options.tiny else 1.0
    if not (python := shutil.which(options.torch)):
        parser.error(f"there is no program {options.torch}")
    options.torch = os.path.abspath(python)
    return options


def main():
    options = parse_options()
    start_time = time.time()
    os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "0")  # otherwise the tests may fall back to the simulator
    is_simulated = os.environ["NUMBA_ENABLE_CUDASIM"] != "0"
    is_cpu_only = os.environ.get("JITCAFFE_CPU_ONLY", "0") not in ("", "0")
    if (is_simulated or is_cpu_only) and not options.tiny:
        return "With NUMBA_ENABLE_CUDASIM or JITCAFFE_CPU_ONLY set, only --tiny can run."
    try:
        gpu = devices.open_selected_device()
    except Error as error:
        return f"There is no GPU to check: {error}"
    options.arithmetic = options.arithmetic or [gpu.arithmetic]
    directory = Path(tempfile.mkdtemp(prefix="jitcaffe-gpu-", dir=options.folder)).resolve()
    print(f"{gpu}, compute capability {gpu.capability}. Logs are in {directory}", flush=True)
    if options.tiny:
        print("The times of --tiny are not meaningful.")
    timeout = 60 * options.minutes
    checks_timeout = timeout * _CHECKS_TIME_FRACTION if options.runs_comparison else timeout
    with contextlib.ExitStack() as exit_stack:
        processes = []
        for process in start_checks(options, directory):
            exit_stack.callback(process.kill)
            processes.append(process)
        outcomes = [process.wait_until(start_time + checks_timeout) for process in processes]
        if options.runs_comparison:
            outcomes.append(run_comparison(options, directory, start_time + timeout, exit_stack))
    print(f"\n{'PASSED' if all(outcomes) else 'FAILED'} after {time.time() - start_time:.0f} s.")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
