"""The operands of `C = A @ B`, and the packing of B into panels.

A is read through two offset tables, so a convolution needs no im2col buffer. B is read in panels of `lanes` columns,
the width of the accumulator tile. In the formulas below, `base` is `start + matrix_index * batch_stride`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jitcaffe.kernels.cpu.copy import copy_strided, fill
from jitcaffe.kernels.cpu.runtime.executable import KernelCall
from jitcaffe.kernels.descriptors.geometry import FilterView
from jitcaffe.kernels.descriptors.strides import get_contiguous_strides
from jitcaffe.kernels.runtime.memory import Pointer, round_up


class MatrixA(NamedTuple):
    """Element (row, k) is `base[row_offsets[row] + k_offsets[k]]`."""

    start: Pointer
    row_offsets: Pointer
    k_offsets: Pointer
    batch_stride: int = 0


class MatrixB(NamedTuple):
    """Element (k, panel * lanes + lane) is `base[panel * panel_stride + k * k_stride + lane]`."""

    start: Pointer
    k_stride: int
    panel_stride: int
    batch_stride: int = 0
    is_packed: bool = False  # into full, contiguous panels; otherwise the kernel packs each panel before using it


class MatrixC(NamedTuple):
    """Element (row, column) is `base[row_offsets[row] + column]`."""

    start: Pointer
    row_offsets: Pointer
    batch_stride: int = 0
    split_stride: int = 0  # between the partial results of a split-K GEMM


class PanelLayout(NamedTuple):
    """The packed layout of `batch` B matrices, each of `k` rows and `columns` columns, in panels `lanes` wide."""

    k: int
    columns: int
    lanes: int
    batch: int = 1

    @property
    def elements_per_matrix(self) -> int:
        return self.k * round_up(self.columns, self.lanes)

    @property
    def element_count(self) -> int:
        return self.batch * self.elements_per_matrix

    def create_view(self, start: Pointer) -> MatrixB:
        return MatrixB(start, self.lanes, self.k * self.lanes, self.elements_per_matrix, is_packed=True)

    def pack(
        self, dst: Pointer, src: Pointer, k_axes: Sequence[tuple[int, int]], column_stride: int, batch_stride: int = 0
    ) -> list[KernelCall]:
        """Pack the strided `src` into `dst`. `k_axes` holds the (size, stride) of each axis that is part of k."""
        packed = self.create_view(dst)
        dst_strides = get_contiguous_strides((size for size, _ in k_axes), self.lanes)
        outer_axes = [(self.batch, packed.batch_stride, batch_stride)]
        for (size, src_stride), dst_stride in zip(k_axes, dst_strides, strict=True):
            outer_axes.append((size, dst_stride, src_stride))
        full_panels, tail_columns = divmod(self.columns, self.lanes)
        panel_axes = [(full_panels, packed.panel_stride, self.lanes * column_stride), (self.lanes, 1, column_stride)]
        tail_dst = dst + full_panels * packed.panel_stride
        tail_src = src + full_panels * self.lanes * column_stride
        tail_size = packed.panel_stride if tail_columns else 0
        return [
            *copy_strided(dst, src, outer_axes + panel_axes),
            # The padding lanes are never stored, but denormal values in them would slow the micro-kernel.
            *fill(tail_dst, [(self.batch, packed.batch_stride), (tail_size, 1)]),
            *copy_strided(tail_dst, tail_src, [*outer_axes, (tail_columns, 1, column_stride)]),
        ]


def pack_filters(filters: FilterView, layout: PanelLayout, dst: Pointer, weights: Pointer) -> list[KernelCall]:
    """Pack `weights` as one B matrix per group, whose k runs over (tap, input channel)."""
    k_axes = [*filters.get_tap_axes(), (filters.inputs, filters.input_stride)]
    return layout.pack(dst, weights + filters.offset, k_axes, filters.output_stride, filters.group_stride)
