"""Learning-rate policies."""

import math
from collections.abc import Callable

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.proto.caffe_pb2 import SolverParameter

# What multiplies `base_lr`, from the settings, the iteration, and the number of rate steps so far.
POLICIES: dict[str, Callable[[SolverParameter, int, int], float]] = {
    "fixed": lambda param, iteration, current_step: 1.0,
    "step": lambda param, iteration, current_step: math.pow(param.gamma, current_step),
    "multistep": lambda param, iteration, current_step: math.pow(param.gamma, current_step),
    "exp": lambda param, iteration, current_step: math.pow(param.gamma, iteration),
    "inv": lambda param, iteration, current_step: math.pow(1 + param.gamma * iteration, -param.power),
    "poly": lambda param, iteration, current_step: math.pow(max(0, 1 - iteration / param.max_iter), param.power),
    "sigmoid": lambda param, iteration, current_step: (
        1 / (1 + math.exp(min(param.gamma * (param.stepsize - iteration), 700)))
    ),
}


def check_policy(param: SolverParameter) -> None:
    policy = param.lr_policy
    if policy not in POLICIES:
        hint = format_suggestion(policy, POLICIES)
        raise DefinitionError(f"lr_policy must be one of {', '.join(POLICIES)}, not '{policy}'{hint}")
    required_field = {"step": "stepsize", "poly": "max_iter"}.get(policy)
    if required_field and getattr(param, required_field) <= 0:
        raise DefinitionError(f"lr_policy '{policy}' needs a positive {required_field}")
    # A falling sigmoid needs a negative gamma, which Caffe 1.0 allows.
    if param.gamma < 0 and policy in ("step", "multistep", "exp", "inv"):
        raise DefinitionError(f"lr_policy '{policy}' cannot have a negative gamma, as {param.gamma:g} is")


def _compute_current_step(param: SolverParameter, iteration: int, previous_step: int) -> int:
    """Caffe's `current_step`. Multistep takes at most one step an iteration, so it depends on `previous_step`."""
    policy = param.lr_policy
    if policy == "step":
        return iteration // param.stepsize
    if policy == "multistep" and previous_step < len(param.stepvalue) and iteration >= param.stepvalue[previous_step]:
        return previous_step + 1
    return previous_step


def compute_learning_rate(param: SolverParameter, iteration: int, previous_step: int) -> tuple[float, int]:
    """The rate, and the number of rate steps that it includes."""
    try:
        current_step = _compute_current_step(param, iteration, previous_step)
        return param.base_lr * POLICIES[param.lr_policy](param, iteration, current_step), current_step
    except (ArithmeticError, ValueError, KeyError) as error:
        check_policy(param)
        raise DefinitionError(f"lr_policy '{param.lr_policy}' gives no rate at iteration {iteration}") from error
