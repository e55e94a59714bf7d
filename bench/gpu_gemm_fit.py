"""Fit the constants of the warpgroup GEMM's cost model to the measurements of `gpu_gemm_sweep.py`.

It needs the `cuda` extra, but no GPU.

    python bench/gpu_gemm_fit.py MEASUREMENTS.json

It prints the constants, and the total time of each workload under the model's choices and under the best ones.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from jitcaffe.kernels.cuda.operands import AccessPattern, GemmSize
from jitcaffe.kernels.cuda.warpgroup.cost_model import (
    COSTS,
    WarpgroupConfig,
    Workload,
    estimate_launch_times,
    estimate_time,
)
from jitcaffe.kernels.cuda.warpgroup.pipeline import WarpgroupTile

SCALE_STEPS = 1.5, 1.2, 1.08, 1.03  # of the coordinate search
MAX_SAMPLES = 1500


def decode_timing(timing):
    size, a_access, b_access, *others = timing["workload"]
    tile, *choices = timing["config"]
    workload = Workload(GemmSize(*size), AccessPattern(*a_access), AccessPattern(*b_access), *others)
    return workload, WarpgroupConfig(WarpgroupTile(*tile), *choices), timing["times"]


def compute_error(costs, samples):
    """The mean squared logarithm of estimated over measured time, over all launches."""
    estimates = np.array([estimate_launch_times(workload, config, costs) for workload, config, _ in samples])
    measurements = np.array([times for _, _, times in samples])
    is_launched = (estimates > 0) & (measurements > 0)
    return np.mean(np.log(estimates[is_launched] / measurements[is_launched]) ** 2)


def fit_costs(samples):
    costs, error = COSTS, compute_error(COSTS, samples)
    for step in SCALE_STEPS * 2:
        for name in costs._fields:
            for factor in step, 1 / step:
                while True:
                    candidate = costs._replace(**{name: float(f"{getattr(costs, name) * factor:.3g}")})
                    candidate_error = compute_error(candidate, samples)
                    if candidate_error >= error * 0.9995:
                        break
                    costs, error = candidate, candidate_error
    return costs, error


def get_total_time(workload, config, times):
    return sum(times[1:] if workload.is_b_constant else times)


def main(path):
    gemms = json.loads(Path(path).read_text())
    timings = [list(map(decode_timing, gemm["timings"])) for gemm in gemms]
    samples = [timing for candidates in timings for timing in candidates]
    costs, error = fit_costs(samples[:: len(samples) // MAX_SAMPLES + 1])
    print(f"{costs}\nRMS error of the estimates: {np.sqrt(error):.1%}")
    totals = defaultdict(lambda: np.zeros(2))
    for gemm, candidates in zip(gemms, timings, strict=True):
        chosen = min(candidates, key=lambda timing: estimate_time(*timing[:2], costs))
        best_time = min(get_total_time(*timing) for timing in candidates)
        totals[gemm["workload"]] += gemm["count"] * np.array([get_total_time(*chosen), best_time]) / 1000
    for workload, (chosen_time, best_time) in totals.items():
        print(f"{workload}: chosen {chosen_time:.3f} ms, best {best_time:.3f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
