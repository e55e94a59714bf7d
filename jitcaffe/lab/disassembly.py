"""The machine code of a kernel, as text."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike

from jitcaffe.blob import check_float_dtype
from jitcaffe.errors import KernelError
from jitcaffe.kernels.cpu.runtime.executable import iterate_kernel_calls
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.lab.checking import require_support
from jitcaffe.lab.kernel_harness import KernelHarness, as_kernel
from jitcaffe.lab.op_cases import create_shape_cases
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.custom.array_kernel import ArrayKernel
from jitcaffe.ops.custom.implementation import Implementation


def assembly(
    kernel: Implementation | OpFunction, shape: Sequence[Any], dtype: DTypeLike = np.float32, **params: Any
) -> str:
    """Return the CPU assembly for a case, specified as for `compare`. A pass stands for its default kernel."""
    kernel = as_kernel(kernel)
    numpy_dtype = check_float_dtype(dtype)
    if kernel.device == "cuda":
        raise KernelError(f"{kernel} is for a GPU; after a run, its `function.inspect_asm()` gives the PTX")
    steps = list[Step]()
    for case in create_shape_cases(kernel.replaced_function, shape, params):
        require_support(kernel, case, [numpy_dtype])
        with use_device(None):
            steps += KernelHarness(kernel, case, numpy_dtype).executable.steps
    if isinstance(kernel, ArrayKernel):
        return _get_user_kernel_assembly(kernel, [step for step in steps if isinstance(step, PythonStep)][-1])
    variants = dict.fromkeys(
        (kernel_call.kernel, kernel_call.kernel.variant(kernel_call.arguments))
        for kernel_call in iterate_kernel_calls(steps)
    )
    return "\n".join(
        f"# {cpu_kernel.name}\n{cpu_kernel.compile(variant).library.get_asm_str()}" for cpu_kernel, variant in variants
    )


def _get_user_kernel_assembly(kernel: ArrayKernel, step: PythonStep) -> str:
    function, *arguments = step.arguments
    if not numba.extending.is_jitted(function):
        raise KernelError(f"{kernel} is a Python function, so it has no assembly")
    # Recompile: numba keeps no assembly for code loaded from its cache, and the dispatcher may hold other signatures.
    recompiled = numba.jit(**function.targetoptions)(function.py_func)
    step.function(recompiled, *arguments)
    return "\n".join(recompiled.inspect_asm().values())
