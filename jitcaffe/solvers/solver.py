"""The training loop."""

import copy
import math
import operator
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe import cluster, random_state
from jitcaffe.blob import check_float_dtype
from jitcaffe.cluster import ControlFlags
from jitcaffe.devices import find_gpu_backend, get_backend
from jitcaffe.errors import DataError, DefinitionError, Error, TrainingError, add_error_context
from jitcaffe.formats import FilePath, read_solver, upgrade_solver
from jitcaffe.kernels.backend import Backend, GpuBackend
from jitcaffe.kernels.runtime.device_context import synchronize
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_executor, get_graph
from jitcaffe.net.kernel_selection import Kernels, assign_kernels
from jitcaffe.net_guard import exclusive
from jitcaffe.proto.caffe_pb2 import SolverParameter
from jitcaffe.ranks import check_rank_is_assigned, solver_count, solver_rank
from jitcaffe.solvers import lr_policies, snapshots
from jitcaffe.solvers.data_parallel import GradientExchange
from jitcaffe.solvers.definition import build_nets, check_settings
from jitcaffe.solvers.diagnostics import describe_first_non_finite, log_debug_info
from jitcaffe.solvers.graph_step import GraphStep
from jitcaffe.solvers.ignored_fields import IgnoredFieldCheck
from jitcaffe.solvers.nccl import NCCL
from jitcaffe.solvers.resume_state import RankState, RankStateTracker
from jitcaffe.solvers.scores import OutputAverager
from jitcaffe.solvers.update import ParameterUpdater, UpdateRule

Callback = Callable[[], object]


def read_solver_definition(definition: FilePath | SolverParameter, source: str) -> tuple[SolverParameter, str]:
    """A copy of the solver's settings, and the name that errors give them."""
    if isinstance(definition, SolverParameter):
        with add_error_context(source):
            return upgrade_solver(definition), source
    return read_solver(definition), os.fspath(definition)


