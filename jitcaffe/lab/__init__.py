"""Tools to check, time and inspect kernels and layers. `jitcaffe.lab.simd` has SIMD vectors and threads for them."""

# ruff: noqa: F401

from jitcaffe.lab.checking import check
from jitcaffe.lab.comparison import compare
from jitcaffe.lab.disassembly import assembly
from jitcaffe.lab.gradients import check_gradient
