"""`copy.deepcopy` of a net.

The classes that hold addresses, threads or compiled code have their own hooks: `Storage` copies its contents,
`PlanCache` and `Executor` start with empty caches, and a data layer opens a new cursor at the same position.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitcaffe.errors import DefinitionError
from jitcaffe.net.graph import NetGraph

Memo = dict[int, Any]

_MAX_CONTAINER_DEPTH = 3  # to which a layer's attributes are searched for views


def copy_layers(graph: NetGraph, memo: Memo) -> None:
    """Put a copy of each layer into `memo`, so that a failure names the layer."""
    for node in graph.nodes:
        blobs = (*node.bottoms, *node.tops, *node.layer.blobs)
        for array in _find_arrays(vars(node.layer), _MAX_CONTAINER_DEPTH):
            for storage in (storage for blob in blobs for storage in (blob.data_storage, blob.diff_storage)):
                # A Python layer may keep a view of a blob. In the copy, it must be a view of the blob's copy.
                if (byte_offset := storage.find_view_offset(array)) is not None:
                    memory = copy.deepcopy(storage, memo).export_view()
                    memo[id(array)] = np.ndarray(array.shape, array.dtype, memory, byte_offset, array.strides)
        try:
            copy.deepcopy(node.layer, memo)
        except TypeError as error:
            advice = "define __deepcopy__ or __getstate__ in its class"
            raise DefinitionError(f"{node.label}: it cannot be copied ({error}); {advice}") from error


def _find_arrays(value: object, max_depth: int) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif max_depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_arrays(item, max_depth - 1)
