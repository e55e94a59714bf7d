"""Copies between any two strided layouts."""

import math
from collections.abc import Iterable
from functools import partial

from numba import cuda

from jitcaffe.kernels.composites import fill_strided
from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32, load, store
from jitcaffe.kernels.cuda.runtime.jit import (
    CudaKernel,
    Launch,
    LaunchConfig,
    Out,
    Scalar,
    device_function,
    kernel_template,
)
from jitcaffe.kernels.cuda.runtime.threads import (
    choose_lanes,
    get_1d_launch_config,
    get_current_device,
    grid_stride_range,
)
from jitcaffe.kernels.descriptors.strides import CopyAxis, canonicalize_copy
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide

_TILE_SIZE = 32  # the side of the tile that is transposed in shared memory
_TILE_STRIDE = _TILE_SIZE + 1  # padded to avoid bank conflicts
_TILE_ELEMENTS = _TILE_SIZE * _TILE_STRIDE
_MIN_TRANSPOSE_SIZE = 8  # narrower transposes use the plain copy, and rely on the cache


@device_function
def _get_offsets(index: int, axes: tuple[CopyAxis, ...]) -> tuple[int, int]:
    """The destination and source offsets of the flat `index`. `axes` starts with the innermost axis."""
    dst_offset = src_offset = 0
    for axis_index in range(len(axes) - 1):
        index, position = divmod_u32(index, axes[axis_index].size)
        dst_offset = dst_offset + position * axes[axis_index].dst_stride
        src_offset = src_offset + position * axes[axis_index].src_stride
    outermost = axes[len(axes) - 1]
    return dst_offset + index * outermost.dst_stride, src_offset + index * outermost.src_stride


@kernel_template
def _create_copy_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def strided_copy(dst: Out[Pointer], src: Pointer, axes: tuple[CopyAxis, ...], count: int) -> None:
        registers = cuda.local.array(lanes, scalar_type)
        for index in grid_stride_range(count):
            dst_offset, src_offset = _get_offsets(index, axes)
            values = load(src, src_offset, lanes)
            for lane in range(lanes):
                registers[lane] = values[lane]
            store(dst, dst_offset, registers, 0, lanes)

    return CudaKernel(strided_copy)


@kernel_template
def _create_transpose_kernel(scalar_type: Scalar) -> CudaKernel:
    def transpose(
        dst: Out[Pointer], src: Pointer, planes: tuple[CopyAxis, ...], src_axis: CopyAxis, dst_axis: CopyAxis
    ) -> None:
        """`src` is contiguous along `src_axis`, and `dst` along `dst_axis`. Each block transposes one tile."""
        tile = cuda.shared.array(_TILE_ELEMENTS, scalar_type)
        x = cuda.threadIdx.x
        quotient, tile_column = divmod_u32(cuda.blockIdx.x, (dst_axis.size + _TILE_SIZE - 1) // _TILE_SIZE)
        plane, tile_row = divmod_u32(quotient, (src_axis.size + _TILE_SIZE - 1) // _TILE_SIZE)
        dst_offset, src_offset = _get_offsets(plane, planes)
        top = tile_row * _TILE_SIZE
        left = tile_column * _TILE_SIZE
        height = min(_TILE_SIZE, src_axis.size - top)
        width = min(_TILE_SIZE, dst_axis.size - left)
        for y in range(cuda.threadIdx.y, width if x < height else 0, cuda.blockDim.y):
            tile[y * _TILE_STRIDE + x] = src[src_offset + (left + y) * dst_axis.src_stride + top + x]
        cuda.syncthreads()
        for y in range(cuda.threadIdx.y, height if x < width else 0, cuda.blockDim.y):
            dst[dst_offset + (top + y) * src_axis.dst_stride + left + x] = tile[x * _TILE_STRIDE + y]

    return CudaKernel(transpose)


def copy_strided(dst: Pointer, src: Pointer, axes: Iterable[tuple[int, int, int]]) -> list[Launch]:
    dst, src, outermost_first = canonicalize_copy(dst, src, axes)
    if not outermost_first:
        return []
    scalar_type = dst.dtype.type
    inner_axis, *outer_axes = reversed(outermost_first)
    src_axis = next((axis for axis in outer_axes if axis.src_stride == 1), None)
    if (
        src_axis
        and inner_axis.dst_stride == 1
        and inner_axis.src_stride > 1
        and min(src_axis.size, inner_axis.size) >= _MIN_TRANSPOSE_SIZE
    ):
        outer_axes.remove(src_axis)
        tile_count = (
            math.prod(axis.size for axis in outer_axes)
            * ceil_divide(src_axis.size, _TILE_SIZE)
            * ceil_divide(inner_axis.size, _TILE_SIZE)
        )
        config = LaunchConfig((tile_count,), (_TILE_SIZE, ceil_divide(get_current_device().threads, _TILE_SIZE)))
        return [
            _create_transpose_kernel(scalar_type)(
                config, dst, src, tuple(outer_axes) or (CopyAxis(1, 0, 0),), src_axis, inner_axis
            )
        ]
    strides = [stride for axis in outer_axes for stride in axis[1:]]
    lanes = choose_lanes((dst, src), [inner_axis.size, *strides]) if inner_axis[1:] == (1, 1) else 1
    vector_axes = (
        CopyAxis(inner_axis.size // lanes, inner_axis.dst_stride * lanes, inner_axis.src_stride * lanes),
        *outer_axes,
    )
    count = math.prod(axis.size for axis in vector_axes)
    return [_create_copy_kernel(scalar_type, lanes)(get_1d_launch_config(count), dst, src, vector_axes, count)]


fill = partial(fill_strided, copy_strided)
