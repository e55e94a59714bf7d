"""The contents of weight and snapshot files, independent of their format."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class StoredBlob:
    """A blob's values. A `legacy` one was stored with num, channels, height and width instead of a shape."""

    data: np.ndarray
    diff: np.ndarray | None = None
    legacy: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it may load into a blob of this shape. Legacy blobs were padded to four axes with leading ones."""
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.shape == (*padding, *shape)


# A layer's name and parameters. HDF5 files keep a shared parameter only under its owner, so there the list
# may hold None or end early.
StoredLayer = tuple[str, list[StoredBlob | None]]


@dataclass
class SolverSnapshot:
    """A solver's state. `learned_net` is the path of the weights that go with it, or empty."""

    iteration: int
    learned_net: str
    current_step: int
    history: list[StoredBlob]
    resume_state: bytes = b""  # a serialized ResumeState; empty in Caffe's files


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which files store `dtype`: float64 for float64, otherwise float32."""
    return np.dtype("<f8" if dtype.kind == "f" and dtype.itemsize == 8 else "<f4")
