"""How numba represents a vector: as the machine registers that hold it."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from jitcaffe.kernels.cpu.runtime.machine import get_instruction_set

I32 = ir.IntType(32)
FUSED = ("contract",)  # lets LLVM join a multiplication and an addition, and nothing else


class VectorType(types.Type):
    """`rows` rows of `lanes` numbers, or of the truth values that comparing such numbers gives."""

    def __init__(self, dtype: types.Type, lanes: int, rows: int = 1, is_mask: bool = False) -> None:
        self.dtype, self.lanes, self.rows, self.is_mask = dtype, lanes, rows, is_mask
        self.register_lanes = min(lanes, get_instruction_set().register_bytes * 8 // dtype.bitwidth)
        self.registers, spare = divmod(lanes, self.register_lanes)
        if spare:
            raise ValueError(f"{lanes} lanes do not fill registers of {self.register_lanes}")
        super().__init__(f"{'Mask' if is_mask else 'Vector'}({dtype}, {rows} x {lanes})")

    @property
    def register_type(self) -> ir.VectorType:
        number = ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType()
        return ir.VectorType(ir.IntType(1) if self.is_mask else number, self.register_lanes)

    def with_rows(self, rows: int) -> "VectorType":
        return VectorType(self.dtype, self.lanes, rows, self.is_mask)

    def split(self, builder: ir.IRBuilder, value: ir.Value) -> list[list[ir.Value]]:
        """The registers of each row."""
        flat = cgutils.unpack_tuple(builder, value, self.rows * self.registers)
        return [flat[start : start + self.registers] for start in range(0, len(flat), self.registers)]

    def join(self, builder: ir.IRBuilder, rows: Sequence[Sequence[ir.Value]]) -> ir.Value:
        return cgutils.pack_array(builder, [register for row in rows for register in row])


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.ArrayType(vector.register_type, vector.rows * vector.registers))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)


def call_llvm(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic whose result has the type of its first operand."""
    register = values[0].type
    function_type = ir.FunctionType(register, [value.type for value in values])
    suffix = f"v{register.count}{register.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}"), values)


def lanewise(operands: Sequence[types.Type], emit: Callable[..., ir.Value], gives_mask: bool = False) -> Any:
    """The signature and code of `emit(builder, *registers)` on each register; None if no operand is a vector.

    A number is cast to the vectors' type and repeated, so constants never turn float32 into float64.
    A single row is repeated for each row.
    """
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    if not vectors or not all(isinstance(operand, VectorType | types.Number) for operand in operands):
        return None
    result = VectorType(vectors[0].dtype, vectors[0].lanes, max(vector.rows for vector in vectors), gives_mask)
    if any((v.dtype, v.lanes) != (result.dtype, result.lanes) or v.rows not in (1, result.rows) for v in vectors):
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        def rows_of(value: ir.Value, value_type: types.Type) -> list[list[ir.Value]]:
            if isinstance(value_type, VectorType):
                return value_type.split(builder, value) * (result.rows // value_type.rows)
            register = splat(builder, context.cast(builder, value, value_type, result.dtype), result.register_lanes)
            return [[register] * result.registers] * result.rows

        rows = zip(*map(rows_of, values, operands), strict=True)
        return result.join(builder, [[emit(builder, *same) for same in zip(*row, strict=True)] for row in rows])

    return result(*operands), generate
