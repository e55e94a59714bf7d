"""Checks a layer's backward pass against finite differences of its forward pass."""

from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
from google.protobuf import text_format

from jitcaffe.blob import Shape
from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.lab.layer_harness import LayerHarness
from jitcaffe.layer_types.layer import Layer
from jitcaffe.layer_types.registry import factories
from jitcaffe.proto.caffe_pb2 import LayerParameter

_DIRECTION_COUNT = 3


def check_gradient(
    layer: type[Layer] | str,
    *bottoms: Shape | np.ndarray,
    param: str = "",
    param_str: str = "",
    tops: int = 1,
    constant_bottoms: Collection[int] = (),
    in_place: bool = False,
    step: float = 1e-6,
    tolerance: float = 1e-6,
) -> None:
    """Raise `KernelError` unless the float64 gradients of `layer`, a class or a type name, are correct.

    A bottom is an array, or a shape to fill uniformly from -2 to 2. Parameters are drawn from -1 to 1. `param` is
    prototxt for the layer's definition. `constant_bottoms` indexes the bottoms with no gradient, such as labels.
    """
    generator = np.random.default_rng(0)
    name = layer if isinstance(layer, str) else layer.__name__
    definition = LayerParameter(name=name, type=name)
    try:
        text_format.Merge(param, definition)
    except text_format.ParseError as error:
        raise DefinitionError(f"layer '{name}': param is no valid prototxt: {error}") from error
    values = [bottom if isinstance(bottom, np.ndarray) else generator.uniform(-2, 2, bottom) for bottom in bottoms]
    with ExitStack() as stack:
        if not isinstance(layer, str):

            def create_layer(definition: LayerParameter, dtype: np.dtype) -> Layer:
                instance = layer(definition)
                instance.dtype = instance.blobs.dtype = dtype
                instance.param_str = param_str
                return instance

            definition.type = f"{layer.__module__}.{layer.__qualname__}"
            factories[definition.type] = create_layer
            stack.callback(factories.pop, definition.type)
        harness = LayerHarness(
            definition,
            values,
            tops,
            draw_parameter=lambda shape: generator.uniform(-1, 1, shape),
            constant_bottoms=constant_bottoms,
            in_place=in_place,
        )
    check_harness_gradients(harness, tolerance, step)


def check_harness_gradients(harness: LayerHarness, tolerance: float, step: float = 1e-6) -> None:
    """Check that each directional derivative lies between the one-sided differences, which differ at a kink."""

    def create_error(reason: str) -> KernelError:
        shapes = ", ".join(str(blob.shape) for blob in harness.bottoms)
        return KernelError(f"layer '{harness.net._layer_names[-1]}' fails for bottoms of shape {shapes}: {reason}")

    def compute_objective(index: int, perturbation: np.ndarray | float) -> float:
        inputs = [
            values + perturbation if input_index == index else values
            for input_index, values in enumerate(harness.inputs)
        ]
        return sum((top * weight).sum() for top, weight in zip(harness.forward(inputs), weights, strict=True))

    for index, top in enumerate(harness.forward()):
        if np.isnan(top).any():
            raise create_error(f"forward leaves top[{index}] unwritten or NaN")
    gradients = harness.backward()
    weights = harness.top_diffs()
    generator = np.random.default_rng(3)
    harness.forward()
    for index, gradient, gradient_from_zero in zip(
        harness.variables, gradients, harness.backward(start=0), strict=True
    ):
        bottom_count = len(harness.bottoms)
        name = f"bottom[{index}]" if index < bottom_count else f"blobs[{index - bottom_count}]"
        margin = tolerance * max(float(np.linalg.norm(gradient)), 1)
        if np.isnan(gradient).any():
            raise create_error(f"{name}.diff is NaN, or backward leaves it unwritten or adds to it")
        if index >= bottom_count and np.abs(gradient - gradient_from_zero).max(initial=0) > margin:
            raise create_error(f"backward must add to {name}.diff, but overwrites it")
        base_objective = compute_objective(index, 0)
        for _ in range(_DIRECTION_COUNT):
            direction = generator.normal(size=gradient.shape)
            numeric_slopes = [
                (compute_objective(index, signed_step * direction) - base_objective) / signed_step
                for signed_step in (-step, step)
            ]
            analytic_slope = (gradient * direction).sum()
            if not min(numeric_slopes) - margin <= analytic_slope <= max(numeric_slopes) + margin:
                raise create_error(
                    f"{name}.diff gives a slope of {analytic_slope:.8g}, but forward has {np.mean(numeric_slopes):.8g}"
                )
