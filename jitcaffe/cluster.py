"""The processes that `mpiexec` or `srun` started, which train one net. Call `join()` before making a solver."""

import atexit
import enum
import importlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from jitcaffe import logs, ranks
from jitcaffe.errors import ResourceError, import_optional
from jitcaffe.kernels.cpu.runtime import machine
from jitcaffe.ranks import detect_launch

Value = TypeVar("Value")


class ControlFlags(enum.IntFlag):
    """The requests and events that ranks exchange between iterations."""

    NONE = 0
    STOP = enum.auto()
    SNAPSHOT = enum.auto()
    NEW_STATE = enum.auto()  # rank 0 must broadcast its weights
    LEAVING = enum.auto()
    GATHER_STATE = enum.auto()  # a snapshot may follow, for which rank 0 needs the state of each rank
    FORWARD_FAILED = enum.auto()


class Cluster:
    """`local_rank` numbers the `local_count` ranks of one host."""

    def __init__(self) -> None:
        try:
            self._mpi = import_optional("mpi4py.MPI", "training under mpiexec or srun", "mpi")
        except RuntimeError as error:  # mpi4py is there, but no MPI library
            raise ResourceError(f"cannot start MPI: {error}") from error
        self._world = self._mpi.COMM_WORLD.Dup()  # isolates these messages from a script's own
        self.rank = self._world.rank
        self.count = self._world.size
        self._check_world_size()
        self._check_thread_level()
        host_communicator = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        self.local_rank = host_communicator.rank
        self.local_count = host_communicator.size
        _divide_cores(host_communicator.allgather)
        self._pending_sums: SimpleQueue[tuple[np.ndarray, Future[None]]] = SimpleQueue()
        self._process_id = os.getpid()
        self._is_broken = False
        # MPI makes progress on a message only while a thread is inside an MPI call.
        threading.Thread(target=self._run_sum_thread, name="jitcaffe exchange", daemon=True).start()
        atexit.register(self._leave)

    def exchange_flags(self, local_flags: ControlFlags) -> ControlFlags:
        """The union of all ranks' `local_flags`. Every collective section starts here, which detects an exited rank."""
        if self._is_broken:
            raise ResourceError("training cannot go on, because the ranks are out of step after an earlier error")
        flags = self._reduce_flags(local_flags)
        if ControlFlags.LEAVING in flags:
            self._is_broken = True
            raise ResourceError(f"rank {self.rank} cannot go on, because another rank has ended")
        return flags

    def broadcast(self, values: np.ndarray) -> None:
        """Overwrite the array with that of rank 0."""
        self._world.Bcast(values)

    def gather(self, value: Value) -> list[Value]:
        return self._world.allgather(value)

    def gather_at_root(self, value: Value) -> list[Value]:
        """The values of all ranks on rank 0, and an empty list on the others."""
        return self._world.gather(value) or []

    def broadcast_object(self, value: Value) -> Value:
        """The value of rank 0."""
        return self._world.bcast(value)

    def start_sum(self, values: np.ndarray) -> Future[None]:
        """Replace the array with its sum over the ranks, in the background."""
        future = Future[None]()
        self._pending_sums.put((values, future))
        return future

    @contextmanager
    def collective_section(self) -> Iterator[None]:
        """The other ranks wait for this one inside the block, so after a failure there only an abort ends them."""
        try:
            yield
        except BaseException:
            self._is_broken = True
            raise

    def _check_world_size(self) -> None:
        """Under a launcher that it does not support, MPI makes each process a world of one."""
        launch = detect_launch()
        is_consistent = self.count > 1 if launch.rank_count is None else launch.rank_count in (1, self.count)
        if not is_consistent:
            raise ResourceError(
                f"this process was started as {launch}, but MPI's world size is {self.count}: the launcher and mpi4py "
                f"must use the same MPI library (see srun's --mpi option). To train alone, unset {launch.variable}"
            )

    def _check_thread_level(self) -> None:
        """The exchange thread and the main thread both call MPI, though never at the same time."""
        level = min(self._world.allgather(self._mpi.Query_thread()))
        if self.count > 1 and level < self._mpi.THREAD_SERIALIZED:
            level_name = "MPI_THREAD_FUNNELED" if level == self._mpi.THREAD_FUNNELED else "MPI_THREAD_SINGLE"
            raise ResourceError(
                f"MPI's thread level is {level_name}, but the gradient exchange needs at least MPI_THREAD_SERIALIZED: "
                "leave mpi4py.rc.thread_level at its default, and use an MPI library with thread support"
            )

    def _reduce_flags(self, local_flags: ControlFlags) -> ControlFlags:
        bits = np.array([local_flags], np.int32)
        self._world.Allreduce(self._mpi.IN_PLACE, bits, self._mpi.BOR)
        return ControlFlags(int(bits[0]))

    def _run_sum_thread(self) -> None:
        while True:
            values, future = self._pending_sums.get()
            try:
                future.set_result(self._world.Allreduce(self._mpi.IN_PLACE, values))
            except self._mpi.Exception as error:
                future.set_exception(ResourceError(f"rank {self.rank} cannot exchange gradients: {error}"))
            del values

    def _leave(self) -> None:
        if os.getpid() != self._process_id or self._mpi.Is_finalized():
            return
        if self._is_broken:
            importlib.import_module("mpi4py.run").set_abort_status(1)  # MPI aborts once Python has flushed its files
        else:
            self._reduce_flags(ControlFlags.LEAVING)  # a rank that is still training raises, and then aborts


def _divide_cores(gather_on_host: Callable[[Any], list[Any]]) -> None:
    """Divide the cores, and each cgroup's CPU quota, among the ranks that share them."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharer_count = sum(not affinity.isdisjoint(other) for other in gather_on_host(affinity))
    # Paths differ between containers, so a cgroup is identified by its inode.
    quotas = {directory.stat().st_ino: quota for directory, quota in machine.read_cpu_quotas().items()}
    rank_counts = Counter(inode for other in gather_on_host(quotas) for inode in other)
    quota_shares = [quota // rank_counts[inode] for inode, quota in quotas.items()]
    thread_count = max(1, min([machine.count_usable_cores() // sharer_count, *quota_shares]))
    if machine.read_requested_thread_count() is None and not machine.set_thread_count(thread_count):
        logs.logger.warning("A net ran before cluster.join(), so this rank uses all the cores of its host.")


_joined_cluster: Cluster | None = None


def join() -> Cluster:
    """Make this process one of the solvers that a launcher started. Without a launcher it is the only one."""
    global _joined_cluster
    if _joined_cluster is None:
        _joined_cluster = Cluster()
        ranks.set_solver_count(_joined_cluster.count)
        ranks.set_solver_rank(_joined_cluster.rank)
        ranks.set_multiprocess(_joined_cluster.count > 1)
        if _joined_cluster.rank:
            logs.set_level(2)
    return _joined_cluster


def get_joined_cluster() -> Cluster | None:
    """The cluster, if this process has joined one with other ranks in it."""
    return _joined_cluster if _joined_cluster and _joined_cluster.count > 1 else None
