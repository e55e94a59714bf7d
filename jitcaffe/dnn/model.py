"""A model as OpenCV sees it: named inputs, and layers that each have a name and outputs of their own."""

import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import DefinitionError, ShapeError, add_error_context
from jitcaffe.formats import FilePath, blob_from_proto, read_text, read_weights, upgrade_net
from jitcaffe.layer_types import layer_type_list
from jitcaffe.layer_types.forks.rcnn import convert_to_built_in_proposal, is_python_proposal
from jitcaffe.net import Net, get_graph
from jitcaffe.net.definition import check_layer_types
from jitcaffe.net.wiring import find_dependencies, select_included_layers, wire_layers
from jitcaffe.proto.caffe_pb2 import TEST, LayerParameter, NetParameter

# These would run code, or read or write files, that the definition names.
_FORBIDDEN_TYPES = {"Python", "Data", "HDF5Data", "HDF5Output", "ImageData", "WindowData"}
_TYPES_WITH_TRAILING_BIAS = {
    "Convolution",
    "ConvolutionDepthwise",
    "Deconvolution",
    "DepthwiseConvolution",
    "InnerProduct",
    "Scale",
}


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    numbered_names = (f"{name}_{number}" for number in itertools.count(1))
    return next(candidate for candidate in itertools.chain([name], numbered_names) if candidate not in used_names)


def _get_declared_inputs(layer: LayerParameter) -> dict[str, Shape | None]:
    if layer.type == "MemoryData":
        param = layer.memory_data_param
        shapes = [(param.batch_size, param.channels, param.height, param.width), (param.batch_size,)]
    else:
        shapes = [tuple(shape.dim) for shape in layer.input_param.shape]
    return dict(zip(layer.top, itertools.cycle(shapes or [None])))  # type: ignore[list-item]


def _convert_to_opencv(layer: LayerParameter) -> Iterator[LayerParameter]:
    """OpenCV has some other defaults, and makes a layer for each top of a Convolution, named after that top."""
    if layer.type == "PriorBox" and not layer.prior_box_param.HasField("clip"):
        layer.prior_box_param.clip = True
    if layer.type == "LRN" and not layer.lrn_param.HasField("alpha"):
        layer.lrn_param.alpha = 1e-4
    if layer.type != "Convolution" or not 0 < len(layer.bottom) == len(layer.top):
        yield layer
        return
    for bottom, top in zip(layer.bottom, layer.top, strict=True):
        part = copy.deepcopy(layer)
        part.name = top
        part.bottom[:] = [bottom]
        part.top[:] = [top]
        yield part


def _prepare_for_inference(original: NetParameter) -> NetParameter:
    param = upgrade_net(original)
    param.state.phase = TEST
    if original.input and not (original.input_shape or original.input_dim):  # Caffe drops these
        param.layer.insert(0, LayerParameter(type="Input", top=original.input))
    return param


