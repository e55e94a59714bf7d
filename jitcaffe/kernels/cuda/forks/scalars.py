"""Compiles the scalar `@inline` functions of `kernels/formula` as device functions."""

import types
from collections.abc import Callable
from functools import cache
from typing import Any

from jitcaffe.kernels.cuda.runtime import intrinsics
from jitcaffe.kernels.cuda.runtime.jit import device_function
from jitcaffe.kernels.formula import scalars
from jitcaffe.kernels.formula.inline import Inline

_PRIMITIVES: dict[Any, Any] = {scalars.cast_like: intrinsics.cast_like, scalars.exp: intrinsics.exp}


@cache
def create_device_function(inline_function: Any) -> Callable[..., Any]:
    """The same code, with each `@inline` function that it calls replaced by that function's GPU version."""
    if inline_function in _PRIMITIVES:
        return _PRIMITIVES[inline_function]
    function = inline_function.function
    namespace = dict(function.__globals__)
    for name in function.__code__.co_names:
        if isinstance(function.__globals__.get(name), Inline):
            namespace[name] = create_device_function(function.__globals__[name])
    return device_function(types.FunctionType(function.__code__, namespace))
