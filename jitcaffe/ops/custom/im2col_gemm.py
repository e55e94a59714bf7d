"""Convolution and inner product by Caffe's algorithm: im2col and GEMM, in the NCHW layout."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext
from jitcaffe.ops.custom.implementation import Implementation, lower_nested
from jitcaffe.ops.regions import im2col


class Im2colGemmKernels(NamedTuple):
    """The user's kernels to compose. None selects the built-in kernel."""

    gemm: Implementation | None = None
    im2col: Implementation | None = None
    col2im: Implementation | None = None


def _accumulate_gemm(
    context: LoweringContext, kernel: Implementation | None, c: StridedMatrix, a: StridedMatrix, b: StridedMatrix
) -> list[Step]:
    """Return the steps of `c += a @ b` for a dense `c`, using `kernel`, or the backend's GEMM if that is None.

    A user's kernel receives dense copies of strided operands.
    """
    if not c.rows * c.columns * a.columns:
        return []
    if kernel is None:
        return context.backend.multiply_matrices(c, a, b, Epilogue.none(c.start)._replace(residual=c.start))
    steps = list[Step]()

    def make_dense(matrix: StridedMatrix) -> tuple[Pointer, tuple[int, int]]:
        dense_matrix = StridedMatrix.dense(matrix.start, matrix.rows, matrix.columns)
        if dense_matrix != matrix:
            dense_matrix = dense_matrix._replace(start=allocate_scratch(matrix.rows * matrix.columns, context.dtype))
            steps.extend(context.backend.copy_matrix(dense_matrix, matrix))
        return dense_matrix.start, (dense_matrix.rows, dense_matrix.columns)

    gemm_steps = lower_nested(kernel.lower_accumulating, context, {}, a=make_dense(a), b=make_dense(b), c=make_dense(c))
    return steps + gemm_steps


def _zero_output(context: LoweringContext, name: str) -> tuple[Pointer, list[Step]]:
    start = context.output(name)
    return start, [*context.backend.fill_strided(start, [(context.count(name), 1)])]


def _initialize_output_with_bias(context: LoweringContext) -> tuple[Pointer, list[Step]]:
    """Return the output `y`, and the steps that initialize it with the bias."""
    if not context.has_operand("bias"):
        return _zero_output(context, "y")
    y = context.output("y")
    outer, channels, inner = ChannelView.from_shape(context.shapes["y"], context.attributes["axis"])
    axes = [(outer, channels * inner, 0), (channels, inner, 1), (inner, 1, 0)]
    return y, [*context.backend.copy_strided(y, context.input("bias"), axes)]


class _ColumnBuffer:
    """The im2col buffer, which holds the columns of one image at a time."""

    def __init__(self, context: LoweringContext) -> None:
        axis = context.attributes["axis"]
        output_channels, *filter_shape = context.shapes["w"]
        output_spatial_shape = context.shapes["y"][axis + 1 :]
        self._context = context
        self._group_count = context.attributes["groups"]
        self._im2col_attributes = {"windows": context.attributes["windows"], "axis": 1}
        self._outputs_per_group = output_channels // self._group_count
        self._rows_per_group = math.prod(filter_shape)
        self._image_shape = (1, *context.shapes["x"][axis:])
        self._shape = (1, self._group_count * self._rows_per_group, *output_spatial_shape)
        self._pixel_count = math.prod(output_spatial_shape)
        self.image_indices = range(math.prod(context.shapes["x"][:axis]))
        self.count = math.prod(self._shape)
        self.start = allocate_scratch(self.count, context.dtype)

    def _get_image(self, x: Pointer, index: int) -> tuple[Pointer, tuple[int, ...]]:
        return x + index * math.prod(self._image_shape), self._image_shape

    def lower_im2col(self, kernel: Implementation | None, x: Pointer, index: int) -> list[Step]:
        lower = (kernel or im2col.forward).lower
        return lower_nested(
            lower, self._context, self._im2col_attributes, x=self._get_image(x, index), y=(self.start, self._shape)
        )

    def lower_col2im(self, kernel: Implementation | None, dx: Pointer, index: int) -> list[Step]:
        lower = (kernel or im2col.dx).lower
        return lower_nested(
            lower, self._context, self._im2col_attributes, dx=self._get_image(dx, index), dy=(self.start, self._shape)
        )

    def iterate_group_matrices(
        self, y: Pointer, w: Pointer, index: int
    ) -> Iterator[tuple[StridedMatrix, StridedMatrix, StridedMatrix]]:
        """Yield each group's output (m x n), weights (m x k) and columns (k x n) for image `index`."""
        m = self._outputs_per_group
        k = self._rows_per_group
        n = self._pixel_count
        for group in range(self._group_count):
            yield (
                StridedMatrix.dense(y + (index * self._group_count + group) * m * n, m, n),
                StridedMatrix.dense(w + group * m * k, m, k),
                StridedMatrix.dense(self.start + group * k * n, k, n),
            )


