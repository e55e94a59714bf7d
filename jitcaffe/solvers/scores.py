"""A net's outputs, averaged over batches and worded as in Caffe's log."""

from collections.abc import Iterator

import numpy as np

from jitcaffe.errors import ShapeError
from jitcaffe.net import Net, get_graph


class OutputAverager:
    def __init__(self, net: Net) -> None:
        self._net = net
        self.batch_count = 0
        self._loss_sum = 0.0
        self._graph = get_graph(net)
        self._sums: list[np.ndarray] = []

    def add_batch(self, loss: float = 0.0) -> "OutputAverager":
        """Add the current values of the net's outputs, and `loss`, to the sums."""
        outputs = [self._graph.blobs[index].read() for index in self._graph.output_ids]
        self._sums = self._sums or [np.zeros(values.shape) for values in outputs]
        for name, total, values in zip(self._net.outputs, self._sums, outputs, strict=True):
            if total.size != values.size:
                sizes = f"{total.size} values in one batch and {values.size} in another"
                raise ShapeError(f"{self._graph.source}: output '{name}' cannot be averaged: it has {sizes}")
            total += values.reshape(total.shape)
        self.batch_count += 1
        self._loss_sum += loss
        return self

    def run_batch(self) -> None:
        self.add_batch(self._net._forward(0, len(self._net.layers) - 1))

    @property
    def loss(self) -> float:
        return self._loss_sum / max(self.batch_count, 1)

    def compute_means(self) -> dict[str, np.ndarray]:
        return {name: total / self.batch_count for name, total in zip(self._net.outputs, self._sums, strict=False)}

    def format_lines(self, with_weights: bool = True) -> Iterator[str]:
        """A log line for each value of each output."""
        loss_weights = self._graph.get_blob_loss_weights() if with_weights else None
        for index, (name, values) in zip(self._graph.output_ids, self.compute_means().items(), strict=False):
            weight = loss_weights[index] if loss_weights else 0
            for value in values.ravel().tolist():
                yield f"{name} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else "")
