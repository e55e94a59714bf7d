"""Traces vector formulas into scalar device functions.

A formula runs once on symbols, which record each operation. The trace is straight-line Python in which every constant
has the dtype of the data, as on the CPU.
"""

import math
import types
from collections.abc import Callable, Sequence
from functools import cache, partialmethod
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.kernels.cuda.runtime import intrinsics
from jitcaffe.kernels.cuda.runtime.jit import device_function
from jitcaffe.kernels.descriptors.operands import Input, MatrixView, PerRow
from jitcaffe.kernels.formula import primitives
from jitcaffe.kernels.formula.inline import Inline

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and": "&", "or": "|"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class _Symbol:
    """A variable in the trace `lines`. `constant` is its value if the input is a plain number, else None."""

    def __init__(self, lines: list[str], name: str, constant: float | None = None) -> None:
        self.lines = lines
        self.name = name
        self.constant = constant

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its data: use `where`")


def _format_operand(operand: Any) -> str:
    return operand.name if isinstance(operand, _Symbol) else f"scalar_type({float(operand)!r})"


def _record_operation(template: str, *operands: Any) -> _Symbol:
    lines = next(operand.lines for operand in operands if isinstance(operand, _Symbol))
    result = _Symbol(lines, f"v{len(lines)}")
    lines.append(f"{result.name} = {template.format(*map(_format_operand, operands))}")
    return result


def _define_operators() -> None:
    templates = {"neg": "-{0}", "abs": "abs({0})"}
    templates |= {name: f"{{0}} {operator} {{1}}" for name, operator in (_OPERATORS | _COMPARISONS).items()}
    templates |= {"r" + name: f"{{1}} {operator} {{0}}" for name, operator in _OPERATORS.items()}
    for name, template in templates.items():
        setattr(
            _Symbol,
            f"__{name}__",
            partialmethod(lambda x, template, *other: _record_operation(template, x, *other), template),
        )


_define_operators()

_TEMPLATES: dict[Any, str] = {
    primitives.where: "{1} if {0} else {2}",
    primitives.filled: "{1}",
    primitives.at_least: "at_least({0}, {1})",
    primitives.at_most: "at_most({0}, {1})",
    primitives.sqrt: "sqrt({0})",
    primitives.exp: "exp({0})",
    primitives.one_plus_exp: "scalar_type(1.0) + exp({0})",
    primitives.expm1: "expm1({0})",
    primitives.log: "log({0})",
    primitives.log1p: "log1p({0})",
    primitives.nearest_integer: "rint({0})",
}
_LOAD_TEMPLATES: dict[type, str] = {
    MatrixView: "load({operand}.start, row * {operand}.row_stride + column, {lanes})",
    PerRow: "{operand}.start[row * {operand}.row_stride]",
}


def _get_constant(symbol: _Symbol) -> float:
    """Implements `greatest`, which formulas use only to branch on an attribute."""
    if symbol.constant is None:
        raise TypeError("a formula can take `greatest` only of an attribute")
    return symbol.constant


@cache
def _get_symbolic_version(value: Any) -> Any:
    """The replacement for `value`, a global that a formula uses, during tracing."""
    if value in _TEMPLATES:
        return lambda *operands: _record_operation(_TEMPLATES[value], *operands)
    if value is primitives.greatest:
        return _get_constant
    if value is primitives:
        return types.SimpleNamespace(
            **{name: _get_symbolic_version(f) for name, f in vars(value).items() if _is_primitive(f)}
        )
    function = value.function
    names = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    names |= {name: _get_symbolic_version(item) for name, item in names.items() if _has_symbolic_version(item)}
    return types.FunctionType(function.__code__, names, closure=function.__closure__)


def _is_primitive(value: Any) -> bool:
    return any(value is primitive for primitive in _TEMPLATES)


def _has_symbolic_version(value: Any) -> bool:
    return isinstance(value, Inline) or _is_primitive(value) or value is primitives.greatest or value is primitives


class TracedFormula(NamedTuple):
    """The source of `evaluate(inputs, row, column)`, which gives `results[lane][output]` for `lanes` columns."""

    source: str
    dtype: np.dtype
    lanes: int

    def compile(self) -> Callable[..., Any]:
        return _compile_trace(self)


@cache
def _compile_trace(traced: TracedFormula) -> Callable[..., Any]:
    names = {
        **vars(intrinsics),
        "__name__": __name__,
        "scalar_type": traced.dtype.type,
        "inf": math.inf,
        "nan": math.nan,
    }
    exec(traced.source, names)
    names["formula"] = device_function(names["formula"])
    return device_function(names["evaluate"])


def trace_formula(formula: Any, inputs: Sequence[Input], dtype: np.dtype, lanes: int = 1) -> TracedFormula:
    lines: list[str] = []
    symbols = [_Symbol(lines, f"x{i}", None if isinstance(x, tuple) else x) for i, x in enumerate(inputs)]
    results = _get_symbolic_version(formula)(*symbols)
    returned = ", ".join(map(_format_operand, results if isinstance(results, tuple) else [results]))
    names = [symbol.name for symbol in symbols]
    formula_lines = f"def formula({', '.join(names)}):", *lines, f"return {returned},"
    evaluate_lines = _generate_evaluate_lines(inputs, lanes)
    source = "\n".join("\n    ".join(function) for function in (formula_lines, evaluate_lines))
    return TracedFormula(source, dtype, lanes)


def _generate_evaluate_lines(inputs: Sequence[Input], lanes: int) -> list[str]:
    """The source of `evaluate`, which loads the `inputs` and calls `formula` for each lane."""
    lines = ["def evaluate(inputs, row, column):"]
    arguments = []
    for index, operand in enumerate(inputs):
        template = _LOAD_TEMPLATES.get(type(operand), "{operand}")
        lines.append(f"x{index} = " + template.format(operand=f"inputs[{index}]", lanes=lanes))
        arguments.append(f"x{index}[{{lane}}]" if isinstance(operand, MatrixView) else f"x{index}")
    call = f"formula({', '.join(arguments)})"
    results = ", ".join(call.format(lane=lane) for lane in range(lanes))
    return [*lines, f"return {results},"]


def cast_scalar_inputs(inputs: Sequence[Input], dtype: np.dtype) -> tuple[Any, ...]:
    """`inputs` as a kernel argument, with plain numbers cast to `dtype`."""
    with np.errstate(over="ignore"):
        return tuple(operand if isinstance(operand, tuple) else dtype.type(operand) for operand in inputs)
