"""The global random generator. All randomness derives from it, so one seed reproduces a whole run."""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

GeneratorState = Mapping[str, Any]  # as NumPy's PCG64 gives it

_generator: np.random.Generator | None = None
_is_seeded = False
_shared_seed = 0
# The number of unseeded forks that led to this process. A consumer with its own seed draws a new one if this changes.
unseeded_fork_count = 0


def set_random_seed(seed: int) -> None:
    global _generator, _is_seeded
    _generator = np.random.default_rng(int(seed) % 2**64)
    _is_seeded = True


def get_generator() -> np.random.Generator:
    global _generator
    if _generator is None:
        _generator = np.random.default_rng()
    return _generator


def get_generator_state() -> GeneratorState:
    return get_generator().bit_generator.state


def set_generator_state(state: GeneratorState, jump_count: int = 0) -> None:
    """Continue from `state`. Each positive `jump_count` gives another stream, independent of the saved one."""
    bit_generator = np.random.PCG64()
    bit_generator.state = state  # type: ignore[assignment]
    get_generator().bit_generator.state = bit_generator.jumped(jump_count).state if jump_count else state


@contextmanager
def use_temporary_seed(seed: int) -> Iterator[None]:
    """Use a generator with this `seed` within the block, and restore the previous generator afterwards."""
    global _generator, _is_seeded
    previous = _generator, _is_seeded
    set_random_seed(seed)
    try:
        yield
    finally:
        _generator, _is_seeded = previous


def draw_seed() -> int:
    return int(get_generator().integers(2**63))


def create_private_generator() -> np.random.Generator:
    """An independent generator for one consumer, such as a filler, whose draws may happen at any time."""
    return np.random.default_rng(draw_seed())


def set_shared_seed(seed: int) -> None:
    """Set the seed from which all ranks derive their common data order. It must be equal on all ranks."""
    global _shared_seed
    _shared_seed = seed


def derive_shared_seed(consumer_id: str) -> int:
    """A seed that is equal on all ranks, and differs between consumers."""
    sequence = np.random.SeedSequence([_shared_seed, zlib.crc32(consumer_id.encode())])
    return int(sequence.generate_state(1, np.uint64)[0])


def _reseed_forked_child() -> None:
    global _generator, unseeded_fork_count
    if not _is_seeded:
        _generator = None
        unseeded_fork_count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_forked_child)
