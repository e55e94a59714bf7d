"""Every kernel compiles for a GPU, spills no registers, and does no float64 arithmetic on float32 data."""

import json
import re
import sys
from pathlib import Path

import pytest
from processes import run_process

from jitcaffe.kernels import cuda

pytest.importorskip("numba_cuda", reason="compiling needs the `cuda` extra")

FLOAT32_ONLY = {"warpgroup_gemm", "pack_operand"}


def list_declared_kernels():
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.rglob("*.py"))
    return set(re.findall(r"(?:return CudaKernel\(|@CudaKernel\ndef )(\w+)", sources))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_compile_without_spills_or_float64_promotion(dtype):
    result = run_process([sys.executable, Path(__file__).with_name("machine_code.py"), dtype], NUMBA_ENABLE_CUDASIM="0")
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == list_declared_kernels() - (
        set() if dtype == "float32" else FLOAT32_ONLY
    )
    assert [kernel for kernel in kernels if kernel["warnings"]] == []
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["spilled"]] == []
    assert [kernel for kernel in kernels if bool(kernel["float64"]) != (dtype == "float64")] == []
