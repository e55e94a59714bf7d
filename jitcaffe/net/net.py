"""pycaffe's `Net`."""

import copy
import itertools
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitcaffe.blob import Blob, check_float_dtype
from jitcaffe.devices import get_backend
from jitcaffe.errors import DefinitionError, ShapeError, add_error_context
from jitcaffe.formats import FilePath, upgrade_net
from jitcaffe.layer_types.layer import BlobList, Layer
from jitcaffe.layer_types.memory_data import MemoryData
from jitcaffe.logs import logger
from jitcaffe.net import weights as stored_weights
from jitcaffe.net.copying import Memo, copy_layers
from jitcaffe.net.crop_alignment import align_crops
from jitcaffe.net.definition import read_definition
from jitcaffe.net.executor import Executor, Hook
from jitcaffe.net.graph import NetGraph
from jitcaffe.net.kernel_selection import Kernels, assign_kernels
from jitcaffe.net.lookup import create_lookup_error
from jitcaffe.net_guard import exclusive
from jitcaffe.plan.cache import PlanCache
from jitcaffe.proto.caffe_pb2 import TEST, TRAIN, NetParameter

if TYPE_CHECKING:
    from jitcaffe.solvers.nccl import NCCL

Arrays = dict[str, np.ndarray]


class Net:
    """A net from a prototxt file or a `NetParameter`. `Net(network_file, weights, phase)` works too.

    With `optimise=False`, no layer is fused and no blob elided. `source` names a `NetParameter` in errors. `kernels`
    replaces default kernels: it is a list, or a dict keyed by layer name or op.
    """

    def __init__(
        self,
        network_file: FilePath | NetParameter,
        phase: Any,
        level: int = 0,
        stages: Iterable[str] | None = None,
        weights: FilePath | None = None,
        *,
        dtype: DTypeLike = np.float32,
        optimise: bool = True,
        source: str = "net",
        kernels: Kernels = (),
    ) -> None:
        if isinstance(phase, str | os.PathLike):
            weights, phase, level = phase, level, 0
        if phase not in (TRAIN, TEST):
            raise DefinitionError(f"the phase must be TRAIN or TEST, not {phase!r}")
        if isinstance(network_file, NetParameter):
            param = upgrade_net(network_file)
        else:
            param, source = read_definition(network_file), os.fspath(network_file)
        param.state.phase, param.state.level = phase, level
        param.state.stage.extend([stages] if isinstance(stages, str) else stages or ())

        self._source = source
        self._graph = NetGraph(param, check_float_dtype(dtype), source)
        assign_kernels(kernels, self._graph.nodes, source)
        align_crops(self._graph.nodes)
        self._guard = self._graph.guard
        plan_cache = PlanCache(self._graph.dtype, phase == TRAIN, optimise, self._guard)
        self._executor = Executor(self._graph.nodes, plan_cache)
        self._no_gradient_reason = self._graph.get_no_gradient_reason()
        self.layers: list[Layer] = [node.layer for node in self._graph.nodes]
        self._layer_names = [node.param.name for node in self._graph.nodes]
        self._blobs = self._graph.blobs
        self._blob_names = self._graph.blob_names
        self._inputs = self._graph.input_ids
        self._outputs = self._graph.output_ids
        self.inputs = self._graph.get_blob_names(self._inputs)
        self.outputs = self._graph.get_blob_names(self._outputs)
        self.blobs: dict[str, Blob] = OrderedDict(zip(self._blob_names, self._blobs, strict=True))
        self.layer_dict: dict[str, Layer] = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params: dict[str, BlobList] = OrderedDict(
            (name, layer.blobs) for name, layer in zip(self._layer_names, self.layers, strict=True) if layer.blobs
        )
        if weights is not None:
            self.copy_from(weights)

    @exclusive
    def __deepcopy__(self, memo: Memo) -> Self:
        """An independent net with the same shapes, data, diffs, parameters and data positions."""
        duplicate = memo[id(self)] = object.__new__(type(self))  # first, as a Python layer may refer to its net
        copy_layers(self._graph, memo)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    @exclusive
    def _repr_html_(self) -> str:
        """How a notebook shows the net."""
        from jitcaffe.net.shape_inference import summarize_graph  # not needed to run a net

        return summarize_graph(self._graph).format_html()

    @cached_property
    def _blob_loss_weights(self) -> list[float]:
        return self._graph.get_blob_loss_weights()

    @cached_property
    def blob_loss_weights(self) -> dict[str, float]:
        return OrderedDict(zip(self._blob_names, self._blob_loss_weights, strict=True))

    def _top_ids(self, layer_index: int) -> list[int]:
        return list(self._graph.nodes[layer_index].top_ids)

    def _bottom_ids(self, layer_index: int) -> list[int]:
        return list(self._graph.nodes[layer_index].bottom_ids)

    @cached_property
    def top_names(self) -> dict[str, list[str]]:
        return OrderedDict((node.param.name, self._graph.get_blob_names(node.top_ids)) for node in self._graph.nodes)

    @cached_property
    def bottom_names(self) -> dict[str, list[str]]:
        return OrderedDict((node.param.name, self._graph.get_blob_names(node.bottom_ids)) for node in self._graph.nodes)

    @exclusive
    def _forward(self, start: int, end: int) -> float:
        """Run the layers from index `start` to index `end`, inclusive. Returns their weighted loss."""
        return self._executor.forward(get_backend(), start, end)

    @exclusive
    def _backward(self, start: int, end: int) -> None:
        if self._no_gradient_reason:
            advice = "for the gradients of other blobs, put `force_backward: true` in the net's definition"
            logger.warning("%s: backward computes nothing, as %s; %s", self._source, self._no_gradient_reason, advice)
            self._no_gradient_reason = None  # warn only once
        self._executor.backward(get_backend(), start, end)

    @exclusive
    def forward(
        self, blobs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> Arrays:
        """Run from layer `start` to layer `end`. Returns views of the last tops and of the extra `blobs`."""
        first = self._find_layer_index(start, 0)
        last = self._find_layer_index(end, len(self.layers) - 1)
        top_names = self.top_names[end] if end else self.outputs
        returned_blobs = {name: get_blob(self, name) for name in (*top_names, *(blobs or ()))}
        arrays = self._validate_arrays(inputs, self.inputs, "inputs")
        for blob in returned_blobs.values():
            blob.data_storage.retain()
        self._executor.forward(get_backend(), first, last, inputs=arrays)
        return {name: blob.data for name, blob in returned_blobs.items()}

    @exclusive
    def backward(
        self, diffs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **outputs: ArrayLike
    ) -> Arrays:
        """Run back from layer `start` to layer `end`. Returns views of the last bottoms' diffs and of `diffs`."""
        last = self._find_layer_index(start, len(self.layers) - 1)
        first = self._find_layer_index(end, 0)
        bottom_names = self.bottom_names[end] if end else self.inputs
        returned_blobs = {name: get_blob(self, name) for name in (*bottom_names, *(diffs or ()))}
        for blob, values in self._validate_arrays(outputs, self.outputs, "outputs"):
            blob.write_diff(values)
        self._backward(last, first)
        return {name: blob.diff for name, blob in returned_blobs.items()}

    @exclusive
    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """`forward` over any number of items, batch by batch."""
        names = list(blobs or ())
        return _concatenate_batches(
            [_copy_arrays(self.forward(names, None, None, **batch)) for batch in self._batch(inputs)], inputs
        )

    @exclusive
    def forward_backward_all(
        self, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **arrays: ArrayLike
    ) -> tuple[Arrays, Arrays]:
        """`arrays` are the inputs' data and the outputs' diffs. Returns the outputs' data and the inputs' diffs."""
        blobs = list(blobs or ())
        diffs = list(diffs or ())
        results = []
        gradients = []
        arrays_by_role = (
            {name: arrays[name] for name in names if name in arrays} for names in (self.inputs, self.outputs)
        )
        for inputs, outputs in itertools.zip_longest(*map(self._batch, arrays_by_role), fillvalue=Arrays()):
            results.append(_copy_arrays(self.forward(blobs, None, None, **inputs)))
            gradients.append(_copy_arrays(self.backward(diffs, None, None, **outputs)))
        return _concatenate_batches(results, arrays), _concatenate_batches(gradients, arrays)

    def _batch(self, blobs: Mapping[str, ArrayLike]) -> Iterator[Arrays]:
        """Batches of the net's size. The last is padded with zeros."""
        arrays = {name: np.asarray(values) for name, values in blobs.items()}
        batch_size = self._blobs[0].shape[0]
        if len(lengths := {len(array) for array in arrays.values()}) > 1:
            raise ShapeError(f"{self._source}: the arrays {list(arrays)} differ in their number of items")
        for start in range(0, max(lengths, default=0), batch_size):
            yield {name: _pad_batch(array[start : start + batch_size], batch_size) for name, array in arrays.items()}

    @exclusive
    def reshape(self) -> None:
        """Propagate the input shapes through the net. `forward` does so automatically."""
        self._executor.reshape(get_backend())

    @exclusive
    def explain(self) -> str:
        """A table of what is fused and which kernel runs each layer. It covers the last backward pass too."""
        from jitcaffe.net.explanation import explain  # not needed to run a net

        return explain(self._graph.nodes, self._executor, get_backend())

    @exclusive
    def clear_param_diffs(self) -> None:
        for learnable in self._graph.learnables:
            learnable.blob.diff_storage.clear()

    @exclusive
    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Feed the MemoryData layer that the net starts with."""
        if not self.layers or not isinstance(self.layers[0], MemoryData):
            raise DefinitionError(f"{self._source}: set_input_arrays needs a net whose first layer is MemoryData")
        with add_error_context(self._graph.nodes[0].label):
            self.layers[0].set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    @exclusive
    def copy_from(self, *paths: FilePath) -> None:
        """Load the parameters of the layers that each file, a .caffemodel or HDF5, has under the same names."""
        stored_weights.load_weights([self._graph], paths)

    load_hdf5 = copy_from

    @exclusive
    def share_with(self, other: "Net") -> None:
        """Share parameter memory with the layers of `other` that have the same names."""
        stored_weights.share_weights(self._graph, other._graph)

    @exclusive
    def save(self, path: FilePath, with_diffs: bool = False) -> None:
        stored_weights.save_weights(self._graph, path, with_diffs)

    @exclusive
    def save_hdf5(self, path: FilePath, with_diffs: bool = False) -> None:
        stored_weights.save_weights_hdf5(self._graph, path, with_diffs)

    def before_forward(self, hook: Hook) -> None:
        """Call `hook(index)` before each layer. With any hook, layers run one by one and none are fused."""
        self._executor.add_hook("before forward", hook)

    def after_forward(self, hook: Hook) -> None:
        self._executor.add_hook("after forward", hook)

    def before_backward(self, hook: Hook) -> None:
        self._executor.add_hook("before backward", hook)

    def after_backward(self, hook: "Hook | NCCL") -> None:
        if callable(hook):
            self._executor.add_hook("after backward", hook)
        else:
            hook.register_callback(self)

    def _find_layer_index(self, name: str | None, default: int) -> int:
        if name is not None and name not in self.layer_dict:
            raise create_lookup_error(self._source, "layer", name, self._layer_names)
        return default if name is None else self._layer_names.index(name)

    def _validate_arrays(
        self, arrays: Mapping[str, ArrayLike], names: Sequence[str], role: str
    ) -> list[tuple[Blob, Any]]:
        if arrays and arrays.keys() != set(names):
            raise DefinitionError(f"{self._source}: the net's {role} are {list(names)}, but {list(arrays)} were given")
        pairs = []
        for name, values in arrays.items():
            blob = self.blobs[name]
            array = np.asarray(values)
            pairs.append((blob, array if array.dtype.kind in "fiub" else array.astype(blob.dtype)))
            if array.shape != blob.shape and not _is_broadcastable(array.shape, blob.shape):
                advice = f"call net.blobs['{name}'].reshape(...) first to change it"
                raise ShapeError(f"{self._source}: '{name}' has shape {blob.shape}, not {array.shape}; {advice}")
        return pairs


def get_graph(net: Net) -> NetGraph:
    """The layers, blobs and parameters of `net`, with their connections."""
    return net._graph


def get_executor(net: Net) -> Executor:
    """The object that runs the layers of `net`. Unlike the methods of `Net`, it does not acquire the net's guard."""
    return net._executor


def get_blob(net: Net, name: str) -> Blob:
    """`net.blobs[name]`, with a `DefinitionError` for an unknown `name`."""
    if name not in net.blobs:
        raise create_lookup_error(net._source, "blob", name, net.blobs)
    return net.blobs[name]


def _is_broadcastable(array_shape: tuple[int, ...], blob_shape: tuple[int, ...]) -> bool:
    """Whether pycaffe accepts the array: the batch sizes are equal, and NumPy can broadcast the other axes."""
    extra_axis_count = max(0, len(array_shape) - len(blob_shape))
    if array_shape[:1] != blob_shape[:1] or any(size != 1 for size in array_shape[:extra_axis_count]):
        return False
    size_pairs = zip(reversed(array_shape), reversed(blob_shape), strict=False)
    return all(array_size in (1, blob_size) for array_size, blob_size in size_pairs)


def _pad_batch(items: np.ndarray, batch_size: int) -> np.ndarray:
    padding = np.zeros((batch_size - len(items), *items.shape[1:]), items.dtype)
    return np.concatenate([items, padding])


def _copy_arrays(arrays: Arrays) -> Arrays:
    return {name: np.array(array, ndmin=1) for name, array in arrays.items()}


def _concatenate_batches(batches: list[Arrays], arrays: Mapping[str, Any]) -> Arrays:
    """Concatenate `batches`, and drop the padding beyond the item count of `arrays`."""
    count = len(next(iter(arrays.values()), ()))
    names = batches[0] if batches else ()
    return {name: np.concatenate([batch[name] for batch in batches])[:count] for name in names}
