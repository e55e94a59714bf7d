"""Resizing with pycaffe's results.

pycaffe hands images of one or three channels to scikit-image and all others to SciPy's zoom. The two differ in
where they sample, in their borders and in smoothing, and OpenCV's resize matches neither.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.opencv import load_cv2


def resize_image(im: np.ndarray, new_dims: Sequence[int] | np.ndarray, interp_order: int = 1) -> np.ndarray:
    """An H x W x K image at (height, width), as float32. Orders: 0 nearest, 1 linear, 3 cubic, up to 5."""
    size = int(new_dims[0]), int(new_dims[1])
    if im.ndim != 3 or im.size == 0 or min(size) < 1:
        raise ShapeError(f"cannot resize an array of shape {im.shape} to {size}: expected height x width x channels")
    if interp_order not in range(6):
        raise DefinitionError(f"interp_order must be 0 to 5, not {interp_order}")
    image = im.astype(np.float32)
    if image.shape[:2] == size:
        return image
    resize = _resize_antialiased if image.shape[2] in (1, 3) else _resize_align_corners
    return np.ascontiguousarray(resize(image, size, interp_order), np.float32)


def _resize_antialiased(image: np.ndarray, size: tuple[int, int], order: int) -> np.ndarray:
    """As scikit-image does: pixel centers align, downscaling blurs first, and the padding is the image's minimum."""
    minimum = image.min()
    scales = np.divide(image.shape[:2], size)
    blurred = resized = _blur(image - minimum, np.maximum(scales - 1, 0) / 2)
    for axis in (0, 1):
        positions = (np.arange(size[axis]) + 0.5) * scales[axis] - 0.5
        if order in (0, 1, 3):
            kernel = _evaluate_catmull_rom if order == 3 else _create_b_spline_kernel(order)
            taps, weights = _compute_taps(positions, kernel, order)
            is_in_bounds = (taps >= 0) & (taps < image.shape[axis])
            resized = _sum_taps(resized, axis, taps * is_in_bounds, weights * is_in_bounds)
        else:
            resized = _spline_interpolate(resized, axis, positions, order)
    return np.clip(resized, blurred.min(), blurred.max()) + minimum


def _resize_align_corners(image: np.ndarray, size: tuple[int, int], order: int) -> np.ndarray:
    """As SciPy does: the corner pixels align, and there is no anti-aliasing."""
    for axis in (0, 1):
        image = _spline_interpolate(image, axis, np.linspace(0, image.shape[axis] - 1, size[axis]), order)
    return image


def _blur(image: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    if not sigmas.any():
        return image
    cv2 = load_cv2()
    kernel_h, kernel_w = (cv2.getGaussianKernel(2 * int(4 * sigma + 0.5) + 1, sigma) for sigma in sigmas)
    return cv2.sepFilter2D(image, -1, kernel_w, kernel_h, borderType=cv2.BORDER_CONSTANT).reshape(image.shape)


def _spline_interpolate(image: np.ndarray, axis: int, positions: np.ndarray, order: int) -> np.ndarray:
    length = image.shape[axis]

    def compute_mirrored_taps(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        taps, weights = _compute_taps(coordinates, _create_b_spline_kernel(order), order)
        return length - 1 - np.abs(taps % max(2 * length - 2, 1) - (length - 1)), weights

    if order > 1:
        # B-splines of these orders do not interpolate, so solve for coefficients that reproduce the pixels.
        basis = _sum_taps(np.eye(length), 0, *compute_mirrored_taps(np.arange(length)))
        image = np.moveaxis(np.tensordot(np.linalg.inv(basis), image, (1, axis)), 0, axis)
    return _sum_taps(image, axis, *compute_mirrored_taps(positions))


def _compute_taps(
    positions: np.ndarray, kernel: Callable[[np.ndarray], np.ndarray], order: int
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the order + 1 pixels nearest each position, and their weights."""
    taps = np.floor(positions - (order - 1) / 2).astype(int) + np.arange(order + 1)[:, None]
    return taps, kernel(np.abs(positions - taps))


def _sum_taps(image: np.ndarray, axis: int, taps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weights = weights.astype(image.dtype).reshape(weights.shape + (1,) * (image.ndim - axis - 1))
    return reduce(np.add, (image.take(tap, axis) * weight for tap, weight in zip(taps, weights, strict=True)))


def _create_b_spline_kernel(order: int) -> Callable[[np.ndarray], np.ndarray]:
    def kernel(distance: np.ndarray) -> np.ndarray:
        knots = np.arange(order // 2 + 1)
        signed_binomials = [(-1) ** knot * math.comb(order + 1, knot) for knot in knots]
        powers = np.maximum((order + 1) / 2 - distance[..., None] - knots, 0) ** order
        return powers @ signed_binomials / math.factorial(order)

    return kernel


def _evaluate_catmull_rom(distance: np.ndarray) -> np.ndarray:
    return np.where(distance < 1, np.polyval([1.5, -2.5, 0, 1], distance), np.polyval([-0.5, 2.5, -4, 2], distance))
