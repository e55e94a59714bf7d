"""A net's layers and blobs, set up and connected, with what each needs in a backward pass."""

from dataclasses import dataclass, field

import numpy as np

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError, add_error_context
from jitcaffe.formats import blob_from_proto
from jitcaffe.layer_types import create_layer
from jitcaffe.layer_types.layer import BlobCountRange, Layer, is_python_layer, save_overwritten_operands, trace_layer
from jitcaffe.net import limits
from jitcaffe.net.aliases import Alias, find_live_aliases
from jitcaffe.net.definition import check_layer_types
from jitcaffe.net.in_place import SavedBlobs, mark_later_overwrites
from jitcaffe.net.wiring import select_included_layers, wire_layers
from jitcaffe.net_guard import NetGuard
from jitcaffe.plan.trace import GradientFlags, LayerTrace
from jitcaffe.proto.caffe_pb2 import LayerParameter, NetParameter, ParamSpec
from jitcaffe.storage import Storage

AUTOMATIC_TOP = "(automatic)"


@dataclass(eq=False)
class LayerNode:
    """A layer with its connections. They are not stored on the layer, which may have user attributes of any name."""

    param: LayerParameter
    layer: Layer
    label: str  # names the file and the layer, for errors
    bottom_ids: list[int] = field(default_factory=list)
    top_ids: list[int] = field(default_factory=list)
    bottoms: list[Blob] = field(default_factory=list)
    tops: list[Blob] = field(default_factory=list)
    loss_weights: list[float] = field(default_factory=list)
    has_inline_weights: bool = False  # its definition holds the values of its parameters
    runs_backward: bool = False
    bottom_needs: list[bool] = field(default_factory=list)
    parameter_needs: list[bool] = field(default_factory=list)
    parameter_shapes: list[Shape] = field(default_factory=list)  # as the layer set them up
    saved_bottoms: SavedBlobs = field(default_factory=SavedBlobs)  # for a `backward` that is written in Python
    saved_tops: SavedBlobs = field(default_factory=SavedBlobs)
    aliases: list[Alias] = field(default_factory=list)  # later reads of these see what the layer writes in place
    was_interrupted: bool = False  # a KeyboardInterrupt ended the last `forward` of its Python code
    # The shape and the storage of each top's diff when its loss weight was last written in full.
    weighted_diffs: dict[Blob, tuple[Shape, Storage]] = field(default_factory=dict)

    @property
    def gradient_flags(self) -> GradientFlags | None:
        return (tuple(self.bottom_needs), tuple(self.parameter_needs)) if self.runs_backward else None

    @property
    def written_ids(self) -> list[int]:
        """The ids of the tops, and of the aliases that the layer overwrites through them."""
        return [*self.top_ids, *(alias.blob_id for alias in self.aliases)]

    def set_up(self) -> None:
        """Check the bottom and top counts, and let the layer create its parameters."""
        _check_blob_counts(self)
        self.layer.setup(self.bottoms, self.tops)
        self.parameter_shapes = [blob.shape for blob in self.layer.blobs]

    def reshape(self) -> LayerTrace:
        with add_error_context(self.label):
            trace = self._declare()
        self.write_loss_weights()
        return trace

    def write_loss_weights(self) -> None:
        """Fill the diff of each weighted top with its loss weight, if its shape or storage has changed."""
        for top, weight in zip(self.tops, self.loss_weights, strict=False):
            if weight and self.weighted_diffs.get(top) != (top.shape, top.diff_storage):
                self.weighted_diffs.pop(top, None)
                top.write_diff(weight)
                self.weighted_diffs[top] = top.shape, top.diff_storage

    def _declare(self) -> LayerTrace:
        layer = self.layer
        if is_python_layer(layer):  # NumPy checks its bounds
            return trace_layer(layer, self.bottoms, self.tops, self.label)
        with (
            limits.use_declared_shapes(layer.blobs, self.parameter_shapes, layer.dtype),
            limits.preserve_in_place_shapes(self.bottoms, self.tops),
        ):
            trace = trace_layer(layer, self.bottoms, self.tops, self.label)
        for call in trace.op_calls:
            limits.check_windows(call)
        if gradient_flags := self.gradient_flags:
            save_overwritten_operands(layer, trace, gradient_flags)
        return trace


@dataclass(eq=False)
class Learnable:
    """A parameter as a solver sees it: once, however many layers share it."""

    blob: Blob
    spec: ParamSpec  # with its lr_mult and decay_mult
    node: LayerNode


