"""Winograd convolution and its weight gradient: input transform, one GEMM per point, output transform.

`winograd_guard` finds the results for which that is inaccurate, and `winograd_fallback` computes them directly.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jitcaffe.kernels.cpu.convolution.winograd_fallback import complete_weight_gradient, recompute_outputs
from jitcaffe.kernels.cpu.convolution.winograd_guard import (
    GradientScales,
    OutputMasks,
    TileGeometry,
    inspect_gradient_tiles,
    inspect_windows,
)
from jitcaffe.kernels.cpu.convolution.winograd_matrices import (
    INTERPOLATION_POINTS,
    TransformMatrices,
    build_transform_matrices,
    transpose,
)
from jitcaffe.kernels.cpu.convolution.winograd_transforms import (
    ImageTiles,
    TransformedTiles,
    inverse_transform_tiles,
    transform_tiles,
)
from jitcaffe.kernels.cpu.copy import copy_strided
from jitcaffe.kernels.cpu.gemm.blocking import GemmShape, TileShape, choose_tile, estimate_cycles_per_k
from jitcaffe.kernels.cpu.gemm.driver import lower_gemm
from jitcaffe.kernels.cpu.gemm.operands import MatrixA, MatrixB, MatrixC, PanelLayout, pack_filters
from jitcaffe.kernels.cpu.runtime.executable import KernelCall, Pipeline, allocate_per_worker
from jitcaffe.kernels.cpu.runtime.machine import get_cache_size, get_register_lanes, get_thread_count
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, ImageView, WeightSource
from jitcaffe.kernels.descriptors.strides import get_offset_table
from jitcaffe.kernels.runtime.memory import (
    CACHE_LINE,
    Pointer,
    allocate_scratch,
    ceil_divide,
    create_index_table,
    round_up,
)
from jitcaffe.kernels.runtime.steps import Step

DEFAULT_MAX_SIDE = 8  # points per side; 9 has 2.5 times the rounding error, and is only for 3 x 3 inference
_MAX_GROUPS = 8  # each group is a separate kernel call
_L3_BYTES_PER_THREAD = 3 << 20  # the data that one kernel call can pass to the next through L3
_TRANSFORM_CYCLES = 2.6  # per register and point


class WinogradConfig(NamedTuple):
    """The Winograd variant for `descriptor`. `outputs` is the height and width of an output tile: the m of F(m, r)."""

    descriptor: ConvolutionDescriptor
    outputs: tuple[int, ...]

    @property
    def transform_matrices(self) -> list[TransformMatrices]:
        """Those of the height axis, and those of the width axis."""
        return list(map(build_transform_matrices, self.outputs, self.descriptor.filters.sizes))

    @property
    def point_count(self) -> int:
        output_h, output_w = self.outputs
        kernel_h, kernel_w = self.descriptor.filters.sizes
        return (output_h + kernel_h - 1) * (output_w + kernel_w - 1)

    @property
    def side(self) -> int:
        """The longer side of an input tile."""
        return max(map(operator.add, self.outputs, self.descriptor.filters.sizes)) - 1

    @property
    def tile_grid(self) -> list[int]:
        return list(map(ceil_divide, self.descriptor.y.sizes, self.outputs))

    @property
    def tile_count(self) -> int:
        return self.descriptor.y.batch * math.prod(self.tile_grid)

    @property
    def weight_count(self) -> int:
        """The number of transformed weights."""
        filters = self.descriptor.filters
        return self.point_count * filters.groups * filters.inputs * filters.outputs

    @property
    def bytes_per_tile(self) -> int:
        """The size of one tile's transformed inputs and sums."""
        x, y, _, _ = self.descriptor
        return self.point_count * (x.channels + y.channels) * y.start.dtype.itemsize

    def estimate_cycles(self) -> float:
        """The cycles of one pass, excluding the weight transform."""
        x, y, _, filters = self.descriptor
        dtype = y.start.dtype
        tile_count = self.tile_count
        gemm_tile = choose_tile(tile_count, filters.outputs, dtype)
        cycles_per_k = estimate_cycles_per_k(gemm_tile, tile_count, filters.outputs, dtype)
        gemm_cycles = filters.groups * (filters.inputs + 4) * cycles_per_k
        lanes = get_register_lanes(dtype)
        register_count = ceil_divide(x.channels, lanes) + ceil_divide(y.channels, lanes) + 2
        return self.point_count * (gemm_cycles + tile_count * register_count * _TRANSFORM_CYCLES)

    def get_geometry(self, first_tile: Pointer, tile_count: int) -> TileGeometry:
        """The `tile_count` input and output tiles from index `first_tile[0]` on."""
        x, y, windows, filters = self.descriptor
        grid_h, grid_w = self.tile_grid
        output_h, output_w = self.outputs
        kernel_h, kernel_w = filters.sizes
        top, left = (-window.pad for window in windows)
        x_tiles = ImageTiles(x, grid_h, grid_w, output_h, output_w, top, left, first_tile, tile_count)
        y_tiles = x_tiles._replace(image=y, top=0, left=0)
        return TileGeometry(x_tiles, y_tiles, kernel_h, kernel_w, filters.groups)

    def allocate_transformed(self, channel_count: int, tile_count: int, is_shared: bool) -> TransformedTiles:
        """A scratch buffer: one for all threads if `is_shared`, and otherwise one per worker."""
        dtype = self.descriptor.y.start.dtype
        tile_stride = _pad_stride(round_up(channel_count, get_register_lanes(dtype)), dtype)
        point_stride = _pad_stride(tile_count * tile_stride, dtype)
        allocate_buffer = allocate_scratch if is_shared else allocate_per_worker
        return TransformedTiles(allocate_buffer(self.point_count * point_stride, dtype), point_stride, tile_stride)


