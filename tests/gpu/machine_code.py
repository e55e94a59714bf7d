"""Compile the kernels that nets launch, without a GPU, and print ptxas's statistics for each as a line of JSON."""

import json
import re
import sys
import types
from unittest import mock

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from gpu_samples import ACCESS_PATTERNS, ARITHMETICS, create_gemm_steps, create_warpgroup_steps
from layer_cases import collect_cases
from layer_harness import CaseHarness
from numba import cuda
from solver_samples import SOLVER_TYPES, make_solver

from jitcaffe.kernels.cuda.runtime import linking
from jitcaffe.kernels.cuda.runtime.device import CudaDevice
from jitcaffe.kernels.cuda.runtime.jit import REGISTER_FILE_SIZE, Launch
from jitcaffe.kernels.cuda.tiled_gemm_config import TILES
from jitcaffe.kernels.cuda.warpgroup import cost_model
from jitcaffe.kernels.runtime.device_context import use_device

CAPABILITY = 9, 0


class OfflineDevice(CudaDevice):
    def __init__(self):
        self.multiprocessors, self.capability = 132, CAPABILITY


def collect_launches(dtype):
    """Record, without running them, the launches of every layer case, every solver type and every GEMM tile."""
    recorded_launches = []
    cuda_device = OfflineDevice()

    def record_launches(cuda_device, steps, workspace, build_host_executable):
        recorded_launches.extend(step for step in steps if isinstance(step, Launch))
        return lambda: None

    with mock.patch.object(linking, "CudaExecutable", record_launches), use_device(cuda_device):
        for case in collect_cases("CASES"):
            harness = CaseHarness(case, dtype)
            harness.forward()
            if case.has_gradient:
                harness.backward()
        for solver_type in SOLVER_TYPES:
            make_solver("clip_gradients: 1", solver_type=solver_type, dtype=dtype).step(1)
        for tile in TILES if dtype == np.float32 else TILES[3:]:
            for access_pattern in ACCESS_PATTERNS[::2] + ACCESS_PATTERNS[3:4]:
                recorded_launches += create_gemm_steps(tile, access_pattern, dtype)[0]
            for cuda_device.arithmetic in reversed(ARITHMETICS):
                recorded_launches += create_gemm_steps(tile, ACCESS_PATTERNS[0], dtype)[0]
        if dtype == np.float32:
            recorded_launches += list_warpgroup_launches(cuda_device)
    return recorded_launches


def list_warpgroup_launches(cuda_device):
    """Return launches of each tile with each access pattern, and of the largest tile in each arithmetic."""
    launches = []
    for cuda_device.arithmetic in "3xtf32", "tf32", "tf32+bf16":
        for tile in cost_model.TILES if cuda_device.arithmetic == "tf32+bf16" else cost_model.TILES[:1]:
            for access_pattern in (True, True, True), (False, False, True), (True, False, False):
                launches += create_warpgroup_steps(cost_model.WarpgroupConfig(tile), access_pattern, (36, 20, 24))[0]
    return launches


def compile_launch(launch):
    kernel = launch.kernel
    bounds = kernel.options["launch_bounds"]
    if kernel.options["lto"]:
        arch = "sm_{}{}a".format(*CAPABILITY)
        code, _ = cuda.compile(
            kernel.function,
            launch.signature(),
            device=False,
            abi="numba",
            cc=(*CAPABILITY, "a"),
            output="ltoir",
            launch_bounds=bounds,
        )
        code = ObjectCode.from_ltoir(code)
        ptx = (
            Linker(code, options=LinkerOptions(arch=arch, link_time_optimization=True, ptx=True))
            .link("ptx")
            .code.decode()
        )
    else:
        arch = "sm_{}{}".format(*CAPABILITY)
        ptx, _ = cuda.compile_ptx(kernel.function, launch.signature(), cc=CAPABILITY, launch_bounds=bounds)
        code = ObjectCode.from_ptx(ptx.encode())
    options = LinkerOptions(
        arch=arch, link_time_optimization=kernel.options["lto"], ptxas_options="-v", verbose=True, no_cache=True
    )
    linker = Linker(code, options=options)
    linker.link("cubin")
    log = linker.get_info_log()
    counts = {"registers": "registers", "stack": "bytes stack frame", "spilled": "bytes spill stores"}
    statistics = {name: max(map(int, re.findall(rf"(\d+) {words}", log))) for name, words in counts.items()}
    # setmaxnreg waits forever unless the kernel starts with all the registers that its launch bounds allow.
    is_short_of_registers = "setmaxnreg" in ptx and statistics["registers"] != REGISTER_FILE_SIZE // bounds[0] // 8 * 8
    statistics["warnings"] = re.findall(r"C75\d\d.*", log) + ["too few registers"] * is_short_of_registers
    return statistics | {"name": kernel.name, "kernel": kernel.key, "float64": len(re.findall(r"\.f64", ptx))}, ptx


def select_distinct_launches(recorded_launches, dtype):
    """Keep each float32 kernel variant that differs by more than its lane count, or one float64 variant per kernel."""

    def get_variant_key(launch):
        key = launch.kernel.key
        return re.sub(r", [14]\)|\[\d\]|lanes=\d", "", key) if dtype == np.float32 else launch.kernel.function.__code__

    return {get_variant_key(launch): launch for launch in recorded_launches}.values()


if __name__ == "__main__":
    # numba queries the current device when it types a call to a device function.
    cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=CAPABILITY)
    dtype = np.dtype(sys.argv[1]).type
    for launch in select_distinct_launches(collect_launches(dtype), dtype):
        print(json.dumps(compile_launch(launch)[0]), flush=True)
