"""Limits on a net's sizes. Kernels check no bounds, so every layer's declaration passes through here first."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jitcaffe.blob import MAX_ELEMENTS, Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.plan.trace import OpCall

MAX_LAYERS = 100_000
MAX_WINDOW_STEP = 2**16  # of a stride, a pad or a dilation
MAX_PHASES = 2**14  # a transposed convolution is an ordinary one for each combination of offsets within the strides
MAX_POOLING_TAPS = 2**24  # along one axis, the outputs times the kernel's size


def check_layer_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise DefinitionError(f"the net has {count:,} layers, and the limit is {MAX_LAYERS:,}")


def check_windows(call: OpCall) -> None:
    """Bound the index tables and padded copies of `call`, which can be huge even for small blobs."""
    windows = call.attributes.get("windows")
    if not windows:
        return
    for window in windows:
        for name in "stride", "pad", "dilation":
            if (value := getattr(window, name)) > MAX_WINDOW_STEP:
                raise DefinitionError(f"the {name} is {value:,}, and the limit is {MAX_WINDOW_STEP:,}")
    if "outputs" in call.attributes:  # pooling, which pads nothing
        for window, outputs in zip(windows, call.attributes["outputs"], strict=True):
            if outputs * window.size > MAX_POOLING_TAPS:
                description = f"{outputs:,} windows of size {window.size:,} lie along one axis"
                raise ShapeError(f"{description}, and the limit for the product of the two is {MAX_POOLING_TAPS:,}")
        return
    for shape in filter(None, map(call.shapes.get, ("x", "y"))):
        map_count = math.prod(shape[: -len(windows)])
        pairs = list(zip(shape[-len(windows) :], windows, strict=False))
        count = max(map_count, 1) * math.prod(size + 2 * window.pad for size, window in pairs)
        if count > MAX_ELEMENTS:
            raise ShapeError(f"with its padding, {shape} has {count:,} elements, and the limit is {MAX_ELEMENTS:,}")
        if (phases := math.prod(min(size, window.stride) for size, window in pairs)) > MAX_PHASES:
            raise DefinitionError(f"the strides multiply to {phases:,}, and the limit is {MAX_PHASES:,}")


@contextmanager
def preserve_in_place_shapes(bottoms: Sequence[Blob], tops: Sequence[Blob]) -> Iterator[None]:
    """Raise if the block reshapes an in-place blob, which the layer would then read at the wrong size."""
    shapes = {top: top.shape for top, bottom in zip(tops, bottoms, strict=False) if top is bottom}
    try:
        yield
        for blob, shape in shapes.items():
            if blob.shape != shape:
                change = f"it turns shape {shape} into {blob.shape}"
                raise ShapeError(f"it cannot work in place, because {change}; give its top a name of its own")
    except Exception:  # not GeneratorExit, which can arrive long after a KeyboardInterrupt, when shapes have moved on
        for blob, shape in shapes.items():
            blob.reshape(shape)
        raise


@contextmanager
def use_declared_shapes(parameters: Sequence[Blob], shapes: Sequence[Shape], dtype: object) -> Iterator[None]:
    """Give `parameters` their set-up `shapes` inside the block. As in Caffe, a user may reshape them at equal size."""
    if len(parameters) != len(shapes):
        raise DefinitionError(f"it was set up with {len(shapes)} parameters, but now has {len(parameters)}")
    for index, (blob, shape) in enumerate(zip(parameters, shapes, strict=True)):
        if blob.count != math.prod(shape) or blob.dtype != dtype:
            advice = "to change its size, change the layer's definition and make a new net"
            raise ShapeError(f"parameter {index} is now {blob}, but the layer needs shape {shape} of {dtype}; {advice}")
    user_shapes = [blob.shape for blob in parameters]
    for blob, shape in zip(parameters, shapes, strict=True):
        blob.reshape(shape)
    try:
        yield
    finally:
        for blob, shape in zip(parameters, user_shapes, strict=True):
            blob.reshape(shape)
