"""Time the warpgroup GEMM's configurations on every GEMM of some nets, and score the cost model's choices.

    python bench/gpu_gemm_sweep.py MEASUREMENTS.json [NET:BATCH ...]

A batch of 1 means inference, and any other a training step. `gpu_gemm_fit.py` fits the cost model to the file.
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import nets
import numpy as np

import jitcaffe
from jitcaffe.devices import get_backend
from jitcaffe.kernels.cuda import gemm, tiled_gemm
from jitcaffe.kernels.cuda.operands import Operand
from jitcaffe.kernels.cuda.runtime import linking
from jitcaffe.kernels.cuda.warpgroup import cost_model
from jitcaffe.kernels.cuda.warpgroup.gemm import multiply_in_warpgroups
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.runtime.memory import allocate_zeros, get_null_pointer, wrap_array
from jitcaffe.kernels.runtime.workspace import Workspace
from jitcaffe.net import get_executor

DEFAULT_WORKLOADS = [
    *("alexnet:256", "googlenet:128", "resnet50:64", "vgg16:64"),
    *("alexnet:1", "googlenet:1", "resnet50:1", "vgg16:1"),
]
MAX_CONFIGS = 12  # for each GEMM; those with the lowest estimates
MAX_ELEMENTS = 1 << 28  # of an operand
MAX_FMA_MULTIPLY_ADDS = 1 << 28  # the FMA kernel is timed up to this size


def collect_gemms(workload):
    """Count each (a, b, c, groups, has_residual, is_b_constant) of a net. Operands have no memory, and nothing runs."""
    name, batch = workload.split(":")
    gemms = Counter()

    def record_gemm(a, b, c, epilogue, groups=1, is_b_constant=False):
        operands = (operand._replace(start=None) for operand in (a, b, c))
        gemms[*operands, groups, bool(epilogue.residual), is_b_constant] += 1
        return cost_model.choose_warpgroup_config(a, b, c, epilogue, groups, is_b_constant)

    is_training = batch != "1"
    net = jitcaffe.Net(
        nets.create_definition(name, int(batch), is_training), jitcaffe.TRAIN if is_training else jitcaffe.TEST
    )
    with mock.patch.object(gemm, "choose_warpgroup_config", record_gemm), mock.patch.object(linking, "CudaExecutable"):
        for segment in get_executor(net).get_segments(0, len(net.layers) - 1):
            segment.get_forward_program(get_backend(), is_training)
            if is_training:
                segment.get_plan(get_backend()).get_backward_program(segment.gradient_flags, True, True)
    return gemms


def time_steps(steps, workspace):
    """The microseconds of each step, in the faster of two runs after a warm-up."""
    executable = get_backend().build_executable(steps, workspace)
    executable()
    return (1e6 * np.min([executable.measure_step_seconds() for _ in range(2)], axis=0)).round(2).tolist()


def measure_gemm(description, memory, workspace):
    *layouts, groups, has_residual, is_b_constant = description
    a, b, c = (Operand(start, *layout[1:]) for start, layout in zip(memory, layouts, strict=True))
    epilogue = Epilogue.none(c.start)._replace(residual=b.start if has_residual else get_null_pointer(np.float32))
    workloads = cost_model.list_workloads(a, b, c, epilogue, groups, is_b_constant)
    candidates = [(workload, config) for workload in workloads for config in cost_model.list_configs(workload)]
    candidates.sort(key=lambda candidate: cost_model.estimate_time(*candidate))
    timings = []
    for workload, config in candidates[:MAX_CONFIGS]:
        times = time_steps(multiply_in_warpgroups(config, a, b, c, epilogue, groups), workspace)
        pack_time, gemm_time, reduce_time = (*times, 0)[:3]
        timings.append({"workload": workload, "config": config, "times": [pack_time, gemm_time, reduce_time]})
    size = workloads[0].size
    is_small = size.result_count * size.k <= MAX_FMA_MULTIPLY_ADDS
    fma_times = time_steps(tiled_gemm.multiply(a, b, c, epilogue, groups), workspace) if is_small else []
    return {"size": size, "has_residual": has_residual, "timings": timings, "fma_times": fma_times}


def get_total_time(timing):
    is_b_constant = timing["workload"].is_b_constant
    return sum(timing["times"][1:] if is_b_constant else timing["times"])


def main(path, *workloads):
    jitcaffe.init_log(2)
    os.environ.setdefault("JITCAFFE_GPU_ARITHMETIC", "tf32+bf16")  # `fma` has no warpgroup configurations
    jitcaffe.set_mode_gpu()
    # Random operands, since zeros draw less power and so run at a higher clock rate.
    values = np.resize(np.random.default_rng(0).standard_normal(1_000_003, np.float32), MAX_ELEMENTS)
    memory = wrap_array(values), wrap_array(values), allocate_zeros(MAX_ELEMENTS, np.float32)
    workspace, results = Workspace(), []
    for workload in workloads or DEFAULT_WORKLOADS:
        chosen_time = best_time = 0
        for description, count in collect_gemms(workload).items():
            if not description[0].columns.total:
                continue
            results.append(measure_gemm(description, memory, workspace) | {"workload": workload, "count": count})
            times = list(map(get_total_time, results[-1]["timings"]))
            chosen_time += count * times[0]
            best_time += count * min(times)
        print(f"{workload}: chosen {chosen_time / 1000:.3f} ms, best {best_time / 1000:.3f} ms", flush=True)
        Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
