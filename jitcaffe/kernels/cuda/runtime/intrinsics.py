"""Intrinsics that numba-cuda lacks. Each decorates a Python reference implementation, which the simulator runs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.core import cgutils

from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.jit import Scalar, device_function
from jitcaffe.kernels.cuda.runtime.simulator import get_simulated_launch

F = TypeVar("F", bound=Callable[..., Any])
Memory = Any  # a pointer, or a flat shared array
int32: Any = np.int32  # numba widens integer results to 64 bits, which takes two registers
VECTOR_LANES = 4  # elements per vector load or store
VECTOR_ALIGNMENT = 16  # bytes, for shared arrays that are read as vectors
_I32 = ir.IntType(32)
_F32 = ir.FloatType()
TF32_MASK = 0xFFFFE000


def declare_intrinsic(lower: Callable[..., Any]) -> Callable[[F], F]:
    """Compile the decorated function by `lower`, which maps argument types to a signature and a code generator."""

    def declare(reference: F) -> F:
        if IS_SIMULATED:
            return reference

        def typer(_: Any, *argument_types: Any) -> Any:
            return lower(*argument_types)

        parameters = ["context", *inspect.signature(reference).parameters]
        signature = inspect.Signature(
            [inspect.Parameter(p, inspect.Parameter.POSITIONAL_OR_KEYWORD) for p in parameters]
        )
        vars(typer).update(__signature__=signature)
        typer.__name__ = reference.__name__.strip("<>")
        from numba.cuda.extending import intrinsic

        return cast(F, intrinsic(typer))

    return declare


def _lower_is_non_null(pointer: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return builder.icmp_unsigned("!=", values[0], values[0].type(None))

    return cuda.types.boolean(pointer), emit


@declare_intrinsic(_lower_is_non_null)
def is_non_null(pointer: Memory) -> bool:
    return pointer.start >= 0


def _lower_cast(memory: Any, number: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return context.cast(builder, values[1], number, memory.dtype)

    return memory.dtype(memory, number), emit


@declare_intrinsic(_lower_cast)
def cast_like(memory: Memory, number: float) -> Scalar:
    """Cast `number` to the dtype of `memory`. A bare constant would promote float32 arithmetic to float64."""
    return memory.dtype.type(number)


def _emit_vector_address(
    context: Any, builder: ir.IRBuilder, memory_type: Any, values: Sequence[ir.Value], lanes: int
) -> Any:
    """The address of a vector, and its alignment."""
    is_array = isinstance(memory_type, cuda.types.Array)
    start = context.make_array(memory_type)(context, builder, values[0]).data if is_array else values[0]
    vector = ir.VectorType(context.get_value_type(memory_type.dtype), lanes)
    address = builder.bitcast(builder.gep(start, [values[1]], inbounds=True), vector.as_pointer())
    return address, min(16, lanes * memory_type.dtype.bitwidth // 8)


def _lower_load(memory: Any, index: Any, lanes: Any) -> Any:
    if not isinstance(lanes, cuda.types.IntegerLiteral):
        return None  # numba then tries again with literals
    result = cuda.types.UniTuple(memory.dtype, lanes.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        address, alignment = _emit_vector_address(context, builder, memory, values, len(result))
        vector = builder.load(address, align=alignment)
        return context.make_tuple(
            builder, result, [builder.extract_element(vector, _I32(i)) for i in range(len(result))]
        )

    return result(memory, cuda.types.intp, lanes), emit


def _check_alignment(memory: Memory, index: int, lanes: int) -> None:
    byte_offset = getattr(memory, "start", 0) + int(index) * memory.dtype.itemsize
    if byte_offset % min(16, lanes * memory.dtype.itemsize):
        raise IndexError(f"{lanes} lanes at index {index} are misaligned")


@declare_intrinsic(_lower_load)
def load(memory: Memory, index: int, lanes: int) -> tuple[Scalar, ...]:
    """Load `lanes` consecutive elements in one instruction. `lanes` is a constant, and the address is aligned to it."""
    _check_alignment(memory, index, lanes)
    return tuple(memory[index + lane] for lane in range(lanes))


def _lower_store(memory: Any, index: Any, registers: Any, first: Any, lanes: Any) -> Any:
    if not isinstance(lanes, cuda.types.IntegerLiteral) or registers.dtype != memory.dtype:
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        address, alignment = _emit_vector_address(context, builder, memory, values, lanes.literal_value)
        source = builder.gep(context.make_array(registers)(context, builder, values[2]).data, [values[3]])
        vector = address.type.pointee(ir.Undefined)
        for lane in map(_I32, range(lanes.literal_value)):
            vector = builder.insert_element(vector, builder.load(builder.gep(source, [lane])), lane)
        builder.store(vector, address, align=alignment)
        return context.get_dummy_value()

    return cuda.types.void(memory, cuda.types.intp, registers, cuda.types.intp, lanes), emit


@declare_intrinsic(_lower_store)
def store(memory: Memory, index: int, registers: Any, first: int, lanes: int) -> None:
    """Store `registers[first : first + lanes]`, from a flat local array, with the constraints of `load`."""
    _check_alignment(memory, index, lanes)
    for lane in range(lanes):
        memory[index + lane] = registers[first + lane]


def _lower_divmod(number: Any, divisor: Any) -> Any:
    result = cuda.types.UniTuple(cuda.types.int64, 2)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        parts = builder.udiv(*values), builder.urem(*values)
        return context.make_tuple(builder, result, [builder.zext(part, ir.IntType(64)) for part in parts])

    return result(cuda.types.uint32, cuda.types.uint32), emit


@declare_intrinsic(_lower_divmod)
def divmod_u32(number: int, divisor: int) -> tuple[int, int]:
    """`divmod` of unsigned 32-bit numbers. numba's own works on signed 64-bit ones, at several times the cost."""
    if not (0 <= number < 2**32 and 0 < divisor < 2**32):
        raise OverflowError(f"number {number} and divisor {divisor} must fit in uint32, with divisor > 0")
    return divmod(int(number), int(divisor))