def convolution_forward(kernels: Im2colGemmKernels, context: LoweringContext) -> list[Step]:
    columns = _ColumnBuffer(context)
    x = context.input("x")
    w = context.input("w")
    y, steps = _initialize_output_with_bias(context)
    for index in columns.image_indices:
        steps += columns.lower_im2col(kernels.im2col, x, index)
        for outputs, weights, patches in columns.iterate_group_matrices(y, w, index):
            steps += _accumulate_gemm(context, kernels.gemm, outputs, weights, patches)
    return steps


def convolution_dw(kernels: Im2colGemmKernels, context: LoweringContext) -> list[Step]:
    columns = _ColumnBuffer(context)
    x = context.input("x")
    dy = context.input("dy")
    dw, steps = _zero_output(context, "dw")
    for index in columns.image_indices:
        steps += columns.lower_im2col(kernels.im2col, x, index)
        for outputs, weights, patches in columns.iterate_group_matrices(dy, dw, index):
            steps += _accumulate_gemm(context, kernels.gemm, weights, outputs, patches.transposed())
    return steps


def convolution_dx(kernels: Im2colGemmKernels, context: LoweringContext) -> list[Step]:
    columns = _ColumnBuffer(context)
    w = context.input("w")
    dy = context.input("dy")
    dx = context.output("dx")
    steps: list[Step] = []
    for index in columns.image_indices:
        steps += context.backend.fill_strided(columns.start, [(columns.count, 1)])
        for outputs, weights, patches in columns.iterate_group_matrices(dy, w, index):
            steps += _accumulate_gemm(context, kernels.gemm, patches, weights.transposed(), outputs)
        steps += columns.lower_col2im(kernels.col2im, dx, index)
    return steps


def _get_inner_product_matrices(
    context: LoweringContext, y: Pointer, x: Pointer, w: Pointer
) -> tuple[StridedMatrix, StridedMatrix, StridedMatrix]:
    """Return matrix views for which `y = x @ w`."""
    rows, outputs, _ = ChannelView.from_shape(context.shapes["y"], context.attributes["axis"])
    weights = StridedMatrix.dense(w, *context.shapes["w"])
    weights = weights if context.attributes["transposed"] else weights.transposed()
    return StridedMatrix.dense(y, rows, outputs), StridedMatrix.dense(x, rows, weights.rows), weights


def inner_product_forward(kernels: Im2colGemmKernels, context: LoweringContext) -> list[Step]:
    y, steps = _initialize_output_with_bias(context)
    return steps + _accumulate_gemm(
        context, kernels.gemm, *_get_inner_product_matrices(context, y, context.input("x"), context.input("w"))
    )


def inner_product_dw(kernels: Im2colGemmKernels, context: LoweringContext) -> list[Step]:
    start, steps = _zero_output(context, "dw")
    dy, x, dw = _get_inner_product_matrices(context, context.input("dy"), context.input("x"), start)
    operands = (dw, x.transposed(), dy) if context.attributes["transposed"] else (dw.transposed(), dy.transposed(), x)
    return steps + _accumulate_gemm(context, kernels.gemm, *operands)


def inner_product_dx(kernels: Im2colGemmKernels, context: LoweringContext) -> list[Step]:
    start, steps = _zero_output(context, "dx")
    dy, dx, w = _get_inner_product_matrices(context, context.input("dy"), start, context.input("w"))
    return steps + _accumulate_gemm(context, kernels.gemm, dx, dy, w.transposed())
