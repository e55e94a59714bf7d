"""R-CNN's window files, and the batches of warped windows that a WindowData layer draws from them."""

import math
import re
from typing import NamedTuple

import numpy as np

from jitcaffe.data.batches import Batch, BatchAllocator
from jitcaffe.data.image_codec import decode_pixels, read_image, to_channels_first
from jitcaffe.data.listings import decode_listing
from jitcaffe.data.position import DataPosition, RandomStream, Shard
from jitcaffe.data.threads import parallel_map
from jitcaffe.data.transformer import Transformer
from jitcaffe.errors import DataError, DefinitionError, ShapeError
from jitcaffe.formats import open_for_reading
from jitcaffe.opencv import load_cv2
from jitcaffe.proto.caffe_pb2 import WindowDataParameter

_CHANNELS = 3
_IMAGE_START = re.compile(r"(?:^|\n)[ \t]*#\s*[0-9]+\s+")
# The path, then channels, height, width and the number of windows.
_IMAGE_HEADER = re.compile(r"([^\n]+?)\s+([0-9]+)\s+[0-9]+\s+[0-9]+\s+([0-9]+)(?=\s|$)")
_IMAGE, _LABEL, _OVERLAP, _CORNERS = 0, 1, 2, slice(3, 7)  # the columns of a table of windows


def read_window_file(path: str) -> tuple[list[str], np.ndarray]:
    """The images' paths, and a row for each window: image number, label, overlap, x1, y1, x2, y2."""
    paths: list[str] = []
    tables = []
    with open_for_reading(path, "windows") as file:
        preamble, *blocks = _IMAGE_START.split(decode_listing(file.read()))
        if preamble.strip():
            raise DataError("it does not start with '# 0', the number of the first image")
        for block in blocks:
            header = _IMAGE_HEADER.match(block)
            if not header:
                raise DataError(f"image {len(paths)} needs a path, channels, height, width and a count of windows")
            name, channels, count = header[1], int(header[2]), int(header[3])
            try:
                windows = np.array(block[header.end() :].split(), np.float32).reshape(count, 6)
            except ValueError:
                raise DataError(f"{name} should have {count} windows of 'label overlap x1 y1 x2 y2'") from None
            if channels not in (1, _CHANNELS) or not np.isfinite(windows).all():
                raise DataError(f"{name} must have 1 or 3 channels, and finite numbers in its windows")
            tables.append(np.insert(windows, _IMAGE, len(paths), axis=1))
            paths.append(name)
    return paths, np.concatenate(tables)


class _AxisSpan(NamedTuple):
    """A window along one axis: its source `pixels`, and its padding and `size` in the output."""

    pixels: slice
    pad_before: int
    pad_after: int
    size: int


