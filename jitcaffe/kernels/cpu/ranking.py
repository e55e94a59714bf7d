"""Finding the greatest values along an axis. Of equal values, the one with the higher index comes first."""

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import load_first, store_first, total, where, zeros
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.ordering import is_below
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide


@kernel
def _find_column_maxima(
    task: int,
    x: Pointer,
    view: ChannelView,
    indices: Pointer,
    values: Pointer,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    strips = -(-view.inner // lanes)
    for item in range(task * items_per_task, min((task + 1) * items_per_task, view.outer * strips)):
        outer, strip = divmod(item, strips)
        source, count = x + (outer * view.channels * view.inner + strip * lanes), view.inner - strip * lanes
        top_values, choice = load_first(source, 0, lanes, count), zeros(source, 0, lanes)
        for index in range(1, view.channels):
            value = load_first(source, index * view.inner, lanes, count)
            choice, top_values = (
                where(value >= top_values, index, choice),
                where(value >= top_values, value, top_values),
            )
        store_first(indices, outer * view.inner + strip * lanes, choice, count)
        store_first(values, outer * view.inner + strip * lanes, top_values, count)


def find_column_maxima(x: Pointer, view: ChannelView, indices: Pointer, values: Pointer) -> KernelCall:
    lanes = 4 * get_register_lanes(x.dtype)
    task_count, items_per_task = partition_work(view.outer * ceil_divide(view.inner, lanes), view.channels * lanes)
    return _find_column_maxima(task_count, x, view, indices, values, items_per_task, lanes)


@inline
def _sift_down(values: Pointer, indices: Pointer, size: int, node: int, value: float, index: float) -> None:
    """Put a pair into the hole at `node` of a heap that has its smallest pair first."""
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and is_below(values[child + 1], indices[child + 1], values[child], indices[child]):
            child += 1
        if not is_below(values[child], indices[child], value, index):
            break
        values[node], indices[node] = values[child], indices[child]
        node = child
    values[node], indices[node] = value, index


@kernel
def _find_row_top_k(
    task: int,
    x: MatrixView,
    rows: int,
    columns: int,
    k: int,
    indices: MatrixView,
    values: MatrixView,
    items_per_task: int,
    lanes: Constexpr[int],
) -> None:
    for row in range(task * items_per_task, min((task + 1) * items_per_task, rows)):
        source = x.start + row * x.row_stride
        top_values, top_indices = values.start + row * values.row_stride, indices.start + row * indices.row_stride
        for column in range(k - 1, -1, -1):
            _sift_down(top_values, top_indices, k, column, source[column], column)
        for first in range(k, columns, lanes):
            chunk = load_first(source, first, lanes, columns - first)
            if total(where(chunk >= top_values[0], 1, zeros(source, 0, lanes))):  # soon false for nearly every chunk
                for column in range(first, min(first + lanes, columns)):
                    if source[column] >= top_values[0]:
                        _sift_down(top_values, top_indices, k, 0, source[column], column)
        for size in range(k - 1, 0, -1):
            value, index = top_values[size], top_indices[size]
            top_values[size], top_indices[size] = top_values[0], top_indices[0]
            _sift_down(top_values, top_indices, size, 0, value, index)


def find_row_top_k(
    x: MatrixView, rows: int, columns: int, k: int, indices: MatrixView, values: MatrixView
) -> KernelCall:
    task_count, items_per_task = partition_work(rows, columns + 32 * k)
    return _find_row_top_k(
        task_count, x, rows, columns, k, indices, values, items_per_task, get_register_lanes(x.start.dtype)
    )
