"""Daemon threads for loading data. `parallel_map` starts its own, as a pool would not survive a fork."""

import threading
from collections.abc import Callable, Sequence

from jitcaffe.kernels.cpu.runtime.machine import get_thread_count


class CancelledError(Exception):
    """The loader thread was stopped before the work completed."""


class LoaderThread(threading.Thread):
    """A thread whose parallel work ends early once `cancelled` is set."""

    def __init__(self, function: Callable[[], None], cancelled: threading.Event) -> None:
        super().__init__(target=function, name="jitcaffe loader", daemon=True)
        self.cancelled = cancelled


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` on the calling thread and on workers. The error of the lowest index is raised."""
    caller = threading.current_thread()
    cancelled = caller.cancelled if isinstance(caller, LoaderThread) else threading.Event()
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    remaining_indices = list(reversed(range(len(items))))

    def process_items() -> None:
        while not cancelled.is_set():
            try:
                index = remaining_indices.pop()
            except IndexError:
                return
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors[index] = error
                remaining_indices.clear()

    workers = [LoaderThread(process_items, cancelled) for _ in range(min(get_thread_count(), len(items)) - 1)]
    for worker in workers:
        worker.start()
    try:
        process_items()
    finally:
        remaining_indices.clear()
        for worker in workers:
            worker.join()
    if errors:
        raise errors[min(errors)]
    if cancelled.is_set():
        raise CancelledError
    return [results[index] for index in range(len(items))]
