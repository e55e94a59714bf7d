"""A training iteration on a GPU as one CUDA graph: forward pass, backward pass and update.

The host sees the loss only after the update has been launched. So the device sums the loss, and the update's
kernels do nothing unless it is finite. A failed check of the labels makes it NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jitcaffe.blob import Blob
from jitcaffe.devices import use_backend
from jitcaffe.kernels.backend import GpuBackend
from jitcaffe.kernels.descriptors.operands import Input, broadcast_row
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, find_pointers
from jitcaffe.kernels.runtime.steps import PythonStep
from jitcaffe.net import Net, get_executor
from jitcaffe.ops.arithmetic import multiply_vectors
from jitcaffe.storage import PLAIN


class _LossMonitor:
    """Writes the weighted sum of `loss_blobs` to `condition`, and downloads it."""

    def __init__(
        self, backend: GpuBackend, condition: Pointer, loss_blobs: Sequence[Blob], checks: Sequence[PythonStep]
    ) -> None:
        dot_products: list[tuple[int, list[Input]]] = []
        for blob in loss_blobs:
            storages = blob.data_storage, blob.diff_storage
            dot_products.append((blob.count, [broadcast_row(storage.pointer(PLAIN)) for storage in storages]))
        for check in checks:
            dot_products.append((1, [broadcast_row(next(find_pointers(check.arguments))), 0.0]))
        terms = allocate_scratch(len(dot_products), condition.dtype)
        steps = []
        for index, (count, factors) in enumerate(dot_products):
            steps += backend.sum_rows(multiply_vectors, 1, count, factors, terms + index)
        steps += backend.sum_rows(identity, 1, len(dot_products), [broadcast_row(terms)], condition)
        self.sum_loss = backend.build_executable(steps)
        self.reset_condition = backend.build_executable(backend.fill_strided(condition, [(1, 1)]))
        self.download = backend.create_download(condition)


class GraphStep:
    def __init__(self) -> None:
        self._monitor: _LossMonitor | None = None
        self._monitor_key: tuple[Any, ...] = ()
        self._checks: list[PythonStep] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphStep":
        """A copy builds its own executables."""
        return GraphStep()

    def launch(self, backend: GpuBackend, net: Net, condition: Pointer, apply_update: Callable[[], None]) -> None:
        """Start an iteration. `apply_update` must launch kernels that depend on `condition`."""
        last_layer = len(net.layers) - 1
        with backend.defer_launches() as self._checks:
            get_executor(net).run_forward(backend, 0, last_layer, is_step=True)
            monitor = self._get_monitor(backend, condition, get_executor(net).loss_blobs)
            try:
                monitor.sum_loss()
                monitor.download.start()
                get_executor(net).backward(backend, last_layer, 0, is_step=True)
                apply_update()
            finally:
                monitor.reset_condition()

    def wait_for_loss(self) -> float:
        """Wait for the forward pass only, and return its loss. Unless that is finite, the update has no effect."""
        assert self._monitor
        return self._monitor.download.wait()

    def run_checks(self) -> None:
        """Raise the error that the last iteration's forward pass has deferred, if any."""
        for check in self._checks:
            check.function(*check.arguments)

    def _get_monitor(self, backend: GpuBackend, condition: Pointer, loss_blobs: Sequence[Blob]) -> _LossMonitor:
        for blob in loss_blobs:
            blob.data_storage.ensure_layout(PLAIN)
            blob.diff_storage.ensure_layout(PLAIN)
        memory = [(blob.count, blob.data_storage, blob.diff_storage) for blob in loss_blobs]
        key = backend, condition, memory, list(self._checks)
        if self._monitor is None or key != self._monitor_key:
            self._monitor_key = ()
            with use_backend(backend):
                self._monitor = _LossMonitor(backend, condition, loss_blobs, self._checks)
            self._monitor_key = key
        return self._monitor
