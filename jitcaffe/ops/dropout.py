"""Dropout's mask, which `multiply` applies."""

import numpy as np

from jitcaffe import random_state
from jitcaffe.kernels.descriptors.layout import get_channels_last_layout
from jitcaffe.kernels.runtime.memory import Pointer, allocate_zeros
from jitcaffe.kernels.runtime.steps import PythonStep, Step, StepRole
from jitcaffe.ops.base import LoweringContext, Op

# Each element is 0 with probability `ratio`, and otherwise 1 / (1 - ratio). Only the shape of `x` is used.
dropout_mask = Op("dropout_mask", "x")


@dropout_mask.register_reference
def _mask_reference(x: np.ndarray, ratio: float) -> np.ndarray:
    """Return an independent sample from the same distribution."""
    return (random_state.get_generator().random(x.shape) >= ratio) / (1 - ratio)


def _draw_key(key: Pointer) -> None:
    key[0] = random_state.get_generator().bit_generator.random_raw()


@dropout_mask.register_forward(is_pure=False)
def _mask_forward(context: LoweringContext) -> list[Step]:
    # The layout follows from the shape alone, so that a seed gives the same mask in every plan.
    layout = get_channels_last_layout(context.shapes["x"]) if len(context.shapes["x"]) > 3 else None
    key = allocate_zeros(1, np.uint64)
    ratio = context.attributes["ratio"]
    y = context.output("y", layout)
    return [
        PythonStep(_draw_key, (key,), StepRole.INPUT),
        context.backend.generate_random_mask(key, y, context.count("x"), ratio, 1 / (1 - ratio)),
    ]
