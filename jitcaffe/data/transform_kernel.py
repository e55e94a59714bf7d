"""The compiled kernel of the data transformer. NumPy would need a pass over the pixels for each operation."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitcaffe.kernels.cpu.runtime import vector  # noqa: F401  (it defines pointer arithmetic)
from jitcaffe.kernels.cpu.runtime.jit import Constexpr, CpuKernel
from jitcaffe.kernels.cpu.runtime.vector_type import I32, shuffle, splat
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer, wrap_array

# The columns of an image's crop parameters: the crop's top left corner, and whether it is mirrored.
TOP, LEFT, MIRRORED, CROP_PARAM_COUNT = 0, 1, 2, 3

_ENTRY_POINT_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * 3)  # a call releases the GIL
_VECTOR_LENGTH = 8  # pixels
_MIN_LONG_ROW_WIDTH = 64  # from this width on, LLVM's loop vectorization is efficient
_DYNAMIC_ARGUMENTS = struct.Struct("12q")  # three addresses, four strides and five sizes


class ImageTransform:
    """`(images - mean) * scale`, cropped and mirrored. `mean` is an image, one value per channel, or a scalar.

    It runs on the calling thread, since the thread pool is busy with the net.
    """

    def __init__(self, mean: np.ndarray, scale: float) -> None:
        self._has_mean_image = mean.size > len(mean)
        self._has_scalar_mean = mean.size == 1
        self._mean = wrap_array(mean)
        self._scale = wrap_array(np.array([scale], mean.dtype))
        self._entry_points: dict[tuple[np.dtype, int], tuple[Callable[..., int], bytes]] = {}

    def __call__(self, images: np.ndarray, crop_params: np.ndarray | None, out: np.ndarray) -> None:
        """Without `crop_params`, nothing is cropped or mirrored. `out` is contiguous, and has the mean's dtype."""
        if not images.flags.aligned:
            images = images.copy()
        element_strides = [stride // images.itemsize for stride in images.strides]
        image_stride, channel_stride, row_stride, pixel_stride = element_strides
        count, channels, height, width = out.shape
        input_height, input_width = images.shape[2:]
        if width == 1 == input_width:  # NumPy gives an axis of size 1 any stride
            pixel_stride = 1
        # Merge contiguous axes, as one long row vectorizes better than many short ones.
        if crop_params is None and (height == 1 or row_stride == width * pixel_stride):
            height, width = input_height, input_width = 1, height * width
            if (self._has_mean_image or self._has_scalar_mean) and channel_stride == width * pixel_stride:
                channels, width = 1, channels * width
        key = images.dtype, pixel_stride
        entry_point, bound_arguments = self._entry_points.get(key) or self._create_entry_point(*key)
        crop_address = 0 if crop_params is None else _get_element_address(crop_params)
        addresses = _get_element_address(images), _get_element_address(out), crop_address
        strides = image_stride, channel_stride, row_stride, int(not self._has_scalar_mean)
        sizes = channels, height, width, input_height, input_width
        entry_point(bound_arguments + _DYNAMIC_ARGUMENTS.pack(*addresses, *strides, *sizes), count, 0, 0)

    def _create_entry_point(self, dtype: np.dtype, pixel_stride: int) -> tuple[Callable[..., int], bytes]:
        """The kernel's entry point and its packed constant arguments. Creating them costs more than a small batch."""
        base_pointers = get_null_pointer(dtype), get_null_pointer(self._mean.dtype), get_null_pointer(np.int64)
        placeholders = (0,) * (_DYNAMIC_ARGUMENTS.size // 8)
        arguments = pixel_stride, int(self._has_mean_image), self._mean, self._scale, *base_pointers, placeholders
        bound_arguments = np.array(_KERNEL.words(arguments), np.int64).tobytes()[: -_DYNAMIC_ARGUMENTS.size]
        self._entry_points[dtype, pixel_stride] = _ENTRY_POINT_TYPE(_KERNEL.entry(arguments)), bound_arguments
        return self._entry_points[dtype, pixel_stride]


def _get_element_address(array: np.ndarray) -> int:
    """The address of `array`, divided by its element size."""
    return array.ctypes.data // array.itemsize


@intrinsic
def _transform_vector(_: Any, out: Any, pixels: Any, means: Any, strides: Any, factor: Any, is_mirrored: Any) -> Any:
    """Transform one vector of pixels. LLVM's vectorized loops would leave a short row to their scalar remainder."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        dst, pixel_pointer, mean_pointer, stride_pair, scale, is_reversed = values
        vector_type = ir.VectorType(scale.type, _VECTOR_LENGTH)

        def gather(pointer: ir.Value, stride: ir.Value) -> ir.Value:
            elements = []
            for lane in range(_VECTOR_LENGTH):
                offset = builder.mul(stride, stride.type(lane))
                elements.append(builder.load(builder.gep(pointer, [offset])))
            lanes = ir.Constant(ir.VectorType(elements[0].type, _VECTOR_LENGTH), ir.Undefined)
            for lane, element in enumerate(elements):
                lanes = builder.insert_element(lanes, element, I32(lane))
            convert = builder.uitofp if isinstance(elements[0].type, ir.IntType) else builder.fpext
            return convert(lanes, vector_type)

        lanes = gather(pixel_pointer, builder.extract_value(stride_pair, 0))
        lanes = builder.fsub(lanes, gather(mean_pointer, builder.extract_value(stride_pair, 1)))
        lanes = builder.fmul(lanes, splat(builder, scale, _VECTOR_LENGTH))
        lanes = builder.select(is_reversed, shuffle(builder, lanes, lanes, range(_VECTOR_LENGTH)[::-1]), lanes)
        builder.store(lanes, builder.bitcast(dst, vector_type.as_pointer()), align=1)

    return types.void(out, pixels, means, types.UniTuple(types.intp, 2), factor, types.boolean), generate


def _transform_images(
    image_count: int,
    pixel_stride: Constexpr[int],
    mean_stride: Constexpr[int],
    mean: Pointer,
    scale: Pointer,
    images: Pointer,
    out: Pointer,
    crop_params: Pointer,
    arguments: tuple[int, ...],
) -> None:
    images = images + arguments[0]
    out = out + arguments[1]
    crop_params = crop_params + arguments[2]
    has_crop_params = arguments[2] != 0
    image_stride, channel_stride, row_stride = arguments[3], arguments[4], arguments[5]
    mean_channel_stride = arguments[6]
    channels, height, width = arguments[7], arguments[8], arguments[9]
    input_height, input_width = arguments[10], arguments[11]
    factor = scale[0]
    top, left, is_mirrored = 0, 0, 0
    for image in range(image_count):
        if has_crop_params:
            image_crop = crop_params + image * CROP_PARAM_COUNT
            top, left, is_mirrored = image_crop[TOP], image_crop[LEFT], image_crop[MIRRORED]
        for channel in range(channels):
            for y in range(top, top + height):
                row = images + (image * image_stride + channel * channel_stride + y * row_stride + left * pixel_stride)
                if mean_stride:
                    means = mean + ((channel * input_height + y) * input_width + left)
                else:
                    means = mean + channel * mean_channel_stride
                if _VECTOR_LENGTH <= width < _MIN_LONG_ROW_WIDTH:
                    for start in range(0, width, _VECTOR_LENGTH):
                        x = min(start, width - _VECTOR_LENGTH)  # the last vector overlaps the previous one
                        dst = out + (width - _VECTOR_LENGTH - x if is_mirrored else x)
                        src = row + x * pixel_stride
                        strides = pixel_stride, mean_stride
                        _transform_vector(dst, src, means + x * mean_stride, strides, factor, is_mirrored)
                elif is_mirrored:
                    for x in range(width):
                        out[width - 1 - x] = (row[x * pixel_stride] - means[x * mean_stride]) * factor
                else:
                    for x in range(width):
                        out[x] = (row[x * pixel_stride] - means[x * mean_stride]) * factor
                out = out + width


_KERNEL = CpuKernel(_transform_images)