class Solver:
    """Trains a net as a solver prototxt or a `SolverParameter` says. `source` names the latter in errors."""

    type: ClassVar[str]
    _rule: ClassVar[UpdateRule]

    def __init__(
        self,
        definition: FilePath | SolverParameter,
        *,
        dtype: DTypeLike = np.float32,
        source: str = "solver",
        kernels: Kernels = (),
    ) -> None:
        self.param, self._source = read_solver_definition(definition, source)
        self._rank = solver_rank()
        self._is_root = self._rank == 0
        with add_error_context(self._source):
            self._check_settings()
            if self.param.snapshot and self._is_root:
                snapshots.check_writable(self.param)
        self._cluster = cluster.get_joined_cluster()
        self._has_new_state = True
        self._seed_generators()
        builds_test_nets = self._is_root or not self._cluster or bool(kernels)  # which may name their layers
        self.net, self.test_nets = build_nets(self.param, self._source, check_float_dtype(dtype), builds_test_nets)
        nodes = [node for net in (self.net, *self.test_nets) for node in get_graph(net).nodes]
        assign_kernels(kernels, nodes, self._source)
        self._exchange = self._create_exchange()
        self._guard = get_graph(self.net).guard
        self._update = ParameterUpdater(
            self._rule, get_graph(self.net).learnables, self.param, check_float_dtype(dtype)
        )
        self._graph_step = GraphStep()
        self._iteration = self._current_step = 0
        self._snapshot_writer = snapshots.SnapshotWriter(self.param, self.net, self._update.history)
        self._saved_iteration = 0  # of the last snapshot that was written or restored
        self._state_tracker = RankStateTracker([self.net, *self.test_nets], self._rank)
        # Inside `step` and `solve`: this rank's state before the current iteration's tests and passes.
        self._iteration_start_state: RankState | None = None
        # On rank 0 of a cluster: all ranks' states at the current iteration, if they were gathered or restored.
        self._states_by_rank: dict[int, RankState] = {}
        self._ignored_field_check = IgnoredFieldCheck(self.net, self.test_nets)
        self._has_started = False
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._losses: deque[float] = deque(maxlen=self.param.average_loss)
        self._last_display = 0, time.perf_counter()
        self._is_stop_requested = self._is_snapshot_requested = False
        logger.info("Solver scaffolding done.")

    @exclusive
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An independent solver at the same iteration, with copies of the nets, the history and the data positions."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        memo[id(self._cluster)] = self._cluster  # which belongs to the process
        vars(duplicate).update(copy.deepcopy(vars(self) | {"_exchange": None}, memo))
        duplicate._exchange = duplicate._create_exchange()
        duplicate._snapshot_writer.start_new_run()
        return duplicate

    def _create_exchange(self) -> GradientExchange | None:
        return GradientExchange(self._cluster, self.net, self.param.clip_gradients >= 0) if self._cluster else None

    @property
    def iter(self) -> int:
        return self._iteration

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return self._compute_next_rate()[0]

    @property
    def smoothed_loss(self) -> float:
        """The mean of the last `average_loss` iterations' losses, as the log shows it."""
        return sum(self._losses) / len(self._losses) if self._losses else math.nan

    def add_callback(self, on_start: Callback | NCCL, on_gradients_ready: Callback | None = None) -> None:
        """Call the first before each iteration's passes, and the second between them and the update."""
        if isinstance(on_start, NCCL) and on_gradients_ready is None:
            on_start.register_callback(self.net)
        elif callable(on_start) and callable(on_gradients_ready):
            self._callbacks.append((on_start, on_gradients_ready))
        else:
            raise TypeError("add_callback takes two functions, on_start and on_gradients_ready, or one NCCL object")

    def share_weights(self, net: Net) -> None:
        """Make another net use the training net's parameters."""
        net.share_with(self.net)

    def request_stop(self) -> None:
        """End `step` or `solve` after this iteration or test batch. Safe in a signal handler or another thread."""
        self._is_stop_requested = True

    def request_snapshot(self) -> None:
        """Snapshot after this iteration or test batch. Safe in a signal handler or another thread."""
        self._is_snapshot_requested = True

    @exclusive
    def step(self, iters: int) -> None:
        """Run this many iterations, with the tests, log lines and snapshots that fall among them."""
        try:
            self._train(operator.index(iters))
        finally:
            self._finish_run()

    @exclusive
    def solve(self, resume_file: FilePath | None = None) -> None:
        """Train up to `max_iter`."""
        param = self.param
        with add_error_context(self._source):
            if param.snapshot_after_train and self._is_root:
                snapshots.check_writable(param)
        for test_net in self.test_nets if param.test_interval <= param.max_iter else ():
            self.share_weights(test_net)  # a shape mismatch raises now, and not at the first test
        logger.info("Solving %s", get_graph(self.net).name)
        logger.info("Learning Rate Policy: %s", param.lr_policy)
        if resume_file is not None:
            logger.info("Restoring previous solver status from %s", resume_file)
            self.restore(resume_file)
        try:
            self._train(None)
            if self._is_snapshot_requested or (param.snapshot_after_train and not self._is_due(param.snapshot)):
                self._snapshot_if_finite()
            if not self._is_stop_requested:
                with self._snapshot_on_error():
                    self._run_final_evaluation()
            logger.info("Optimization stopped early." if self._is_stop_requested else "Optimization Done.")
        finally:
            self._finish_run()

    @exclusive
    def apply_update(self) -> None:
        """Update the parameters from the diffs that they have now, and count an iteration."""
        self._check_before_training()
        param = self.param
        iteration = self._iteration
        rate, current_step = self._compute_next_rate()
        if current_step != self._current_step and param.lr_policy == "multistep":
            logger.info("MultiStep Status: Iteration %d, step = %d", iteration, current_step)
        if self._is_due(param.display) and self._is_root:
            logger.info("Iteration %d, lr = %g", iteration, rate)
        self._update(get_backend(), rate * self._compute_rate_correction())
        self._iteration, self._current_step = iteration + 1, current_step
        self._iteration_start_state = None
        self._states_by_rank = {}

    @exclusive
    def run_test(self, index: int = 0) -> dict[str, np.ndarray]:
        """Run a test net for its `test_iter` batches. Logs and returns each output's mean."""
        net = self.test_nets[index]
        averager = OutputAverager(net)
        logger.info("Iteration %d, Testing net (#%d)", self._iteration, index)
        self.share_weights(net)
        with log_debug_info(net) if self.param.debug_info else nullcontext():
            for _ in range(self.param.test_iter[index]):
                if self._is_snapshot_requested:
                    self._snapshot_if_finite()
                if self._is_stop_requested:
                    logger.info("Test interrupted.")
                    return {}
                averager.run_batch()
        if self.param.test_compute_loss:
            logger.info("Test loss: %g", averager.loss)
        for number, line in enumerate(averager.format_lines()):
            logger.info("    Test net output #%d: %s", number, line)
        return averager.compute_means()

    @exclusive
    def snapshot(self) -> None:
        """During an iteration it saves the state at the iteration's start, since a resumed run repeats all of it."""
        state = self._iteration_start_state or self._state_tracker.capture_state()
        self._snapshot_writer.write_snapshot(
            self._iteration, self._current_step, self._states_by_rank | {self._rank: state}
        )
        self._saved_iteration = self._iteration

    @exclusive
    def restore(self, path: FilePath) -> None:
        state, states_by_rank = snapshots.load_snapshot(path, self.net, self._update.history)
        self._update.load_history(state.history)
        self._iteration, self._current_step = state.iteration, state.current_step
        self._last_display = self._iteration, time.perf_counter()
        self._has_new_state = True
        self._saved_iteration = state.iteration
        self._snapshot_writer.start_new_run()
        self._iteration_start_state = None
        self._states_by_rank = states_by_rank
        if states_by_rank:
            self._state_tracker.restore_state(states_by_rank)

    def _seed_generators(self) -> None:
        seed = self.param.random_seed
        if seed >= 0:
            random_state.set_random_seed(seed + self._rank)
        if self._cluster:
            self._cluster.exchange_flags(ControlFlags.NONE)  # raises if a rank has exited
            seed = self._cluster.broadcast_object(seed if seed >= 0 else random_state.draw_seed())
        # Unseeded ranks outside a cluster cannot agree on anything but a constant.
        random_state.set_shared_seed(max(seed, 0))

    def _check_settings(self) -> None:
        if not hasattr(self, "_rule"):
            raise DefinitionError("Solver has no update rule: use get_solver, or a class such as SGDSolver")
        check_settings(self.param)
        if self.param.lr_policy:  # scripts that only want the nets may leave it out
            lr_policies.check_policy(self.param)

    def _check_before_training(self) -> None:
        """These checks wait for the first step, because scripts load weights after they make a solver."""
        if self._has_started:
            return
        with add_error_context(self._source):
            check_rank_is_assigned()
        if self._is_root or not self._cluster:  # the other ranks get their weights from rank 0
            self._ignored_field_check.raise_if_untrained()
        self._has_started = True

    def _compute_next_rate(self) -> tuple[float, int]:
        with add_error_context(self._source):
            return lr_policies.compute_learning_rate(self.param, self._iteration, self._current_step)

    def _compute_rate_correction(self) -> float:
        return 1.0

    def _is_due(self, interval: int) -> bool:
        return interval != 0 and self._iteration % interval == 0

    def _poll_stop(self, end: int | None = None) -> bool:
        """Whether to stop. In a cluster, any rank's request applies to all, so all must poll at the same points.

        `end` is the iteration at which the run ends, if known.
        """
        if not self._cluster:
            self._record_iteration_start()
            return self._is_stop_requested
        local_flags = ControlFlags.NONE
        if self._is_stop_requested:
            local_flags |= ControlFlags.STOP
        if self._is_snapshot_requested:
            local_flags |= ControlFlags.SNAPSHOT
        if self._has_new_state:
            local_flags |= ControlFlags.NEW_STATE
        if local_flags or self._may_snapshot(end):
            local_flags |= ControlFlags.GATHER_STATE
        flags = self._cluster.exchange_flags(local_flags)
        if ControlFlags.NEW_STATE in flags:
            self._broadcast_state()
        self._record_iteration_start()
        if ControlFlags.GATHER_STATE in flags:
            self._gather_states()
        if ControlFlags.SNAPSHOT in flags:
            self._is_snapshot_requested = self._is_root
        if ControlFlags.STOP in flags:
            self._is_stop_requested = True
        return ControlFlags.STOP in flags

    def _may_snapshot(self, end: int | None) -> bool:
        """Whether rank 0 may snapshot before the next update: on schedule, in a test or callback, or after the run."""
        if self._callbacks or end is None or self._iteration >= end:
            return True
        return self._is_due(self.param.snapshot) or self._is_due(self.param.test_interval)

    def _record_iteration_start(self) -> None:
        if self._iteration_start_state is None:
            self._iteration_start_state = self._state_tracker.capture_state()

    def _broadcast_state(self) -> None:
        assert self._cluster and self._exchange
        self._iteration, self._current_step = self._exchange.broadcast(
            get_backend(), self._update.history, (self._iteration, self._current_step)
        )
        self._update.invalidate_executables()
        self._last_display = self._iteration, time.perf_counter()
        self._has_new_state = False
        restored_states = self._cluster.broadcast_object(self._states_by_rank)
        if restored_states and not self._is_root:
            self._state_tracker.restore_state(restored_states)
            self._iteration_start_state = None

    def _gather_states(self) -> None:
        assert self._cluster and self._iteration_start_state
        self._states_by_rank = dict(enumerate(self._cluster.gather_at_root(self._iteration_start_state)))

    def _train(self, iters: int | None) -> None:
        """Run `iters` iterations, or up to `max_iter` if it is None."""
        self._check_before_training()
        with self._cluster.collective_section() if self._cluster else nullcontext():
            if not self._poll_stop():
                self._run_until(self.param.max_iter if iters is None else self._iteration + iters)
            if solver_count() > 1:
                synchronize()  # a rank that exits with an all-reduce still enqueued would block the others

    def _finish_run(self) -> None:
        self._is_stop_requested = False
        self._iteration_start_state = None

    def _run_until(self, end: int) -> None:
        param = self.param
        should_stop = False
        self._losses.clear()
        while self._iteration < end and not should_stop:
            self.net.clear_param_diffs()
            if self._is_due(param.test_interval) and (self._iteration or param.test_initialization):
                with self._snapshot_on_error():
                    self._test_all()
                if self._poll_stop(end):
                    break
            gpu_backend = find_gpu_backend()
            if gpu_backend and self._can_iterate_as_graph():
                self._iterate_as_graph(gpu_backend)
            else:
                self._iterate()
            should_stop = self._poll_stop(end)
            if self._is_snapshot_requested or self._is_due(param.snapshot):
                self._snapshot_if_finite()

    def _iterate(self) -> None:
        for on_start, _ in self._callbacks:
            on_start()
        backend = get_backend()  # after the callbacks, which may change the mode
        if self._is_due(self.param.display) and self._is_root:
            with log_debug_info(self.net) if self.param.debug_info else nullcontext():
                self._compute_gradients(backend)
            self._log_progress()
        else:
            self._compute_gradients(backend)
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self.apply_update()

    def _can_iterate_as_graph(self) -> bool:
        """Whether the host has no work between this iteration's passes and its update."""
        if self._cluster or self._callbacks:
            return False
        return self.param.iter_size == 1 and self.param.clip_gradients < 0 and not self._is_due(self.param.display)

    def _iterate_as_graph(self, backend: GpuBackend) -> None:
        progress = self._iteration, self._current_step, self._iteration_start_state
        with self._snapshot_on_error():
            self._graph_step.launch(backend, self.net, self._update.condition, self.apply_update)
            loss = self._graph_step.wait_for_loss()
            if not math.isfinite(loss):
                self._iteration, self._current_step, self._iteration_start_state = progress
                self._graph_step.run_checks()
        self._check_loss(loss)
        self._losses.append(loss)

    def _check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            cause = describe_first_non_finite(self.net) or "the weighted sum of the losses overflows"
            raise TrainingError(f"{self._source}: the loss is {loss} at iteration {self._iteration}; {cause}")

    def _compute_gradients(self, backend: Backend) -> None:
        executor = get_executor(self.net)
        last = len(self.net.layers) - 1
        pass_count = self.param.iter_size
        total_loss = 0.0
        for number in range(1, pass_count + 1):
            try:
                total_loss += executor.forward(backend, 0, last, is_step=True)
            except Exception as error:
                if self._cluster:
                    self._cluster.exchange_flags(ControlFlags.FORWARD_FAILED)
                self._snapshot_and_raise(error)
            self._check_loss(total_loss)
            if self._cluster and self._exchange and number == pass_count:
                if ControlFlags.FORWARD_FAILED in self._cluster.exchange_flags(ControlFlags.NONE):
                    self._snapshot_and_raise(None)
                self._exchange.backward(backend)
            else:
                executor.backward(backend, last, 0, is_step=True)
        self._losses.append(total_loss / pass_count)

    def _snapshot_and_raise(self, error: Exception | None) -> NoReturn:
        """All ranks of a cluster call this together. `error` is None on those whose forward pass succeeded."""
        if self._cluster:
            self._record_iteration_start()
            self._gather_states()
        self._save_progress()
        # The first rank to exit aborts the job, so each must wait for the snapshot, and be able to print the cause.
        local_cause = f"rank {self._rank} failed with {type(error).__name__}: {error}" if error is not None else ""
        causes = self._cluster.gather(local_cause) if self._cluster else []
        if error is None:
            raise DataError(next(filter(None, causes)))
        raise error

    @contextmanager
    def _snapshot_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._save_progress()
            raise

    def _save_progress(self) -> None:
        """Snapshot before an error is raised. A failure to do so is logged, so that it does not hide that error."""
        if self._iteration == self._saved_iteration:
            return
        try:
            self._snapshot_if_finite()
        except Error as error:
            logger.error("Cannot snapshot at iteration %d: %s", self._iteration, error)

    def _log_progress(self) -> None:
        last_iteration, last_time = self._last_display
        now = time.perf_counter()
        elapsed_seconds = now - last_time
        speed = (self._iteration - last_iteration) / (elapsed_seconds or 1)
        message = "Iteration %d (%g iter/s, %gs/%d iters), loss = %g"
        logger.info(message, self._iteration, speed, elapsed_seconds, self.param.display, self.smoothed_loss)
        self._last_display = self._iteration, now
        for number, line in enumerate(OutputAverager(self.net).add_batch().format_lines()):
            logger.info("    Train net output #%d: %s", number, line)

    def _run_final_evaluation(self) -> None:
        if self._is_due(self.param.display):
            self._losses.append(self.net._forward(0, len(self.net.layers) - 1))
            logger.info("Iteration %d, loss = %g", self._iteration, self.smoothed_loss)
        if self._is_due(self.param.test_interval):
            self._test_all()

    def _test_all(self) -> None:
        for index in range(len(self.test_nets) if self._is_root else 0):
            if not self._is_stop_requested:
                self.run_test(index)

    def _snapshot_if_finite(self) -> None:
        """Raise instead if a parameter is not finite, so that the newest snapshot is always usable."""
        self._is_snapshot_requested = False
        if self._is_root:
            if cause := describe_first_non_finite(self.net, with_activations=False):
                raise TrainingError(f"{self._source}: training has diverged by iteration {self._iteration}; {cause}")
            self.snapshot()
