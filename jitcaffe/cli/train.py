"""`jitcaffe train`."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jitcaffe import cluster
from jitcaffe.cli.device_flags import check_ranks_use_same_device_type, use_training_device
from jitcaffe.cli.shared_flags import add_flags, apply_state_flags
from jitcaffe.cli.terminal import is_terminal, show_progress
from jitcaffe.errors import DefinitionError
from jitcaffe.formats import read_solver
from jitcaffe.lab.loading import load_kernels
from jitcaffe.logs import logger
from jitcaffe.proto.caffe_pb2 import SolverParameter
from jitcaffe.ranks import solver_rank
from jitcaffe.solvers import Solver, get_solver, snapshots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    optional = "gpu", "snapshot", "weights", "level", "stage", "sigint_effect", "sighup_effect", "kernels"
    add_flags(parser, ["solver"], optional)


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    if arguments.snapshot and arguments.snapshot != "latest" and arguments.weights:
        raise DefinitionError("give -snapshot to resume or -weights to fine-tune, but not both")
    is_root = cluster.detect_launch().rank_count == 1 or cluster.join().rank == 0
    param = read_solver(arguments.solver)
    use_training_device(arguments, param)
    check_ranks_use_same_device_type()
    # Rank 0 broadcasts what it loads, so the others need not see its files.
    state = _find_state_to_resume(arguments.snapshot, param) if is_root else None
    if state or not is_root:
        param.ClearField("weights")
    elif arguments.weights:
        param.weights[:] = arguments.weights
    apply_state_flags(arguments, param.train_state)
    solver = get_solver(param, source=arguments.solver, kernels=load_kernels(arguments.kernels))
    if state:
        logger.info("Resuming from %s", state)
        solver.restore(state)
    logger.info("Starting Optimization")
    with _handle_signals(solver, arguments) as received_signals:
        solve(solver)
    return 128 + signal.SIGTERM if signal.SIGTERM in received_signals else 0


def solve(solver: Solver) -> None:
    """`solver.solve()`, with a progress bar on a terminal."""
    if not is_terminal() or solver_rank():
        solver.solve()
        return
    with show_progress(None, "Training", total=solver.param.max_iter, initial=solver.iter) as bar:

        def advance() -> None:
            if bar.update():
                bar.set_postfix_str(f"loss {solver.smoothed_loss:.4g}", refresh=False)

        solver.add_callback(lambda: None, advance)
        solver.solve()


def _find_state_to_resume(snapshot_flag: str | None, param: SolverParameter) -> str | None:
    if snapshot_flag != "latest":
        return snapshot_flag
    state = snapshots.find_latest_snapshot(param.snapshot_prefix)
    if state is None:
        logger.warning("There is no snapshot with the prefix %s yet: starting at iteration 0.", param.snapshot_prefix)
    return state


@contextmanager
def _handle_signals(solver: Solver, arguments: argparse.Namespace) -> Iterator[set[int]]:
    """Yields the set of the signals that have been received."""
    received_signals: set[int] = set()
    effects = {
        "SIGINT": [arguments.sigint_effect],
        "SIGHUP": [arguments.sighup_effect],
        "SIGTERM": ["snapshot", "stop"],
    }

    def handle_signal(number: int, frame: object) -> None:
        received_signals.add(number)
        effect = effects[signal.Signals(number).name]
        if "snapshot" in effect:
            solver.request_snapshot()
        if "stop" in effect:
            solver.request_stop()

    with ExitStack() as stack:
        for name in effects if threading.current_thread() is threading.main_thread() else ():
            if number := getattr(signal, name, None):
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield received_signals
