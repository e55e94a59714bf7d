"""Nets as ONNX models."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jitcaffe.errors import DefinitionError
from jitcaffe.export import verification
from jitcaffe.export.dynamic_sizes import NeedsFixedBatch
from jitcaffe.export.graph import onnx
from jitcaffe.export.net_copy import create_exportable_copy, get_default_outputs
from jitcaffe.export.translation import Translation
from jitcaffe.formats import FilePath, atomic_write
from jitcaffe.layer_types.recurrent import Recurrent
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_graph
from jitcaffe.version import __version__

__all__ = ["to_onnx"]

_OPSET, _IR_VERSION = 17, 8


def to_onnx(
    net: Net,
    path: FilePath | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    check: bool = True,
) -> Any:
    """The net's forward pass as an `onnx.ModelProto`, which is also saved if there is a `path`.

    `shapes` resizes inputs, or makes inputs of other blobs. `outputs` names the blobs to end at. With `check`, the
    model must first match the net in ONNX Runtime, which must be installed.
    """
    outputs = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs or get_default_outputs(net)))
    net_copy = create_exportable_copy(net, shapes or {}, outputs)
    model, discontinuous_inputs = translate_net(net_copy, outputs)
    for layer in net_copy.layers:
        if isinstance(layer, Recurrent) and not layer.param.recurrent_param.expose_hidden:
            text = "Layer '%s' starts each run of the model from a state of zeros; expose_hidden lets it carry on"
            logger.warning(text, layer.param.name)
    if check:
        verification.check_model(model, net_copy, outputs, discontinuous_inputs)
    else:
        logger.info("The model is unchecked, as requested.")
    if path is not None:
        with atomic_write(path) as file:
            file.write(model.SerializeToString())
    return model


def translate_net(net: Net, outputs: Sequence[str]) -> tuple[Any, dict[int, list[str]]]:
    """The model of an `create_exportable_copy`, and the tensors that `verification.compare` needs to know of."""
    if 4 * sum(blob.count for layer in net.layers for blob in layer.blobs) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise DefinitionError(
            f"{get_graph(net).source}: the weights do not fit in the 2 GiB that an ONNX file can hold"
        )
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="jitcaffe", producer_version=__version__)
    model.opset_import.add(version=_OPSET)
    model.graph.name = get_graph(net).name or "net"
    with suppress(NeedsFixedBatch):
        return model, Translation(net, has_dynamic_batch=True).fill_graph(model.graph, outputs)
    try:
        discontinuous_inputs = Translation(net, has_dynamic_batch=False).fill_graph(model.graph, outputs)
    except NeedsFixedBatch:
        raise DefinitionError(
            f"{get_graph(net).source}: a layer depends on how many boxes an earlier one finds"
        ) from None
    logger.warning("The model takes one batch size only, since a layer of %s depends on it", get_graph(net).source)
    return model, discontinuous_inputs
