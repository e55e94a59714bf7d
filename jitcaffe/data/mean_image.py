"""The mean of a database's images."""

import itertools
from collections.abc import Callable

import numpy as np

from jitcaffe.data.backends import Record
from jitcaffe.data.database import Database
from jitcaffe.data.datums import DatumReader
from jitcaffe.data.threads import parallel_map
from jitcaffe.errors import ShapeError

_CHUNK_PIXELS = 1 << 20  # per task
_CHUNKS_PER_ROUND = 16
_MAX_CHUNK_SIZE = 257  # the sum of this many uint8 values fits in uint16, the fastest accumulator


def compute_mean_image(database: Database, report_progress: Callable[[int], object]) -> np.ndarray:
    """The C x H x W mean, from sums that are exact for uint8. `report_progress` receives each round's record count."""
    reader = DatumReader(database)
    shape = reader.first_image.shape
    chunk_size = min(max(1, _CHUNK_PIXELS // reader.first_image.size), _MAX_CHUNK_SIZE)
    # Summing raw records is faster than dispatching them to threads.
    chunks_per_round = _CHUNKS_PER_ROUND if reader.is_encoded else 1

    def sum_images(records: list[Record]) -> np.ndarray:
        images, _ = reader.read(records)
        if isinstance(images, list):
            for record, image in zip(records, images, strict=True):
                if image.shape != shape:
                    raise ShapeError(f"{database.describe(record)} has shape {image.shape}, but the first has {shape}")
        images = np.asarray(images)
        return images.sum(axis=0, dtype=np.uint16 if images.dtype == np.uint8 else np.float64)

    records = iter(database)
    chunks = iter(lambda: list(itertools.islice(records, chunk_size)), [])
    total = np.zeros(shape)
    record_count = 0
    while round_chunks := list(itertools.islice(chunks, chunks_per_round)):
        for partial_sum in parallel_map(sum_images, round_chunks):
            total += partial_sum
        round_record_count = sum(map(len, round_chunks))
        record_count += round_record_count
        report_progress(round_record_count)
    return total / record_count
