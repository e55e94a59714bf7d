"""Time each layer case and net case of `workloads` in real Caffe and in jitcaffe, and print jitcaffe's speed-up.

    python bench/beside_caffe.py /path/to/caffe/python [-k Softmax]

The exit status is 1 if jitcaffe is slower in any case. Real Caffe's interpreter runs this too, so it must run on
Python 3.6.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time

from workloads.layer_cases import LAYER_CASES, load_net, run_pass
from workloads.net_cases import DATA_CASES, NET_CASES, NetCase

ALL_CASES = LAYER_CASES + DATA_CASES + NET_CASES
SCRIPT_PATH = os.path.abspath(__file__)
MIN_RUNS = 5


def measure_min_seconds(net, direction, duration):
    times = []
    end = time.perf_counter() + duration
    while len(times) < MIN_RUNS or time.perf_counter() < end:
        if direction == "backward" and net.layer_dict["subject"].type == "HingeLoss":
            run_pass(net, "forward")  # Caffe's backward pass overwrites the diff that this writes
        start = time.perf_counter()
        run_pass(net, direction)
        times.append(time.perf_counter() - start)
    return min(times)


def measure_steady_state_seconds(net, direction, duration):
    """Return the minimum of three means, since a single pass may find its batch already prefetched."""
    means = []
    for _ in range(4):
        run_count = 0
        start = time.perf_counter()
        while run_count < MIN_RUNS or time.perf_counter() < start + duration:
            run_pass(net, direction)
            run_count += 1
        means.append((time.perf_counter() - start) / run_count)
    return min(means[1:])  # the first round drains the prefetch queue


def measure_first_pass_seconds(caffe, case):
    """Time one pass and the closing of the file. Caffe's HDF5Output aborts in a second pass."""
    net = load_net(caffe, case.prototxt)
    net.blobs["data"].data[...] = 1
    start = time.perf_counter()
    run_pass(net, "forward")
    del net
    seconds = time.perf_counter() - start
    os.remove("out.h5")  # otherwise Caffe would replace it during set-up, and jitcaffe in the timed pass
    return seconds


def measure_case(module, case, duration):
    """Return the seconds by direction in the pycaffe named `module`, or an empty dict if it lacks the layer type."""
    caffe = importlib.import_module(module)
    if case.layer_type not in ["net", *caffe.layer_type_list()]:
        return {}
    if case.layer_type == "HDF5Output":
        return {"forward": min(measure_first_pass_seconds(caffe, case) for _ in range(4 * MIN_RUNS))}
    timer = measure_steady_state_seconds if isinstance(case, NetCase) else measure_min_seconds
    return {direction: timer(case.create_net(caffe, direction), direction, duration) for direction in case.directions}


def measure_in_caffe(python, case, duration):
    """Measure `case` in a new process, since Caffe aborts on errors. Return None if it fails."""
    command = [python, SCRIPT_PATH, "--only", case.name, "--seconds", str(duration), python]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "GLOG_minloglevel": "2"})
    if result.returncode:
        print(f"{case.name}: real Caffe failed:\n{result.stderr[:600]}", file=sys.stderr)
        return None
    return json.loads(result.stdout)


def compare_cases(python, cases, duration):
    """Print the times, and return whether every case ran and jitcaffe was never slower."""
    print(f"{'layer':32}{'pass':10}{'Caffe ms':>10}{'jitcaffe ms':>13}{'speed-up':>10}")
    passed = True
    for case in cases:
        caffe_times = measure_in_caffe(python, case, duration)
        passed &= caffe_times is not None
        for direction, seconds in measure_case("jitcaffe", case, duration).items():
            caffe_cell = speedup_cell = "-"
            caffe_seconds = (caffe_times or {}).get(direction)
            if caffe_seconds:
                caffe_cell = f"{caffe_seconds * 1e3:.3f}"
                speedup_cell = f"{caffe_seconds / seconds:.2f}"
                passed &= seconds <= caffe_seconds
            print(f"{case.name:32}{direction:10}{caffe_cell:>10}{seconds * 1e3:13.3f}{speedup_cell:>10}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="an interpreter in which `import caffe` gives real Caffe")
    parser.add_argument("-k", action="append", metavar="TEXT", help="select cases by substring; may be repeated")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to time each pass; the minimum counts")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        case = next(case for case in ALL_CASES if case.name == options.only)
        print(json.dumps(measure_case("caffe", case, options.seconds)))
        return 0
    cases = [case for case in ALL_CASES if any(text in case.name for text in options.k or [""])]
    if not cases:
        parser.error("no case matches -k")
    python = os.path.abspath(shutil.which(options.python) or options.python)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if any(isinstance(case, NetCase) for case in cases):
            importlib.import_module("workloads.datasets").write_data_layer_files()
        return 0 if compare_cases(python, cases, options.seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
