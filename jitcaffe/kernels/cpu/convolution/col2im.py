"""col2im with any number of axes. Its opposite, im2col, is a strided copy."""

import math
from collections.abc import Sequence

import numpy as np

from jitcaffe.kernels.composites import copy_image
from jitcaffe.kernels.cpu.copy import copy_strided
from jitcaffe.kernels.cpu.runtime.executable import kernel, partition_work
from jitcaffe.kernels.cpu.runtime.jit import Constexpr
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.vector import load, load_first, store, zeros
from jitcaffe.kernels.descriptors.geometry import ImageView, Window
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch, ceil_divide, create_index_table, round_up
from jitcaffe.kernels.runtime.steps import Step


@kernel
def _accumulate_columns(
    task: int,
    maps: Pointer,
    count: int,
    map_stride: int,
    columns: Pointer,
    run_starts: Pointer,
    run_count: int,
    length: int,
    maps_per_task: int,
    lanes: Constexpr[int],
) -> None:
    """Each map has room for a spare vector at its end, so that all its loads and stores are whole."""
    for index in range(task * maps_per_task, min((task + 1) * maps_per_task, count)):
        sums = maps + index * map_stride
        for i in range(0, map_stride, lanes):
            store(sums, i, zeros(sums, 0, lanes))
        for run in range(run_count):
            y, x = sums + run_starts[run], columns + (index * run_count + run) * length
            for i in range(0, length, lanes):
                store(y, i, load(y, i, lanes) + load_first(x, i, lanes, length - i))


def col2im(maps: ImageView, columns: Pointer, windows: Sequence[Window], counts: Sequence[int]) -> list[Step]:
    """Accumulate into padded maps whose last axis is de-interleaved into the phases of the stride.

    The elements that one tap adds along that axis are then contiguous.
    """
    lanes, (*outer_windows, last), (*outer_sizes, width) = get_register_lanes(columns.dtype), windows, maps.sizes
    phase_width = ceil_divide(width + 2 * last.pad, last.stride)
    shape = (*(size + 2 * w.pad for size, w in zip(outer_sizes, outer_windows, strict=True)), last.stride * phase_width)
    map_stride, strides = round_up(math.prod(shape), lanes) + lanes, get_contiguous_strides(shape)[:-1]

    def get_phase_offset(position: int) -> int:
        return position % last.stride * phase_width + position // last.stride

    outer = list(zip(outer_windows, counts, strides, strict=False))
    taps = [np.arange(w.size) * w.dilation * step for w, _, step in outer]
    taps.append(np.array([get_phase_offset(tap * last.dilation) for tap in range(last.size)]))
    starts = np.ravel(sum(np.ix_(*taps, *(np.arange(n) * w.stride * step for w, n, step in outer))))
    sums = allocate_scratch(maps.batch * map_stride, columns.dtype)
    task_count, maps_per_task = partition_work(maps.batch, starts.size * counts[-1])
    steps: list[Step] = [
        _accumulate_columns(
            task_count,
            sums,
            maps.batch,
            map_stride,
            columns,
            create_index_table(starts),
            starts.size,
            counts[-1],
            maps_per_task,
            lanes,
        )
    ]
    unpadded = sums + sum(w.pad * step for w, _, step in outer)
    for first in range(min(last.stride, width)):
        sizes, margin = (*outer_sizes, len(range(first, width, last.stride))), [0] * len(outer)
        phase = ImageView(
            unpadded + get_phase_offset(first + last.pad), maps.batch, 1, sizes, map_stride, 1, (*strides, 1)
        )
        outputs = maps.part([*margin, first], sizes, [*[1] * len(outer), last.stride])
        steps += copy_image(copy_strided, outputs, phase)
    return steps
