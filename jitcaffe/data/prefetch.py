"""Loading batches ahead of their use, on a background thread."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from jitcaffe.data.threads import LoaderThread

MAX_PREFETCH_DEPTH = 64  # in batches; more would only use memory
_JOIN_TIMEOUT_SECONDS = 5.0  # the thread may be blocked on an unresponsive file system


class Prefetcher[Batch]:
    """Keeps `depth` results of `load` ready, at least 1. `load` receives a used batch to overwrite, or None.

    The thread starts with the first `take`, and stops when this object is finalized, so `load` must not refer to it.
    """

    def __init__(self, load: Callable[[Batch | None], Batch], depth: int) -> None:
        self._queue = _BatchQueue(load, depth)
        weakref.finalize(self, self._queue.stop)  # also runs at exit, when a thread inside OpenCV would abort

    def take(self) -> Batch:
        """The next batch, which is valid until the next call. If loading it failed, that error is raised."""
        return self._queue.take()


class _BatchQueue[Batch]:
    """The state that the loader thread shares with the consumer."""

    def __init__(self, load: Callable[[Batch | None], Batch], depth: int) -> None:
        self._load: Callable[[Batch | None], Batch] | None = load
        self._depth = min(max(depth, 1), MAX_PREFETCH_DEPTH)
        self._ready_batches: deque[Batch | Exception] = deque()
        self._cancelled = threading.Event()
        self.reset()
        _queues.add(self)

    def reset(self) -> None:
        """Enter the state without a thread, as in a forked child. Ready batches are kept."""
        self.load_lock = threading.Lock()
        self._thread: LoaderThread | None = None
        self._free_batches: SimpleQueue[Batch | None] = SimpleQueue()
        self._ready_signals: SimpleQueue[None] = SimpleQueue()
        self._current_batch: Batch | None = None
        for _ in range(self._depth - len(self._ready_batches)):
            self._free_batches.put(None)

    def take(self) -> Batch:
        if self._load and self._thread is None:
            self._thread = LoaderThread(self._run, self._cancelled)
            self._thread.start()
        while not self._ready_batches:
            if self._cancelled.is_set():
                raise RuntimeError("no more data can be loaded, because the interpreter is exiting")
            self._ready_signals.get()
        batch, free_batch, self._current_batch = self._ready_batches.popleft(), self._current_batch, None
        self._free_batches.put(free_batch)
        if isinstance(batch, Exception):
            raise batch
        self._current_batch = batch
        return batch

    def stop(self) -> None:
        self._cancelled.set()
        self._free_batches.put(None)
        self._ready_signals.put(None)
        # The garbage collector may call this on a loader thread, where joining would deadlock.
        if self._thread and self._thread.is_alive() and not isinstance(threading.current_thread(), LoaderThread):
            self._thread.join(_JOIN_TIMEOUT_SECONDS)
        self._load = None  # closes the database now, not when the last traceback is gone
        self._ready_batches.clear()

    def _run(self) -> None:
        while True:
            free_batch = self._free_batches.get()
            with self.load_lock:
                load = self._load
                if load is None or self._cancelled.is_set():
                    return
                try:
                    self._ready_batches.append(load(free_batch))
                except Exception as error:
                    self._ready_batches.append(error)
            if self._ready_signals.empty():
                self._ready_signals.put(None)


_queues: weakref.WeakSet[_BatchQueue] = weakref.WeakSet()
_paused_queues: list[_BatchQueue] = []
_fork_lock = threading.Lock()


def _pause_before_fork() -> None:
    """Wait for each thread to finish its batch, so that the child inherits consistent cursors and no held lock."""
    _fork_lock.acquire()
    for queue in list(_queues):
        queue.load_lock.acquire()
        _paused_queues.append(queue)


def _resume_parent() -> None:
    while _paused_queues:
        _paused_queues.pop().load_lock.release()
    _fork_lock.release()


def _resume_child() -> None:
    _paused_queues.clear()
    for queue in _queues:
        queue.reset()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_before_fork, after_in_parent=_resume_parent, after_in_child=_resume_child)