class NetGraph:
    """The wired net. A blob's id is its index in `blobs`, and `source` names the net in errors."""

    def __init__(self, param: NetParameter, dtype: np.dtype, source: str) -> None:
        self.name = param.name
        self.dtype = dtype
        self.source = source
        self.guard = NetGuard(source)
        self.nodes: list[LayerNode] = []
        self.blobs: list[Blob] = []
        self.blob_names: list[str] = []
        self.learnables: list[Learnable] = []
        self.loaded_parameters: set[Blob] = set()  # those whose values came from a weights file
        self._blob_ids_by_name: dict[str, int] = {}
        self._shared_parameters: dict[str, Learnable] = {}
        self._unconsumed_blob_ids: dict[str, int] = {}
        self._ids_with_gradient: set[int] = set()
        with add_error_context(source):
            limits.check_layer_count(len(param.layer))
            check_layer_types(select_included_layers(param))
            layers = list(wire_layers(param))
        for layer in layers:
            if not layer.HasField("phase"):
                layer.phase = param.state.phase
            label = f"{source}: layer '{layer.name}' ({layer.type})"
            with add_error_context(label):
                self.nodes.append(self._set_up(layer, label))
        self.input_ids = [index for node in self.nodes if node.param.type == "Input" for index in node.top_ids]
        self.output_ids = [
            self._unconsumed_blob_ids[name] for name in sorted(self._unconsumed_blob_ids, key=str.encode)
        ]
        self._prune_gradients()
        if param.force_backward:
            self._force_backward()
        mark_later_overwrites([node.layer for node in self.nodes])

    def get_connections(self) -> list[tuple[list[str], list[str]]]:
        """The bottom and top names of each layer."""
        return [(self.get_blob_names(node.bottom_ids), self.get_blob_names(node.top_ids)) for node in self.nodes]

    def get_blob_names(self, blob_ids: list[int]) -> list[str]:
        return [self.blob_names[blob_id] for blob_id in blob_ids]

    def get_blob_loss_weights(self) -> list[float]:
        """The loss weight of each blob, by id. The last layer that writes a blob determines it."""
        weights_by_id: dict[int, float] = {}
        for node in self.nodes:
            weights_by_id.update(zip(node.top_ids, node.loss_weights, strict=True))
        return [weights_by_id[blob_id] for blob_id in range(len(self.blobs))]

    def _set_up(self, param: LayerParameter, label: str) -> LayerNode:
        node = LayerNode(param, create_layer(param, self.dtype), label, has_inline_weights=bool(param.blobs))
        node.layer._net_guard = self.guard
        self._connect(node)
        for proto in param.blobs:
            stored = blob_from_proto(proto)
            node.layer.blobs.add_blob(*stored.shape)
            node.layer.blobs[-1].write(stored.data)
        param.ClearField("blobs")
        node.set_up()
        node.reshape()
        default_weights = [float(type(node.layer).is_loss and not index) for index in range(len(node.tops))]
        node.loss_weights = list(param.loss_weight) or default_weights
        if len(node.loss_weights) != len(node.tops):
            raise DefinitionError(f"it has {len(node.tops)} tops but {len(node.loss_weights)} loss weights")
        node.write_loss_weights()
        self._add_parameters(node)
        node.runs_backward = any(node.parameter_needs) or not self._ids_with_gradient.isdisjoint(node.bottom_ids)
        node.aliases = find_live_aliases(node, self.nodes, self._unconsumed_blob_ids.values(), self.blobs)
        if node.runs_backward:
            self._ids_with_gradient.update(node.written_ids)
        return node

    def _connect(self, node: LayerNode) -> None:
        param = node.param
        node.bottom_ids = [self._unconsumed_blob_ids.pop(name) for name in param.bottom]
        node.bottom_needs = list(param.propagate_down) or [
            index in self._ids_with_gradient for index in node.bottom_ids
        ]
        if len(node.bottom_needs) != len(param.bottom):
            raise DefinitionError(f"it has {len(param.bottom)} bottoms but {len(param.propagate_down)} propagate_down")
        for position, name in enumerate(param.top):
            if name not in param.bottom[position : position + 1]:
                if name in self._blob_ids_by_name:
                    raise DefinitionError(f"its top '{name}' is already made by another layer, or listed twice")
                self._blob_ids_by_name[name] = self._create_blob(name)
            self._unconsumed_blob_ids[name] = self._blob_ids_by_name[name]
            node.top_ids.append(self._blob_ids_by_name[name])
        if type(node.layer).is_loss and not param.top:
            node.top_ids.append(self._create_blob(AUTOMATIC_TOP))
        node.bottoms = [self.blobs[blob_id] for blob_id in node.bottom_ids]
        node.tops = [self.blobs[blob_id] for blob_id in node.top_ids]

    def _create_blob(self, name: str) -> int:
        self.blobs.append(Blob((0,), self.dtype, guard=self.guard))
        self.blob_names.append(name)
        return len(self.blobs) - 1

    def _add_parameters(self, node: LayerNode) -> None:
        blobs = node.layer.blobs
        declared_specs = node.param.param
        if len(declared_specs) > len(blobs):
            raise DefinitionError(f"it has {len(blobs)} parameters but {len(declared_specs)} param entries")
        for index, blob in enumerate(blobs):
            blob.guard = self.guard
            spec = ParamSpec()
            if index < len(declared_specs):
                spec.MergeFrom(declared_specs[index])
            node.parameter_needs.append(spec.lr_mult != 0)
            if type(node.layer).keeps_statistics:
                spec.lr_mult = 0
            if spec.name in self._shared_parameters:
                _share_parameter(blob, spec, self._shared_parameters[spec.name])
            else:
                self.learnables.append(Learnable(blob, spec, node))
                if spec.name:
                    self._shared_parameters[spec.name] = self.learnables[-1]

    def get_no_gradient_reason(self) -> str | None:
        """The reason, if a backward pass would compute nothing."""
        if any(node.runs_backward for node in self.nodes):
            return None
        if not any(any(node.loss_weights) for node in self.nodes):
            return "the net has no loss"
        return "no loss depends on a parameter whose lr_mult is above 0"

    def _prune_gradients(self) -> None:
        """Disable the backward pass of layers that reach no loss, or whose top gradients are all unused."""
        ids_under_loss: set[int] = set()
        skipped_ids: set[int] = set()
        for node in reversed(self.nodes):
            contributes_to_loss = any(node.loss_weights) or not ids_under_loss.isdisjoint(node.written_ids)
            if not contributes_to_loss or (node.runs_backward and skipped_ids.issuperset(node.written_ids)):
                node.runs_backward = False
                node.bottom_needs = [False] * len(node.bottoms)
            if contributes_to_loss:
                ids_under_loss.update(node.bottom_ids)
            if node.aliases:
                skipped_ids.difference_update(node.bottom_ids)
            skipped_ids.update(
                index for index, needs in zip(node.bottom_ids, node.bottom_needs, strict=True) if not needs
            )

    def _force_backward(self) -> None:
        for node in self.nodes:
            label_indices = type(node.layer).label_bottoms
            node.runs_backward = True
            node.parameter_needs = [True] * len(node.parameter_needs)
            node.bottom_needs = [needs or index not in label_indices for index, needs in enumerate(node.bottom_needs)]


