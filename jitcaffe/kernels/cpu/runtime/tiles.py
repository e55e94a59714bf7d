"""Tuples of offsets, and operations across the rows of a tile. All unroll at compile time."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitcaffe.kernels.cpu.runtime.vector_type import FUSED, I32, VectorType, call_llvm, lanewise, shuffle, splat

Matrix = tuple[tuple[float, ...], ...]


def _between_zero_and(builder: ir.IRBuilder, index: ir.Value, last: ir.Value) -> ir.Value:
    index = builder.select(builder.icmp_signed("<", index, index.type(0)), index.type(0), index)
    return builder.select(builder.icmp_signed("<", index, last), index, last)


@intrinsic
def clamp_indices(_: Any, indices: Any, shift: Any, last: Any) -> Any:
    """`index + shift` for each of a tuple of indices, clamped between 0 and `last`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        shifted = (builder.add(index, values[1]) for index in cgutils.unpack_tuple(builder, values[0]))
        return cgutils.pack_array(builder, [_between_zero_and(builder, index, values[2]) for index in shifted])

    return indices(indices, types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def get_index_range(_: Any, first: Any, last: Any, count: Any) -> Any:
    """A tuple of `count` integers from `first` on, clamped between 0 and `last`."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        first, last = values[:2]
        steps = [builder.add(first, first.type(index)) for index in range(count.literal_value)]
        return cgutils.pack_array(builder, [_between_zero_and(builder, index, last) for index in steps])

    return types.UniTuple(types.intp, count.literal_value)(types.intp, types.intp, count), generate


def _map_indices(indices: types.Type, other: types.Type, emit: Callable[..., ir.Value]) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        index_values = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, [emit(builder, index, values[1]) for index in index_values])

    return indices(indices, other), generate


@intrinsic
def gather_offsets(_: Any, indices: Any, table: Any) -> Any:
    """`table[index]` for each of a tuple of indices."""
    return _map_indices(indices, table, lambda b, index, table: b.load(b.gep(table, [index])))


@intrinsic
def scale_indices(_: Any, indices: Any, factor: Any) -> Any:
    """`index * factor` for each of a tuple of indices."""
    return _map_indices(indices, types.intp, lambda b, index, factor: b.mul(index, factor))


@intrinsic
def transpose_tile(_: Any, tile: Any) -> Any:
    """The transpose of a square tile whose rows are one register each."""
    if tile.rows != tile.lanes or tile.registers != 1:
        return None
    size, half = tile.lanes, tile.lanes // 2
    orders = [[start + lane // 2 + lane % 2 * size for lane in range(size)] for start in (0, half)]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        rows = [register for (register,) in tile.split(builder, values[0])]
        for _ in range(half.bit_length()):  # interleaving the two halves log2(size) times transposes
            rows = [shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in orders]
        return tile.join(builder, [rows])

    return tile(tile), generate


@intrinsic
def keep_rows(_: Any, tile: Any, first: Any, end: Any) -> Any:
    """The tile with zeros in every row before `first` and from `end` on."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        first, end = values[1:]
        rows = []
        for index, row in enumerate(tile.split(builder, values[0])):
            keep = builder.and_(
                builder.icmp_signed("<=", first, first.type(index)), builder.icmp_signed(">", end, end.type(index))
            )
            # A bit mask, since LLVM turns a select on one truth value into branches.
            words = ir.VectorType(I32, tile.register_lanes * tile.dtype.bitwidth // 32)
            bits = splat(builder, builder.sext(keep, I32), words.count)
            rows.append([builder.bitcast(builder.and_(builder.bitcast(x, words), bits), x.type) for x in row])
        return tile.join(builder, rows)

    return tile(tile, types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def accumulate_window(_: Any, sums: Any, window: Any, taps: Any, stride: Any, dilation: Any) -> Any:
    """Row i of the result is `sums[i] + window[i * stride + j * dilation] * taps[j]`, summed over j."""
    if not (isinstance(stride, types.IntegerLiteral) and isinstance(dilation, types.IntegerLiteral)):
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        rows, inputs, weights = (
            vector_type.split(builder, x) for vector_type, x in zip((sums, window, taps), values, strict=False)
        )
        pairs = [
            (i * stride.literal_value + j * dilation.literal_value, i, j)
            for i in range(sums.rows)
            for j in range(taps.rows)
        ]
        for at, i, j in sorted(pairs):  # each input is then used up while it is in a register
            products = (builder.fmul(x, w, flags=FUSED) for x, w in zip(inputs[at], weights[j], strict=True))
            rows[i] = [builder.fadd(y, product, flags=FUSED) for y, product in zip(rows[i], products, strict=True)]
        return sums.join(builder, rows)

    return sums(sums, window, taps, stride, dilation), generate


def _linear_combinations(builder: ir.IRBuilder, matrix: Matrix, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """`matrix @ inputs`. Rows, or columns, that differ only in every other sign share their work."""
    register = inputs[0].type

    def dot(factors: Sequence[float], values: Sequence[ir.Value]) -> ir.Value:
        terms = sorted(((f, x) for f, x in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
        products = [x if f == 1 else builder.fmul(x, register([f] * register.count), flags=FUSED) for f, x in terms]
        result = products[0] if products else register(None)
        for product in products[1:]:
            result = builder.fadd(result, product, flags=FUSED)
        return result

    def are_mirrored(first: Sequence[float], second: Sequence[float]) -> bool:
        return any(
            all(a == b * (-1) ** (i + odd) for i, (a, b) in enumerate(zip(first, second, strict=True)))
            for odd in (0, 1)
        )

    rows, values = [list(row) for row in matrix], list(inputs)
    for j in range(len(inputs) - 1):
        if len(rows) > 2 and are_mirrored([row[j] for row in rows], [row[j + 1] for row in rows]):
            values[j : j + 2] = builder.fadd(*inputs[j : j + 2]), builder.fsub(*inputs[j : j + 2])
            for row in rows:
                row[j : j + 2] = (row[j] + row[j + 1]) / 2, (row[j] - row[j + 1]) / 2
    results: list[ir.Value] = []
    while rows:
        row = rows.pop(0)
        if rows and are_mirrored(row, rows[0]):
            mirrored_row = rows.pop(0)
            halves = ([(a + sign * b) / 2 for a, b in zip(row, mirrored_row, strict=True)] for sign in (1, -1))
            first, second = halves
            other = next((f for f in second[::-1] if f), 1)
            # With its last factor taken out, one half of an input transform has the same constants as the other.
            same, opposite = dot(first, values), dot([f / other for f in second], values)
            results += dot((1, other), (same, opposite)), dot((1, -other), (same, opposite))
        else:
            results.append(dot(row, values))
    return results


@intrinsic
def multiply_constant_matrix(_: Any, matrix: Any, tile: Any) -> Any:
    """`matrix @ tile`, for a `Constexpr` matrix. Its zeros and ones cost nothing."""
    result = tile.with_rows(len(matrix.value))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        columns = zip(*tile.split(builder, values[1]), strict=True)
        return result.join(
            builder, list(zip(*(_linear_combinations(builder, matrix.value, c) for c in columns), strict=True))
        )

    return result(matrix, tile), generate


@intrinsic
def sum_tile_rows(_: Any, tile: Any) -> Any:
    """The sum of a tile's rows."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        columns = zip(*tile.split(builder, values[0]), strict=True)
        return tile.join(builder, [_linear_combinations(builder, ((1.0,) * tile.rows,), column) for column in columns])

    return tile.with_rows(1)(tile), generate


@intrinsic
def reverse_indices(_: Any, indices: Any) -> Any:
    return indices(indices), lambda c, b, s, values: cgutils.pack_array(b, cgutils.unpack_tuple(b, values[0])[::-1])


@intrinsic
def reverse_rows(_: Any, tile: Any) -> Any:
    """The tile with its rows in reverse order."""
    return tile(tile), lambda c, b, s, values: tile.join(b, tile.split(b, values[0])[::-1])


def _max_bits(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """The maximum of two registers with clear sign bits. Compared as integers, NaN exceeds infinity."""
    integer = ir.IntType(32 if isinstance(first.type.element, ir.FloatType) else 64)
    x, y = (builder.bitcast(register, ir.VectorType(integer, first.type.count)) for register in (first, second))
    return builder.bitcast(builder.select(builder.icmp_signed("<", x, y), y, x), first.type)


@intrinsic
def max_magnitude(_: Any, magnitudes: Any, values: Any) -> Any:
    """The lane-wise maximum of non-negative `magnitudes` and `abs(values)`. A NaN in either propagates."""
    return lanewise((magnitudes, values), lambda b, x, y: _max_bits(b, x, call_llvm(b, "fabs", y)))


@intrinsic
def reduce_row_magnitudes(_: Any, tile: Any) -> Any:
    """A vector whose lane i is the maximum of row i of a non-negative tile. A NaN propagates.

    Each row is one register, and the row count is a power of two that does not exceed the lane count.
    """
    if tile.registers != 1 or tile.rows > tile.lanes or tile.rows.bit_count() != 1:
        return None
    size = tile.rows
    result = VectorType(tile.dtype, size)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        def merge(first: ir.Value, second: ir.Value, lanes: Sequence[int], other_lanes: Sequence[int]) -> ir.Value:
            return _max_bits(
                builder, *(shuffle(builder, first, second, lane_order) for lane_order in (lanes, other_lanes))
            )

        rows = [register for (register,) in tile.split(builder, values[0])]
        while (half := rows[0].type.count // 2) >= size:
            rows = [merge(row, row, range(half), range(half, 2 * half)) for row in rows]
        # Each round merges pairs of rows. Lanes whose index has `bit` set continue the second row of the pair.
        for bit in (1 << level for level in range(size.bit_length() - 1)):
            lanes = [lane + size if lane & bit else lane for lane in range(size)]
            other_lanes = [lane ^ bit for lane in lanes]
            rows = [merge(rows[index], rows[index + 1], lanes, other_lanes) for index in range(0, len(rows), 2)]
        return result.join(builder, [rows])

    return result(tile), generate


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """An integer in which bit `row * lanes + lane` is that element of a mask of at most 63 elements."""
    if not mask.is_mask or mask.rows * mask.lanes > 63:
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        word = ir.IntType(64)
        result = word(0)
        for index, register in enumerate(cgutils.unpack_tuple(builder, values[0])):
            bits = builder.zext(builder.bitcast(register, ir.IntType(mask.register_lanes)), word)
            result = builder.or_(result, builder.shl(bits, word(index * mask.register_lanes)))
        return result

    return types.int64(mask), generate