class WindowSampler:
    """Makes batches of background windows followed by foreground ones, all drawn at random."""

    def __init__(self, param: WindowDataParameter, transformer: Transformer) -> None:
        size = transformer.crop_size
        if size <= 2 * param.context_pad:
            raise DefinitionError(f"transform_param needs a crop_size above {2 * param.context_pad}, twice context_pad")
        if param.crop_mode not in ("warp", "square"):
            raise DefinitionError(f"crop_mode must be 'warp' or 'square', not '{param.crop_mode}'")
        if not 0 <= param.fg_fraction <= 1:
            raise DefinitionError(f"fg_fraction must be between 0 and 1, not {param.fg_fraction:g}")
        self.shape = param.batch_size, _CHANNELS, size, size
        self._param = param
        self._transformer = transformer
        self._mean = _crop_mean(transformer)
        names, windows = read_window_file(param.source)
        self._paths = [param.root_folder + name for name in names]
        self._cached_files = list(map(_read_file, self._paths)) if param.cache_images else None
        self._groups = self._partition_windows(windows)

    def sample_batch(self, allocate_batch: BatchAllocator, generator: np.random.Generator) -> Batch:
        batch = allocate_batch(self.shape)
        samples = [group[generator.integers(len(group), size=count)] for group, count in self._groups if count]
        windows = np.concatenate(samples)
        is_mirrored = generator.integers(2, size=len(windows)) * self._transformer.mirror

        def load_window(index: int) -> None:
            self._warp_window(windows[index], bool(is_mirrored[index]), batch.data[index])

        parallel_map(load_window, range(len(windows)))
        batch.labels[:] = windows[:, _LABEL]
        return batch

    def _partition_windows(self, windows: np.ndarray) -> list[tuple[np.ndarray, int]]:
        """The background and the foreground windows, each with its count per batch."""
        param = self._param
        is_foreground = windows[:, _OVERLAP] >= np.float32(param.fg_threshold)
        foreground = windows[is_foreground]
        background = windows[~is_foreground & (windows[:, _OVERLAP] < np.float32(param.bg_threshold))]
        background[:, _LABEL] = 0
        unlabelled = foreground[foreground[:, _LABEL] <= 0]
        if len(unlabelled):
            image = self._paths[int(unlabelled[0, _IMAGE])]
            raise DataError(f"{param.source}: a foreground window of {image} needs a label above 0")
        foreground_count = int(np.float32(param.batch_size) * np.float32(param.fg_fraction))
        if foreground_count and not len(foreground):
            raise DataError(f"{param.source} has no window whose overlap reaches fg_threshold")
        if foreground_count < param.batch_size and not len(background):
            raise DataError(f"{param.source} has no window whose overlap is below bg_threshold")
        return [(background, param.batch_size - foreground_count), (foreground, foreground_count)]

    def _warp_window(self, window: np.ndarray, is_mirrored: bool, out: np.ndarray) -> None:
        image_index = int(window[_IMAGE])
        size = self._transformer.crop_size
        try:
            if self._cached_files:
                image = decode_pixels(self._cached_files[image_index], color=True)
            else:
                image = read_image(self._paths[image_index], color=True)
            rows, columns = self._compute_spans(window[_CORNERS], *image.shape[:2])
        except DataError as error:
            raise DataError(f"image {self._paths[image_index]}: {error}") from error
        top = rows.pad_before
        left = columns.pad_after if is_mirrored else columns.pad_before
        height = min(rows.size, size - top)
        width = min(columns.size, size - left)
        if (height, width) != (size, size):
            out[...] = 0
        if height > 0 and width > 0:
            pixels = to_channels_first(load_cv2().resize(image[rows.pixels, columns.pixels], (width, height)))
            region = np.s_[:, top : top + height, left : left + width]
            out[region] = pixels[..., ::-1] if is_mirrored else pixels
            if self._mean is not None:
                out[region] -= self._mean[region]
            if self._param.scale != 1:
                out[region] *= self._param.scale

    def _compute_spans(self, corners: np.ndarray, height: int, width: int) -> tuple[_AxisSpan, _AxisSpan]:
        x1, y1, x2, y2 = window_box = tuple(map(int, corners))
        # Rounding decides which pixels are taken, so the arithmetic is in the net's precision, as Caffe's is.
        scalar_type = self._transformer.dtype.type
        size = self._transformer.crop_size
        is_square = self._param.crop_mode == "square"
        if self._param.context_pad or is_square:
            context_scale = scalar_type(size) / scalar_type(size - 2 * self._param.context_pad)
            half_height = scalar_type(y2 - y1 + 1) / scalar_type(2)
            half_width = scalar_type(x2 - x1 + 1) / scalar_type(2)
            center_y = scalar_type(y1) + half_height
            center_x = scalar_type(x1) + half_width
            if is_square:
                half_height = half_width = max(half_height, half_width)
            y1 = _round_half_away(center_y - half_height * context_scale)
            y2 = _round_half_away(center_y + half_height * context_scale)
            x1 = _round_half_away(center_x - half_width * context_scale)
            x2 = _round_half_away(center_x + half_width * context_scale)

        def compute_span(first: int, last: int, image_size: int) -> _AxisSpan:
            start, stop = max(first, 0), min(last + 1, image_size)
            if start >= stop:
                raise DataError(f"window {window_box} has no pixels in an image of height {height} and width {width}")
            scale = scalar_type(size) / scalar_type(last - first + 1)
            lengths = start - first, last + 1 - stop, stop - start
            return _AxisSpan(slice(start, stop), *(_round_half_away(scalar_type(length) * scale) for length in lengths))

        return compute_span(y1, y2, height), compute_span(x1, x2, width)


class WindowLoader:
    """Each call makes the batch at `position`, and advances it."""

    is_trivial = False

    def __init__(self, sampler: WindowSampler, position: DataPosition, shard: Shard) -> None:
        self.shape = sampler.shape
        self.position = position
        self._sampler = sampler
        self._shard = shard

    def __call__(self, allocate_batch: BatchAllocator) -> Batch:
        record_index = self.position.record_index + self._shard.rank
        generator = self.position.create_generator(RandomStream.WINDOW_SAMPLING, record_index)
        self.position = self.position.advance(self.shape[0] * self._shard.rank_count)
        return self._sampler.sample_batch(allocate_batch, generator)


def _round_half_away(value: float) -> int:
    """C's `round`, which takes halves away from zero."""
    return int(float(value) + math.copysign(0.5, value))


def _read_file(path: str) -> bytes:
    with open_for_reading(path, "an image") as file:
        return file.read()


def _crop_mean(transformer: Transformer) -> np.ndarray | None:
    """The mean at the crop's size: the center of a mean image, or the broadcast mean values."""
    mean = transformer.mean
    size = transformer.crop_size
    if mean is None:
        return None
    if transformer.mean_file:
        channels, height, width = mean.shape
        if channels != _CHANNELS or min(height, width) < size:
            expected = f"{_CHANNELS} channels of at least {size} x {size}"
            raise ShapeError(f"the mean in {transformer.mean_file} has shape {mean.shape}, but needs {expected}")
        top, left = (height - size) // 2, (width - size) // 2
        return mean[:, top : top + size, left : left + size]
    return np.broadcast_to(mean, transformer.output_shape((_CHANNELS, size, size)))
