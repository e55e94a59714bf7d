"""The `Timer` of pycaffe."""

import time

from jitcaffe.kernels.runtime.device_context import synchronize


def get_synchronized_time() -> float:
    """`time.perf_counter()`, after all work that is enqueued on the current GPU has completed."""
    synchronize()
    return time.perf_counter()


class Timer:
    def __init__(self) -> None:
        self._start_time: float | None = None
        self._elapsed_seconds = 0.0

    def start(self) -> None:
        if self._start_time is None:
            self._start_time = get_synchronized_time()

    def stop(self) -> None:
        if self._start_time is not None:
            self._elapsed_seconds = get_synchronized_time() - self._start_time
            self._start_time = None

    @property
    def ms(self) -> float:
        """The last interval in milliseconds. Reading it stops the timer, as in Caffe."""
        self.stop()
        return 1000 * self._elapsed_seconds
