"""`cv2.dnn.Net`, with its names."""

# ruff: noqa: N802, N803

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitcaffe.blob import Blob
from jitcaffe.devices import get_backend
from jitcaffe.dnn.model import Model
from jitcaffe.errors import DataError, DefinitionError
from jitcaffe.formats import FilePath, InMemoryFile
from jitcaffe.kernels.runtime.device_context import synchronize
from jitcaffe.net import Net as CaffeNet
from jitcaffe.net import get_executor, get_graph
from jitcaffe.net.lookup import create_lookup_error
from jitcaffe.net.weights import require_learned_weights
from jitcaffe.net_guard import NetGuard, exclusive
from jitcaffe.profiling import time_fused_layers
from jitcaffe.proto.caffe_pb2 import LayerParameter

PathOrBuffer = FilePath | bytes | bytearray | memoryview | np.ndarray
_INPUT_LAYER = "_input"  # OpenCV's layer 0


def _to_file_path(source: PathOrBuffer | None) -> FilePath | None:
    if source is None or isinstance(source, str | os.PathLike):
        return source
    return InMemoryFile(content) if (content := bytes(memoryview(source))) else None


def readNetFromCaffe(
    prototxt: PathOrBuffer | None = None,
    caffeModel: PathOrBuffer | None = None,
    *,
    bufferProto: PathOrBuffer | None = None,
    bufferModel: PathOrBuffer | None = None,
) -> "Net":
    """A net from a definition and its weights, each a path or a buffer. Unknown fields are skipped."""
    definition = _to_file_path(prototxt) or _to_file_path(bufferProto)
    if not definition:
        raise DefinitionError("readNetFromCaffe needs a prototxt, as a path or a buffer")
    return Net(Model(definition, _to_file_path(caffeModel) or _to_file_path(bufferModel)))


def _to_numeric_array(values: ArrayLike, description: str) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise DataError(f"{description} must be an array of numbers, not {type(values).__name__} of {array.dtype}")
    return array


def _copy_as_matrix(values: np.ndarray) -> np.ndarray:
    """A copy with at least two axes, as all of OpenCV's arrays have."""
    return np.array(values if values.ndim > 1 else values.reshape(-1, 1), np.float32)


class Layer:
    """A layer of a net. `blobs` gives copies of its parameters, and takes a list of new ones."""

    def __init__(self, owner: "Net", param: LayerParameter) -> None:
        self._owner = owner
        self._param = param
        self.name = param.name
        self.type = param.type

    @property
    def blobs(self) -> tuple[np.ndarray, ...]:
        net, model = self._owner._net, self._owner._model
        arrays = [blob.read() for blob in net.layer_dict[self.name].blobs] if net else model.parameters[self.name]
        return tuple(map(_copy_as_matrix, arrays))

    @blobs.setter
    def blobs(self, values: Sequence[ArrayLike]) -> None:
        net, model = self._owner._net, self._owner._model
        arrays = [
            _to_numeric_array(array, f"each blob of layer '{self.name}'").astype(np.float32, "C") for array in values
        ]
        if net:
            for blob, array in model.match_parameters(net, self._param, arrays):
                blob.write(array)
                get_graph(net).loaded_parameters.add(blob)
        else:
            model.parameters[self.name] = arrays


class _Request(NamedTuple):
    """The layers whose outputs `forward` returns, and the blobs that hold them."""

    layers: list[LayerParameter]
    blobs: list[Blob]
    last: int  # the index of the last layer to run, in the built net


