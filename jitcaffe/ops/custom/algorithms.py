"""The built-in kernels that users select by name, and the passes that can be composed from GEMM and im2col kernels."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jitcaffe.ops.base import Op, OpFunction
from jitcaffe.ops.custom import im2col_gemm
from jitcaffe.ops.custom.implementation import Implementation
from jitcaffe.ops.gemm import gemm
from jitcaffe.ops.linear import convolution, deconvolution, inner_product
from jitcaffe.ops.regions import im2col

_WINOGRAD_SLACK = 10

# For each op: a pass, its lowering, and the roles of the kernels that the lowering calls.
_IM2COL_GEMM_LOWERINGS: dict[Op, list[tuple[OpFunction, Callable[..., Any], tuple[str, ...]]]] = {
    convolution: [
        (convolution.forward, im2col_gemm.convolution_forward, ("gemm", "im2col")),
        (convolution.dw, im2col_gemm.convolution_dw, ("gemm", "im2col")),
        (convolution.dx, im2col_gemm.convolution_dx, ("gemm", "col2im")),
    ],
    inner_product: [
        (inner_product.forward, im2col_gemm.inner_product_forward, ("gemm",)),
        (inner_product.dw, im2col_gemm.inner_product_dw, ("gemm",)),
        (inner_product.dx, im2col_gemm.inner_product_dx, ("gemm",)),
    ],
}


def _get_role(kernel: Implementation) -> str | None:
    if kernel.replaced_function.op is im2col:
        return "im2col" if kernel.replaced_function.is_forward else "col2im"
    return "gemm" if kernel.replaced_function.op is gemm else None


def can_serve_op(kernel: Implementation, op: Op) -> bool:
    return kernel.replaced_function.op is op or any(
        _get_role(kernel) in roles for _, _, roles in _IM2COL_GEMM_LOWERINGS.get(op, ())
    )


def compose_gemm_kernels(kernels: Iterable[Implementation], op: Op) -> list[Implementation]:
    """Return the passes of `op` that can use any of the GEMM and im2col `kernels`. The last kernel of a role wins."""
    kernels_by_role = {role: kernel for kernel in kernels if (role := _get_role(kernel))}
    algorithm = "im2col" if op is convolution else "gemm"
    implementations = []
    for replaced, lower, roles in _IM2COL_GEMM_LOWERINGS.get(op, ()):
        used_kernels = [kernels_by_role[role] for role in roles if role in kernels_by_role]
        if not used_kernels:
            continue
        name = f"{algorithm} with {' and '.join(kernel.name for kernel in used_kernels)}"
        slack = max(kernel.slack for kernel in used_kernels)
        implementation = Implementation(
            replaced, name, partial(lower, im2col_gemm.Im2colGemmKernels(**kernels_by_role)), slack=slack
        )
        uses_cpu = any(kernel.device == "cpu" for kernel in used_kernels)
        implementation.device = "cpu" if uses_cpu else used_kernels[0].device
        implementations.append(implementation)
    return implementations


def _register_named_kernels() -> None:
    for replaced, lower, _ in _IM2COL_GEMM_LOWERINGS[convolution]:
        convolution.named_kernels.append(
            Implementation(replaced, "im2col", partial(lower, im2col_gemm.Im2colGemmKernels()))
        )
    for op in convolution, deconvolution:
        for name, slack in ("direct", 1), ("winograd", _WINOGRAD_SLACK):
            for replaced in op.forward, op.dw, op.dx:
                lower_with_algorithm: Callable[..., Any] = replaced.lower
                op.named_kernels.append(
                    Implementation(replaced, name, partial(lower_with_algorithm, algorithm=name), slack=slack)
                )


_register_named_kernels()
