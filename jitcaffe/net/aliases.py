"""Gradients and losses of nets in which an in-place layer overwrites data that several blobs share.

The tops of Split, Flatten and Reshape are aliases of their bottom. An alias that is read after such an overwrite holds
the output of the overwriting layer, so its gradient is part of that layer's top diff.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError
from jitcaffe.net.in_place import find_layer_overwrites
from jitcaffe.storage import Storage

if TYPE_CHECKING:
    from jitcaffe.net.graph import LayerNode


class Alias(NamedTuple):
    """A blob that is still to be read when a layer overwrites its data through the in-place top `overwritten_top`."""

    blob_id: int
    blob: Blob
    producer_name: str
    overwritten_top: Blob


def _get_in_place_tops(node: "LayerNode") -> list[Blob]:
    """The tops of `node` that are also its bottoms, and whose values it changes."""
    tops = [top for top in node.tops if top in node.bottoms]
    return [top for top in tops if find_layer_overwrites(node.layer).get(top.data_storage)]


def find_live_aliases(
    node: "LayerNode", earlier_nodes: Sequence["LayerNode"], live_ids: Collection[int], blobs: Sequence[Blob]
) -> list[Alias]:
    """The `blobs` with indices in `live_ids` whose data `node` overwrites through another blob.

    A top with a loss weight is excluded, as its loss is taken directly after its producer's forward pass.
    """
    aliases = []
    for top in _get_in_place_tops(node):
        for blob_id in live_ids:
            blob = blobs[blob_id]
            if blob is top or blob.data_storage is not top.data_storage:
                continue
            producer = next((other_node for other_node in reversed(earlier_nodes) if blob in other_node.tops), node)
            if not producer.loss_weights[producer.tops.index(blob)]:
                aliases.append(Alias(blob_id, blob, producer.param.name, top))
    return aliases


def _create_gradient_error(node: "LayerNode", other_layer_name: str, cause: str) -> DefinitionError:
    return DefinitionError(
        f"{node.label}: it overwrites data that it shares with layer '{other_layer_name}', and the gradient cannot be "
        f"computed because {cause}; give its top a name other than its bottom's"
    )


def _check_overwritten_parameters(nodes: Sequence["LayerNode"]) -> None:
    """A parameter has one diff for all its readers, whether they run before or after an overwrite of its data."""
    later_readers: dict[Storage, LayerNode] = {}
    for node in reversed(nodes):
        if not node.runs_backward:
            continue
        for top in _get_in_place_tops(node):
            if reader := later_readers.get(top.data_storage):
                raise _create_gradient_error(node, reader.param.name, "that layer then reads the data as a parameter")
        later_readers.update({blob.data_storage: node for blob in node.layer.blobs})


def _check_alias(node: "LayerNode", alias: Alias) -> None:
    top = alias.overwritten_top
    if alias.blob in node.tops:
        raise _create_gradient_error(node, alias.producer_name, "two of its tops share that data")
    if alias.blob.diff_storage is top.diff_storage:
        raise _create_gradient_error(node, alias.producer_name, "the two blobs share their diff too")
    if alias.blob.count != top.count:
        cause = f"it changes the element count from {alias.blob.count} to {top.count}"
        raise _create_gradient_error(node, alias.producer_name, cause)


def _find_recomputed_diffs(nodes: Sequence["LayerNode"]) -> set[Storage]:
    """The diffs that each backward pass computes without reading their previous contents."""
    storages = set()
    for node in nodes:
        top_diffs = {top.diff_storage for top in node.tops}
        for bottom, is_needed in zip(node.bottoms, node.bottom_needs, strict=True):
            if node.runs_backward and is_needed and bottom.diff_storage not in top_diffs:
                storages.add(bottom.diff_storage)
    return storages


def _iterate_weighted_tops(nodes: Sequence["LayerNode"]) -> Iterator[tuple[int, Blob]]:
    for index, node in enumerate(nodes):
        yield from ((index, top) for top, weight in zip(node.tops, node.loss_weights, strict=True) if weight)


def _select_aliases(node: "LayerNode", later_nodes: Sequence["LayerNode"]) -> list[Alias]:
    """The aliases of `node` that are outputs of the net, or whose reader propagates a gradient to them."""

    def has_gradient(blob: Blob) -> bool:
        reader = next((other_node for other_node in later_nodes if blob in other_node.bottoms), None)
        return reader is None or (reader.runs_backward and reader.bottom_needs[reader.bottoms.index(blob)])

    return [alias for alias in node.aliases if has_gradient(alias.blob)]


class _SeedDiff:
    """A diff that a backward pass modifies although it is an input of that pass: a loss weight or an output's diff."""

    def __init__(self, blob: Blob, is_loss_weight: bool) -> None:
        self.blob = blob
        self.is_loss_weight = is_loss_weight
        self._initial_value: np.ndarray | None = None
        self._final_value: np.ndarray | None = None  # None until the pass has completed

    def save(self) -> None:
        self._final_value = None
        if self._initial_value is None:
            self._initial_value = self.blob.read_diff().copy()

    def record_final_value(self) -> None:
        """Allow `restore` to detect a write by the user, which it must not undo."""
        self._final_value = self.blob.read_diff().copy()

    def restore(self) -> None:
        if self._initial_value is not None and self._initial_value.shape == self.blob.shape and not self._is_replaced():
            self.blob.write_diff(self._initial_value)
        self._initial_value = None

    def _is_replaced(self) -> bool:
        if self._final_value is None:
            return False
        if not self.is_loss_weight and not self._final_value.any():
            return True  # a write of zeros would be undetectable
        return not np.array_equal(self.blob.read_diff(), self._final_value, equal_nan=True)


