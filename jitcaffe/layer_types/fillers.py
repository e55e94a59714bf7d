"""Fillers: the initializers of parameter blobs."""

import math
import weakref
from collections.abc import Callable

import numpy as np

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError, format_suggestion
from jitcaffe.proto.caffe_pb2 import FillerParameter
from jitcaffe.random_state import create_private_generator

Filler = Callable[[np.ndarray, FillerParameter, np.random.Generator], None]

_CHUNK_SIZE = 1 << 16  # elements drawn at a time, so that scaling them hits the cache


def _compute_fan(shape: Shape, param: FillerParameter) -> float:
    fan_in = math.prod(shape[1:])
    fan_out = math.prod(shape[:1] + shape[2:])
    return {param.FAN_IN: fan_in, param.FAN_OUT: fan_out, param.AVERAGE: (fan_in + fan_out) / 2}[param.variance_norm]


def _draw_uniform(values: np.ndarray, low: float, high: float, generator: np.random.Generator) -> None:
    generator.random(out=values, dtype=values.dtype)
    values *= high - low
    values += low


def _draw_normal(values: np.ndarray, mean: float, std: float, generator: np.random.Generator) -> None:
    flat = values.reshape(-1)
    bit_generator = np.random.SFC64(generator.integers(2**63))
    for start in range(0, flat.size, _CHUNK_SIZE):
        chunk = flat[start : start + _CHUNK_SIZE]
        if values.dtype == np.float32:
            _draw_box_muller(chunk, bit_generator)
        else:  # NumPy's float64 sines are not vectorised
            generator.standard_normal(out=chunk)
        chunk *= std
        chunk += mean


def _draw_box_muller(values: np.ndarray, bit_generator: np.random.BitGenerator) -> None:
    """Fill `values` with standard normal samples by the Box-Muller transform, twice as fast as NumPy's sampler."""
    cosine_count = (values.size + 1) // 2
    sine_count = values.size // 2
    radii, angles = bit_generator.random_raw(cosine_count).view(np.int32).astype(np.float32).reshape(2, cosine_count)
    radii += 0.5  # avoids log(0)
    radii *= 2**-31
    np.log(np.abs(radii, out=radii), out=radii)
    radii *= -2
    np.sqrt(radii, out=radii)
    angles *= math.pi * 2**-31
    np.multiply(np.cos(angles, out=values[:cosine_count]), radii, out=values[:cosine_count])
    np.multiply(np.sin(angles[:sine_count], out=values[cosine_count:]), radii[:sine_count], out=values[cosine_count:])


def _fill_constant(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    values.fill(param.value)


def _fill_uniform(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    _draw_uniform(values, param.min, param.max, generator)


def _fill_gaussian(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    _draw_normal(values, param.mean, param.std, generator)
    if param.sparse >= 0:
        values *= generator.random(values.shape, np.float32) < param.sparse / len(values)


def _fill_positive_unitball(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    _draw_uniform(values, 1, 0, generator)
    values /= values.sum(axis=tuple(range(1, values.ndim)), keepdims=True)


def _fill_xavier(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    limit = math.sqrt(3 / _compute_fan(values.shape, param))
    _draw_uniform(values, -limit, limit, generator)


def _fill_msra(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    _draw_normal(values, 0, math.sqrt(2 / _compute_fan(values.shape, param)), generator)


def _fill_bilinear(values: np.ndarray, param: FillerParameter, generator: np.random.Generator) -> None:
    width = values.shape[-1]
    triangle = 1 - abs(np.arange(width) - (width - 1) / 2) / math.ceil(width / 2)
    values[...] = np.outer(triangle, triangle)


_FILLERS: dict[str, Filler] = {
    "constant": _fill_constant,
    "uniform": _fill_uniform,
    "gaussian": _fill_gaussian,
    "positive_unitball": _fill_positive_unitball,
    "xavier": _fill_xavier,
    "msra": _fill_msra,
    "bilinear": _fill_bilinear,
}


def _validate_filler(shape: Shape, param: FillerParameter) -> None:
    if param.type not in _FILLERS:
        raise DefinitionError(f"unknown filler type '{param.type}'{format_suggestion(param.type, _FILLERS)}")
    if param.sparse != -1 and (param.type != "gaussian" or param.sparse < 0 or not shape):
        raise DefinitionError("sparse needs the gaussian filler, a blob with an axis, and a value of at least 0")
    if param.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise ShapeError(f"the bilinear filler needs 4 axes, the last two equal, but the shape is {shape}")
    if param.type == "uniform" and param.min > param.max:
        raise DefinitionError(f"the uniform filler's min ({param.min:g}) is above its max ({param.max:g})")
    if param.type == "gaussian" and param.std < 0:
        raise DefinitionError(f"the gaussian filler's std ({param.std:g}) is negative")


def fill_blob(blob: Blob, param: FillerParameter, lazily: bool = False) -> None:
    """Fill `blob` as `param` specifies.

    With `lazily`, the values are drawn on first use, which never happens if trained weights replace them.
    """
    _validate_filler(blob.shape, param)
    shape = blob.shape
    count = blob.count
    storage_ref = weakref.ref(blob.data_storage)
    generator = create_private_generator()
    initial_state = generator.bit_generator.state

    def draw_values() -> None:
        if storage := storage_ref():
            generator.bit_generator.state = initial_state  # an earlier call may have been interrupted
            _FILLERS[param.type](storage.pointer(None).view(count).reshape(shape), param, generator)
            storage.mark_materialized(None)

    blob.data_storage.defer((lambda backend: draw_values()) if count else None)
    if not lazily or blob.data_storage.is_exported:
        blob.data_storage.sync_to_views()
