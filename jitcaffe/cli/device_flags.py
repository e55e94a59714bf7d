"""The flag `-gpu`, and the device that a command runs on."""

import argparse
import shlex
from collections.abc import Sequence

from jitcaffe import cluster, devices
from jitcaffe.errors import DefinitionError, ResourceError
from jitcaffe.kernels.runtime.device_context import current_device
from jitcaffe.logs import logger
from jitcaffe.proto.caffe_pb2 import SolverParameter


def validate_gpu_list(text: str) -> str:
    """An argument type. As in Caffe, an empty list means the CPU."""
    if text not in ("", "all") and not all(item.strip().isdecimal() for item in text.split(",")):
        raise argparse.ArgumentTypeError(f"must be `all`, or GPUs' numbers with commas between them, not '{text}'")
    return text


def get_gpu_ids(flag: str | None) -> list[int]:
    if flag == "all":
        return devices.list_gpu_ids()
    return [int(item) for item in flag.split(",")] if flag else []


def use_first_gpu(device_ids: Sequence[int], message: str = "Use GPU with device ID %d") -> None:
    """Select the first of `device_ids`, or the CPU if it is empty, and log the choice with `message`."""
    devices.set_mode_cpu()
    if device_ids:
        devices.set_device(device_ids[0])
        devices.set_mode_gpu()
    if current_device.gpu:
        logger.info(message, current_device.gpu.number)
        logger.info("GPU %d: %s", current_device.gpu.number, current_device.gpu.name)
    else:
        logger.info("Use CPU.")


def use_flagged_device(arguments: argparse.Namespace) -> None:
    """Select the first GPU of `-gpu`, or the CPU if there is none."""
    use_first_gpu(get_gpu_ids(arguments.gpu))


def use_training_device(arguments: argparse.Namespace, param: SolverParameter) -> None:
    """The ranks of a host take one GPU each."""
    joined_cluster = cluster.get_joined_cluster()
    rank, rank_count = (joined_cluster.local_rank, joined_cluster.local_count) if joined_cluster else (0, 1)
    device_ids = get_gpu_ids(arguments.gpu) if arguments.gpu else _get_solver_gpu_ids(param, rank_count)
    if len(device_ids) > 1 and not joined_cluster:
        command = f"mpiexec -n {len(device_ids)} jitcaffe train -solver {shlex.quote(arguments.solver)}"
        raise DefinitionError(f"each GPU needs a process of its own: {command} -gpu {shlex.quote(arguments.gpu)}")
    if 0 < len(device_ids) < rank_count:
        advice = "list a GPU for each, and repeat a number to share one"
        raise ResourceError(
            f"this host has {rank_count} ranks, but -gpu {arguments.gpu} gives {len(device_ids)}; {advice}"
        )
    if idle_ids := device_ids[rank_count:]:
        logger.warning("This host has %d ranks, so these GPUs stay idle: %s", rank_count, ", ".join(map(str, idle_ids)))
    use_first_gpu(device_ids[rank:], "Using GPUs %d")


def check_ranks_use_same_device_type() -> None:
    """A rank on the CPU would slow the ranks on GPUs to its speed. All ranks call this together."""
    joined_cluster = cluster.get_joined_cluster()
    if not joined_cluster:
        return
    joined_cluster.exchange_flags(cluster.ControlFlags.NONE)  # raises if a rank has exited
    uses_gpu = joined_cluster.gather(current_device.gpu is not None)
    if any(uses_gpu) and not all(uses_gpu):
        message = f"rank {uses_gpu.index(False)} would train on the CPU, but rank {uses_gpu.index(True)} on a GPU"
        reason = None if current_device.gpu else devices.get_gpu_unavailable_reason()
        raise ResourceError(f"{message}; rank {joined_cluster.rank} has no GPU: {reason}" if reason else message)


def _get_solver_gpu_ids(param: SolverParameter, rank_count: int) -> list[int]:
    """Most published solvers say `solver_mode: GPU`, so on a machine without one that is no error."""
    if not (param.HasField("solver_mode") and param.solver_mode == param.GPU):
        return []
    if reason := devices.get_gpu_unavailable_reason():
        devices.warn_cpu_fallback(reason)
        return []
    return list(range(param.device_id, param.device_id + rank_count))
