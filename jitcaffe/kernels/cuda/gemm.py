"""`c = epilogue(a @ b.T)`, by whichever GEMM kernel suits the device, the dtype and the size."""

from collections.abc import Callable

from jitcaffe.kernels.cuda import tiled_gemm
from jitcaffe.kernels.cuda.operands import Operand
from jitcaffe.kernels.cuda.runtime.jit import Launch
from jitcaffe.kernels.cuda.warpgroup.cost_model import choose_warpgroup_config
from jitcaffe.kernels.cuda.warpgroup.gemm import multiply_in_warpgroups
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import WeightSource


def multiply(a: Operand, b: Operand, c: Operand, epilogue: Epilogue, groups: int = 1) -> list[Launch]:
    if config := choose_warpgroup_config(a, b, c, epilogue, groups):
        return multiply_in_warpgroups(config, a, b, c, epilogue, groups)
    return tiled_gemm.multiply(a, b, c, epilogue, groups)


def multiply_by_weights(
    a: Operand,
    b_layout: Operand,
    weights: WeightSource,
    c: Operand,
    epilogue: Epilogue,
    groups: int = 1,
    repack: Callable[[], Operand] | None = None,
) -> list[Launch]:
    """B is `weights`, which `b_layout` describes in Caffe's order. `repack` returns a packed B for the FMA kernel."""
    if config := choose_warpgroup_config(a, b_layout, c, epilogue, groups, weights.is_constant):
        return multiply_in_warpgroups(config, a, b_layout, c, epilogue, groups, weights)
    b = repack() if repack else b_layout._replace(start=weights.plain())
    return tiled_gemm.multiply(a, b, c, epilogue, groups)
