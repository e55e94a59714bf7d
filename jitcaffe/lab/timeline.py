"""The time that each kernel takes within a net's whole passes."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from jitcaffe.formats import FilePath
from jitcaffe.formats.files import atomic_write
from jitcaffe.kernels.runtime.device_context import current_device, use_device
from jitcaffe.lab.peak import Throughput
from jitcaffe.net import Net, get_graph
from jitcaffe.net.explanation import describe_kernel, format_layer_names, is_on_host
from jitcaffe.plan.executable import Program
from jitcaffe.plan.lowering import LoweredNode
from jitcaffe.profiling import Direction, time_segments
from jitcaffe.tables import Table

_HEADINGS = "Layers", "Pass", "Kernel", "ms", "Rate", "Of peak"


class Span(NamedTuple):
    layers: str
    function: str
    kernel: str
    seconds: float
    task: LoweredNode | None = None
    speed: Throughput | None = None
    is_on_host: bool = False


def _create_kernel_spans(net: Net, program: Program, seconds: Sequence[float]) -> Iterator[Span]:
    for task in program.lowered_nodes:
        name = repr(task.function).removeprefix("ops.")
        layers = format_layer_names(task, get_graph(net).nodes)
        kernel = describe_kernel(task, program)[0]
        on_host = is_on_host(task, program)
        kernel += " (host)" if on_host and current_device.gpu else ""
        yield Span(layers, name, kernel, sum(seconds[task.steps]), task, is_on_host=on_host)
    if remaining_seconds := seconds[program.lowered_nodes[-1].steps.stop if program.lowered_nodes else 0 :]:
        yield Span("", "copies of results", "built-in", sum(remaining_seconds))


def _time_one_pass(net: Net) -> Iterator[Span]:
    net.clear_param_diffs()
    for direction in get_args(Direction):
        for timing in time_segments(net, direction, len(net.layers) - 1):
            if timing.program:
                yield from _create_kernel_spans(net, timing.program, timing.step_seconds)
            else:
                yield Span(timing.first_node.param.name, direction, "Python", timing.seconds)


def measure_timeline(net: Net, pass_count: int) -> list[Span]:
    """Median times, forward and then backward. Steps run twice, so the net's diffs and statistics are corrupted."""
    spans_by_key: dict[tuple[str, str, int], list[Span]] = {}
    for _ in range(pass_count):
        seen: list[tuple[str, str]] = []
        for span in _time_one_pass(net):
            seen.append(span[:2])
            spans_by_key.setdefault((*seen[-1], seen.count(seen[-1])), []).append(span)
    spans = []
    for repeats in spans_by_key.values():
        seconds = float(np.median([repeat.seconds for repeat in repeats]))
        task = repeats[-1].task
        with use_device(None if repeats[-1].is_on_host else current_device.gpu):
            speed = (
                Throughput.of(task.flops, task.elements, get_graph(net).dtype, seconds) if task and seconds else None
            )
        spans.append(repeats[-1]._replace(seconds=seconds, speed=speed))
    return spans


def format_timeline(spans: Sequence[Span]) -> str:
    rows = [
        (*span[:3], f"{span.seconds * 1e3:.3f}", *(span.speed.cells() if span.speed else ("", ""))) for span in spans
    ]
    return Table(_HEADINGS, rows, _HEADINGS[3:]).text()


def write_trace(spans: Sequence[Span], path: FilePath) -> None:
    """In the JSON format of chrome://tracing and Perfetto, with the spans end to end."""
    events = []
    start_microseconds = 0.0
    for span in spans:
        details = {
            "kernel": span.kernel,
            **dict(zip(("rate", "of peak"), span.speed.cells() if span.speed else (), strict=False)),
        }
        event_fields = {"ph": "X", "pid": 0, "tid": 0, "ts": start_microseconds, "dur": span.seconds * 1e6}
        events.append({"name": span.layers or span.function, "cat": span.function, "args": details, **event_fields})
        start_microseconds += span.seconds * 1e6
    with atomic_write(path) as file:
        file.write(json.dumps({"traceEvents": events}).encode())