class AliasCorrections:
    """The steps that a schedule runs around the layers in `layer_indices`, each of which must be a run of its own."""

    def __init__(self, nodes: Sequence["LayerNode"]) -> None:
        _check_overwritten_parameters(nodes)
        self._nodes = nodes
        self._aliases: dict[int, list[Alias]] = {}  # by the index of the overwriting layer
        for index, node in enumerate(nodes):
            if node.runs_backward and node.aliases:
                for alias in _select_aliases(node, nodes[index + 1 :]):
                    _check_alias(node, alias)
                    self._aliases.setdefault(index, []).append(alias)

        # For each weighted top, the index of its layer and the blob that holds its loss after the forward pass.
        self.losses: list[tuple[int, Blob]] = []
        self._loss_copies: dict[int, list[tuple[Blob, Blob]]] = {}
        for index, top in _iterate_weighted_tops(nodes):
            loss_blob = top
            if top in nodes[index].layer._later_overwrites:
                loss_blob = Blob((0,), top.dtype, guard=top.guard)
                self._loss_copies.setdefault(index, []).append((top, loss_blob))
            self.losses.append((index, loss_blob))

        self._seed_diffs = self._find_seed_diffs()
        self._last_completed_index = len(nodes)  # of the last backward pass
        self.layer_indices = {*self._aliases, *self._loss_copies}
        self.is_active = bool(self.layer_indices or self._seed_diffs)

    def _find_seed_diffs(self) -> list[_SeedDiff]:
        weighted_diffs = {top.diff_storage for _, top in _iterate_weighted_tops(self._nodes)}
        modified_blobs = []
        for index, node in enumerate(self._nodes):
            for alias in self._aliases.get(index, ()):
                modified_blobs += [alias.blob, alias.overwritten_top]
            if node.runs_backward:
                modified_blobs += [top for top in _get_in_place_tops(node) if top.diff_storage in weighted_diffs]
        recomputed_diffs = _find_recomputed_diffs(self._nodes)
        blobs = {blob.diff_storage: blob for blob in modified_blobs if blob.diff_storage not in recomputed_diffs}
        return [_SeedDiff(blob, storage in weighted_diffs) for storage, blob in blobs.items()]

    def copy_losses(self, index: int) -> None:
        """Copy the weighted tops of layer `index` that a later layer overwrites."""
        for top, loss_blob in self._loss_copies.get(index, ()):
            loss_blob.reshape(top.shape)
            loss_blob.write(top.read())
            loss_blob.write_diff(top.read_diff())

    def restore_seed_diffs(self) -> None:
        for seed_diff in self._seed_diffs:
            seed_diff.restore()

    def begin_backward(self, last: int) -> None:
        """Prepare a backward pass that starts at layer `last`. It may continue a partial one."""
        if last >= self._last_completed_index:
            self.restore_seed_diffs()
        self._last_completed_index = 0
        for seed_diff in self._seed_diffs:
            seed_diff.save()

    def end_backward(self, first: int) -> None:
        """Complete a backward pass that ended at layer `first`.

        A loss weight is restored by the next pass, as its blob may be an input whose gradient the user reads.
        """
        for seed_diff in self._seed_diffs:
            if first == 0 and not seed_diff.is_loss_weight:
                seed_diff.restore()
            else:
                seed_diff.record_final_value()
        self._last_completed_index = first

    def move_alias_diffs(self, index: int) -> None:
        """Before the backward pass of layer `index`, move the diffs of its aliases into the diffs of its tops."""
        for alias in self._aliases.get(index, ()):
            top = alias.overwritten_top
            if alias.blob.data_storage is top.data_storage:  # a Python layer may have reallocated its top
                _check_alias(self._nodes[index], alias)
                top.write_diff(top.read_diff() + alias.blob.read_diff().reshape(top.shape))
                alias.blob.write_diff(0)

    def clear_unpropagated_diffs(self, index: int) -> None:
        """After the backward pass of layer `index`, clear the moved diffs that `propagate_down` stops."""
        node = self._nodes[index]
        for alias in self._aliases.get(index, ()):
            if not node.bottom_needs[node.bottoms.index(alias.overwritten_top)]:
                alias.overwritten_top.write_diff(0)
