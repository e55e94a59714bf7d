"""The post-operations on a kernel's accumulators: bias, residual and ReLU."""

from collections.abc import Callable
from typing import Any

from jitcaffe.kernels.cuda.runtime.intrinsics import at_least, at_most, cast_like, is_non_null
from jitcaffe.kernels.cuda.runtime.jit import device_function
from jitcaffe.kernels.descriptors.epilogue import BOUNDED_RELU, Epilogue


@device_function
def add_residual(accumulators: Any, first: int, lanes: int, epilogue: Epilogue, offset: int) -> None:
    """Add `lanes` elements of the residual from `offset` to the accumulators from `first`."""
    for lane in range(lanes):
        accumulators[first + lane] += epilogue.residual[offset + lane]


def create_activation(get_channel: Callable[..., int]) -> Callable[..., None]:
    """Return a function that applies bias and ReLU to `count` accumulators, of channels `get_channel(index, ...)`."""

    @device_function
    def apply(accumulators: Any, first: int, count: int, epilogue: Epilogue, *position: int) -> None:
        zero = cast_like(accumulators, 0)
        if is_non_null(epilogue.bias):
            for index in range(count):
                accumulators[first + index] += epilogue.bias[get_channel(index, *position)]
        if is_non_null(epilogue.slopes):
            for index in range(count):
                value = accumulators[first + index]
                slope_or_bound = epilogue.slopes[get_channel(index, *position)]
                leaky = at_least(value, zero) + slope_or_bound * at_most(value, zero)
                accumulators[first + index] = (
                    at_most(at_least(value, zero), slope_or_bound) if epilogue.activation == BOUNDED_RELU else leaky
                )
        elif epilogue.activation:
            for index in range(count):
                accumulators[first + index] = at_least(accumulators[first + index], zero)

    return apply


@device_function
def _get_consecutive_channel(index: int, first_channel: int) -> int:
    return first_channel + index


apply_bias_and_activation = create_activation(_get_consecutive_channel)


@device_function
def apply_epilogue(accumulators: Any, first: int, lanes: int, epilogue: Epilogue, offset: int, channel: int) -> None:
    if is_non_null(epilogue.residual):
        add_residual(accumulators, first, lanes, epilogue, offset)
    apply_bias_and_activation(accumulators, first, lanes, epilogue, channel)
