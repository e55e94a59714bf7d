"""The post-operations that a kernel applies to its accumulators before storing them: bias, residual and ReLU."""

from typing import NamedTuple

from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer

BOUNDED_RELU = 2  # a value of `activation`: ReLU with a per-channel upper bound, which `slopes` holds


class Epilogue(NamedTuple):
    """`y = activation(accumulator + bias[channel] + residual)`. A null pointer disables its term."""

    bias: Pointer
    residual: Pointer  # has the layout of y, and may alias y
    activation: int  # False for none, True for ReLU, or `BOUNDED_RELU`
    slopes: Pointer  # the negative slope of each channel; null for a plain ReLU

    @classmethod
    def none(cls, data: Pointer) -> "Epilogue":
        """The identity epilogue, for the dtype of `data`."""
        null_pointer = get_null_pointer(data.dtype)
        return cls(null_pointer, null_pointer, False, null_pointer)
