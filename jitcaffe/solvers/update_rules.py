"""Caffe's six solver classes, one for each update rule."""

import math

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.formats import FilePath
from jitcaffe.net.kernel_selection import Kernels
from jitcaffe.ops import update_rules
from jitcaffe.proto.caffe_pb2 import SolverParameter
from jitcaffe.solvers.solver import Solver, read_solver_definition
from jitcaffe.solvers.update import UpdateRule


def _check_fractions(param: SolverParameter, *names: str) -> None:
    for name in names:
        if not 0 <= getattr(param, name) < 1:
            raise DefinitionError(f"{name} must be at least 0 and below 1, not {getattr(param, name):g}")


def _reject_momentum(solver: Solver) -> None:
    if solver.param.momentum:
        raise DefinitionError(f"{solver.type} cannot use momentum, which is {solver.param.momentum:g}")


class SGDSolver(Solver):
    type = "SGD"
    _rule = UpdateRule(update_rules.sgd, accumulates_gradients=False)


class NesterovSolver(SGDSolver):
    type = "Nesterov"
    _rule = UpdateRule(update_rules.nesterov, accumulates_gradients=False)


class AdaGradSolver(SGDSolver):
    type = "AdaGrad"
    _rule = UpdateRule(update_rules.adagrad)

    def _check_settings(self) -> None:
        super()._check_settings()
        _reject_momentum(self)


class RMSPropSolver(SGDSolver):
    type = "RMSProp"
    _rule = UpdateRule(update_rules.rmsprop)

    def _check_settings(self) -> None:
        super()._check_settings()
        _reject_momentum(self)
        _check_fractions(self.param, "rms_decay")


class AdaDeltaSolver(SGDSolver):
    type = "AdaDelta"
    _rule = UpdateRule(update_rules.adadelta, history_count=2)


class AdamSolver(SGDSolver):
    type = "Adam"
    _rule = UpdateRule(update_rules.adam, history_count=2)

    def _check_settings(self) -> None:
        super()._check_settings()
        _check_fractions(self.param, "momentum", "momentum2")

    def _compute_rate_correction(self) -> float:
        steps = self.iter + 1
        return math.sqrt(1 - self.param.momentum2**steps) / (1 - self.param.momentum**steps)


SOLVERS = {
    solver_class.type: solver_class
    for solver_class in (SGDSolver, NesterovSolver, AdaGradSolver, RMSPropSolver, AdaDeltaSolver, AdamSolver)
}


def get_solver(
    definition: FilePath | SolverParameter,
    *,
    dtype: DTypeLike = np.float32,
    source: str = "solver",
    kernels: Kernels = (),
) -> SGDSolver:
    """The solver that the definition's `type` names."""
    param, source = read_solver_definition(definition, source)
    if param.type not in SOLVERS:
        hint = format_suggestion(param.type, SOLVERS)
        raise DefinitionError(f"{source}: type must be one of {', '.join(SOLVERS)}, not '{param.type}'{hint}")
    return SOLVERS[param.type](param, dtype=dtype, source=source, kernels=kernels)
