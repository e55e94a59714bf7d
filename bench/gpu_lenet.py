"""Train LeNet from an LMDB with `jitcaffe train -gpu 0`, and compare its test accuracy with the CPU's.

python bench/gpu_lenet.py [DIRECTORY of MNIST-format files]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ITERATIONS = 1000
MAX_ACCURACY_LOSS = 0.005  # rounding errors make two runs diverge, as a different seed would
ACCURACY_LAYER = 'layer { name: "accuracy" type: "Accuracy" bottom: "scores" bottom: "label" top: "accuracy" }'


def run_command(*arguments):
    result = subprocess.run([sys.executable, "-m", "jitcaffe", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stderr


def train_and_test(directory, device_flags):
    start = time.perf_counter()
    solver = directory / "solver.prototxt"
    solver.write_text(re.sub(r"max_iter: \d+", f"max_iter: {ITERATIONS}", solver.read_text()))
    run_command("train", "-solver", solver, *device_flags)
    seconds = time.perf_counter() - start
    weights = directory / f"lenet_iter_{ITERATIONS}.caffemodel"
    log = run_command(
        "test", "-model", directory / "test.prototxt", "-weights", weights, "-iterations", 20, *device_flags
    )
    return float(re.findall(r"accuracy = ([\d.]+)", log)[-1]), seconds


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_command("demo", *sys.argv[1:], "-iterations", 1, "-output", directory)
        with (directory / "test.prototxt").open("a") as file:
            file.write(ACCURACY_LAYER)
        with (directory / "solver.prototxt").open("a") as file:
            file.write("solver_mode: CPU\n")
        gpu_accuracy, gpu_seconds = train_and_test(directory, ["-gpu", 0])
        cpu_accuracy, cpu_seconds = train_and_test(directory, [])
    print(f"GPU {gpu_accuracy:.4f} in {gpu_seconds:.1f} s, CPU {cpu_accuracy:.4f} in {cpu_seconds:.1f} s")
    return int(gpu_accuracy < cpu_accuracy - MAX_ACCURACY_LOSS)


if __name__ == "__main__":
    sys.exit(main())
