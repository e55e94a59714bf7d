"""numba policy: how a kernel becomes machine code, and how it receives its arguments.

A kernel is a function of a task number and of pointers, numbers and tuples of these. It is compiled once
for each combination of argument types and `Constexpr` values, never for a size, and called through an entry
`int entry(words, task, worker, block)` that reads its arguments from an array of 64-bit words.
"""

import marshal
import os
import struct
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import codegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import models, register_model, typeof_impl

from jitcaffe.kernels.cpu.runtime import machine
from jitcaffe.kernels.cpu.runtime.primitives import IMPLEMENTATIONS
from jitcaffe.kernels.formula.inline import Inline, get_cache_identity
from jitcaffe.kernels.formula.primitives import Primitive
from jitcaffe.kernels.runtime import disk_cache
from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.logs import compile_listeners

T = TypeVar("T")
Constexpr = Annotated[T, "fixed at compile time"]

_INTEGERS = int, np.integer
WORD_TYPE = ir.IntType(64)
ENTRY_TYPE = ir.FunctionType(WORD_TYPE, [WORD_TYPE] * 4)

# No fastmath: NaN and infinity must survive. Vector arithmetic asks for fused multiply-add by itself.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

_engines: list[llvm.ExecutionEngine] = []  # they own the loaded code

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that is compiling
    _lock = global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@typeof_impl.register(Inline)
def _get_inline_type(inline_function: Inline, _: Any = None) -> types.Type:
    return types.Dispatcher(_create_dispatcher(inline_function))


@cache
def _create_dispatcher(inline_function: Inline) -> Any:
    """Made on demand: numba's first dispatcher is slow to make, and a warm start needs none."""
    return numba.njit(forceinline=True, **_OPTIONS)(inline_function.function)


@typeof_impl.register(Primitive)
def _get_primitive_type(primitive: Primitive, _: Any) -> types.Type:
    return cpu_target.typing_context.resolve_value_type(IMPLEMENTATIONS[primitive])


class ConstexprType(types.Dummy):
    """The type of a `Constexpr` argument that is no number or function. Intrinsics read its `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Constexpr({value!r})")


register_model(ConstexprType)(models.OpaqueModel)


class CpuKernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        self.parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        marker = get_args(Constexpr)[1]
        self.is_constexpr = [marker in get_args(function.__annotations__[name]) for name in self.parameters]
        self._entries: dict[tuple[Any, ...], int] = {}

    def variant(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return Arguments(self, arguments).variant

    def entry(self, arguments: tuple[Any, ...]) -> int:
        return self.get_entry_address(self.variant(arguments))

    def get_entry_address(self, variant: tuple[Any, ...]) -> int:
        """The address of the code for a variant, which is loaded or compiled on first use."""
        if variant not in self._entries:
            with global_compiler_lock:
                key = f"{_describe_machine()}{get_cache_identity(self.function)}{variant!r}"
                stored = disk_cache.load(key)
                if stored is None:
                    stored = marshal.dumps(self._compile_objects(variant))
                    disk_cache.save(key, stored)
                self._entries[variant] = _load(marshal.loads(stored))
        return self._entries[variant]

    def words(self, arguments: tuple[Any, ...]) -> list[int]:
        return Arguments(self, arguments).words()

    def compile(self, variant: tuple[Any, ...]) -> Any:
        """numba's result for a variant. Its `library` shows the LLVM IR and the assembly."""
        argument_types = [
            _get_constexpr_type(type_key) if is_constexpr else _get_numba_type(type_key)
            for type_key, is_constexpr in zip(variant, self.is_constexpr, strict=True)
        ]
        signature = (types.int64, *argument_types)
        dispatcher = numba.njit(**_OPTIONS)(self.function)
        dispatcher.compile(signature)
        return dispatcher.overloads[signature]

    def _compile_objects(self, variant: tuple[Any, ...]) -> list[bytes]:
        for listener in compile_listeners:
            listener(self.name)
        result = self.compile(variant)
        entry = llvm.parse_assembly(str(_build_entry_module(result)))
        return [result.library._get_compiled_object(), _create_target_machine().emit_object(entry)]


