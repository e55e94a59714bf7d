"""Vectors and threads for a user's `@njit` kernel: those that the built-in kernels use, on contiguous arrays.

An offset counts elements from an array's start, whatever its shape. Nothing checks bounds.
"""

# ruff: noqa: F401

import ctypes
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from jitcaffe.kernels.cpu.runtime import vector
from jitcaffe.kernels.cpu.runtime.elementary import exp, expm1, log, log1p
from jitcaffe.kernels.cpu.runtime.jit import ENTRY_TYPE, WORD_TYPE
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.cpu.runtime.machine import get_thread_count as thread_count
from jitcaffe.kernels.cpu.runtime.pool import CALL_RECORD_WORDS, get_pool
from jitcaffe.kernels.cpu.runtime.vector import Offsets, at_least, at_most, filled, greatest, sqrt, total, where
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector


@intrinsic
def _get_data_pointer(_: Any, array: Any) -> Any:
    if not (isinstance(array, types.Array) and array.layout == "C" and isinstance(array.dtype, types.Float)):
        raise TypingError(f"vectors need a C-contiguous array of floats, not {array}")
    return types.CPointer(array.dtype)(
        array
    ), lambda context, builder, signature, values: context.make_array(array)(context, builder, values[0]).data


@intrinsic(prefer_literal=True)
def lanes(_: Any, array: Any, registers: Any) -> Any:
    """How many of the array's elements fill a constant number of registers, as a constant."""
    if not isinstance(registers, types.IntegerLiteral):
        return None
    count = registers.literal_value * get_register_lanes(as_dtype(array.dtype))
    return types.literal(count)(array, registers), lambda context, builder, signature, values: WORD_TYPE(count)


@inline
def load(array: Any, offsets: Offsets, lanes: int) -> Vector:
    return vector.load(_get_data_pointer(array), offsets, lanes)


@inline
def load_first(array: Any, offsets: Offsets, lanes: int, count: int) -> Vector:
    return vector.load_first(_get_data_pointer(array), offsets, lanes, count)


@inline
def spread(array: Any, offsets: Offsets, lanes: int) -> Vector:
    return vector.spread(_get_data_pointer(array), offsets, lanes)


@inline
def zeros(array: Any, offsets: Offsets, lanes: int) -> Vector:
    return vector.zeros(_get_data_pointer(array), offsets, lanes)


@inline
def store(array: Any, offsets: Offsets, values: Vector) -> None:
    vector.store(_get_data_pointer(array), offsets, values)


@inline
def store_first(array: Any, offsets: Offsets, values: Vector, count: int) -> None:
    vector.store_first(_get_data_pointer(array), offsets, values, count)


# Word offsets in a request: a span of one kernel call (2 words), that call's record, and two flags.
_CALL_RECORD = 2
_HAS_RUN = _CALL_RECORD + CALL_RECORD_WORDS
_HAS_FAILED = _HAS_RUN + 1
_WORD_COUNT = _HAS_FAILED + 1
_MAX_TASK_COUNT = 1 << 31  # the pool keeps a range of tasks in one word


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _submit_to_pool(request: int) -> None:
    """Runs in Python, because only Python code can wake the workers, or recreate them after a fork."""
    get_pool().run(request, True)
    (ctypes.c_int64 * _WORD_COUNT).from_address(request)[_HAS_RUN] = 1


@intrinsic
def _run_tasks(typing: Any, body: Any, count: Any, arguments: Any) -> Any:
    """Run `body` for `count` tasks on the thread pool, and return whether all of them completed."""
    if not isinstance(body, types.Dispatcher):
        raise TypingError("the body of parallel_for must be an @njit function")
    body_signature = body.get_call_type(typing, (types.intp, *arguments), {})

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        compiled = body.dispatcher.overloads[body_signature.args]
        context.add_linking_libs([compiled.library])
        frame = cgutils.alloca_once(
            builder, ir.LiteralStructType([ir.ArrayType(WORD_TYPE, _WORD_COUNT), values[2].type])
        )

        def get_word_pointer(builder: ir.IRBuilder, frame: ir.Value, index: int) -> ir.Value:
            return cgutils.gep_inbounds(builder, frame, 0, 0, index)

        entry = ir.Function(builder.module, ENTRY_TYPE, builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        entry_builder = ir.IRBuilder(entry.append_basic_block())
        shared_frame = entry_builder.inttoptr(entry.args[0], frame.type)
        task_arguments = [
            entry.args[1],
            *cgutils.unpack_tuple(
                entry_builder, entry_builder.load(cgutils.gep_inbounds(entry_builder, shared_frame, 0, 1))
            ),
        ]
        cast_arguments = [
            context.cast(entry_builder, *value_and_types)
            for value_and_types in zip(task_arguments, (types.intp, *arguments), body_signature.args, strict=True)
        ]
        status, _ = context.call_internal_no_propagate(entry_builder, compiled.fndesc, body_signature, cast_arguments)
        with entry_builder.if_then(status.is_error, likely=False):
            entry_builder.store(WORD_TYPE(1), get_word_pointer(entry_builder, shared_frame, _HAS_FAILED))
        entry_builder.ret(WORD_TYPE(0))

        request = builder.ptrtoint(frame, WORD_TYPE)
        call_record = builder.ptrtoint(get_word_pointer(builder, frame, _CALL_RECORD), WORD_TYPE)
        words = (
            call_record,
            WORD_TYPE(1),
            builder.ptrtoint(entry, WORD_TYPE),
            request,
            values[1],
            WORD_TYPE(0),
            WORD_TYPE(0),
        )
        for index, value in enumerate(words):
            builder.store(value, get_word_pointer(builder, frame, index))
        builder.store(values[2], cgutils.gep_inbounds(builder, frame, 0, 1))
        address = context.add_dynamic_addr(builder, ctypes.cast(_submit_to_pool, ctypes.c_void_p).value, "the pool")
        builder.call(builder.bitcast(address, ir.FunctionType(ir.VoidType(), [WORD_TYPE]).as_pointer()), [request])
        has_run, has_failed = (
            builder.load(get_word_pointer(builder, frame, index)) for index in (_HAS_RUN, _HAS_FAILED)
        )
        return builder.icmp_signed(">", has_run, has_failed)

    return types.boolean(body, types.intp, arguments), generate


@njit
def parallel_for(body: Any, count: int, *arguments: Any) -> None:
    """Call the `@njit` function `body(task, *arguments)` for each task below `count`, on all threads."""
    if count >= _MAX_TASK_COUNT:
        raise ValueError("parallel_for has too many tasks; give each a range of the work")
    if not _run_tasks(body, count, arguments):
        raise RuntimeError("a task of parallel_for raised an exception, or the call was interrupted")
