"""The arena for scratch buffers. Buffers with disjoint lifetimes share memory."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitcaffe.kernels.runtime.memory import CACHE_LINE, Buffer, Pointer, allocate, round_up

_MAX_SMALL_BYTES = 1 << 14  # small buffers get blocks of their own, so that they do not occupy large ones


@dataclass
class _ArenaBlock:
    size: int = 0
    last_size: int = 0
    last_use_step: int = -1

    def can_hold(self, size: int, step: int) -> bool:
        return self.last_use_step < step and (size > _MAX_SMALL_BYTES) == (self.size > _MAX_SMALL_BYTES)

    def get_fit_cost(self, size: int) -> tuple[int, bool, int]:
        """A sort key: prefer the least growth, then a block last used at this `size`, then the smallest block."""
        return max(size - self.size, 0), size != self.last_size, self.size


def plan_scratch_offsets(steps: Iterable[Iterable[Pointer]]) -> tuple[int, dict[Buffer, int]]:
    """The arena size in bytes, and each scratch buffer's byte offset. `steps` gives the pointers of each step.

    Buffers with disjoint lifetimes share a block, and each is centered in its block. The half that a group of threads
    works on then stays in that group's cache.
    """
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for step_index, pointers in enumerate(steps):
        for pointer in pointers:
            if pointer.buffer.is_scratch:
                first_use.setdefault(pointer.buffer, step_index)
                last_use[pointer.buffer] = step_index

    blocks: list[_ArenaBlock] = []
    assignments: dict[Buffer, tuple[int, int]] = {}  # block index and size in bytes
    for buffer, step_index in first_use.items():
        size = round_up(buffer.count * buffer.dtype.itemsize, 2 * CACHE_LINE)
        candidates = [
            (block.get_fit_cost(size), index) for index, block in enumerate(blocks) if block.can_hold(size, step_index)
        ]
        if candidates:
            _, block_index = min(candidates)
        else:
            block_index = len(blocks)
            blocks.append(_ArenaBlock())
        block = blocks[block_index]
        block.size = max(block.size, size)
        block.last_size = size
        block.last_use_step = last_use[buffer]
        assignments[buffer] = block_index, size

    block_offsets = [0, *itertools.accumulate(block.size for block in blocks)]
    offsets = {}
    for buffer, (block_index, size) in assignments.items():
        padding = (blocks[block_index].size - size) // 2
        offsets[buffer] = block_offsets[block_index] + padding
    return block_offsets[-1], offsets


class Workspace:
    """An arena. Executables that never run concurrently may share one."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self.device_blocks: dict[object, Any] = {}  # the arena's memory on each GPU

    def get_size(self, device: object | None) -> int:
        """The bytes of the current block on `device`, or on the host for None. A larger block supersedes it."""
        block = self._bytes if device is None else self.device_blocks.get(device)
        return 0 if block is None else int(block.size)

    def allocate_buffers(self, steps: Iterable[Iterable[Pointer]]) -> None:
        """Assign host memory to the scratch buffers. `steps` gives the pointers of each step."""
        size, offsets = plan_scratch_offsets(steps)
        if size > self._bytes.size:
            self._bytes = allocate(size, np.uint8)
        for buffer, offset in offsets.items():
            buffer.set_host_array(
                self._bytes[offset : offset + buffer.count * buffer.dtype.itemsize].view(buffer.dtype)
            )
