"""Checks a kernel against its op's reference."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.lab.kernel_harness import KernelHarness, as_kernel, create_default_kernel
from jitcaffe.lab.layer_harness import round_to_float32
from jitcaffe.lab.op_cases import OpCase, compute_reference_outputs, create_edge_cases, create_shape_cases
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.cost import count_flops
from jitcaffe.ops.custom.implementation import Implementation

# Relative to the largest expected magnitude.
TOLERANCES: dict[np.dtype, float] = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-11}
_MAX_NUMPY_FLOPS = 2e8


def check(kernel: Implementation | OpFunction, shape: Sequence[Any] | None = None, **params: Any) -> int:
    """Raise `KernelError`, naming the smallest failing case, unless the kernel is correct. Return the case count.

    The cases are edge-case shapes in both dtypes. `shape` adds one case, with `params` as its layer's parameters.
    """
    kernel = as_kernel(kernel)
    if params and shape is None:
        raise DefinitionError(f"{', '.join(params)} can only go with a shape")
    user_cases = [] if shape is None else create_shape_cases(kernel.replaced_function, shape, params)
    for case in user_cases:
        require_support(kernel, case, TOLERANCES)
    return check_cases(kernel, [*create_edge_cases(kernel.replaced_function), *user_cases])


def require_support(kernel: Implementation, case: OpCase, dtypes: Iterable[np.dtype]) -> None:
    reasons = [kernel.unsupported_reason(case.shapes, case.attributes, dtype) for dtype in dtypes]
    if all(reasons):
        raise KernelError(f"{kernel} cannot run for {case}: {reasons[0]}")


def check_cases(kernel: Implementation, cases: Iterable[OpCase]) -> int:
    if not kernel.replaced_function.op.forward.is_pure:
        raise KernelError(f"{kernel} cannot be checked: {kernel.replaced_function.op} is random")
    kernel.get_gpu()  # raises if the GPU is missing, outside any one case
    run_count = 0
    first_reason = None
    for case in sorted(cases, key=lambda op_case: op_case.size):
        reasons = {dtype: kernel.unsupported_reason(case.shapes, case.attributes, dtype) for dtype in TOLERANCES}
        first_reason = first_reason or next(filter(None, reasons.values()), None)
        dtypes = [dtype for dtype in TOLERANCES if not reasons[dtype]]
        expected = _compute_expected(case) if dtypes else {}
        for dtype in dtypes:
            try:
                mismatch = _find_mismatch(kernel, case, dtype, expected)
            except DefinitionError:  # a built-in kernel rejects an unsupported shape this way
                if kernel not in kernel.replaced_function.op.named_kernels:
                    raise
                continue
            except Exception as error:
                raise KernelError(f"{kernel} fails in {dtype} for {case}: {error!r}") from error
            if mismatch:
                raise KernelError(f"{kernel} fails in {dtype} for {case}: {mismatch}")
            run_count += 1
    if not run_count:
        raise KernelError(
            f"{kernel} ran in no case ({first_reason or 'there are none'}); give a shape that it supports"
        )
    return run_count


def _compute_expected(case: OpCase) -> dict[str, np.ndarray]:
    """Use the NumPy reference for forward passes; for other outputs and large cases, the CPU kernel in float64."""
    function = case.function
    expected = {}
    if function.is_forward and count_flops(function, case.shapes) < _MAX_NUMPY_FLOPS:
        expected = compute_reference_outputs(function.op, case.inputs, case.attributes)
    if any(name not in expected for name in case.outputs):
        with use_device(None):
            expected = (
                KernelHarness(create_default_kernel(function), case, np.dtype(np.float64)).get_outputs() | expected
            )
    return {name: np.reshape(expected[name], case.shapes[name]) for name in case.outputs if name in expected}


def _find_mismatch(
    kernel: Implementation, case: OpCase, dtype: np.dtype, expected: dict[str, np.ndarray]
) -> str | None:
    tolerance = TOLERANCES[dtype] * kernel.slack
    harness = KernelHarness(kernel, case, dtype)
    if violation := next(harness.find_invalid_writes(), None):
        return violation
    for name, actual in harness.get_outputs().items():
        if (index := _find_first_difference(actual, expected[name], tolerance)) is not None:
            if np.isnan(actual[index]):
                causes = "it is left unwritten, added to, or computed from outside an input"
                return f"{name}{list(index)} is NaN, not {expected[name][index]:.8g}: {causes}"
            return f"{name}{list(index)} is {actual[index]:.8g}, not {expected[name][index]:.8g}"
    accumulated_names = [name for name in harness.outputs if name in kernel.accumulated]
    if not accumulated_names:
        return None
    initial_values = {
        name: round_to_float32(np.full(case.shapes[name], 1 + np.abs(expected[name]).max()))
        for name in accumulated_names
    }
    for name, actual in KernelHarness(kernel, case, dtype, initial_values).get_outputs().items():
        if name not in initial_values:
            continue
        if _find_first_difference(actual, expected[name] + initial_values[name], tolerance) is not None:
            return f"it must add to {name}, but does not keep what was there"
    return None


def _find_first_difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> tuple[int, ...] | None:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    # Inputs are of the order of 1, so a lone result that cancels to nearly zero still has their rounding error.
    is_wrong = ~np.isclose(actual, expected, 0, tolerance * max(largest, 1), equal_nan=True)
    return tuple(map(int, np.argwhere(is_wrong)[0])) if is_wrong.any() else None