def _pad_stride(stride: int, dtype: np.dtype) -> int:
    """Add a cache line to a `stride` that is a multiple of 512 bytes, which would cause cache set conflicts."""
    return stride + CACHE_LINE // dtype.itemsize if stride * dtype.itemsize % 512 == 0 else stride


def iterate_configs(descriptor: ConvolutionDescriptor) -> Iterator[WinogradConfig]:
    """Every configuration that supports `descriptor`."""
    x, _, windows, filters = descriptor
    if len(windows) != 2 or filters.taps <= 1 or filters.groups > _MAX_GROUPS or x.channel_stride != 1:
        return
    if not all(window.stride == 1 and (window.dilation == 1 or window.size == 1) for window in windows):
        return
    for side in INTERPOLATION_POINTS:
        if side > max(filters.sizes) and (side <= DEFAULT_MAX_SIDE or filters.sizes == (3, 3)):
            yield WinogradConfig(descriptor, tuple(1 if taps == 1 else side - taps + 1 for taps in filters.sizes))


def _view_filters_as_tiles(start: Pointer, batch: int, channel_count: int, kernel_shape: tuple[int, ...]) -> ImageTiles:
    """Weights of shape (batch, kernel_h, kernel_w, channel_count), as `batch` images of one tile each."""
    image = ImageView.channels_last(start, (batch, channel_count, *kernel_shape))
    return ImageTiles(
        image, 1, 1, step_h=0, step_w=0, top=0, left=0, first_tile=create_index_table([0]), tile_count=batch
    )


def _get_transformed_weights(
    config: WinogradConfig, weights: WeightSource, gemm_tile: TileShape
) -> tuple[list[MatrixB], MatrixB]:
    """Each group's transformed weights, with one matrix per point, and the packed weights that the fallback reads."""
    filters = config.descriptor.filters
    direct_layout = PanelLayout(filters.taps * filters.inputs, filters.outputs, gemm_tile.lanes, filters.groups)
    panel_size = filters.inputs * gemm_tile.lanes
    panel_count = ceil_divide(filters.outputs, gemm_tile.lanes)
    point_stride = _pad_stride(filters.groups * panel_count * panel_size, config.descriptor.y.start.dtype)
    transformed_count = config.point_count * point_stride

    def transform_weights(dst: Pointer, src: Pointer) -> list[Step]:
        packed = dst + transformed_count
        tiles = _view_filters_as_tiles(packed, filters.groups * panel_count, panel_size, filters.sizes)
        matrices_h, matrices_w = config.transform_matrices
        return [
            *pack_filters(filters, direct_layout, packed, src),
            transform_tiles(
                tiles, TransformedTiles(dst, point_stride, panel_size), matrices_h.filter, matrices_w.filter
            ),
        ]

    cache_key = filters, config.outputs, gemm_tile.lanes
    start = weights.get_packed_weights(cache_key, transformed_count + direct_layout.element_count, transform_weights)
    group_weights = [
        MatrixB(start + group * panel_count * panel_size, gemm_tile.lanes, panel_size, point_stride, is_packed=True)
        for group in range(filters.groups)
    ]
    return group_weights, direct_layout.create_view(start + transformed_count)


