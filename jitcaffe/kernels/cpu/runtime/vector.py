"""Vectors for kernels: loads, stores and arithmetic that compile to AVX-512, AVX2 or NEON from one source.

A vector has a fixed number of lanes, which may span several registers. Loading through a tuple of offsets
gives a tile: one row for each offset. Operators and the functions here work lane by lane on both.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin

from jitcaffe.kernels.cpu.runtime.vector_type import FUSED, I32, VectorType, call_llvm, lanewise, shuffle, splat

Offsets = Any  # one offset, or a tuple of them

_literal_intrinsic = intrinsic(prefer_literal=True)


def _define(function: Callable[..., Any], rule: Callable[..., Any], *patterns: tuple[type, ...]) -> None:
    """Teach numba an operator. Unlike `overload`, this compiles no function for each use."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, operands: Sequence[types.Type], _: Any) -> Any:
            matches = any(len(p) == len(operands) and all(map(isinstance, operands, p)) for p in patterns)
            found = rule(*operands) if matches else None
            return found and found[0]

    for pattern in patterns:
        lower_builtin(function, *pattern)(lambda c, b, s, values: rule(*s.args)[1](c, b, s, values))


def _define_binary(function: Callable[..., Any], emit: Callable[..., ir.Value], gives_mask: bool = False) -> None:
    patterns = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
    _define(function, lambda *operands: lanewise(operands, emit, gives_mask), *patterns)


def _define_operators() -> None:
    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for function in getattr(operator, name), getattr(operator, "i" + name):
            _define_binary(function, lambda b, x, y, name=instruction: getattr(b, name)(x, y, flags=FUSED))
    for name, test in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _define_binary(getattr(operator, name), lambda b, x, y, test=test: b.fcmp_ordered(test, x, y), True)
    _define_binary(operator.ne, lambda b, x, y: b.fcmp_unordered("!=", x, y), True)
    _define_binary(operator.and_, lambda b, x, y: b.and_(x, y), True)
    _define_binary(operator.or_, lambda b, x, y: b.or_(x, y), True)
    _define(operator.neg, lambda x: lanewise([x], lambda b, x: b.fneg(x)), (VectorType,))
    _define(abs, lambda x: lanewise([x], lambda b, x: call_llvm(b, "fabs", x)), (VectorType,))

    def advanced(pointer: types.Type, _: types.Type) -> Any:
        return pointer(pointer, types.intp), lambda c, b, s, values: b.gep(values[0], [values[1]])

    def is_set(pointer: types.Type) -> Any:
        return types.boolean(pointer), lambda c, b, s, values: cgutils.is_not_null(b, values[0])

    _define(operator.add, advanced, (types.CPointer, types.Integer))
    _define(operator.iadd, advanced, (types.CPointer, types.Integer))
    _define(bool, is_set, (types.CPointer,))


_define_operators()


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return lanewise((mask, chosen, otherwise), lambda b, *registers: b.select(*registers))


@intrinsic
def at_least(_: Any, x: Any, lower_bound: Any) -> Any:
    """The greater of the two. A NaN in `x` stays."""
    return lanewise(
        (x, lower_bound), lambda b, x, lower_bound: b.select(b.fcmp_ordered("<", x, lower_bound), lower_bound, x)
    )


@intrinsic
def at_most(_: Any, x: Any, upper_bound: Any) -> Any:
    """The lesser of the two. A NaN in `x` stays."""
    return lanewise(
        (x, upper_bound), lambda b, x, upper_bound: b.select(b.fcmp_ordered(">", x, upper_bound), upper_bound, x)
    )


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return lanewise([x], lambda b, x: call_llvm(b, "sqrt", x))


@intrinsic
def filled(_: Any, like: Any, value: Any) -> Any:
    """`value`, a number or one row, in the shape of `like`."""
    return lanewise((like, value), lambda b, like, value: value)


