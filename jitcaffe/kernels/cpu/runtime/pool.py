"""The threads that run kernel calls. numba's own threading layers die under `fork` or under two callers.

The caller posts a call and works on it too, so it never depends on a worker being awake or alive. Each
thread starts on its own range of tasks, which keeps a layer's rows on the core that wrote them, and then
steals tasks from the end of the others' ranges.
"""

import ctypes
import operator
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from jitcaffe.kernels.cpu.runtime import atomics, vector  # noqa: F401  (vector defines pointer arithmetic)
from jitcaffe.kernels.cpu.runtime.jit import CpuKernel
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer, allocate, wrap_array

# A row of a call table.
ENTRY, WORDS, TASKS, CALL_RECORD_WORDS = 0, 1, 2, 3

# The shared state: words that threads contend for are two cache lines apart.
_WORD_SPACING = 16
_BUSY, _CALL_RECORD, _UNFINISHED, _RANGES = 0, _WORD_SPACING, 2 * _WORD_SPACING, 3 * _WORD_SPACING
_RANGE_SHIFT = 32  # a range of tasks is one word: its end above, its next task below
_SPINS_PER_YIELD = 256
_IDLE_SPINS = 40_000  # about a millisecond; then a worker sleeps


@inline
def _claim_task(word: Pointer, from_front: bool) -> int:
    """Take a task from a range; -1 if it is empty."""
    while True:
        old = atomics.read(word)
        first, end = old & ((1 << _RANGE_SHIFT) - 1), old >> _RANGE_SHIFT
        if first >= end:
            return -1
        if atomics.replace(word, old, old + 1 if from_front else old - (1 << _RANGE_SHIFT)):
            return first if from_front else end - 1


@inline
def _run_tasks(state: Pointer, worker: int, threads: int) -> None:
    done = 0
    for distance in range(threads):
        while True:
            task = _claim_task(state + (_RANGES + (worker + distance) % threads * _WORD_SPACING), distance == 0)
            if task < 0:
                break
            call_record = atomics.words_at(state[_CALL_RECORD])  # read after the claim, when the call can no longer end
            atomics.call(call_record[ENTRY], call_record[WORDS], task, worker, 0)
            done += 1
    if done:
        atomics.add(state + _UNFINISHED, -done)


@inline
def _spin_wait(spins: int, yield_function: int) -> None:
    atomics.pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:  # the thread that we wait for may need this core
        atomics.call(yield_function, 0, 0, 0, 0)


def _serve(worker: int, state: Pointer, threads: int, yield_function: int) -> None:
    local_range, idle = state + (_RANGES + worker * _WORD_SPACING), 0
    while idle < _IDLE_SPINS or atomics.read(state + _BUSY):
        tasks = atomics.read(local_range)
        if tasks & ((1 << _RANGE_SHIFT) - 1) < tasks >> _RANGE_SHIFT:
            _run_tasks(state, worker, threads)
            idle = 0
        _spin_wait(idle, yield_function)
        idle += 1


def _lead(span: int, state: Pointer, threads: int, yield_function: int) -> None:
    """Run the rows of a call table. `span` is the address of two words: its first row's address and a count."""
    first_row, count = atomics.words_at(span)[0], atomics.words_at(span)[1]
    has_workers = atomics.replace(state + _BUSY, 0, 1)  # or else another caller has them
    for index in range(count):
        address = first_row + index * CALL_RECORD_WORDS * 8
        call_record = atomics.words_at(address)
        tasks = call_record[TASKS]
        if tasks <= 1 or not has_workers:
            for task in range(tasks):
                atomics.call(call_record[ENTRY], call_record[WORDS], task, 0, 0)
            continue
        state[_CALL_RECORD], state[_UNFINISHED] = address, tasks
        for worker in range(threads):
            first, end = -(-tasks * worker // threads), -(-tasks * (worker + 1) // threads)
            atomics.publish(state + (_RANGES + worker * _WORD_SPACING), end << _RANGE_SHIFT | first)
        _run_tasks(state, 0, threads)
        spins = 0
        while atomics.read(state + _UNFINISHED):
            _spin_wait(spins, yield_function)
            spins += 1
    if has_workers:
        atomics.publish(state + _BUSY, 0)


_SERVE, _LEAD = CpuKernel(_serve), CpuKernel(_lead)
_NATIVE_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)  # calling it lets go of the GIL
_release_lock = operator.methodcaller("release")


class _Pool:
    def __init__(self) -> None:
        threads = get_thread_count()
        if sys.platform == "win32":
            yield_function = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_function = ctypes.CDLL(None).sched_yield
        state = wrap_array(allocate(_RANGES + threads * _WORD_SPACING, np.int64))
        self._arguments = state, threads, ctypes.cast(yield_function, ctypes.c_void_p).value
        self._words = np.array(_LEAD.words(self._arguments), np.int64)
        self._address = self._words.ctypes.data
        self._lead = _NATIVE_ENTRY(_LEAD.entry(self._arguments))
        self._sleepers: list[threading.Lock] = []
        self._callers: list[int] = []  # those that have work to share
        for worker in range(1, threads):
            serve = _NATIVE_ENTRY(_SERVE.entry(self._arguments))
            threading.Thread(target=self._serve, args=(serve, worker), name="jitcaffe worker", daemon=True).start()

    def _serve(self, serve: Callable[..., int], worker: int) -> None:
        wake_lock = threading.Lock()
        wake_lock.acquire()
        while True:
            serve(self._address, worker, 0, 0)
            self._sleepers.append(wake_lock)
            if self._callers:  # one came while this thread waited for the GIL, and so found nobody to wake
                self._wake()
            wake_lock.acquire()

    def _wake(self) -> None:
        if self._sleepers:
            # One C-level loop, so that no KeyboardInterrupt can fall between a `pop` and its `release`.
            with suppress(IndexError):  # which ends the loop
                list(map(_release_lock, iter(self._sleepers.pop, None)))

    def run(self, span: int, wake: bool) -> None:
        if not wake:
            self._lead(self._address, span, 0, 0)
            return
        try:
            self._callers.append(span)
            self._wake()
            self._lead(self._address, span, 0, 0)
        finally:
            del self._callers[-1:]


_pools: list[_Pool] = []


def get_pool() -> _Pool:
    if not _pools:
        with global_compiler_lock:  # which is safe across `fork`; two first callers must not each start threads
            _pools[:] = _pools or [_Pool()]
    return _pools[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
