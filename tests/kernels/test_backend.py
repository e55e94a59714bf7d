"""The contracts between ops, formulas and backends."""

from pathlib import Path

import numpy as np
import pytest

from jitcaffe import kernels, ops
from jitcaffe.devices import get_backend
from jitcaffe.kernels.cpu.runtime.primitives import IMPLEMENTATIONS
from jitcaffe.kernels.formula import primitives
from jitcaffe.kernels.formula.inline import get_input_names, inline, inline_formula
from jitcaffe.kernels.runtime import disk_cache
from jitcaffe.kernels.runtime.memory import wrap_array
from jitcaffe.ops.custom.implementation import StandaloneLoweringContext
from jitcaffe.ops.elementwise import create_elementwise_op


@inline_formula("x shift")
def subtract_shift(shift, x):
    """The parameters' names are swapped on purpose."""
    return shift - x


def test_formula_inputs_follow_declaration_and_not_parameter_names():
    op = create_elementwise_op("subtract_shift", subtract_shift, lambda x, shift: x - shift)
    arrays = {"x": np.arange(5, dtype=np.float32), "y": np.zeros(5, np.float32)}
    shapes = {name: array.shape for name, array in arrays.items()}
    backend = get_backend()
    call = StandaloneLoweringContext(
        backend, np.dtype("f4"), shapes, {"shift": 2.0}, arrays, lambda name, _: wrap_array(arrays[name])
    )
    backend.build_executable(op.forward.lower(call))()
    np.testing.assert_array_equal(arrays["y"], arrays["x"] - 2)


def test_formula_must_declare_each_input():
    with pytest.raises(TypeError, match="must name each parameter"):
        inline_formula("x")(lambda x, shift: x)
    with pytest.raises(TypeError, match="@inline_formula"):
        get_input_names(inline(lambda x: x))


def test_cpu_implements_every_primitive():
    declared = {value for value in vars(primitives).values() if isinstance(value, primitives.Primitive)}
    assert set(IMPLEMENTATIONS) == declared


def test_cache_fingerprint_covers_only_kernels_package():
    assert all(map(disk_cache.is_fingerprinted, Path(kernels.__file__).parent.rglob("*.py")))
    assert not disk_cache.is_fingerprinted(Path(ops.__file__))