class Arguments:
    """A kernel's arguments, taken apart once: the variant that they need, their numbers and their pointers."""

    def __init__(self, kernel: CpuKernel, values: tuple[Any, ...]) -> None:
        self.pointers: list[tuple[int, Pointer]] = []  # each with the index of its first word
        self._words: list[int] = []
        variant = []
        for value, is_constexpr in zip(values, kernel.is_constexpr, strict=True):
            if is_constexpr:
                self._words += (value,) if isinstance(value, int) else (0, 0, 0)  # numba passes an unused pointer
            variant.append(value if is_constexpr else self._add(value))
        self.variant = tuple(variant)

    def _add(self, value: Any) -> Any:
        """Returns the value's type key."""
        if isinstance(value, _INTEGERS):
            self._words.append(int(value))
            return "int64"
        if isinstance(value, Pointer):
            self.pointers.append((len(self._words), value))
            self._words += (0, 0, 0)
            return value.buffer.dtype
        if isinstance(value, tuple):
            type_keys: list[Any] = [type(value)]
            for item in value:
                if type(item) is int:  # as most are
                    self._words.append(item)
                    type_keys.append("int64")
                else:
                    type_keys.append(self._add(item))
            return tuple(type_keys)
        if isinstance(value, float | np.floating):
            self._words += struct.unpack("q", struct.pack("d", value))
            return "float64"
        raise TypeError(f"a kernel cannot take a {type(value).__name__}")

    def words(self) -> list[int]:
        """As the entry reads them, with the addresses that the pointers have now."""
        for index, pointer in self.pointers:
            if pointer.buffer.count >= 0:
                size = pointer.buffer.dtype.itemsize
                start = (pointer.buffer.address or pointer.buffer.get_host_array().ctypes.data) + pointer.offset * size
                self._words[index : index + 3] = start, pointer.per_worker * size, pointer.per_block * size
        return self._words


@cache
def _describe_machine() -> str:
    return repr((machine.get_llvm_target(), machine.get_instruction_set()))


def _get_numba_type(type_key: Any) -> types.Type:
    if isinstance(type_key, tuple):
        return types.BaseTuple.from_types([_get_numba_type(item) for item in type_key[1:]], type_key[0])
    return getattr(types, type_key) if isinstance(type_key, str) else types.CPointer(numba.from_dtype(type_key))


def _get_constexpr_type(value: Any) -> types.Type:
    if isinstance(value, int):
        return types.literal(value)
    return _get_inline_type(value) if isinstance(value, Inline) else ConstexprType(value)


def _build_entry_module(result: Any) -> ir.Module:
    """The entry of a compiled kernel. It returns the kernel's result if that is an integer."""
    module = ir.Module()
    module.triple = machine.get_llvm_target()[0]
    function_type = result.target_context.call_conv.get_function_type(
        result.signature.return_type, result.signature.args
    )
    body = ir.Function(module, function_type, result.fndesc.mangled_name)
    entry = ir.Function(module, ENTRY_TYPE, "entry")
    address, task, worker, block = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    first = builder.inttoptr(address, WORD_TYPE.as_pointer())
    words = (builder.load(builder.gep(first, [WORD_TYPE(index)])) for index in range(1 << 16))

    def read(parameter: ir.Type) -> ir.Value:
        word = next(words)
        if isinstance(parameter, ir.PointerType):
            word = builder.add(word, builder.mul(worker, next(words)))
            return builder.inttoptr(builder.add(word, builder.mul(block, next(words))), parameter)
        return builder.trunc(word, parameter) if isinstance(parameter, ir.IntType) else builder.bitcast(word, parameter)

    returned, exception = builder.alloca(WORD_TYPE), builder.alloca(WORD_TYPE)
    outputs = builder.bitcast(returned, function_type.args[0]), builder.bitcast(exception, function_type.args[1])
    builder.call(body, [*outputs, task, *map(read, function_type.args[3:])])
    builder.ret(builder.load(returned))
    return module


def _create_target_machine() -> llvm.TargetMachine:
    codegen.initialize_llvm()
    relocation = "static" if machine.is_x86() else "default"
    return llvm.Target.from_triple(machine.get_llvm_target()[0]).create_target_machine(reloc=relocation, jit=True)


def _load(objects: list[bytes]) -> int:
    # An engine each, since the symbols of objects that different processes compiled may clash.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
    for content in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(content))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address("entry"))
