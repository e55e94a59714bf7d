"""Solvers: the training loop, update rules, learning-rate policies and snapshots."""

# ruff: noqa: F401

from jitcaffe.solvers.solver import Solver
from jitcaffe.solvers.update_rules import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)
