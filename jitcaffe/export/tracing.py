"""The op calls that a net's layers declare, with a `DynamicSize` for each size that follows the batch or box count."""

from typing import NamedTuple

from jitcaffe.blob import Blob, Shape
from jitcaffe.errors import Error
from jitcaffe.export.dynamic_sizes import NeedsFixedBatch, mark_dynamic_sizes
from jitcaffe.layer_types.forks.bases import DetectionLayer
from jitcaffe.net import Net, get_graph
from jitcaffe.plan.trace import OpCall

_BOX_COUNT = 53  # any number would do, but one that is no common batch size keeps the two apart


class Trace(NamedTuple):
    calls_by_layer: list[list[OpCall]]
    shapes: dict[Blob, Shape]


def _trace_at_shapes(net: Net, inputs: dict[str, Shape], box_count: int) -> Trace:
    for name, shape in inputs.items():
        net.blobs[name].reshape(shape)
    calls_by_layer = []
    for node in get_graph(net).nodes:
        calls_by_layer.append(node.reshape().op_calls)
        for top in node.tops if isinstance(node.layer, DetectionLayer) else ():
            top.reshape(*top.shape[:-2], box_count, top.shape[-1])
    return Trace(calls_by_layer, {blob: blob.shape for blob in get_graph(net).blobs})


def trace_net(net: Net, has_dynamic_batch: bool) -> Trace:
    """The net is traced at two batch sizes, and left at its original shapes."""
    original_shapes = {name: net.blobs[name].shape for name in net.inputs}
    doubled = {
        name: (2 * shape[0], *shape[1:]) for name, shape in original_shapes.items() if shape and has_dynamic_batch
    }
    try:
        try:
            doubled_trace = _trace_at_shapes(net, doubled, 2 * _BOX_COUNT)
        finally:
            original_trace = _trace_at_shapes(net, original_shapes, _BOX_COUNT)
    except Error:
        raise NeedsFixedBatch from None
    for calls, doubled_calls in zip(original_trace.calls_by_layer, doubled_trace.calls_by_layer, strict=True):
        if [call.op for call in calls] != [call.op for call in doubled_calls]:
            raise NeedsFixedBatch
        calls[:] = (
            a._replace(
                shapes=mark_dynamic_sizes(a.shapes, b.shapes), attributes=mark_dynamic_sizes(a.attributes, b.attributes)
            )
            for a, b in zip(calls, doubled_calls, strict=True)
        )
    return Trace(original_trace.calls_by_layer, mark_dynamic_sizes(original_trace.shapes, doubled_trace.shapes))
