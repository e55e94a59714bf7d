"""CUDA devices, their memory, and the compilation and launching of kernels."""

import importlib

import numba
import numpy as np

from jitcaffe.errors import import_optional

IS_SIMULATED = bool(numba.config.ENABLE_CUDASIM)


def _import_array_overloads() -> None:
    """numba-cuda overloads `np.row_stack`, which NumPy 2.5 has removed. The name exists only during that import."""
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]


if not IS_SIMULATED:
    import_optional("numba_cuda", "A GPU", "cuda")
    if not hasattr(np, "row_stack"):
        _import_array_overloads()
