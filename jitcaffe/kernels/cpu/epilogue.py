"""Applies an `Epilogue` to vectors of sums."""

from jitcaffe.kernels.cpu.runtime.vector import Offsets, at_least, at_most, load_first
from jitcaffe.kernels.descriptors.epilogue import BOUNDED_RELU, Epilogue
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector


@inline
def apply_bias_and_activation(sums: Vector, epilogue: Epilogue, channel: int, lanes: int, count: int) -> Vector:
    """For the `count` channels from `channel` on."""
    if epilogue.bias:
        sums += load_first(epilogue.bias, channel, lanes, count)
    if epilogue.slopes:
        coefficients = load_first(epilogue.slopes, channel, lanes, count)
        if epilogue.activation == BOUNDED_RELU:
            return at_most(at_least(sums, 0), coefficients)
        return at_least(sums, 0) + coefficients * at_most(sums, 0)
    if epilogue.activation:
        return at_least(sums, 0)
    return sums


@inline
def apply_epilogue(
    sums: Vector, epilogue: Epilogue, offset: int, rows: Offsets, channel: int, lanes: int, count: int
) -> Vector:
    """Add the residual and the bias, and apply the activation, for `sums` that will be stored at `y + offset`."""
    if epilogue.residual:
        sums += load_first(epilogue.residual + offset, rows, lanes, count)
    return apply_bias_and_activation(sums, epilogue, channel, lanes, count)