def _fold(vector: VectorType, combine: Callable[..., ir.Value]) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        result, *others = (register for row in vector.split(builder, values[0]) for register in row)
        for register in others:
            result = combine(builder, result, register)
        while half := result.type.count // 2:
            low, high = (shuffle(builder, result, result, range(start, start + half)) for start in (0, half))
            result = combine(builder, low, high)
        return builder.extract_element(result, I32(0))

    return vector.dtype(vector), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of all lanes."""
    return _fold(vector, lambda b, x, y: b.fadd(x, y))


@intrinsic
def greatest(_: Any, vector: Any) -> Any:
    return _fold(vector, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x))


@intrinsic
def get_lane_indices(_: Any, prototype: Any) -> Any:
    """0, 1, 2... in the shape of one row of `prototype`."""
    vector = prototype.with_rows(1)
    step = vector.register_lanes
    row = [vector.register_type([float(i) for i in range(at, at + step)]) for at in range(0, vector.lanes, step)]
    return vector(prototype), lambda context, builder, signature, values: vector.join(builder, [row])


def _access(pointer: Any, offsets: Any, lanes: Any) -> tuple[VectorType, types.Type] | None:
    """The vector that such a load gives, and the type to pass its offsets as."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    if isinstance(offsets, types.BaseTuple):
        return VectorType(pointer.dtype, lanes.literal_value, len(offsets)), types.UniTuple(types.intp, len(offsets))
    return VectorType(pointer.dtype, lanes.literal_value), types.intp


def _row_starts(builder: ir.IRBuilder, pointer: ir.Value, offsets: ir.Value) -> list[ir.Value]:
    row_offsets = cgutils.unpack_tuple(builder, offsets) if isinstance(offsets.type, ir.ArrayType) else [offsets]
    return [builder.gep(pointer, [offset]) for offset in row_offsets]


def _at(builder: ir.IRBuilder, start: ir.Value, skip: int | ir.Value, pointee_type: ir.Type) -> ir.Value:
    return builder.bitcast(
        builder.gep(start, [I32(skip) if isinstance(skip, int) else skip]), pointee_type.as_pointer()
    )


def load_rows(builder: ir.IRBuilder, vector: VectorType, starts: list[ir.Value], count: ir.Value = None) -> ir.Value:
    register, step = vector.register_type, vector.register_lanes

    def load_register(start: ir.Value, skip: int) -> ir.Value:
        address = _at(builder, start, skip, register)
        if count is None:
            return builder.load(address, align=1)
        lanes = ir.Constant(ir.VectorType(I32, step), list(range(skip, skip + step)))
        mask = builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, I32), step))
        function_type = ir.FunctionType(register, [address.type, I32, mask.type, register])
        name = f"llvm.masked.load.v{step}{register.element.intrinsic_name}.p0"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [address, I32(1), mask, register(None)])

    return vector.join(builder, [[load_register(start, i) for i in range(0, vector.lanes, step)] for start in starts])


