"""The inputs that each output of a pooling reads, along one axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.descriptors.geometry import ImageView, Window
from jitcaffe.kernels.runtime.memory import Pointer, create_index_table, wrap_array


class WindowIndices(NamedTuple):
    """Along one axis, every pair of an output index and an input index in its window.

    `values` has one entry per pair: a tap index for max pooling, or a weight for a weighted sum.
    """

    outputs: np.ndarray
    inputs: np.ndarray
    values: np.ndarray

    def reversed(self) -> "WindowIndices":
        """Swap inputs and outputs, for the backward pass."""
        return WindowIndices(self.inputs, self.outputs, self.values)


class WindowTable(NamedTuple):
    """`WindowIndices` in CSR form. Output `o` reads the input `offsets` in entries `starts[o]` to `starts[o + 1]`."""

    starts: Pointer
    offsets: Pointer
    values: Pointer


def get_window_indices(window: Window, input_size: int, output_size: int) -> WindowIndices:
    """The index pairs of a sliding window, with tap indices as their values. Padding is excluded."""
    output_index, tap = np.divmod(np.arange(output_size * window.size), window.size)
    input_index = output_index * window.stride - window.pad + tap
    is_in_bounds = (input_index >= 0) & (input_index < input_size)
    return WindowIndices(output_index[is_in_bounds], input_index[is_in_bounds], tap[is_in_bounds])


def create_window_tables(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices]) -> list[WindowTable]:
    """One table for each spatial axis."""
    tables = []
    for (outputs, inputs, values), size, stride in zip(window_indices, y.sizes, x.strides, strict=True):
        order = np.argsort(outputs, kind="stable")
        starts = np.searchsorted(outputs[order], np.arange(size + 1))
        input_offsets = inputs[order] * stride
        sorted_values = values[order].astype(y.start.dtype)
        tables.append(
            WindowTable(create_index_table(starts), create_index_table(input_offsets), wrap_array(sorted_values))
        )
    return tables
