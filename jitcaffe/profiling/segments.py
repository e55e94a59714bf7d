"""Times a pass as it normally runs: fused, in the executor's segments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jitcaffe.devices import get_backend
from jitcaffe.net import Net, get_executor, get_graph
from jitcaffe.net.executor import PlannedSegment
from jitcaffe.net.graph import LayerNode
from jitcaffe.plan.executable import Program
from jitcaffe.timer import get_synchronized_time

Direction = Literal["forward", "backward"]


class SegmentTiming(NamedTuple):
    first_node: LayerNode
    seconds: float
    program: Program | None = None  # None for a layer that runs in Python
    step_seconds: Sequence[float] = ()  # for each step of `program`


def time_call(function: Callable[..., object], *arguments: Any) -> float:
    """The seconds that `function(*arguments)` takes, including any work that it enqueues on the GPU."""
    start_time = get_synchronized_time()
    function(*arguments)
    return get_synchronized_time() - start_time


def time_segments(net: Net, direction: Direction, last_layer: int) -> Iterator[SegmentTiming]:
    """Run the layers up to index `last_layer` in `direction`, and yield the timing of each segment that has work.

    A program's steps run a second time to be timed, which corrupts accumulated diffs and running statistics.
    """
    is_forward = direction == "forward"
    segments = get_executor(net).get_segments(0, last_layer)
    backend = get_backend()
    is_solver_step = False
    follows_whole_forward = True
    for segment in segments if is_forward else reversed(segments):
        if is_forward:
            seconds = time_call(segment.forward, backend, is_solver_step)
        else:
            seconds = time_call(segment.backward, backend, follows_whole_forward, is_solver_step)
        first_node = get_graph(net).nodes[segment.first]
        if isinstance(segment, PlannedSegment):
            if program := segment.last_forward if is_forward else segment.last_backward:
                yield SegmentTiming(first_node, seconds, program, program.executable.measure_step_seconds())
        elif is_forward or first_node.runs_backward:
            yield SegmentTiming(first_node, seconds)