@_literal_intrinsic
def load(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Any:
    if not (found := _access(pointer, offsets, lanes)):
        return None
    vector, offsets = found
    return vector(pointer, offsets, lanes), lambda c, b, s, values: load_rows(b, vector, _row_starts(b, *values[:2]))


@_literal_intrinsic
def load_first(_: Any, pointer: Any, offsets: Any, lanes: Any, count: Any) -> Any:
    """Load at most `count` lanes of each row, and touch no memory beyond them. The other lanes are zero."""
    if not (found := _access(pointer, offsets, lanes)):
        return None
    vector, offsets = found

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        starts, count = _row_starts(builder, *values[:2]), values[3]
        result = cgutils.alloca_once(builder, context.get_value_type(vector))
        with builder.if_else(builder.icmp_signed(">=", count, count.type(vector.lanes)), likely=True) as (whole, part):
            with whole:
                builder.store(load_rows(builder, vector, starts), result)
            with part:
                builder.store(load_rows(builder, vector, starts, count), result)
        return builder.load(result)

    return vector(pointer, offsets, lanes, types.intp), generate


@_literal_intrinsic
def spread(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Any:
    """The one number at each offset, in every lane of its row."""
    if not (found := _access(pointer, offsets, lanes)):
        return None
    vector, offsets = found

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        numbers = [builder.load(start) for start in _row_starts(builder, *values[:2])]
        return vector.join(builder, [[splat(builder, x, vector.register_lanes)] * vector.registers for x in numbers])

    return vector(pointer, offsets, lanes), generate


@_literal_intrinsic
def zeros(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Any:
    """Zeros in the shape that `load` would give."""
    if not (found := _access(pointer, offsets, lanes)):
        return None
    vector, offsets = found
    return vector(pointer, offsets, lanes), lambda context, b, s, values: context.get_value_type(vector)(None)


def store_rows(builder: ir.IRBuilder, starts: list[ir.Value], rows: list[list[ir.Value]], count: Any) -> None:
    columns, step = list(zip(*rows, strict=True)), rows[0][0].type.count
    if count is None:
        for index, column in enumerate(columns):
            _store_column(builder, starts, column, index * step)
        return
    # One test for whole rows. With a test for each register, LLVM would compute the registers one after another.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(step * len(columns))), likely=True) as branches:
        with branches[0]:
            store_rows(builder, starts, rows, None)
        with branches[1]:
            for index, column in enumerate(columns):
                remaining = builder.sub(count, count.type(index * step))
                with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(step))) as (whole, part):
                    with whole:
                        _store_column(builder, starts, column, index * step)
                    with part, builder.if_then(builder.icmp_signed(">", remaining, remaining.type(0))):
                        _store_by_halves(builder, starts, column, remaining.type(index * step), remaining)


def _store_column(builder: ir.IRBuilder, starts: list[ir.Value], column: Sequence[ir.Value], skip: Any) -> None:
    for start, register in zip(starts, column, strict=True):
        builder.store(register, _at(builder, start, skip, register.type), align=1)


def _store_by_halves(
    builder: ir.IRBuilder, starts: list[ir.Value], column: Sequence[ir.Value], skip: ir.Value, count: ir.Value
) -> None:
    """A plain store for each bit of `count`: masked stores are slow on AMD cores and missing on NEON."""
    while half := column[0].type.count // 2:
        size = builder.and_(count, count.type(half))
        is_due = builder.icmp_signed("!=", size, size.type(0))
        lows, highs = ([shuffle(builder, x, x, range(at, at + half)) for x in column] for at in (0, half))
        with builder.if_then(is_due):
            _store_column(builder, starts, lows, skip)
        column = [builder.select(is_due, high, low) for high, low in zip(highs, lows, strict=True)]
        skip = builder.add(skip, size)


def _storing(pointer: Any, offsets: Any, vector: Any, *count: types.Type) -> Any:
    found = isinstance(vector, VectorType) and _access(pointer, offsets, types.literal(vector.lanes))
    if not found or found[0] != vector:
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        rows = vector.split(builder, values[2])
        store_rows(builder, _row_starts(builder, *values[:2]), rows, values[3] if count else None)

    return types.void(pointer, found[1], vector, *count), generate


@intrinsic
def store(_: Any, pointer: Any, offsets: Any, vector: Any) -> Any:
    return _storing(pointer, offsets, vector)


@intrinsic
def store_first(_: Any, pointer: Any, offsets: Any, vector: Any, count: Any) -> Any:
    """Store at most `count` lanes of each row."""
    return _storing(pointer, offsets, vector, types.intp)


def prefetch_line(builder: ir.IRBuilder, address: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), I32(0), I32(2), I32(1)])


@intrinsic
def prefetch(_: Any, pointer: Any, offsets: Any) -> Any:
    """Ask for the cache line at each offset, into L2. Any address will do."""
    offsets = types.UniTuple(types.intp, len(offsets)) if isinstance(offsets, types.BaseTuple) else types.intp

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        for start in _row_starts(builder, *values):
            prefetch_line(builder, start)

    return types.void(pointer, offsets), generate
