"""Hopper's warpgroup matrix instructions (sm_90a), and the splitting of float32 operands for them.

A float32 value becomes one or two 32-bit words, in planes of the same layout. Plane 0 has the value rounded to TF32.
Plane 1 has what corrects that rounding:

    tf32+bf16   two bfloat16 values: (remainder, value) in A and (value, remainder) in B, so that one bfloat16
                instruction adds both cross terms
    3xtf32      the remainder, read as TF32; each cross term takes an instruction
    tf32        no plane 1
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import cuda

from jitcaffe.kernels.cuda.runtime.assembly import emit_ptx, get_element_address, inline_ptx
from jitcaffe.kernels.cuda.runtime.intrinsics import TF32_MASK, Memory, declare_intrinsic, to_tf32
from jitcaffe.kernels.cuda.runtime.jit import Scalar
from jitcaffe.kernels.cuda.runtime.simulator import get_simulated_launch

WARPGROUP_THREADS = 128
WARPGROUP_ROWS = 64
STAGE_K = 32  # words in a row of B, which is the span of the 128-byte swizzle
FRAGMENT_WORDS = 16  # of A, for each thread and plane
_STEP_COUNT = 4  # instructions that cover STAGE_K
# The upper word of a shared-memory descriptor: the 128-byte swizzle, and 1024 bytes between groups of 8 rows.
_DESCRIPTOR_HIGH = 1 << 30 | 1024 >> 4
_DESCRIPTOR_UNUSED_STRIDE = 1 << 16


class Term(NamedTuple):
    """One product of a plane of A and a plane of B."""

    a_plane: int
    b_plane: int
    element_type: str


# Corrections come first: tensor cores truncate, which costs least while the sum is small.
TERMS = {
    "tf32+bf16": (Term(1, 1, "bf16"), Term(0, 0, "tf32")),
    "3xtf32": (Term(1, 0, "tf32"), Term(0, 1, "tf32"), Term(0, 0, "tf32")),
    "tf32": (Term(0, 0, "tf32"),),
}


def count_planes(arithmetic: str) -> int:
    return 1 + max(term.a_plane for term in TERMS[arithmetic])


def _pack_bfloat16(low: Scalar, high: Scalar) -> Scalar:
    bits = np.array([low, high], np.float32).view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return rounded.astype(np.uint16).view(np.float32)[0]


@cache
def create_operand_split(arithmetic: str, is_operand_a: bool) -> Callable[[Scalar], tuple[Scalar, Scalar]]:
    """A function from a float32 value to its words in planes 0 and 1."""
    is_paired = arithmetic == "tf32+bf16"
    high_half, low_half = ("x", "rest") if is_operand_a else ("rest", "x")
    correction = f"cvt.rn.bf16x2.f32 word, {high_half}, {low_half};" if is_paired else "mov.b32 word, rest;"

    @inline_ptx(
        "{ .reg .b32 word; .reg .f32 x, rounded, rest; mov.f32 x, $2;"
        f" mov.b32 word, x; add.u32 word, word, 4096; and.b32 word, word, {TF32_MASK:#x}; mov.b32 rounded, word;"
        f" sub.f32 rest, x, rounded; {correction} mov.f32 $0, rounded; mov.b32 $1, word; }}",
        result_count=2,
    )
    def split_operand(x: Scalar) -> tuple[Scalar, Scalar]:
        rounded = to_tf32(x)
        rest = x - rounded
        if not is_paired:
            return rounded, rest
        return rounded, _pack_bfloat16(rest, x) if is_operand_a else _pack_bfloat16(x, rest)

    return split_operand


def _format_registers(first: int, count: int) -> str:
    return "{" + ",".join(f"${index}" for index in range(first, first + count)) + "}"


def _format_multiplication(arithmetic: str, columns: int) -> str:
    """One statement from fence to wait, so that the compiler never moves a register that is still in use."""
    sum_count = columns // 2
    sums = _format_registers(0, sum_count)
    lines = [
        "{ .reg .b32 base, low; .reg .b64 descriptor;",
        f"bfe.u32 base, ${sum_count}, 4, 14;",
    ]
    instructions = [(term, step) for term in TERMS[arithmetic] for step in range(_STEP_COUNT)]
    for index, (term, step) in enumerate(instructions):
        if index == 0 or term.element_type != instructions[index - 1][0].element_type:
            lines.append("wgmma.fence.sync.aligned;")  # only instructions of one shape are ordered without it
        byte_offset = 4 * (term.b_plane * columns * STAGE_K + 8 * step)
        fragment = _format_registers(sum_count + 1 + term.a_plane * FRAGMENT_WORDS + 4 * step, 4)
        k, no_transpose = (16, ", 0") if term.element_type == "bf16" else (8, "")
        opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k{k}.f32.{term.element_type}.{term.element_type}"
        lines += [
            f"add.u32 low, base, {_DESCRIPTOR_UNUSED_STRIDE + (byte_offset >> 4)};",
            f"mov.b64 descriptor, {{low, {_DESCRIPTOR_HIGH}}};",
            f"{opcode} {sums}, {fragment}, descriptor, {int(index > 0)}, 1, 1{no_transpose};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0; }"])


def _decode_words(words: np.ndarray, element_type: str) -> np.ndarray:
    """The values that a tensor core reads from rows of words."""
    bits = np.ascontiguousarray(words).view(np.uint32)
    values = bits.view(np.uint16).astype(np.uint32) << 16 if element_type == "bf16" else bits & TF32_MASK
    return values.view(np.float32).astype(np.float64)


def _simulate_multiplication(arithmetic: str, sums: Any, fragments: Any, b_words: np.ndarray) -> None:
    launch = get_simulated_launch()
    lane, warp_fragments = launch.gather_in_warp(fragments.copy())
    columns = 2 * len(sums)
    # From (column in quad, plane, step, half of the step, row) to (plane, row, word).
    quad = np.reshape(warp_fragments, (8, 4, -1, _STEP_COUNT, 2, 2))[lane // 4]
    a = quad.transpose(1, 4, 2, 3, 0).reshape(-1, 2, STAGE_K)
    thread_rows = (np.arange(0, columns, 8)[:, None] + 2 * (lane % 4) + np.arange(2)).reshape(-1, 1)
    b = b_words.reshape(-1, columns, STAGE_K)[:, thread_rows, np.arange(STAGE_K) ^ (thread_rows & 7) << 2]
    total = sum(
        _decode_words(a[a_plane], element_type) @ _decode_words(b[b_plane], element_type).T
        for a_plane, b_plane, element_type in TERMS[arithmetic]
    )
    sums[:] = np.reshape(total, (2, -1, 2)).transpose(1, 0, 2).ravel()


@cache
def create_warpgroup_multiply(arithmetic: str, columns: int) -> Callable[..., None]:
    """A function with which a warpgroup sets `sums = A @ B.T`, for 64 rows, `columns` and `STAGE_K` words.

    Lane `4 * g + t` of a warp has rows `g` and `g + 8` of the warp's 16, with `r` = 0 and 1:
    `fragments[16 * plane + 4 * step + 2 * h + r]` is word `8 * step + 4 * h + t` of A, and
    `sums[4 * j + 2 * r + v]` is column `8 * j + 2 * t + v`.
    B lies at `shared[index]`, aligned to 1024 bytes, as (plane, column, word ^ 4 * (column % 8)).
    """
    plane_count = count_planes(arithmetic)

    def get_signature(sums: Any, fragments: Any, shared: Any, index: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
            def get_registers(array_type: Any, array: ir.Value, count: int) -> list[ir.Value]:
                data = context.make_array(array_type)(context, builder, array).data
                return [builder.gep(data, [ir.IntType(32)(element_index)]) for element_index in range(count)]

            operands = [get_element_address(context, builder, shared, values[2], values[3])]
            for register in get_registers(fragments, values[1], plane_count * FRAGMENT_WORDS):
                operands.append(builder.bitcast(builder.load(register), ir.IntType(32)))
            results = emit_ptx(builder, _format_multiplication(arithmetic, columns), columns // 2, operands)
            for register, result in zip(get_registers(sums, values[0], columns // 2), results, strict=True):
                builder.store(result, register)
            return context.get_dummy_value()

        return cuda.types.void(sums, fragments, shared, cuda.types.int64), emit

    @declare_intrinsic(get_signature)
    def multiply_in_warpgroup(sums: Any, fragments: Any, shared: Memory, index: int) -> None:
        if index % 256:
            raise IndexError(f"B at index {index} is not aligned to 1024 bytes")
        _simulate_multiplication(arithmetic, sums, fragments, shared[index:][: plane_count * columns * STAGE_K])

    return multiply_in_warpgroup


@cache
def create_register_limit(register_count: int, initial_count: int) -> Callable[[], None]:
    """A function with which a warpgroup goes from `initial_count` to `register_count` registers for each thread."""
    direction = "inc" if register_count > initial_count else "dec"

    @inline_ptx(f"setmaxnreg.{direction}.sync.aligned.u32 {register_count};" if register_count != initial_count else "")
    def set_register_limit() -> None:
        """The simulator has no registers."""

    return set_register_limit
