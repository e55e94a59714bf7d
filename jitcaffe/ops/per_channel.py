"""Ops with one parameter for each channel. The attribute `view` defines which axes count as the channels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import ColumnSums, Input, MatrixView, Output, PerRow, broadcast_row
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.formula.inline import Formula, inline
from jitcaffe.kernels.formula.primitives import Vector, at_least, at_most, where
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.arithmetic import get_clamp_min
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.post_ops import Capability

_MIN_VECTORIZED_CHANNELS = 8  # fewer would leave most lanes of a channels-last vector idle
_MIN_VECTORIZED_PLANE_SIZE = 16  # likewise, for the elements of one channel in Caffe's order


def _prefers_planar_layout(context: LoweringContext) -> bool:
    """Whether all full-size inputs are in Caffe's order, with planes that are large enough to fill vectors."""
    if context.attributes["view"].inner < _MIN_VECTORIZED_PLANE_SIZE:
        return False
    return not any(
        context.get_layout(name) for name in ("x", "dy", "residual", "relu_output") if context.has_operand(name)
    )


class PerChannelEmitter:
    """Collects the `steps` of formulas over matrices in which each column belongs to one channel.

    In the channels-last layout, a row is a pixel. In the planar layout, a row is a whole batch item in Caffe's order,
    and per-channel vectors are expanded to that length.
    """

    def __init__(self, context: LoweringContext, view: ChannelView | None = None) -> None:
        """`view` defaults to the attribute of that name."""
        self.steps: list[Step] = []
        self.view: ChannelView = view or context.attributes["view"]
        self._context = context
        self._backend = context.backend
        outer, channels, inner = self.view
        has_few_channels = channels < _MIN_VECTORIZED_CHANNELS
        self._is_planar = inner > 1 and (has_few_channels or (not view and _prefers_planar_layout(context)))
        self._matrix_view = ChannelView(outer, channels * inner, 1) if self._is_planar else self.view

    def get_input(self, name: str) -> MatrixView:
        return self._context.get_input_rows(name, self._matrix_view)

    def get_output(self, name: str) -> MatrixView:
        return self._context.get_output_rows(name, self._matrix_view)

    def allocate_vector(self) -> Pointer:
        """Scratch memory for one element in each channel."""
        return allocate_scratch(self.view.channels, self._context.dtype)

    def broadcast_vector(self, vector: Pointer, default: float = 0) -> Input:
        """A formula input that equals `vector[channel]`, or `default` if `vector` is null."""
        if not vector:
            return default
        if not self._is_planar:
            return broadcast_row(vector)
        _, channels, inner = self.view
        expanded = allocate_scratch(channels * inner, vector.dtype)
        self.steps += self._backend.copy_strided(expanded, vector, [(channels, inner, 1), (inner, 1, 0)])
        return broadcast_row(expanded)

    def emit_map_reduce(
        self, formula: Formula, inputs: Sequence[Input], outputs: Sequence[MatrixView], sums: Sequence[Pointer] = ()
    ) -> None:
        """`formula` returns the elements of `outputs`, then the terms of the per-channel `sums`. Any may be null."""
        _, channels, inner = self.view
        column_sums = [
            allocate_scratch(channels * inner, dst.dtype) if dst and self._is_planar else dst for dst in sums
        ]
        destinations: list[Output] = [*outputs, *map(ColumnSums, column_sums)]
        matrix_view = self._matrix_view
        self.steps += self._backend.map_elementwise(
            formula, matrix_view.pixels, matrix_view.channels, inputs, destinations
        )
        for dst, partial_sums in zip(sums, column_sums, strict=True):
            if dst is not partial_sums:
                self.steps += self._backend.sum_rows(identity, channels, inner, [MatrixView(partial_sums, inner)], dst)

    def emit_vector_formula(
        self, formula: Formula, inputs: Sequence[Pointer | Input], outputs: Sequence[Pointer]
    ) -> None:
        """Apply `formula` to per-channel vectors and scalars."""
        sources = [broadcast_row(operand) if isinstance(operand, Pointer) else operand for operand in inputs]
        destinations = [broadcast_row(vector) for vector in outputs]
        self.steps += self._backend.map_elementwise(formula, 1, self.view.channels, sources, destinations)

    def sample_center_pixel(self, x: MatrixView) -> Pointer:
        """A vector of each channel's value near the center of the first image, where padding has the least effect."""
        outer, channels, inner = self.view
        pixel_index = inner // 2
        if inner % 2 == 0 and inner > 2:
            pixel_index += math.isqrt(inner) // 2  # in an even square, `inner // 2` is at the start of a row
        if self._is_planar:
            src, channel_stride = x.start + pixel_index, inner
        else:
            src, channel_stride = x.start + pixel_index * x.row_stride, 1
        sample = self.allocate_vector()
        copy_count = channels if outer * inner else 0
        self.steps += self._backend.copy_strided(sample, src, [(copy_count, 1, channel_stride)])
        return sample


def _to_column(vector: np.ndarray | float) -> np.ndarray:
    return np.reshape(vector, (-1, 1))


affine = Op("affine", "x gain bias")


@affine.register_reference
def _compute_affine_reference(
    x: np.ndarray, view: ChannelView, gain: np.ndarray | float = 1, bias: np.ndarray | float = 0
) -> np.ndarray:
    return x.reshape(view) * _to_column(gain) + _to_column(bias)


@inline
def _compute_affine(x: Vector, gain: Vector, bias: Vector, residual: Vector, clamp_min: Vector) -> Vector:
    return at_least(x * gain + bias + residual, clamp_min)


