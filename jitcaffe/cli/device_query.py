"""`jitcaffe device_query`."""

import argparse

import numba
import numpy as np

from jitcaffe.cli.device_flags import get_gpu_ids, use_first_gpu
from jitcaffe.cli.shared_flags import add_flags
from jitcaffe.kernels.cpu.runtime import machine
from jitcaffe.kernels.runtime.device_context import current_device
from jitcaffe.logs import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, [], ["gpu"])


def run(arguments: argparse.Namespace) -> None:
    for device_ids in [[number] for number in get_gpu_ids(arguments.gpu)] or [[]]:
        use_first_gpu(device_ids)
        for name, value in (_get_gpu_properties() if current_device.gpu else _get_cpu_properties()).items():
            logger.info("%-30s %s", f"{name}:", value)


def _get_cpu_properties() -> dict[str, object]:
    triple, name, _ = machine.get_llvm_target()
    return {
        "Name": name,
        "Target": triple,
        "Threads": machine.get_thread_count(),
        "Floats per vector register": machine.get_register_lanes(np.float32),
        "Level 1 data cache": f"{machine.get_cache_size(1) // 1024} KiB",
        "Level 2 cache": f"{machine.get_cache_size(2) // 1024} KiB",
        "Compiler": f"numba {numba.__version__}",
    }


def _get_gpu_properties() -> dict[str, object]:
    """Under Caffe's labels, and with memory in bytes as there."""
    from numba import cuda  # which is slow to import

    assert current_device.gpu
    with current_device.gpu:
        free, total = cuda.current_context().get_memory_info()
    return {
        "Device id": current_device.gpu.number,
        "Major revision number": current_device.gpu.capability[0],
        "Minor revision number": current_device.gpu.capability[1],
        "Name": current_device.gpu.name,
        "Total global memory": total,
        "Free global memory": free,
        "Number of multiprocessors": current_device.gpu.multiprocessors,
        "Arithmetic of products": current_device.gpu.arithmetic,
    }
