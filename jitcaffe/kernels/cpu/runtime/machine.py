"""What kernels need to know of this machine: vector registers, cache sizes and threads."""

import contextlib
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe.errors import DefinitionError

PREFETCH_THRESHOLD_BYTES = 8 << 20  # what is larger comes from memory, too slowly for the processor's own prefetching
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

_thread_count: int | None = None


class InstructionSet(NamedTuple):
    register_bytes: int
    # The (rows, registers per row) of each tile of accumulators that leaves room for its operands, best first.
    tiles: tuple[tuple[int, int], ...]


INSTRUCTION_SETS = {
    "avx512": InstructionSet(64, ((6, 4), (5, 4), (8, 3), (10, 2), (10, 1))),
    "avx2": InstructionSet(32, ((4, 3), (6, 2), (5, 2), (8, 1))),
    "neon": InstructionSet(16, ((5, 4), (6, 3), (8, 2), (8, 1))),
    "sse": InstructionSet(16, ((6, 2), (8, 1))),
}


@cache
def get_llvm_target() -> tuple[str, str, str]:
    """The triple, CPU name and features that numba compiles for."""
    # Slow to import, and the data tools need only `get_thread_count`.
    import llvmlite.binding as llvm
    from numba.core import codegen, config

    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return llvm.get_process_triple(), config.CPU_NAME or llvm.get_host_cpu_name(), features


def is_x86() -> bool:
    return get_llvm_target()[0].startswith("x86")


@cache
def get_instruction_set() -> InstructionSet:
    features = get_llvm_target()[2].split(",")
    found = "neon" if not is_x86() else "avx512" if "+avx512f" in features else "avx2" if "+avx" in features else "sse"
    # LLVM fits any register shape to the host, so one machine can test the shapes of all.
    name = os.environ.get("JITCAFFE_INSTRUCTION_SET", found)
    if name not in INSTRUCTION_SETS:
        raise DefinitionError(f"JITCAFFE_INSTRUCTION_SET is '{name}'; it must be one of {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[name]


@cache
def get_register_lanes(dtype: DTypeLike) -> int:
    return get_instruction_set().register_bytes // np.dtype(dtype).itemsize


@cache
def get_cache_size(level: int) -> int:
    """The size of one core's data cache at level 1 or 2; a common size where the system does not say."""
    with contextlib.suppress(OSError, ValueError):
        for directory in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            if (
                int((directory / "level").read_text()) == level
                and "Instruction" not in (directory / "type").read_text()
            ):
                return int((directory / "size").read_text().strip().removesuffix("K")) << 10
    return {1: 32 << 10, 2: 1 << 20}[level]


def get_thread_count() -> int:
    """The size of the thread pool. The first call fixes it, because kernels divide their work by it."""
    global _thread_count
    if _thread_count is None:
        _thread_count = read_requested_thread_count() or _count_available_threads()
    return _thread_count


def set_thread_count(thread_count: int) -> bool:
    """Set the size of the thread pool to `thread_count`. Returns False if it is already fixed at another size."""
    global _thread_count
    if _thread_count is None:
        _thread_count = thread_count
    return _thread_count == thread_count


def read_requested_thread_count() -> int | None:
    """The thread count that the environment variables request, if any."""
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        outermost = os.environ.get(name, "").split(",")[0].strip()
        if outermost.isdecimal() and int(outermost) > 0:
            return int(outermost)
    return None


def _count_available_threads() -> int:
    core_count = count_usable_cores()
    return min(core_count, read_cpu_quota() or core_count)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_cpu_quota(cgroup_root: Path = _CGROUP_ROOT, membership_path: Path = _CGROUP_MEMBERSHIP) -> int | None:
    """The whole cores that the process may use, by either version of cgroups."""
    return min(read_cpu_quotas(cgroup_root, membership_path).values(), default=None)


def read_cpu_quotas(cgroup_root: Path = _CGROUP_ROOT, membership_path: Path = _CGROUP_MEMBERSHIP) -> dict[Path, int]:
    """The whole cores that each cgroup from the process's own up to the root allows, for those that have a quota."""
    cgroup_paths = _read_cgroup_paths(membership_path)
    hierarchies = (
        (cgroup_root, cgroup_paths.get("", "/"), ["cpu.max"]),  # version 2
        (cgroup_root / "cpu", cgroup_paths.get("cpu", "/"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),  # version 1
    )
    quotas = {}
    for mount_point, cgroup_path, file_names in hierarchies:
        for directory in _list_cgroup_directories(mount_point, cgroup_path):
            with contextlib.suppress(OSError, ValueError):  # without a quota, a file is missing or reads "max" or -1
                quota, period = (int(word) for name in file_names for word in (directory / name).read_text().split())
                if quota > 0:
                    quotas[directory] = max(1, quota // period)
    return quotas


def _read_cgroup_paths(membership_path: Path) -> dict[str, str]:
    """The process's cgroup for each controller. Version 2 has one hierarchy, whose controller name is empty."""
    paths = {}
    with contextlib.suppress(OSError, ValueError):
        for line in membership_path.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), path))
    return paths


def _list_cgroup_directories(mount_point: Path, cgroup_path: str) -> list[Path]:
    """The directories of a cgroup and its ancestors. A container may mount only a subtree of the hierarchy."""
    parts = [part for part in cgroup_path.split("/") if part]
    while parts and (".." in parts or not os.path.isdir(mount_point.joinpath(*parts))):
        del parts[0]
    return [mount_point.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]
