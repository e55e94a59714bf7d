"""Intrinsics that are a few lines of inline PTX."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import cuda

from jitcaffe.kernels.cuda.runtime.intrinsics import F, declare_intrinsic

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_CONSTRAINTS = {_I32: "r", _I64: "l", _F32: "f"}
_GLOBAL_SPACE, _SHARED_SPACE = 1, 3  # NVVM's address spaces


def get_element_address(context: Any, builder: ir.IRBuilder, memory_type: Any, memory: ir.Value, index: Any) -> Any:
    """A 32-bit shared address for an array, or a 64-bit global address for a pointer."""
    if isinstance(memory_type, cuda.types.Array):
        data = context.make_array(memory_type)(context, builder, memory).data
        base = builder.ptrtoint(builder.addrspacecast(data, data.type.pointee.as_pointer(_SHARED_SPACE)), _I32)
        return builder.add(base, builder.mul(builder.trunc(index, _I32), _I32(memory_type.dtype.bitwidth // 8)))
    element = builder.gep(memory, [index])
    return builder.ptrtoint(builder.addrspacecast(element, element.type.pointee.as_pointer(_GLOBAL_SPACE)), _I64)


def emit_ptx(
    builder: ir.IRBuilder, text: str, result_count: int, operands: Sequence[ir.Value], is_pure: bool = False
) -> list[ir.Value]:
    """Emit `text`, in which `$0` and so on are the float32 results and then the operands."""
    constraints = ["=f"] * result_count + [_CONSTRAINTS[operand.type] for operand in operands]
    if not is_pure:
        constraints.append("~{memory}")
    result_type = ir.LiteralStructType([_F32] * result_count) if result_count else ir.VoidType()
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    results = builder.asm(function_type, text, ",".join(constraints), operands, not is_pure)
    return [builder.extract_value(results, index) for index in range(result_count)]


def _lower_operands(context: Any, builder: ir.IRBuilder, types: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    operands = []
    arguments = iter(zip(types, values, strict=True))
    for argument_type, value in arguments:
        if isinstance(argument_type, cuda.types.Array | cuda.types.CPointer):
            index_type, index = next(arguments)
            index = context.cast(builder, index, index_type, cuda.types.int64)
            operands.append(get_element_address(context, builder, argument_type, value, index))
        elif argument_type == cuda.types.float32:
            operands.append(value)
        else:
            operands.append(context.cast(builder, value, argument_type, cuda.types.int32))
    return operands


def inline_ptx(text: str, result_count: int = 0) -> Callable[[F], F]:
    """Compile the decorated function as `text`. Its Python body is what the simulator runs.

    A shared array or a pointer, and the index after it, form one address operand. Integers become 32-bit operands.
    With a `result_count`, the function is pure and returns a tuple of float32 values.
    """

    def get_signature(*types: Any) -> Any:
        result_type = cuda.types.UniTuple(cuda.types.float32, result_count) if result_count else cuda.types.void

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
            operands = _lower_operands(context, builder, signature.args, values)
            results = emit_ptx(builder, text, result_count, operands, is_pure=result_count > 0)
            return context.make_tuple(builder, result_type, results) if results else context.get_dummy_value()

        return result_type(*types), emit

    return declare_intrinsic(get_signature)
