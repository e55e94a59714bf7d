"""A data layer's position in its cyclic sequence of records, and the random streams derived from it."""

import enum
from typing import NamedTuple

import numpy as np


class Shard(NamedTuple):
    """A rank reads the records `rank`, `rank + rank_count` and so on of the sequence that all ranks share."""

    rank: int
    rank_count: int


class RandomStream(enum.IntEnum):
    """The independent uses of a data layer's seed."""

    INITIAL_SKIP = 0
    RECORD_ORDER = 1
    FILE_ORDER = 2
    AUGMENTATION = 3
    WINDOW_SAMPLING = 4


class DataPosition(NamedTuple):
    """It determines all later batches of a layer, and is valid for any rank, rank count and batch size."""

    seed: int = 0
    record_index: int = 0  # the number of records that all ranks together have passed
    # Data: the distance from the record with `key` to `record_index`. ImageData: the index at which an epoch starts.
    offset: int = 0
    key: bytes = b""  # Data: a recently read key, from which a seek needs no scan
    record_count: int = 0  # Data: the size of the database in which `key` was read, or 0 if unknown

    def advance(self, record_count: int) -> "DataPosition":
        return DataPosition(self.seed, self.record_index + record_count, self.offset)

    def create_generator(self, stream: RandomStream, index: int = 0) -> np.random.Generator:
        """The generator for one epoch, file or batch. It depends on no earlier draw."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stream, index)))

    def draw_initial_skip(self, rand_skip: int) -> int:
        return int(self.create_generator(RandomStream.INITIAL_SKIP).integers(rand_skip)) if rand_skip else 0