def _balance_chunk_size(tile_count: int, max_size: int, alignment: int, count_multiple: int = 1) -> int:
    """The size of equal chunks of about `max_size` at most, whose number is close to a multiple of `count_multiple`."""
    chunk_count = round_up(ceil_divide(tile_count, max(max_size, 1)), count_multiple)
    return round_up(ceil_divide(tile_count, chunk_count), alignment)


def _choose_shared_chunk_size(config: WinogradConfig, alignment: int) -> int:
    """The number of tiles that all threads process together, one stage at a time."""
    tiles_in_l3 = _L3_BYTES_PER_THREAD * get_thread_count() // config.bytes_per_tile
    return _balance_chunk_size(config.tile_count, max(tiles_in_l3, 128), alignment)


def _choose_pipeline_block_size(config: WinogradConfig) -> int:
    """The number of tiles that one thread takes through all stages, or 0 if threads should share each stage."""
    threads = get_thread_count()
    dtype = config.descriptor.y.start.dtype
    # Every block reads all the weights, so weights in slower memory must be amortized over more tiles.
    weight_bytes = config.weight_count * dtype.itemsize
    if weight_bytes < _L3_BYTES_PER_THREAD // 2:
        min_tiles = 12
    elif weight_bytes < 2 * _L3_BYTES_PER_THREAD:
        min_tiles = 24
    else:
        min_tiles = 48
    max_tiles = max(get_cache_size(2) * 3 // 2 // config.bytes_per_tile, min_tiles)  # inputs and sums share memory
    if config.tile_count < threads * min_tiles or max_tiles * config.bytes_per_tile >= _L3_BYTES_PER_THREAD:
        return 0
    balanced_size = _balance_chunk_size(config.tile_count, max_tiles, 1, threads)
    gemm_rows = choose_tile(balanced_size, config.descriptor.filters.outputs, dtype).rows

    def count_max_tiles_per_thread(block_size: int) -> int:
        full_rounds, remainder = divmod(config.tile_count, block_size * threads)
        return full_rounds * block_size + round_up(min(remainder, block_size), gemm_rows)

    candidates = range(round_up(balanced_size, gemm_rows), balanced_size * 2 // 3, -gemm_rows)
    return min(candidates, key=count_max_tiles_per_thread)


def _allocate_pipeline_buffers(config: WinogradConfig, tile_count: int) -> tuple[TransformedTiles, TransformedTiles]:
    """Per-worker transformed inputs and sums. Points are multiplied in order, so sums may overwrite consumed inputs."""
    x, y, _, filters = config.descriptor
    inputs = config.allocate_transformed(x.channels, tile_count, is_shared=False)
    sums = config.allocate_transformed(y.channels, tile_count, is_shared=False)
    if filters.groups > 1:  # each group iterates over all the points
        return inputs, sums
    inputs_offset = sums.point_stride + (config.point_count - 1) * max(0, sums.point_stride - inputs.point_stride)
    start = allocate_per_worker(inputs_offset + config.point_count * inputs.point_stride, sums.start.dtype)
    return inputs._replace(start=start + inputs_offset), sums._replace(start=start)


def lower_forward(config: WinogradConfig, weights: WeightSource, epilogue: Epilogue) -> list[Step]:
    """Compute `config.descriptor.y`, which the residual of `epilogue` must not alias."""
    x, y, _, filters = config.descriptor
    total_tiles = config.tile_count
    block_size = _choose_pipeline_block_size(config)
    is_shared = block_size == 0
    threads = get_thread_count() if is_shared else 1
    gemm_tile = choose_tile(block_size or total_tiles, filters.outputs, y.start.dtype)
    group_weights, packed_weights = _get_transformed_weights(config, weights, gemm_tile)
    matrices_h, matrices_w = config.transform_matrices
    masks = OutputMasks.allocate(total_tiles * filters.groups)
    fallback = recompute_outputs(
        config.get_geometry(create_index_table([0]), total_tiles), masks, packed_weights, epilogue
    )

    def lower_stages(
        first_tile: Pointer, tile_count: int, inputs: TransformedTiles, sums: TransformedTiles
    ) -> list[KernelCall]:
        shape = GemmShape(tile_count, filters.outputs, filters.inputs, config.point_count)
        a_rows = get_offset_table((tile_count, inputs.tile_stride))
        c_rows = get_offset_table((tile_count, sums.tile_stride))
        k_offsets = get_offset_table((filters.inputs, 1))
        geometry = config.get_geometry(first_tile, tile_count)
        calls = [
            transform_tiles(geometry.x, inputs, matrices_h.input, matrices_w.input, is_shared),
            inspect_windows(geometry, masks, is_shared),  # second: the transform hides the cache misses better
        ]
        for group, b in enumerate(group_weights):
            a = MatrixA(inputs.start + group * filters.inputs, a_rows, k_offsets, inputs.point_stride)
            c = MatrixC(sums.start + group * filters.outputs, c_rows, sums.point_stride)
            calls.append(lower_gemm(a, b, c, shape, gemm_tile, threads=threads))
        calls.append(
            inverse_transform_tiles(geometry.y, sums, matrices_h.output, matrices_w.output, epilogue, is_shared)
        )
        return calls

    if not is_shared:
        block_starts = range(0, total_tiles, block_size)
        first_tile = create_index_table(block_starts).with_block_stride(1)
        inputs, sums = _allocate_pipeline_buffers(config, block_size)
        stages = lower_stages(first_tile, block_size, inputs, sums)
        last_stages = lower_stages(first_tile, total_tiles - block_starts[-1], inputs, sums)
        return [Pipeline(len(block_starts), stages, last_stages), fallback]
    chunk_size = _choose_shared_chunk_size(config, gemm_tile.rows)
    inputs = config.allocate_transformed(x.channels, chunk_size, is_shared=True)
    sums = config.allocate_transformed(y.channels, chunk_size, is_shared=True)
    steps: list[Step] = []
    for chunk_start in range(0, total_tiles, chunk_size):
        steps += lower_stages(
            create_index_table([chunk_start]), min(chunk_size, total_tiles - chunk_start), inputs, sums
        )
    return [*steps, fallback]


def lower_backward_weights(config: WinogradConfig, gradient: Pointer) -> list[Step]:
    """The adjoint of `lower_forward` with respect to the weights. `config.descriptor.y` holds the output gradient."""
    x, dy, _, filters = config.descriptor
    dtype = gradient.dtype
    total_tiles = config.tile_count
    matrices_h, matrices_w = config.transform_matrices
    gemm_tile = choose_tile(filters.outputs, filters.inputs, dtype)
    filter_count = filters.groups * filters.outputs * filters.inputs
    sums = config.allocate_transformed(filter_count, 1, is_shared=True)
    chunk_size = _choose_shared_chunk_size(config, 1)
    x_transformed = config.allocate_transformed(x.channels, chunk_size, is_shared=True)
    dy_transformed = config.allocate_transformed(dy.channels, chunk_size, is_shared=True)
    scales = GradientScales.allocate(total_tiles * filters.groups, filters.taps, dtype)
    a_rows = get_offset_table((filters.outputs, 1))
    c_rows = get_offset_table((filters.outputs, filters.inputs))

    steps: list[Step] = []
    for chunk_start in range(0, total_tiles, chunk_size):
        tile_count = min(chunk_size, total_tiles - chunk_start)
        geometry = config.get_geometry(create_index_table([chunk_start]), tile_count)
        steps += [
            transform_tiles(geometry.x, x_transformed, matrices_h.input, matrices_w.input),
            transform_tiles(geometry.y, dy_transformed, transpose(matrices_h.output), transpose(matrices_w.output)),
            inspect_gradient_tiles(geometry, scales, x_transformed, dy_transformed),
        ]
        shape = GemmShape(filters.outputs, filters.inputs, tile_count, config.point_count)
        k_offsets = get_offset_table((tile_count, dy_transformed.tile_stride))
        for group in range(filters.groups):
            a = MatrixA(dy_transformed.start + group * filters.outputs, a_rows, k_offsets, dy_transformed.point_stride)
            b_start = x_transformed.start + group * filters.inputs
            b = MatrixB(b_start, x_transformed.tile_stride, gemm_tile.lanes, x_transformed.point_stride)
            c = MatrixC(sums.start + group * filters.outputs * filters.inputs, c_rows, sums.point_stride)
            accumulation = Epilogue.none(c.start)._replace(residual=c.start) if chunk_start else None
            steps.append(lower_gemm(a, b, c, shape, gemm_tile, accumulation))

    by_tap = allocate_scratch(filters.taps * filter_count, dtype)
    filter_tiles = _view_filters_as_tiles(by_tap, 1, filter_count, filters.sizes)
    inverse_matrices = transpose(matrices_h.filter), transpose(matrices_w.filter)
    return [
        *steps,
        inverse_transform_tiles(filter_tiles, sums, *inverse_matrices, Epilogue.none(by_tap)),
        complete_weight_gradient(config.get_geometry(create_index_table([0]), total_tiles), scales, by_tap),
        *copy_strided(gradient, by_tap, [(filter_count, filters.taps, 1), (filters.taps, 1, filter_count)]),
    ]
