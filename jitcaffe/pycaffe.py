"""The module in which pycaffe defines its classes."""

# ruff: noqa: F401

from jitcaffe.net import Net
from jitcaffe.solvers import AdaDeltaSolver, AdaGradSolver, AdamSolver, NesterovSolver, RMSPropSolver, SGDSolver
from jitcaffe.solvers.nccl import NCCL
from jitcaffe.timer import Timer
