"""The element-wise functions that formulas may call, in addition to the arithmetic and comparison operators and `abs`.

They are only declared here. The CPU backend maps each to vector code, and the CUDA backend to scalar code.
"""

from typing import Any

Vector = Any  # for annotations: vectors exist only inside compiled code


class Primitive:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Primitive({self.name!r})"

    def __call__(self, *operands: Vector) -> Vector:
        raise TypeError(f"{self.name} can be called only in a compiled formula")


where = Primitive("where")  # (mask, if_true, if_false)
filled = Primitive("filled")  # (like, value): `value` in every lane of a vector of the type of `like`
at_least = Primitive("at_least")  # (x, minimum): a NaN in `x` propagates
at_most = Primitive("at_most")  # (x, maximum): a NaN in `x` propagates
greatest = Primitive("greatest")  # (attribute): its value as a scalar, on which a formula may branch
sqrt = Primitive("sqrt")
exp = Primitive("exp")
# Faster than `1 + exp(x)`, but may overflow within a factor of 2 of the largest finite number.
one_plus_exp = Primitive("one_plus_exp")
expm1 = Primitive("expm1")
log = Primitive("log")
log1p = Primitive("log1p")  # for finite x
nearest_integer = Primitive("nearest_integer")