def _lower_to_tf32(x: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        bits = builder.asm(ir.FunctionType(_I32, [_F32]), "cvt.rna.tf32.f32 $0, $1;", "=r,f", values, False)
        return builder.bitcast(bits, _F32)

    return cuda.types.float32(cuda.types.float32), emit


@declare_intrinsic(_lower_to_tf32)
def to_tf32(x: Scalar) -> Scalar:
    """Round `x` to the 10 fraction bits of TF32."""
    if not np.isfinite(x):
        return x
    rounded_bits = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(TF32_MASK)
    return rounded_bits.view(np.float32)


def _lower_mma(a: Any, b: Any, sums: Any) -> Any:
    instruction = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )
    function_type = ir.FunctionType(ir.LiteralStructType([_F32] * 4), [_I32] * 6 + [_F32] * 4)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        elements = [builder.extract_value(value, i) for value in values for i in range(value.type.count)]
        operands = [
            builder.bitcast(x, argument_type) for x, argument_type in zip(elements, function_type.args, strict=True)
        ]
        result = builder.asm(function_type, instruction, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, True)
        return context.make_tuple(builder, sums, [builder.extract_value(result, i) for i in range(4)])

    return sums(a, b, sums), emit


@declare_intrinsic(_lower_mma)
def mma_m16n8k8(a: tuple[Scalar, ...], b: tuple[Scalar, ...], sums: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    """A warp adds a 16 x 8 matrix times an 8 x 8 one to its sums.

    Lane `4 * g + t` has `a` at (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4), `b` at (t, g) and (t + 4, g),
    and `sums` at (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
    """
    lane, operands = get_simulated_launch().gather_in_warp((a, b))
    matrix_a, matrix_b = (
        (np.array(operand, np.float32).view(np.uint32) & np.uint32(TF32_MASK)).view(np.float32).astype(np.float64)
        for operand in zip(*operands, strict=True)
    )
    matrix_a = matrix_a.reshape(8, 4, 2, 2).transpose(3, 0, 2, 1).reshape(16, 8)
    product = matrix_a @ matrix_b.reshape(8, 4, 2).transpose(2, 1, 0).reshape(8, 8)
    return tuple((product.reshape(2, 8, 4, 2)[:, lane // 4, lane % 4].ravel() + sums).astype(np.float32))


def _declare_libdevice_function(name: str) -> Callable[[Scalar], Scalar]:
    """The libdevice function `name`. The simulator uses NumPy's, which also keeps the dtype and overflows silently."""

    def lower(x: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
            symbol = f"__nv_{name}f" if x.bitwidth == 32 else f"__nv_{name}"
            function_type = ir.FunctionType(values[0].type, [values[0].type])
            return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), values)

        return x(x), emit

    return declare_intrinsic(lower)(lambda x: getattr(np, name)(x))


exp, expm1, log, log1p, sqrt, rint, trunc = map(
    _declare_libdevice_function, ["exp", "expm1", "log", "log1p", "sqrt", "rint", "trunc"]
)


@device_function
def at_least(x: Scalar, minimum: Scalar) -> Scalar:
    """`max(x, minimum)`. A NaN in `x` propagates."""
    return minimum if x < minimum else x


@device_function
def at_most(x: Scalar, maximum: Scalar) -> Scalar:
    return maximum if x > maximum else x
