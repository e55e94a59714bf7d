"""How a CPU kernel reads and writes the operands of an element-wise formula."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitcaffe.kernels.cpu.runtime.vector import load_rows, prefetch_line, store_rows
from jitcaffe.kernels.cpu.runtime.vector_type import VectorType, splat
from jitcaffe.kernels.descriptors.operands import ColumnSums, MatrixView, PerRow


def _is_operand_type(operand_type: types.Type, operand_class: type) -> bool:
    return getattr(operand_type, "instance_class", None) is operand_class


def _get_element_address(builder: ir.IRBuilder, operand: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
    start, row_stride = cgutils.unpack_tuple(builder, operand, 2)
    return builder.gep(start, [builder.add(builder.mul(row, row_stride), column)])


@intrinsic(prefer_literal=True)
def load_inputs(_: Any, inputs: Any, row: Any, column: Any, lanes: Any, count: Any) -> Any:
    """A tuple of vectors, one for each input. Lanes from `count` on are not read."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    dtype = next(operand_type[0].dtype for operand_type in inputs if not isinstance(operand_type, types.Number))
    vector = VectorType(dtype, lanes.literal_value)
    result = types.UniTuple(vector, len(inputs))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        operands, row, column, _, count = values

        def read(operand_type: types.Type, operand: ir.Value, limit: ir.Value) -> ir.Value:
            if _is_operand_type(operand_type, MatrixView):
                return load_rows(builder, vector, [_get_element_address(builder, operand, row, column)], limit)
            if _is_operand_type(operand_type, PerRow):
                number = builder.load(_get_element_address(builder, operand, row, row.type(0)))
            else:
                number = context.cast(builder, operand, operand_type, dtype)
            return vector.join(builder, [[splat(builder, number, vector.register_lanes)] * vector.registers])

        typed_operands = list(zip(inputs, cgutils.unpack_tuple(builder, operands, len(inputs)), strict=True))
        slot = cgutils.alloca_once(builder, context.get_value_type(result))
        with builder.if_else(builder.icmp_signed(">=", count, count.type(vector.lanes)), likely=True) as branches:
            for branch, limit in zip(branches, (None, count), strict=True):
                with branch:
                    builder.store(cgutils.pack_array(builder, [read(*pair, limit) for pair in typed_operands]), slot)
        return builder.load(slot)

    return result(inputs, types.intp, types.intp, lanes, types.intp), generate


@intrinsic
def prefetch_inputs(_: Any, operands: Any, row: Any, column: Any) -> Any:
    """Prefetch ahead of (`row`, `column`) in each `MatrixView` of `operands`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        for operand_type, operand in zip(
            operands, cgutils.unpack_tuple(builder, values[0], len(operands)), strict=True
        ):
            if _is_operand_type(operand_type, MatrixView):
                prefetch_line(builder, _get_element_address(builder, operand, *values[1:]))

    return types.void(operands, types.intp, types.intp), generate


@intrinsic
def store_outputs(_: Any, outputs: Any, results: Any, row: Any, column: Any, count: Any, part: Any) -> Any:
    """Write the first `count` lanes of a result, or a tuple of them. Sums go to the partial sums numbered `part`."""
    is_single = isinstance(results, VectorType)
    vector = results if is_single else results[0]
    if len(outputs) != (1 if is_single else len(results)):
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        operands, computed, row, column, count, part = values
        output_values = [computed] if is_single else cgutils.unpack_tuple(builder, computed)
        for operand_type, operand, value in zip(
            outputs, cgutils.unpack_tuple(builder, operands), output_values, strict=True
        ):
            [registers] = vector.split(builder, value)
            if _is_operand_type(
                operand_type, ColumnSums
            ):  # whole vectors: the partial sums have room for the spare lanes
                addresses = [_get_element_address(builder, operand, part, column)]
                [before] = vector.split(builder, load_rows(builder, vector, addresses))
                store_rows(builder, addresses, [list(map(builder.fadd, before, registers))], None)
                continue
            with builder.if_then(cgutils.is_not_null(builder, builder.extract_value(operand, 0)), likely=True):
                store_rows(builder, [_get_element_address(builder, operand, row, column)], [registers], count)

    return types.void(outputs, results, *[types.intp] * 4), generate
