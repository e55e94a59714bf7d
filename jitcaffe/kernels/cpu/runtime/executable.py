"""Kernels bound to their arguments, and lists of them that run without returning to Python."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe.kernels.cpu.runtime import atomics
from jitcaffe.kernels.cpu.runtime.jit import Arguments, CpuKernel
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count
from jitcaffe.kernels.cpu.runtime.pool import CALL_RECORD_WORDS, ENTRY, TASKS, WORDS, get_pool
from jitcaffe.kernels.runtime.memory import (
    CACHE_LINE,
    Buffer,
    Pointer,
    ceil_divide,
    find_pointers,
    round_up,
    wrap_array,
)
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.kernels.runtime.workspace import Workspace

_TASKS_PER_THREAD = 8  # enough for threads to even out each other's delays
_MIN_ELEMENTS_PER_TASK = 8192  # elements; less is not worth handing to another thread
_MAX_UNINTERRUPTED_SECONDS = 0.5  # a list that takes longer returns to Python after each call, so that Ctrl-C is seen


class KernelCall(NamedTuple):
    """`kernel(task, *arguments)` for each task below `tasks`, in any order and on any thread."""

    kernel: CpuKernel
    tasks: int
    arguments: tuple[Any, ...]


class Pipeline(NamedTuple):
    """Kernel calls that one thread runs in turn for a block of the work, so that what they pass on stays in its cache.

    Pointers move from block to block as `Pointer.stepping` says. The last block runs `last` instead of `stages`,
    and the first runs `first` if that is given.
    """

    blocks: int
    stages: Sequence[KernelCall]
    last: Sequence[KernelCall]
    first: Sequence[KernelCall] = ()

    @property
    def kernel_calls(self) -> list[KernelCall]:
        return [*self.stages, *self.last, *self.first]


def iterate_kernel_calls(steps: Iterable[Step]) -> Iterator[KernelCall]:
    """The CPU kernel calls among `steps`, including the stages of pipelines."""
    for step in steps:
        if isinstance(step, Pipeline):
            yield from (*step.stages, *step.last)
        elif isinstance(step, KernelCall):
            yield step


def kernel(function: Callable[..., None]) -> Callable[..., KernelCall]:
    """Make `function(task, ...)` a kernel. Calling it with a task count in place of `task` gives a `KernelCall`."""
    compiled = CpuKernel(function)

    def create_kernel_call(tasks: int, *arguments: Any, **named: Any) -> KernelCall:
        return KernelCall(
            compiled, tasks, arguments + tuple(named[name] for name in compiled.parameters[len(arguments) :])
        )

    return create_kernel_call


def partition_work(item_count: int, item_size: int = 1, multiple: int = 1) -> tuple[int, int]:
    """Split `item_count` items of `item_size` elements into tasks. Return the task count and the items per task."""
    tasks = min(item_count * item_size // _MIN_ELEMENTS_PER_TASK, get_thread_count() * _TASKS_PER_THREAD)
    size = round_up(max(1, ceil_divide(item_count, max(1, tasks))), multiple)
    return ceil_divide(item_count, size), size


@kernel
def _run_block(block: int, blocks: int, stages: Pointer, counts: tuple[int, int, int], worker: Pointer) -> None:
    count, last_count, first_count = counts
    if block == blocks - 1:
        stages, count = stages + count * CALL_RECORD_WORDS, last_count
    elif block == 0 and first_count:
        stages, count = stages + (count + last_count) * CALL_RECORD_WORDS, first_count
    for index in range(count):
        call = stages + index * CALL_RECORD_WORDS
        for task in range(call[TASKS]):
            atomics.call(call[ENTRY], call[WORDS], task, worker[0], block)


class CpuExecutable:
    """Steps whose temporaries have memory and whose kernels have code. Calling it runs them."""

    def __init__(self, steps: Iterable[Step], workspace: Workspace | None = None) -> None:
        self.steps: list[Any] = list(steps)
        self._arguments: dict[int, Arguments] = {}  # by the call's identity
        (workspace or Workspace()).allocate_buffers(map(self._collect_pointers, self.steps))
        self._tables: list[np.ndarray] = []
        self._batched_calls: list[tuple[Callable[..., None] | None, tuple[Any, ...]]] = []
        self._single_calls: list[tuple[Callable[..., None] | None, tuple[Any, ...]]] = []
        for in_python, group in itertools.groupby(self.steps, lambda step: isinstance(step, PythonStep)):
            if in_python:
                calls = [step[:2] for step in group if isinstance(step, PythonStep)]
                self._batched_calls += calls
                self._single_calls += calls
            else:
                self._add_native([self._to_kernel_call(step) for step in group if not isinstance(step, PythonStep)])
        self._is_batched = False
        self._arguments.clear()

    def __call__(self) -> None:
        start = time.perf_counter()
        if Buffer.any_has_device_buffers:
            self._acquire_buffers()
        for function, arguments in self._batched_calls if self._is_batched else self._single_calls:
            (function or get_pool().run)(*arguments)
        self._is_batched = time.perf_counter() - start < _MAX_UNINTERRUPTED_SECONDS

    def measure_step_seconds(self) -> list[float]:
        """Run the steps, and time each."""
        self._acquire_buffers()
        timestamps = [time.perf_counter()]
        for function, arguments in self._single_calls:
            (function or get_pool().run)(*arguments)
            timestamps.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(timestamps)]

    @cached_property
    def _buffers(self) -> set[Buffer]:
        kernel_calls = [step for step in self.steps if not isinstance(step, PythonStep)]
        return {pointer.buffer for pointer in find_pointers(kernel_calls) if not pointer.buffer.is_scratch}

    def _acquire_buffers(self) -> None:
        """Kernel calls do not declare their outputs, so all their buffers are copied back from the GPU."""
        for buffer in self._buffers:
            if buffer.device_buffers:
                buffer.read_for_write()

    def _collect_pointers(self, step: KernelCall | Pipeline | PythonStep) -> list[Pointer]:
        if isinstance(step, PythonStep):
            return list(find_pointers(step.arguments))
        pointers = []
        for call in step.kernel_calls if isinstance(step, Pipeline) else [step]:
            self._arguments[id(call)] = arguments = Arguments(call.kernel, call.arguments)
            pointers += [pointer for _, pointer in arguments.pointers]
        return pointers

    def _add_native(self, kernel_calls: list[KernelCall]) -> None:
        first_row = self._build_call_table(kernel_calls).ctypes.data
        spans = np.array(
            [(first_row, len(kernel_calls))]
            + [(first_row + i * CALL_RECORD_WORDS * 8, 1) for i in range(len(kernel_calls))],
            np.int64,
        )
        self._tables.append(spans)
        address = spans.ctypes.data
        self._batched_calls.append((None, (address, any(call.tasks > 1 for call in kernel_calls))))
        self._single_calls += [(None, (address + 16 * (i + 1), call.tasks > 1)) for i, call in enumerate(kernel_calls)]

    def _to_kernel_call(self, step: KernelCall | Pipeline) -> KernelCall:
        if isinstance(step, KernelCall):
            return step
        stages, workers = self._build_call_table(step.kernel_calls), np.arange(get_thread_count(), dtype=np.int64)
        self._tables.append(workers)
        worker = Pointer(wrap_array(workers).buffer, per_worker=1)
        return _run_block(
            step.blocks, step.blocks, wrap_array(stages), (len(step.stages), len(step.last), len(step.first)), worker
        )

    def _build_call_table(self, kernel_calls: Sequence[KernelCall]) -> np.ndarray:
        """A row for each kernel call, followed by their arguments."""
        rows: list[int] = []
        words: list[int] = []
        for call in kernel_calls:
            arguments = self._arguments.get(id(call)) or Arguments(call.kernel, call.arguments)
            rows += (
                call.kernel.get_entry_address(arguments.variant),
                8 * (CALL_RECORD_WORDS * len(kernel_calls) + len(words)),
                call.tasks,
            )
            words += arguments.words()
        table = np.array(rows + words, np.int64)
        table[WORDS : len(rows) : CALL_RECORD_WORDS] += table.ctypes.data
        self._tables.append(table)
        return table


def run_steps(steps: Iterable[Step]) -> None:
    CpuExecutable(steps)()


def allocate_per_worker(count: int, dtype: DTypeLike) -> Pointer:
    """Temporary memory of which each thread has its own."""
    count = round_up(count, CACHE_LINE)
    return Pointer(Buffer(count * get_thread_count(), dtype, is_scratch=True), per_worker=count)
