"""The rank of this process in data-parallel training."""

import operator
import os
from typing import NamedTuple

from jitcaffe.errors import DefinitionError, ResourceError

# The environment variables for the rank and the rank count: Open MPI's, then MPICH's.
_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")
# Slurm gives step IDs from here on to what `srun` did not start: batch scripts and interactive shells.
_FIRST_RESERVED_SLURM_STEP = 0xFFFFFFF0

_rank = 0
_count = 1
_is_multiprocess = False
_is_count_explicit = False


class Launch(NamedTuple):
    rank: int
    rank_count: int | None  # None if the launcher does not publish it
    variable: str  # the environment variable that gave the rank

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.rank_count or 'an unknown number'} ({self.variable})"


def detect_launch() -> Launch:
    """This process's rank and the rank count, from the launcher's environment variables. MPI is not initialized."""
    # These come first, because an mpiexec inside a Slurm job passes Slurm's variables on.
    for rank_variable, count_variable in _LAUNCHER_VARIABLES:
        if (rank := _read_integer(rank_variable)) is not None:
            return Launch(rank, _read_integer(count_variable), rank_variable)
    slurm_rank = _read_integer("SLURM_PROCID")
    slurm_count = _read_integer("SLURM_STEP_NUM_TASKS") or _read_integer("SLURM_NTASKS")
    if (rank := _read_integer("PMIX_RANK")) is not None:
        return Launch(rank, slurm_count if rank == slurm_rank else None, "PMIX_RANK")
    step_id = _read_integer("SLURM_STEP_ID")
    is_srun_step = step_id is not None and step_id < _FIRST_RESERVED_SLURM_STEP
    if slurm_rank is not None and (slurm_rank > 0 or is_srun_step):
        return Launch(slurm_rank, slurm_count, "SLURM_PROCID")
    return Launch(0, 1, "no launcher")


def _read_integer(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def check_rank_is_assigned() -> None:
    """Raise if a launcher started several ranks, and this one would train alone without having asked to."""
    if not _is_count_explicit and (launch := detect_launch()).rank_count != 1:
        raise ResourceError(
            f"this process was started as {launch}, but would train alone: call jitcaffe.cluster.join() before "
            "making the solver, or set_solver_count(1) if the processes are independent"
        )


def solver_rank() -> int:
    return _rank


def solver_count() -> int:
    return _count


def multiprocess() -> bool:
    return _is_multiprocess


def set_solver_rank(rank: int) -> None:
    global _rank
    if operator.index(rank) < 0:
        raise DefinitionError(f"the solver rank cannot be negative, got {rank}")
    _rank = int(rank)


def set_solver_count(count: int) -> None:
    global _count, _is_count_explicit
    if operator.index(count) < 1:
        raise DefinitionError(f"the solver count must be at least 1, not {count}")
    _count = int(count)
    _is_count_explicit = True


def set_multiprocess(is_multiprocess: bool) -> None:
    global _is_multiprocess
    _is_multiprocess = bool(is_multiprocess)


def get_shard(is_training: bool) -> tuple[int, int]:
    """The index of this rank's first record, and its stride. For testing, every rank reads all records."""
    if not is_training:
        return 0, 1
    if _rank >= _count:
        raise DefinitionError(f"the solver rank is {_rank}, but the solver count is only {_count}")
    return _rank, _count