def _check_blob_counts(node: LayerNode) -> None:
    layer_type = type(node.layer)
    checks = ("bottoms", layer_type.bottoms, len(node.bottoms)), ("tops", layer_type.tops, len(node.tops))
    for side, allowed, count in checks:
        if isinstance(allowed, BlobCountRange) and not allowed.minimum <= count <= allowed.maximum:
            raise DefinitionError(f"the number of {side} must be {allowed}, but it is {count}")
    if layer_type.has_top_per_bottom and len(node.bottoms) != len(node.tops):
        raise DefinitionError(f"it needs a top for each of its {len(node.bottoms)} bottoms, but has {len(node.tops)}")


def _share_parameter(blob: Blob, spec: ParamSpec, owner: Learnable) -> None:
    description = f"parameter '{spec.name}', shared with layer '{owner.node.param.name}',"
    if blob.count != owner.blob.count or (spec.share_mode == spec.STRICT and blob.shape != owner.blob.shape):
        raise ShapeError(f"{description} has shape {blob.shape} here and {owner.blob.shape} there")
    for name in "lr_mult", "decay_mult":
        if spec.HasField(name):
            if owner.spec.HasField(name) and getattr(owner.spec, name) != getattr(spec, name):
                raise DefinitionError(f"{description} has another {name} there")
            setattr(owner.spec, name, getattr(spec, name))
    blob.share_data(owner.blob)
    blob.share_diff(owner.blob)