class Net:
    """As in OpenCV, the shapes of layers are worked out in the first `forward`, from the inputs that it gets."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._guard = NetGuard(model.source)
        self._net: CaffeNet | None = None
        self._ids = {layer.name: index for index, layer in enumerate(model.layers, 1)}
        self._ids_with_aliases = {alias: self._ids[name] for alias, name in model.aliases.items()} | self._ids
        self._inputs: dict[str, np.ndarray] = {}  # those that the built net has yet to take
        self._unset_inputs = set(model.inputs)
        self._requests: dict[tuple[str, ...], _Request] = {}
        self._ticks = 0
        self._last_layer = -1
        self._time_fractions: dict[Any, np.ndarray] = {}

    def empty(self) -> bool:
        return not self._model.layers

    def setPreferableBackend(self, backendId: int) -> None:
        """Accepted without effect: nets run on jitcaffe's own kernels."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Accepted without effect: nets run where `jitcaffe.set_mode_cpu` or `set_mode_gpu` says."""

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._ids)

    def getLayerId(self, layer: str) -> int:
        """Layers count from 1. An unknown name gives -1."""
        return self._ids_with_aliases.get(layer, 0 if layer == _INPUT_LAYER else -1)

    def getLayer(self, layerId: int | str) -> Layer:
        if isinstance(layerId, str):
            return Layer(self, self._find_layer(layerId))
        if not 1 <= layerId <= len(self._ids):
            raise DefinitionError(f"{self._model.source}: its layers' ids are 1 to {len(self._ids)}, not {layerId}")
        return Layer(self, self._model.layers[layerId - 1])

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        used = {name for layer in self._model.layers for name in layer.bottom}
        return tuple(layer.name for layer in self._model.layers if used.isdisjoint(layer.top))

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array([self._ids[name] for name in self.getUnconnectedOutLayersNames()], np.int32)

    @exclusive
    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: ArrayLike = ()) -> None:
        """The input becomes `(blob - mean) * scalefactor`. Channels past the end of `mean` have a mean of 0."""
        inputs = self._model.inputs
        name = name or next(iter(inputs), "")
        if name not in inputs:
            raise DefinitionError(f"{self._model.source}: its inputs are {list(inputs)}, not '{name}'")
        values = np.array(_to_numeric_array(blob, "the input"), np.float32, order="C", ndmin=1)
        for channel, number in enumerate(np.ravel(mean)[: values.shape[1] if values.ndim > 1 else 0]):
            values[:, channel] -= np.float32(number)
        if scalefactor != 1:
            values *= np.float32(scalefactor)
        self._inputs[name] = values
        self._unset_inputs.discard(name)

    @exclusive
    def forward(
        self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Sequence[str] | None = None
    ) -> Any:
        """The first output of the named layer, or of the last. A list of names gives a tuple. All are copies."""
        requested = outBlobNames if outputName is None else outputName
        if requested is None or isinstance(requested, str):
            names: tuple[str, ...] = (requested or self._model.layers[-1].name,)
        else:
            names = tuple(requested)
        request = self._requests.get(names) or self._create_request(names)
        net = self._get_or_build_net()
        start = time.perf_counter_ns()
        inputs = [(net.blobs[name], values) for name, values in self._inputs.items()]
        for blob, values in inputs:
            blob.reshape(values.shape)
        get_graph(net).guard.run(get_executor(net).forward, get_backend(), 0, request.last, inputs=inputs)
        self._inputs.clear()
        synchronize()
        self._ticks = time.perf_counter_ns() - start
        self._last_layer = request.last
        results = tuple(map(self._read_output, request.layers, request.blobs))
        return results[0] if requested is None or isinstance(requested, str) else results

    @exclusive
    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last pass's time in nanoseconds, which are OpenCV's ticks, and its parts by layer.

        A layer that is fused into another gets 0. The proportions are measured once for each size of input.
        """
        if not self._net or not self._ticks:
            return 0, np.zeros(len(self._ids))
        key = self._last_layer, *(self._net.blobs[name].shape for name in self._model.inputs)
        if key not in self._time_fractions:
            seconds = time_fused_layers(self._net, self._last_layer)
            parts = np.array([seconds.get(name, 0) for name in self._ids], np.float64)
            self._time_fractions[key] = parts / (parts.sum() or 1)
        return self._ticks, self._ticks * self._time_fractions[key]

    def _find_layer(self, name: str) -> LayerParameter:
        if name not in self._ids_with_aliases:
            raise create_lookup_error(self._model.source, "layer", name, self._ids)
        return self._model.layers[self._ids_with_aliases[name] - 1]

    def _get_or_build_net(self) -> CaffeNet:
        self._net = self._net or self._model.build({name: values.shape for name, values in self._inputs.items()})
        return self._net

    def _create_request(self, names: tuple[str, ...]) -> _Request:
        layers = list(map(self._find_layer, names))
        blob_names = [name for layer in layers for name in (layer.top or layer.bottom)[:1]]
        if unset := self._unset_inputs & self._model.find_required_inputs(blob_names):
            raise DefinitionError(f"{self._model.source}: call setInput for {sorted(unset)} first")
        net = self._get_or_build_net()
        require_learned_weights(get_graph(net), self._model.weights_source, blob_names)
        blobs = [net.blobs[name] for name in blob_names]
        for blob in blobs:
            blob.data_storage.retain()
        layer_names = [node.param.name for node in get_graph(net).nodes]
        last = max((layer_names.index(layer.name) for layer in layers), default=-1)
        self._requests[names] = _Request(layers, blobs, last)
        return self._requests[names]

    def _read_output(self, layer: LayerParameter, blob: Blob) -> np.ndarray:
        if layer.type != "DetectionOutput":
            return _copy_as_matrix(blob.read())
        rows = blob.read()[0, 0]
        image_count = self._get_or_build_net().blobs[layer.bottom[0]].shape[0]
        rows = rows[rows[:, 1] >= 0]  # without SSD's placeholder rows for an empty result
        rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]  # SSD groups them by class
        padded = np.zeros(
            (1, 1, max(image_count * layer.detection_output_param.keep_top_k, len(rows), 1), 7), np.float32
        )
        padded[0, 0, : len(rows)] = rows
        return padded
