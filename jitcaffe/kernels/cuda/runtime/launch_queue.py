"""The queue in front of a device's stream. What is flushed together a second time becomes one CUDA graph."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jitcaffe.kernels.cuda.runtime.dependencies import Operation, find_dependencies

if TYPE_CHECKING:
    from jitcaffe.kernels.cuda.runtime.device import CudaDevice

_MAX_GRAPHS_PER_SEGMENT = 32  # as many as a net keeps plans
_serial_numbers = itertools.count()


class GraphSegment:
    """Operations with no work of the host between them. `owners` keep their memory allocated."""

    def __init__(self, operations: Sequence[Operation], owners: Any) -> None:
        self.operations = operations
        self.serial_number = next(_serial_numbers)
        self.addresses = {start for operation in operations for start, _ in (*operation.reads, *operation.writes)}
        # For each sequence of segments that has ended with this one, its graph; None after its first run.
        self.graphs: dict[tuple[int, ...], Callable[[], None] | None] = {}
        self._owners = owners


class _Deferral(threading.local):
    checks: list[Any] | None = None  # while this thread defers its launches


class LaunchQueue:
    """Its methods, `defer` aside, are called inside `with device`. All other use of the stream follows a `flush`."""

    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        self._segments: list[GraphSegment] = []
        self.deferral = _Deferral()

    def submit(self, segment: GraphSegment) -> None:
        self._segments.append(segment)
        if self.deferral.checks is None:
            self.flush()

    @contextmanager
    def defer(self) -> Iterator[list[Any]]:
        """Hold this thread's launches back until the block ends, or until the host needs one of their results.

        The list collects the steps that check results. The caller runs them, if need be, after the block.
        """
        outer_checks = self.deferral.checks
        try:
            self.deferral.checks = []
            yield self.deferral.checks
        finally:
            self.deferral.checks = outer_checks
            with self._device:
                self.flush()

    def flush_users_of(self, address: int) -> None:
        """Make it safe to write to the array at `address` ahead of what remains in the queue."""
        if any(address in segment.addresses for segment in self._segments):
            self.flush()

    def flush(self) -> None:
        if not self._segments:
            return
        launch = self._prepare_launch(self._segments)
        segments, self._segments = self._segments, []  # noqa: F841  (they keep their memory until the launch)
        launch()

    def _prepare_launch(self, segments: Sequence[GraphSegment]) -> Callable[[], None]:
        graphs = segments[-1].graphs
        key = tuple([segment.serial_number for segment in segments])
        if graph := graphs.get(key):
            return graph
        operations = [operation for segment in segments for operation in segment.operations]
        commands = [operation.command for operation in operations]
        is_repeated = key in graphs
        graphs.pop(key, None)  # so that a graph that cannot be built is not the only way to run these
        if is_repeated and commands:
            graphs[key] = graph = self._device.create_graph(commands, find_dependencies(operations))
            return graph
        if len(graphs) >= _MAX_GRAPHS_PER_SEGMENT:
            del graphs[next(iter(graphs))]
        graphs[key] = None
        return lambda: self._device.start_commands(commands)
