"""Lists the k indices at which a tile of A is non-zero, so that the GEMM can skip the zeros that a ReLU produces."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitcaffe.kernels.cpu.runtime.executable import allocate_per_worker
from jitcaffe.kernels.cpu.runtime.tiles import gather_offsets, get_index_range
from jitcaffe.kernels.cpu.runtime.vector import load
from jitcaffe.kernels.cpu.runtime.vector_type import splat
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer, wrap_array

SCAN_WIDTH = 8  # k indices per vector test
_INDEX = ir.IntType(16)


class NonzeroLists(NamedTuple):
    """For each tile of a task's rows, a length and then the non-zero k indices. A null `start` disables skipping."""

    start: Pointer
    list_stride: int
    max_length: int  # with a longer list, the dense loop is faster
    set_bits: Pointer  # for each byte, the positions of its ones


@cache
def _get_set_bit_table() -> Pointer:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return wrap_array(np.argsort(1 - bits, axis=1, kind="stable").astype(np.uint16))


def allocate_nonzero_lists(k_offsets: Pointer, k_block: int, tile_count: int, panel_count: int) -> NonzeroLists:
    """Per-worker lists for `tile_count` tiles of `k_block` indices, each of which serves `panel_count` panels.

    Only rows that are contiguous in memory are examined.
    """
    offset_values = k_offsets[:]
    if (
        offset_values.size % SCAN_WIDTH
        or k_block % SCAN_WIDTH
        or k_block < 4 * SCAN_WIDTH
        or not np.array_equal(offset_values, np.arange(offset_values.size))
    ):
        return NonzeroLists(get_null_pointer(np.uint16), 0, 0, _get_set_bit_table())
    list_stride = 1 + k_block + SCAN_WIDTH
    return NonzeroLists(
        allocate_per_worker(tile_count * list_stride, np.uint16),
        list_stride,
        int(k_block * (0.95 - 0.2 / panel_count)) - 2,
        _get_set_bit_table(),
    )


@intrinsic
def _append_nonzero(_: Any, dst: Any, tile: Any, first: Any, set_bits: Any) -> Any:
    """Write `first + lane` for each lane in which some row is not zero, and return how many there are."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        dst, rows, first, table = values
        words = ir.VectorType(ir.IntType(tile.dtype.bitwidth), tile.register_lanes)
        bits = first.type(0)
        for index, column in enumerate(zip(*tile.split(builder, rows), strict=True)):
            joined = builder.bitcast(reduce(builder.or_, [builder.bitcast(x, words) for x in column]), column[0].type)
            flags = builder.bitcast(builder.fcmp_unordered("!=", joined, joined.type(None)), ir.IntType(words.count))
            bits = builder.or_(bits, builder.shl(builder.zext(flags, first.type), first.type(index * words.count)))
        index_vector = ir.VectorType(_INDEX, SCAN_WIDTH).as_pointer()
        lanes = builder.load(builder.gep(builder.bitcast(table, index_vector), [bits]), align=2)
        indices = builder.add(lanes, splat(builder, builder.trunc(first, _INDEX), SCAN_WIDTH))
        builder.store(indices, builder.bitcast(dst, index_vector), align=2)
        return builder.ctpop(bits)

    return types.intp(dst, tile, types.intp, set_bits), generate


@inline
def fill_nonzero_lists(
    lists: NonzeroLists, a: Pointer, rows: Pointer, row_count: int, tile_rows: int, k_block: int
) -> int:
    """Fill the lists of `row_count` rows and return their total length, or 0 if the middle tile is too dense."""
    tile_count, total_length = -(-row_count // tile_rows), 1
    for iteration in range(tile_count):
        index = iteration + tile_count // 2 - tile_count * (iteration + tile_count // 2 >= tile_count)
        row_starts = gather_offsets(get_index_range(index * tile_rows, row_count - 1, tile_rows), rows)
        entries, length = lists.start + index * lists.list_stride, 0
        for k in range(0, k_block, SCAN_WIDTH):
            length += _append_nonzero(entries + (1 + length), load(a + k, row_starts, SCAN_WIDTH), k, lists.set_bits)
        if iteration == 0 and length > lists.max_length:
            return 0
        entries[0], total_length = length, total_length + length
    return total_length
