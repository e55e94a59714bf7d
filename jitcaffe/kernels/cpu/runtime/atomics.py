"""The machine operations that the thread pool is built from."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitcaffe.kernels.cpu.runtime.jit import ENTRY_TYPE, WORD_TYPE
from jitcaffe.kernels.cpu.runtime.machine import is_x86

_WORDS = types.CPointer(types.int64)


def _operation(result: types.Type, *parameters: types.Type, emit: Any) -> Any:
    return result(*parameters), lambda context, builder, signature, values: emit(builder, *values)


@intrinsic
def read(_: Any, word: Any) -> Any:
    return _operation(types.int64, _WORDS, emit=lambda b, word: b.load_atomic(word, "acquire", 8))


@intrinsic
def publish(_: Any, word: Any, value: Any) -> Any:
    return _operation(
        types.void, _WORDS, types.int64, emit=lambda b, word, new: b.store_atomic(new, word, "release", 8)
    )


@intrinsic
def add(_: Any, word: Any, amount: Any) -> Any:
    return _operation(types.int64, _WORDS, types.int64, emit=lambda b, *values: b.atomic_rmw("add", *values, "acq_rel"))


@intrinsic
def replace(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Set the word to `new` if it is `old`, and say whether it was."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return _operation(types.boolean, _WORDS, types.int64, types.int64, emit=emit)


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this thread is only waiting."""

    def emit(builder: ir.IRBuilder) -> None:
        name, values = ("llvm.x86.sse2.pause", []) if is_x86() else ("llvm.aarch64.hint", [ir.IntType(32)(1)])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)

    return _operation(types.void, emit=emit)


@intrinsic
def call(_: Any, entry: Any, words: Any, task: Any, worker: Any, block: Any) -> Any:
    """Call the entry of a kernel."""

    def emit(builder: ir.IRBuilder, entry: ir.Value, *values: ir.Value) -> ir.Value:
        return builder.call(builder.inttoptr(entry, ENTRY_TYPE.as_pointer()), values)

    return _operation(types.int64, *[types.int64] * 5, emit=emit)


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    return _operation(_WORDS, types.int64, emit=lambda b, address: b.inttoptr(address, WORD_TYPE.as_pointer()))
