"""Protects each layer's backward pass from the in-place layers that follow it."""

from collections.abc import Collection, Sequence

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.layer_types.layer import Layer, is_python_layer
from jitcaffe.plan.saved_operands import Overwrite, record_writes
from jitcaffe.storage import Storage


def find_layer_overwrites(layer: Layer) -> dict[Storage, Overwrite]:
    """The effect of the forward pass of `layer` on each storage that it writes."""
    trace = layer._get_trace()
    overwrites: dict[Storage, Overwrite] = {}
    for index in range(len(trace.op_calls)):
        record_writes(overwrites, trace, index)
    if is_python_layer(layer):
        overwrites.update({top.data_storage: Overwrite.ARBITRARY for top in trace.tops if top in trace.bottoms})
    return overwrites


def _find_branch_dropouts(layers: Sequence[Layer]) -> set[int]:
    """The indices of the Dropout layers whose top is an alias of one of several tops of a Split.

    The gradient of another branch is non-zero at the dropped elements, so it needs their signs.
    """
    split_storages: set[Storage] = set()
    indices = set()
    for index, layer in enumerate(layers):
        trace = layer._get_trace()
        storages = [top.data_storage for top in trace.tops]
        split_storages.update(storage for storage in storages if storages.count(storage) > 1)
        is_dropout = any(call.op.forward.op is ops.dropout_mask for call in trace.op_calls)
        if is_dropout and not split_storages.isdisjoint(storages):
            indices.add(index)
    return indices


def mark_later_overwrites(layers: Sequence[Layer]) -> None:
    """Tell each of a net's `layers` which of its bottoms and tops a later one overwrites.

    The comparison is by storage, because the tops of Split, Flatten and Reshape alias their bottoms.
    """
    overwrites: dict[Storage, Overwrite] = {}
    branch_dropouts = _find_branch_dropouts(layers)
    for index, layer in reversed(list(enumerate(layers))):
        trace = layer._get_trace()
        blobs = (*trace.bottoms, *trace.tops)
        layer._later_overwrites = {blob: effect for blob in blobs if (effect := overwrites.get(blob.data_storage))}
        for storage, layer_effect in find_layer_overwrites(layer).items():
            later_effect = overwrites.get(storage, Overwrite.NONE)
            overwrites[storage] = Overwrite.ARBITRARY if index in branch_dropouts else max(layer_effect, later_effect)


class SavedBlobs:
    """Copies of the data that a Python layer's forward pass saw or produced, for its backward pass."""

    def __init__(self) -> None:
        self._copies: dict[Blob, Blob] = {}

    def save(self, blobs: Sequence[Blob], overwritten: Collection[Blob]) -> None:
        """Copy the data of those `blobs` that are in `overwritten`."""
        for blob in blobs:
            if blob in overwritten:
                saved = self._copies.get(blob) or Blob((0,), blob.dtype, guard=blob.guard)
                saved.reshape(blob.shape)
                saved.write(blob.read())
                self._copies[blob] = saved

    def substitute(self, blobs: list[Blob]) -> list[Blob]:
        """`blobs`, with each saved one replaced by a blob that has the saved data and shares the original's diff."""
        substitutes = {blob: saved for blob, saved in self._copies.items() if saved.shape == blob.shape}
        if not substitutes:
            return blobs
        for blob, saved in substitutes.items():
            saved.share_diff(blob)
        return [substitutes.get(blob, blob) for blob in blobs]