def _lower_planar_affine(context: LoweringContext) -> list[Step]:
    """Treat `x` as a matrix with a row for each channel of each batch item."""
    outer, channels, inner = context.attributes["view"]
    steps: list[Step] = []

    def broadcast_to_rows(name: str, default: float) -> Input:
        vector = context.input(name)
        if not vector:
            return default
        if outer <= 1:
            return PerRow(vector)
        tiled = allocate_scratch(outer * channels, context.dtype)
        steps.extend(context.backend.copy_strided(tiled, vector, [(outer, channels, 0), (channels, 1, 1)]))
        return PerRow(tiled)

    x = MatrixView(context.input("x"), inner)
    inputs = [x, broadcast_to_rows("gain", 1), broadcast_to_rows("bias", 0), 0, get_clamp_min(context)]
    y = MatrixView(context.output("y"), inner)
    return steps + context.backend.map_elementwise(_compute_affine, outer * channels, inner, inputs, [y])


@affine.register_forward(is_elementwise=True, capabilities=Capability.RESIDUAL | Capability.RELU)
def _lower_affine(context: LoweringContext) -> list[Step]:
    if _prefers_planar_layout(context) and not context.post_ops.has_residual:
        return _lower_planar_affine(context)
    emitter = PerChannelEmitter(context)
    gain = emitter.broadcast_vector(context.input("gain"), default=1)
    bias = emitter.broadcast_vector(context.input("bias"))
    residual = emitter.get_input("residual") if context.post_ops.has_residual else 0
    inputs = [emitter.get_input("x"), gain, bias, residual, get_clamp_min(context)]
    emitter.emit_map_reduce(_compute_affine, inputs, [emitter.get_output("y")])
    return emitter.steps


@inline
def _compute_affine_gradients(dy: Vector, x: Vector, gain: Vector) -> tuple[Vector, Vector, Vector]:
    return dy * gain, dy * x, dy


def _lower_planar_bias_backward(context: LoweringContext) -> list[Step]:
    """Sum each plane of `dy`, then sum those over the batch. Without a gain, `dx` is a copy of `dy`."""
    outer, channels, inner = context.attributes["view"]
    backend = context.backend
    dy = MatrixView(context.input("dy"), inner)
    plane_sums = allocate_scratch(outer * channels, context.dtype)
    steps = list(backend.sum_rows(identity, outer * channels, inner, [dy], plane_sums))
    dbias = ColumnSums(context.output("dbias"))
    steps += backend.map_elementwise(identity, outer, channels, [MatrixView(plane_sums, channels)], [dbias])
    if context.has_operand("dx"):
        steps += backend.map_elementwise(
            identity, outer * channels, inner, [dy], [MatrixView(context.output("dx"), inner)]
        )
    return steps


@affine.register_backward("dy x gain", "dx dgain dbias", is_elementwise=True)
def _lower_affine_backward(context: LoweringContext) -> list[Step]:
    is_bias_only = context.has_operand("dbias") and "gain" not in context.shapes
    if is_bias_only and _prefers_planar_layout(context) and context.count("dy"):
        return _lower_planar_bias_backward(context)
    emitter = PerChannelEmitter(context)
    dy = emitter.get_input("dy")
    x = emitter.get_input("x" if context.has_operand("dgain") else "dy")  # only `dgain` depends on `x`
    gain = emitter.broadcast_vector(context.input("gain"), default=1)
    dx = emitter.get_output("dx")
    sums = [context.get_optional_output("dgain"), context.get_optional_output("dbias")]
    emitter.emit_map_reduce(_compute_affine_gradients, [dy, x, gain], [dx], sums)
    return emitter.steps


prelu = Op("prelu", "x slopes")


@prelu.register_reference
def _compute_prelu_reference(x: np.ndarray, slopes: np.ndarray, view: ChannelView) -> np.ndarray:
    x = x.reshape(view)
    return np.maximum(x, 0) + _to_column(slopes) * np.minimum(x, 0)


@inline
def _compute_prelu(x: Vector, slope: Vector) -> Vector:
    return at_least(x, 0) + slope * at_most(x, 0)


@prelu.register_forward(is_elementwise=True)
def _lower_prelu(context: LoweringContext) -> list[Step]:
    emitter = PerChannelEmitter(context)
    inputs = [emitter.get_input("x"), emitter.broadcast_vector(context.input("slopes"))]
    emitter.emit_map_reduce(_compute_prelu, inputs, [emitter.get_output("y")])
    return emitter.steps


@inline
def _compute_prelu_gradients(dy: Vector, x: Vector, slope: Vector) -> tuple[Vector, Vector]:
    return where(x > 0, dy, dy * slope), dy * at_most(x, 0)


@prelu.register_backward("dy x slopes", "dx dslopes", is_elementwise=True)
def _lower_prelu_backward(context: LoweringContext) -> list[Step]:
    emitter = PerChannelEmitter(context)
    inputs = [emitter.get_input("dy"), emitter.get_input("x"), emitter.broadcast_vector(context.input("slopes"))]
    emitter.emit_map_reduce(
        _compute_prelu_gradients, inputs, [emitter.get_output("dx")], [context.get_optional_output("dslopes")]
    )
    return emitter.steps


# Repeats the scalar `x` to fill the `count` elements of `y`.
broadcast = Op("broadcast", "x")
broadcast.reference = lambda x, count: np.full(count, x.item())


@broadcast.register_forward()
def _lower_broadcast(context: LoweringContext) -> Iterator[Step]:
    count = context.attributes["count"]
    yield from context.backend.copy_strided(context.output("y"), context.input("x"), [(count, 1, 0)])


@broadcast.register_backward("dy", "dx")
def _lower_broadcast_backward(context: LoweringContext) -> Iterator[Step]:
    count = context.attributes["count"]
    yield from context.backend.sum_rows(
        identity, 1, count, [MatrixView(context.input("dy"), count)], context.output("dx")
    )
