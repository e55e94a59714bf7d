"""Counts the floating-point operations of an op function."""

import math
from collections.abc import Mapping

from jitcaffe.blob import Shape
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.gemm import gemm
from jitcaffe.ops.linear import convolution, deconvolution, inner_product
from jitcaffe.ops.recurrence import recurrence


def count_flops(function: OpFunction, shapes: Mapping[str, Shape]) -> int:
    """The multiplications and additions in the direct form of a GEMM or a convolution; zero for other functions."""
    op = function.op
    if function.is_bias_gradient:
        return 0
    if op is gemm:
        return 2 * math.prod(shapes["c"]) * shapes["a"][1]
    if op is convolution:
        return 2 * math.prod(shapes["w"][1:]) * math.prod(shapes["y"])
    if op is deconvolution:
        return 2 * math.prod(shapes["w"][1:]) * math.prod(shapes["x"])
    if op in (inner_product, recurrence):
        gemm_count = len({"y", "dx", "dw"}.intersection(function.writes))
        return 2 * math.prod(shapes["w"]) * math.prod(shapes["y"][:-1]) * gemm_count
    return 0
