"""Run one engine's part of the comparison in `on_gpu.py`: `python gpu_comparison.py CONFIG.json`.

The config names the engine's module, the workloads and a results directory. For each workload and variant, an .npz
file there receives the engine's outputs and its time in seconds. The PyTorch engine does not import jitcaffe, so it
may run in another Python environment.
"""

import gc
import importlib
import json
import math
import sys
import time
import traceback
from pathlib import Path

import numpy as np

# The learning rate is low so that no net diverges on its one random batch.
SOLVER_SETTINGS = {"base_lr": 1e-6, "momentum": 0.9, "weight_decay": 5e-4}
_WARM_UP_CALLS = 4
_TIMED_ROUNDS = 5
_GRADIENT_SAMPLE_SIZE = 4096  # elements of each gradient that are compared


def generate_parameters(layer):
    """Yield the layer's parameter arrays, seeded by its name. BatchNorm gets a mean of 0 and a variance of 1."""
    rng = np.random.default_rng(list(layer["name"].encode()))
    for index, shape in enumerate(layer["shapes"]):
        if layer["type"] == "BatchNorm":
            yield np.full(shape, index > 0, np.float32)
        elif layer["type"] == "Scale":  # with biases near zero, ResNet's gradients amplify rounding errors sevenfold
            yield 0.4 + 0.4 * rng.random(shape, np.float32)
        else:
            value_range = math.sqrt(24 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
            yield (rng.random(shape, np.float32) - 0.5) * np.float32(value_range)


def generate_batch(workload):
    """Return seeded images and labels."""
    rng = np.random.default_rng(0)
    images = rng.standard_normal(workload["shape"], np.float32)
    labels = rng.integers(10, size=len(images))
    return images, labels


def sample_gradient(gradient):
    """Return a strided sample. The stride is odd, so that it covers every tap of a filter."""
    flat = gradient.reshape(-1)
    stride = max(1, len(flat) // _GRADIENT_SAMPLE_SIZE) | 1
    return flat[::stride]


def measure_seconds(function, synchronize, duration):
    """Return the seconds per call of `function`: the median of rounds that take about `duration` seconds in total.

    `synchronize` is called before and after each round. If `duration` is 0, one call is timed, without a warm-up.
    """

    def time_round(call_count):
        synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize()
        return (time.perf_counter() - start) / call_count

    if not duration:
        return time_round(1)
    time_round(_WARM_UP_CALLS)
    calls_per_round = math.ceil(duration / _TIMED_ROUNDS / time_round(1))
    return float(np.median([time_round(calls_per_round) for _ in range(_TIMED_ROUNDS)]))


def get_result_path(directory, workload, variant):
    return Path(directory, f"{workload['name']}, {variant}.npz")


def save_result(config, workload, variant, result):
    """Write the file atomically, since the process may be killed at its deadline."""
    directory = Path(config["results_directory"])
    directory.mkdir(exist_ok=True)
    partial_path = directory / f"{config['name']}.part.npz"
    np.savez(partial_path, **result)
    partial_path.replace(get_result_path(directory, workload, variant))


def main(config):
    engine = importlib.import_module(config["engine"])
    failure_count = 0
    for workload in config["workloads"]:
        try:
            for variant, result in engine.run_workload(workload, config):
                save_result(config, workload, variant, result)
        except Exception:  # the remaining workloads still run if one exceeds the GPU's memory
            print(f"{workload['name']} failed:\n{traceback.format_exc()}", flush=True)
            failure_count += 1
        gc.collect()
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_text())))
