"""From the ops that a net's layers declare to an ONNX graph."""

import inspect
from collections.abc import Sequence
from typing import Any

from jitcaffe import ops
from jitcaffe.blob import Blob, Shape
from jitcaffe.export import convolution_pooling, data_movement, detection, fork_ops, pointwise, recurrence  # noqa: F401  (rules)
from jitcaffe.export.dynamic_sizes import DynamicSize, NeedsFixedBatch
from jitcaffe.export.graph import Graph, Tensor
from jitcaffe.export.rules import layer_rules, op_rules
from jitcaffe.export.tracing import trace_net
from jitcaffe.layer_types.layer import is_python_layer
from jitcaffe.net import Net, get_graph
from jitcaffe.net.graph import LayerNode
from jitcaffe.ops import forks
from jitcaffe.plan.trace import OpCall
from jitcaffe.storage import Storage

_DISCONTINUOUS_OPS = (
    ops.threshold,
    ops.top_k,
    ops.take,
    forks.suppress,
    forks.region_pool,
    forks.position_sensitive_pool,
)


def get_unsupported_reason(node: LayerNode) -> str | None:
    """Why the layer cannot be exported, if it cannot."""
    if is_python_layer(node.layer) and type(node.layer) not in layer_rules:
        return "its forward pass is Python code" if node.bottoms else "it makes data; a deploy net has Input layers"
    if type(node.layer).is_loss:
        return "it is a loss, which a deploy net leaves out"
    op_calls = node.layer._get_trace().op_calls
    if any(call.op is forks.suppress and call.attributes["rule"].decay != 1 for call in op_calls):
        return "ONNX's NonMaxSuppression has no eta"
    missing = {call.op.name: None for call in op_calls if call.op not in op_rules}
    return f"ONNX has no equal of {' and '.join(missing)}" if missing else None


def _is_discontinuous(call: OpCall) -> bool:
    """Whether a rounding error in an input can change an output by a lot."""
    return call.op in _DISCONTINUOUS_OPS or call.attributes.get("shows_choices", False)


class Translation:
    """Values are kept by storage, so blobs that share memory in the net share a tensor here."""

    def __init__(self, net: Net, has_dynamic_batch: bool) -> None:
        self._net = net
        self._graph = Graph(get_graph(net).blob_names)
        self._values: dict[Storage, Tensor] = {}
        self._views: dict[tuple[str, Shape], Tensor] = {}
        self._discontinuous_inputs: dict[int, list[Tensor]] = {}
        calls_by_layer, self._shapes = trace_net(net, has_dynamic_batch)
        self._inputs = {name: Tensor(self._graph, name, self._shapes[net.blobs[name]]) for name in net.inputs}
        self._values |= {net.blobs[name].data_storage: tensor for name, tensor in self._inputs.items()}
        for index, (node, op_calls) in enumerate(zip(get_graph(net).nodes, calls_by_layer, strict=True)):
            self._graph.scope = node.param.name
            if any(map(_is_discontinuous, op_calls)):
                self._discontinuous_inputs[index] = list(map(self._read_blob, node.bottoms))
            results = list(map(self._apply, op_calls))
            if rule := layer_rules.get(type(node.layer)):
                for top, tensor in zip(node.tops, rule(**results[-1]), strict=False):
                    self._values[top.data_storage] = tensor.with_shape(self._shapes[top])
            for top in node.tops:
                self._read_blob(top)

    def fill_graph(self, graph_proto: Any, outputs: Sequence[str]) -> dict[int, list[str]]:
        """Fill `graph_proto`, and return the input tensors of each discontinuous layer, by layer index.

        The last value of each blob takes the blob's name, unless an input or another blob has claimed it.
        """
        net = self._net
        names = {name: name for name in self._inputs}
        output_shapes = {}
        for name in outputs:
            self._graph.scope = name
            tensor = self._read_blob(net.blobs[name])
            if tensor.name in names or tensor.value is not None:
                tensor = tensor.apply("Identity").with_shape(tensor.sizes)
            names[tensor.name] = self._graph.new_name("output") if name in self._inputs else name
            output_shapes[names[tensor.name]] = self._get_dimensions(tensor.sizes, name)
        for name, blob in net.blobs.items():
            if name not in outputs and name not in self._inputs:
                names.setdefault(self._read_blob(blob).name, name)
        input_shapes = {name: self._get_dimensions(tensor.sizes, name) for name, tensor in self._inputs.items()}
        self._graph.finish(graph_proto, input_shapes, output_shapes, names)
        return {
            index: [names.get(x.name, x.name) for x in inputs] for index, inputs in self._discontinuous_inputs.items()
        }

    def _get_dimensions(self, shape: Shape, name: str) -> list[int | str]:
        batch = next(iter(self._inputs.values())).sizes[:1] if self._inputs else ()
        dimensions: list[int | str] = list(shape)
        for axis, size in enumerate(shape):
            if isinstance(size, DynamicSize):
                dimensions[axis] = "batch" if (size,) == batch else f"{name}_size_{axis}"
        return dimensions

    def _read_blob(self, blob: Blob) -> Tensor:
        return self._read(blob, self._shapes[blob])

    def _read(self, blob: Blob, shape: Shape) -> Tensor:
        """What no op has written, such as a parameter, is a constant."""
        if blob.data_storage not in self._values:
            if any(isinstance(size, DynamicSize) for size in shape):
                raise NeedsFixedBatch
            self._values[blob.data_storage] = self._graph.constant(blob.read())
        tensor = self._values[blob.data_storage]
        if (tensor.name, shape) not in self._views:
            self._views[tensor.name, shape] = tensor.reshape(*shape)
        return self._views[tensor.name, shape]

    def _apply(self, call: OpCall) -> dict[str, Tensor]:
        op = call.op
        rule = op_rules[op]
        arguments = dict(call.attributes)
        if op is ops.copy and call.blobs["x"].data_storage is call.blobs["y"].data_storage:
            return {}
        for name, blob in call.select_operands(op.inputs).items():
            tensor = self._read(blob, call.shapes[name])
            operand_name, is_item, _ = name.partition("[")
            arguments[operand_name] = [*arguments.get(operand_name, ()), tensor] if is_item else tensor
        extras = {"graph": self._graph, "shapes": call.shapes}
        rule_parameters = inspect.signature(rule).parameters
        results = rule(**arguments, **{name: extra for name, extra in extras.items() if name in rule_parameters})
        results = results if isinstance(results, dict) else {op.outputs[0]: results}
        for name, tensor in results.items():
            if tensor.is_as_declared:
                tensor = tensor.with_shape(call.shapes[name])
            elif op.forward.is_elementwise and tensor.shape is None:
                tensor = tensor.with_shape(call.shapes[op.inputs[0]])
            if name in call.blobs:
                self._values[call.blobs[name].data_storage] = tensor
        return results
