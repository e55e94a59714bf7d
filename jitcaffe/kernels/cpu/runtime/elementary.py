"""Exponentials and logarithms of vectors, good to a few units in the last place, with no scalar call."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from jitcaffe.kernels.cpu.runtime.vector import at_least, at_most, where
from jitcaffe.kernels.cpu.runtime.vector_type import FUSED, call_llvm, lanewise
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector

# log(2) in two parts; the first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4
_LOG2_E = 1 / math.log(2)
_SQRT_HALF = math.sqrt(0.5)
_FORMATS = {32: (23, 127), 64: (52, 1023)}  # the bits of the fraction, and the bias of the exponent


def _constant(prototype: ir.Value, value: float) -> ir.Value:
    return prototype.type([value] * prototype.type.count)


def _series(x: Any, coefficients: Sequence[float]) -> Any:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        result = _constant(x, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = builder.fadd(builder.fmul(result, x, flags=FUSED), _constant(x, coefficient), flags=FUSED)
        return result

    return lanewise([x], emit)


@intrinsic
def _exponential_series(_: Any, x: Any) -> Any:
    """(exp(x) - 1) / x, for |x| up to log(2) / 2."""
    return _series(x, [1 / math.factorial(n + 1) for n in range(7 if x.dtype.bitwidth == 32 else 13)])


@intrinsic
def _logarithm_series(_: Any, square: Any) -> Any:
    """2 atanh(s) / s from the square of s, for |s| up to 0.172."""
    return _series(square, [2 / (2 * n + 1) for n in range(5 if square.dtype.bitwidth == 32 else 11)])


@intrinsic
def _exponent_limit(_: Any, prototype: Any) -> Any:
    """A number past which exp gives infinity, and below whose negative it gives zero."""
    return lanewise([prototype], lambda builder, x: _constant(x, 110.0 if prototype.dtype.bitwidth == 32 else 750.0))


@intrinsic
def _get_min_normal(_: Any, prototype: Any) -> Any:
    return lanewise([prototype], lambda builder, x: _constant(x, 2.0 ** (1 - _FORMATS[prototype.dtype.bitwidth][1])))


@intrinsic
def nearest_integer(_: Any, x: Any) -> Any:
    return lanewise([x], lambda builder, x: call_llvm(builder, "rint", x))


@intrinsic
def _power_of_two(_: Any, n: Any) -> Any:
    """2 ** n, for a whole number within the range of exponents."""
    fraction_bits, bias = _FORMATS[n.dtype.bitwidth]

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        # Adding 2 ** fraction_bits leaves the biased exponent in the lowest bits.
        shifted = builder.fadd(x, _constant(x, 2.0**fraction_bits + bias))
        bits = builder.bitcast(shifted, ir.VectorType(ir.IntType(n.dtype.bitwidth), x.type.count))
        return builder.bitcast(builder.shl(bits, _constant(bits, fraction_bits)), x.type)

    return lanewise([n], emit)


@intrinsic
def _exponent(_: Any, x: Any) -> Any:
    """floor(log2(x)), for a positive normal number."""
    fraction_bits, bias = _FORMATS[x.dtype.bitwidth]

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        bits = builder.bitcast(value, ir.VectorType(ir.IntType(x.dtype.bitwidth), value.type.count))
        large = _constant(value, 2.0**fraction_bits)
        joined = builder.or_(builder.lshr(bits, _constant(bits, fraction_bits)), builder.bitcast(large, bits.type))
        return builder.fsub(builder.bitcast(joined, value.type), _constant(value, 2.0**fraction_bits + bias))

    return lanewise([x], emit)


@inline
def _times_power_of_two(x: Vector, n: Vector) -> Vector:
    half = nearest_integer(n * 0.5)  # two steps reach both overflow and underflow
    return x * _power_of_two(half) * _power_of_two(n - half)


@inline
def exp(x: Vector) -> Vector:
    x = at_most(at_least(x, -_exponent_limit(x)), _exponent_limit(x))
    n = nearest_integer(x * _LOG2_E)
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    return _times_power_of_two(_exponential_series(rest) * rest + 1, n)


@intrinsic
def _within_exponents(_: Any, x: Any) -> Any:
    """`x`, clamped so that the nearest power of two to exp(x) is a normal number or infinity. NaN propagates."""
    bias = _FORMATS[x.dtype.bitwidth][1]

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        for test, power in ("<", 1 - bias), (">", 1 + bias):
            limit = _constant(x, power / _LOG2_E)
            x = builder.select(builder.fcmp_ordered(test, x, limit), limit, x)
        return x

    return lanewise([x], emit)


@inline
def one_plus_exp(x: Vector) -> Vector:
    """Quicker than `exp`, as tiny terms do not count. Sums within a factor of 2 of the largest may be infinite."""
    x = _within_exponents(x)
    n = nearest_integer(x * _LOG2_E)
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    return (_exponential_series(rest) * rest + 1) * _power_of_two(n) + 1


@inline
def expm1(x: Vector) -> Vector:
    return where(abs(x) < 0.34, _exponential_series(x) * x, exp(x) - 1)


@inline
def log(x: Vector) -> Vector:
    is_tiny = x < 2 * _get_min_normal(x)
    normal = where(is_tiny, x * 2.0**60, x)
    n = _exponent(normal * _SQRT_HALF) + 1  # leaves a fraction between sqrt(1/2) and sqrt(2)
    fraction = _times_power_of_two(normal, -n)
    n = where(is_tiny, n - 60, n)
    s = (fraction - 1) / (fraction + 1)
    result = _logarithm_series(s * s) * s + n * _LN2_LOW + n * _LN2_HIGH
    return where(x > 0, where(x == math.inf, x, result), where(x == 0, -math.inf, math.nan))


@inline
def log1p(x: Vector) -> Vector:
    """For finite x. The quotient makes up for the rounding of the sum."""
    rounded = 1 + x
    return where(rounded == 1, x, log(rounded) * (x / (rounded - 1)))
