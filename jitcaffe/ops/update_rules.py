"""The solvers' update rules, each fused into one element-wise formula.

A formula takes a weight, its diff and its history, then the scalars common to all rules, then its own hyperparameters,
declared by their SolverParameter field names. It returns the new weight, the step and the new history.
"""

from jitcaffe.kernels.formula.inline import inline, inline_formula
from jitcaffe.kernels.formula.primitives import Vector as V
from jitcaffe.kernels.formula.primitives import sqrt, where


@inline
def square(x: V) -> V:
    return x * x


@inline
def _regularize_gradient(weight: V, diff: V, scale: V, l1: V, l2: V) -> V:
    return diff * scale + l2 * weight + where(weight > 0, l1, where(weight < 0, -l1, 0))


@inline
def _flush_subnormal(history: V, tiny: V) -> V:
    """With a zero gradient, `history` decays to a subnormal number and stays there, and CPUs are slow on those."""
    return where(abs(history) < tiny, 0, history)


@inline
def _update_moving_average(old: V, new: V, decay: V, tiny: V) -> V:
    return _flush_subnormal(decay * old + (1 - decay) * new, tiny)


@inline_formula("weight diff velocity rate scale l1 l2 tiny momentum")
def sgd(weight: V, diff: V, velocity: V, rate: V, scale: V, l1: V, l2: V, tiny: V, momentum: V) -> tuple[V, ...]:
    step = _flush_subnormal(momentum * velocity + rate * _regularize_gradient(weight, diff, scale, l1, l2), tiny)
    return weight - step, step, step


@inline_formula("weight diff velocity rate scale l1 l2 tiny momentum")
def nesterov(weight: V, diff: V, velocity: V, rate: V, scale: V, l1: V, l2: V, tiny: V, momentum: V) -> tuple[V, ...]:
    gradient_step = rate * _regularize_gradient(weight, diff, scale, l1, l2)
    new_velocity = _flush_subnormal(momentum * velocity + gradient_step, tiny)
    step = momentum * new_velocity + gradient_step
    return weight - step, step, new_velocity


@inline_formula("weight diff squares rate scale l1 l2 delta")
def adagrad(weight: V, diff: V, squares: V, rate: V, scale: V, l1: V, l2: V, delta: V) -> tuple[V, ...]:
    gradient = _regularize_gradient(weight, diff, scale, l1, l2)
    new_squares = squares + gradient * gradient
    step = rate * gradient / (sqrt(new_squares) + delta)
    return weight - step, step, new_squares


@inline_formula("weight diff squares rate scale l1 l2 tiny rms_decay delta")
def rmsprop(
    weight: V, diff: V, squares: V, rate: V, scale: V, l1: V, l2: V, tiny: V, rms_decay: V, delta: V
) -> tuple[V, ...]:
    gradient = _regularize_gradient(weight, diff, scale, l1, l2)
    new_squares = _update_moving_average(squares, gradient * gradient, rms_decay, tiny)
    step = rate * gradient / (sqrt(new_squares) + delta)
    return weight - step, step, new_squares


@inline_formula("weight diff squares moves rate scale l1 l2 tiny momentum delta")
def adadelta(
    weight: V, diff: V, squares: V, moves: V, rate: V, scale: V, l1: V, l2: V, tiny: V, momentum: V, delta: V
) -> tuple[V, ...]:
    gradient = _regularize_gradient(weight, diff, scale, l1, l2)
    new_squares = _update_moving_average(squares, gradient * gradient, momentum, tiny)
    update = gradient * sqrt((moves + delta) / (new_squares + delta))
    step = rate * update
    return weight - step, step, new_squares, _update_moving_average(moves, update * update, momentum, tiny)


@inline_formula("weight diff mean squares rate scale l1 l2 tiny momentum momentum2 delta")
def adam(
    weight: V, diff: V, mean: V, squares: V, rate: V, scale: V, l1: V, l2: V, tiny: V,
    momentum: V, momentum2: V, delta: V,
) -> tuple[V, ...]:  # fmt: skip
    """`rate` includes the bias correction."""
    gradient = _regularize_gradient(weight, diff, scale, l1, l2)
    new_mean = _update_moving_average(mean, gradient, momentum, tiny)
    new_squares = _update_moving_average(squares, gradient * gradient, momentum2, tiny)
    step = rate * new_mean / (sqrt(new_squares) + delta)
    return weight - step, step, new_mean, new_squares
