"""Moving a net's parameters from and to files and other nets. Layers are matched by name."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.formats import FilePath, StoredBlob, read_weights, write_weights, write_weights_hdf5
from jitcaffe.logs import logger
from jitcaffe.net.graph import LayerNode, NetGraph
from jitcaffe.net.wiring import find_dependencies
from jitcaffe.proto.caffe_pb2 import FillerParameter

_MISMATCH_ADVICE = "rename the layer to learn its parameters afresh"
_MAX_LISTED_NAMES = 12
_DETERMINISTIC_FILLERS = {"constant", "bilinear"}


def _match_parameters[T: (Blob, StoredBlob)](
    graph: NetGraph, layers: Iterable[tuple[str, Sequence[T | None]]], source: str
) -> Iterator[tuple[Blob, T]]:
    nodes_by_name = {node.param.name: node for node in reversed(graph.nodes)}
    owned = {learnable.blob for learnable in graph.learnables}
    for name, source_blobs in layers:
        if (node := nodes_by_name.get(name)) is None:
            continue
        own_blobs = node.layer.blobs
        pairs = list(itertools.zip_longest(own_blobs, source_blobs))
        if len(source_blobs) > len(own_blobs) or any(
            blob in owned and source_blob is None for blob, source_blob in pairs
        ):
            count = sum(blob is not None for blob in source_blobs)
            raise DefinitionError(
                f"{node.label}: it has {len(own_blobs)} parameters, but {count} in {source}; {_MISMATCH_ADVICE}"
            )
        for index, (blob, source_blob) in enumerate(pairs):
            if source_blob is not None:
                if not (
                    source_blob.fits(blob.shape)
                    if isinstance(source_blob, StoredBlob)
                    else source_blob.shape == blob.shape
                ):
                    shapes = f"shape {blob.shape}, but {source_blob.shape} in {source}"
                    raise ShapeError(f"{node.label}: parameter {index} has {shapes}; {_MISMATCH_ADVICE}")
                yield blob, source_blob


def load_weights(graphs: Sequence[NetGraph], paths: Iterable[FilePath]) -> None:
    """Load each of `paths` into all `graphs`, and warn of the first graph's layers that remain unloaded.

    Each file must match some layer. A file whose shapes do not match a graph leaves that graph unchanged.
    """
    paths = list(paths)
    main_graph = graphs[0]
    for path in paths:
        if not sum(_load_file(graph, path) for graph in graphs) and main_graph.learnables:
            file_layers = _format_names([name for name, blobs in read_weights(path) if blobs]) or "none"
            net_layers = _format_names([node.param.name for node in main_graph.nodes if node.layer.blobs])
            cause = f"its layers with parameters are {file_layers}, and the net's are {net_layers}"
            raise DefinitionError(f"{path} has weights that match no layer of {main_graph.source}: {cause}")
    loaded_storages = {blob.data_storage for blob in main_graph.loaded_parameters}
    unloaded_names = [
        node.param.name
        for node in main_graph.nodes
        if any(blob.data_storage not in loaded_storages for blob in node.layer.blobs)
    ]
    if unloaded_names and (files := ", ".join(map(str, paths))):
        logger.warning("These layers are not in %s, and stay as initialised: %s", files, _format_names(unloaded_names))


def require_learned_weights(graph: NetGraph, source: str, outputs: Collection[str] | None = None) -> None:
    """Raise unless every learned parameter on which the blobs `outputs` depend has been loaded.

    `source` names the weight files, and is empty if there are none. `outputs` defaults to all blobs.
    """
    loaded_storages = {blob.data_storage for blob in graph.loaded_parameters}
    for node in graph.nodes:
        if node.has_inline_weights or _has_fixed_parameters(node):
            loaded_storages.update(blob.data_storage for blob in node.layer.blobs)
    required_nodes = graph.nodes
    if outputs is not None:
        dependencies = find_dependencies(graph.get_connections(), outputs)
        required_nodes = [graph.nodes[index] for index in dependencies.layer_indices]
    missing_names = [
        node.param.name
        for node in required_nodes
        if any(blob.data_storage not in loaded_storages for blob in node.layer.blobs)
    ]
    if not missing_names:
        return
    cause = f"these layers have no weights in {source}" if source else "no weights were given for these layers"
    advice = "Layers are matched by name. One that is not learned needs lr_mult: 0 and a constant or bilinear filler"
    raise DefinitionError(f"{graph.source}: {cause}: {_format_names(missing_names)}. {advice}")


def _has_fixed_parameters(node: LayerNode) -> bool:
    """Whether the definition alone determines the parameters' values, as in a frozen bilinear Deconvolution.

    `lr_mult: 0` is not enough, since fine-tuned nets also freeze layers that were learned earlier.
    """
    specs = node.param.param
    if len(specs) < len(node.layer.blobs) or any(spec.lr_mult for spec in specs):
        return False
    if node.param.type == "Python":  # its `setup` takes the place of a filler
        return True
    fillers = {
        field.name: value
        for layer_field, message in node.param.ListFields()
        if layer_field.name.endswith("_param") and layer_field.message_type
        for field, value in message.ListFields()
        if isinstance(value, FillerParameter)
    }
    has_weight_filler = bool(fillers.keys() - {"bias_filler"})
    return has_weight_filler and all(filler.type in _DETERMINISTIC_FILLERS for filler in fillers.values())


def _load_file(graph: NetGraph, path: FilePath) -> int:
    pairs = list(_match_parameters(graph, read_weights(path), str(path)))
    for blob, stored in pairs:
        blob.data_storage.adopt(stored.data)
        if stored.diff is not None:
            blob.diff_storage.adopt(stored.diff)
        graph.loaded_parameters.add(blob)
    return len(pairs)


def _format_names(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(f"'{name}'" for name in names[:_MAX_LISTED_NAMES]) + suffix


def share_weights(graph: NetGraph, owner: NetGraph) -> None:
    layers = [(node.param.name, node.layer.blobs) for node in owner.nodes]
    for blob, source_blobs in list(_match_parameters(graph, layers, "the other net")):
        blob.share_data(source_blobs)


def _read_parameters(node: LayerNode, with_diffs: bool) -> list[StoredBlob]:
    return [StoredBlob(blob.read(), blob.read_diff() if with_diffs else None) for blob in node.layer.blobs]


def save_weights(graph: NetGraph, path: FilePath, with_diffs: bool) -> None:
    write_weights(path, graph.name, [(node.param, _read_parameters(node, with_diffs)) for node in graph.nodes])


def save_weights_hdf5(graph: NetGraph, path: FilePath, with_diffs: bool) -> None:
    owned = {learnable.blob for learnable in graph.learnables}

    def read_owned_parameters(node: LayerNode) -> list[StoredBlob | None]:
        pairs = zip(node.layer.blobs, _read_parameters(node, with_diffs), strict=True)
        return [stored if blob in owned else None for blob, stored in pairs]

    write_weights_hdf5(path, [(node.param, read_owned_parameters(node)) for node in graph.nodes])
