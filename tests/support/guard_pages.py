"""Bounds checking for kernels, whose raw pointers numba cannot check.

After `install_guard_pages`, every blob, index table and temporary is adjacent to an inaccessible page, so an access
one element out of bounds kills the process. Use it in a separate process.
"""

import ctypes
import mmap
import sys

import numpy as np

from jitcaffe.errors import ResourceError
from jitcaffe.kernels.runtime import memory
from jitcaffe.kernels.runtime.workspace import Workspace

MAX_BYTES = 64 << 20  # a low allocation limit keeps each seed fast
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

is_start_guarded = False  # whether the start or the end of each array is adjacent to its guard page


def allocate(count, dtype):
    size = count * np.dtype(dtype).itemsize
    if size > MAX_BYTES:
        raise ResourceError(f"out of memory: cannot allocate {size:,} bytes")
    padded_size = memory.round_up(size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, padded_size + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for guard in 0, mmap.PAGESIZE + padded_size:
        assert _protect(pages.ctypes.data + guard, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (0 if is_start_guarded else padded_size - size)
    return pages[start : start + size].view(dtype)


def _create_guarded_table(values):
    values = np.ravel(np.asarray(values, np.int64))
    guarded = allocate(values.size, np.int64)
    guarded[:] = values
    return memory.wrap_array(guarded)


def _allocate_temporaries(workspace, steps):
    """Allocate each temporary separately and fill it with NaN, which exposes uninitialised reads."""
    for buffer in {pointer.buffer for pointers in steps for pointer in pointers if pointer.buffer.is_scratch}:
        buffer.set_host_array(allocate(buffer.count, buffer.dtype))
        buffer.get_host_array().view(np.uint8)[:] = 0xFF


def install_guard_pages():
    replacements = {"allocate": allocate, "create_index_table": _create_guarded_table}
    originals = {name: getattr(memory, name) for name in replacements}
    for module in [module for name, module in sys.modules.items() if name.startswith("jitcaffe.")]:
        for name, original in originals.items():
            if vars(module).get(name) is original:
                setattr(module, name, replacements[name])
    Workspace.allocate_buffers = _allocate_temporaries