class Model:
    """No layer works in place, so that the output of each can be asked for. The plan still fuses them."""

    def __init__(self, definition: FilePath, weights: FilePath | None) -> None:
        self.source = str(definition)
        self.weights_source = str(weights or "")
        self.inputs: dict[str, Shape | None] = {}
        self.layers: list[LayerParameter] = []
        self.aliases: dict[str, str] = {}  # from the names in the definition to those of `layers`
        self.parameters: dict[str, list[np.ndarray]] = {}  # until a net is built, which takes them over
        param = read_text(definition, NetParameter, skips_unknown_fields=True)
        stored: dict[str, deque[list[np.ndarray]]] = defaultdict(deque)
        for name, blobs in read_weights(weights) if weights else ():
            if blobs:
                stored[name].append([blob.data for blob in blobs if blob])
        with add_error_context(self.source):
            self._add_layers(_prepare_for_inference(param), stored)

    def _add_layers(self, param: NetParameter, stored: Mapping[str, deque[list[np.ndarray]]]) -> None:
        layers = [
            convert_to_built_in_proposal(x) if is_python_proposal(x) else x for x in select_included_layers(param)
        ]
        has_forbidden_type = any(layer.type in _FORBIDDEN_TYPES for layer in layers)
        remark = "; only jitcaffe.Net runs Python layers and those that open files" if has_forbidden_type else ""
        check_layer_types(layers, set(layer_type_list()) - _FORBIDDEN_TYPES, remark)
        list(wire_layers(param))  # it reports bottoms that nothing makes
        current_names: dict[str, str] = {}  # from a blob name in the definition to its latest unique name
        blobs: set[str] = set()
        for original_layer in layers:
            stored_arrays = stored[original_layer.name].popleft() if stored[original_layer.name] else []
            stored_arrays = stored_arrays or [blob_from_proto(blob).data for blob in original_layer.blobs]
            original_layer.ClearField("blobs")
            original_layer.ClearField("loss_weight")
            for index, layer in enumerate(_convert_to_opencv(original_layer)):
                layer.bottom[:] = [current_names[name] for name in layer.bottom]
                for position, name in enumerate(layer.top):
                    layer.top[position] = current_names[name] = _make_unique_name(name, blobs)
                    blobs.add(current_names[name])
                if layer.type in ("Input", "MemoryData"):
                    self.inputs |= _get_declared_inputs(layer)
                    continue
                layer.name = _make_unique_name(layer.name, self.parameters)
                self.aliases.setdefault(original_layer.name, layer.name)
                self.parameters[layer.name] = [values.copy() if index else values for values in stored_arrays]
                self.layers.append(layer)
        if not self.layers:
            raise DefinitionError("it has no layers")

    def build(self, shapes: Mapping[str, Shape]) -> Net:
        """`shapes` replace those that the definition declares, on which the sizes of weights may depend."""
        param = NetParameter()
        for name, declared in self.inputs.items():
            if (shape := shapes.get(name, declared)) is None:
                raise DefinitionError(f"{self.source}: input '{name}' has no shape yet; call setInput first")
            inputs = param.layer.add(name=_make_unique_name("_input", self.parameters), type="Input", top=[name])
            inputs.input_param.shape.add(dim=shape)
        param.layer.extend(self.layers)
        net = Net(param, TEST, source=self.source)
        for layer in self.layers:
            if arrays := self.parameters[layer.name]:
                for blob, values in self.match_parameters(net, layer, arrays):
                    blob.data_storage.adopt(values)
                    get_graph(net).loaded_parameters.add(blob)
        self.parameters = {}
        return net

    def match_parameters(
        self, net: Net, layer: LayerParameter, arrays: Sequence[np.ndarray]
    ) -> list[tuple[Blob, np.ndarray]]:
        """Each parameter with its values. As in OpenCV, axes of size 1 do not count, and a bias may be left out."""
        blobs = net.layer_dict[layer.name].blobs
        arrays = list(arrays)
        if layer.type in _TYPES_WITH_TRAILING_BIAS and (len(blobs), len(arrays)) == (2, 1):
            arrays.append(np.zeros(blobs[1].shape, np.float32))
        expected = [blob.shape for blob in blobs]
        actual = [values.shape for values in arrays]
        if _squeeze_shapes(expected) != _squeeze_shapes(actual):
            raise ShapeError(
                f"{self.source}: layer '{layer.name}' ({layer.type}) needs blobs of {expected}, not {actual}"
            )
        return [(blob, values.reshape(blob.shape)) for blob, values in zip(blobs, arrays, strict=True)]

    def find_required_inputs(self, blobs: Collection[str]) -> set[str]:
        dependencies = find_dependencies([(layer.bottom, layer.top) for layer in self.layers], blobs)
        required_names = set(blobs).union(*(self.layers[index].bottom for index in dependencies.layer_indices))
        return required_names & self.inputs.keys()


def _squeeze_shapes(shapes: Sequence[Shape]) -> list[list[int]]:
    return [[size for size in shape if size != 1] for shape in shapes]
