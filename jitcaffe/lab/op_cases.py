"""Test cases for an op, with operand values: from the sample layers, a user's shape, or the layers of a net."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jitcaffe import ops
from jitcaffe.blob import Shape
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.lab.layer_harness import LayerHarness, round_to_float32
from jitcaffe.lab.samples import GEMM_SHAPES, POSITIVE_INPUT_LAYER_TYPES, LayerSample, iterate_samples
from jitcaffe.net import Net, get_graph
from jitcaffe.net_spec import layers, to_proto
from jitcaffe.ops.base import Op, OpFunction
from jitcaffe.ops.custom.array_kernel import flatten_attributes
from jitcaffe.proto.caffe_pb2 import LayerParameter

_SHAPE_SPECIFIC_PARAMS = {"num_output", "kernel_size", "stride"}  # a user's shape does not inherit these from a sample


def get_base_name(operand: str) -> str:
    return operand.partition("[")[0]


class OpCase(NamedTuple):
    """`shapes` covers every operand and its gradient. `inputs` holds the float64 values that the pass reads."""

    function: OpFunction
    shapes: dict[str, Shape]
    attributes: dict[str, Any]
    inputs: dict[str, np.ndarray]
    layer: str = ""

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.shapes if get_base_name(name) in self.function.writes]

    @property
    def size(self) -> int:
        return sum(math.prod(self.shapes[name]) for name in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        shapes = {name: self.shapes[name] for name in (*self.inputs, *self.outputs)}
        return ", ".join(f"{name}={value}" for name, value in (shapes | flatten_attributes(self.attributes)).items())


def compute_reference_outputs(
    op: Op, inputs: Mapping[str, np.ndarray], attributes: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Run the op's NumPy reference. As in a plan, the items of a list operand are named `y[0]`, `y[1]` and so on."""
    arguments: dict[str, Any] = {}
    for name, values in inputs.items():
        if "[" in name:
            arguments.setdefault(get_base_name(name), []).append(values.astype(np.float64))
        else:
            arguments[name] = values.astype(np.float64)
    with np.errstate(all="ignore"):
        results = op.reference(**arguments, **attributes)
    outputs: dict[str, np.ndarray] = {}
    if not isinstance(results, dict):
        results = {op.outputs[0]: results}
    for name, value in results.items():
        if isinstance(value, list):
            outputs |= {f"{name}[{index}]": item for index, item in enumerate(value)}
        else:
            outputs[name] = value
    return outputs


def _create_harness(layer: LayerParameter, sample: LayerSample) -> LayerHarness:
    generator = np.random.default_rng(0)

    def draw_values(shape: Shape) -> np.ndarray:
        return generator.uniform(0.25 if layer.type in POSITIVE_INPUT_LAYER_TYPES else -2, 2, shape)

    bottoms = [
        generator.integers(2, size=shape) if i in sample.labels else draw_values(shape)
        for i, shape in enumerate(sample.bottoms)
    ]
    return LayerHarness(
        layer,
        bottoms,
        sample.tops,
        draw_parameter=draw_values,
        phase=sample.phase,
        in_place=sample.in_place,
        optimise=False,
    )


def _create_definition(sample: LayerSample) -> LayerParameter:
    layer = to_proto(getattr(layers, sample.type)(**sample.params)).layer[0]
    layer.name = sample.type
    return layer


def _iterate_layer_cases(
    function: OpFunction, layer: LayerParameter, sample: LayerSample, name: str = ""
) -> Iterator[OpCase]:
    """Yield a case for each call of the op in `layer`, with the operand values of a forward pass."""
    harness = _create_harness(layer, sample)
    op = function.op
    generator = np.random.default_rng(1)
    harness.load(harness.inputs)
    op_calls = [op_call for op_call in get_graph(harness.net).nodes[-1].reshape().op_calls if op_call.op is op]
    for op_call in op_calls:
        input_blobs = op_call.select_operands(function.reads)
        with use_device(None):  # so that every device is given the same values
            if not all(blob in harness.input_blobs for blob in input_blobs.values()):
                harness.forward()
            inputs = {
                name: round_to_float32(blob.read()).reshape(op_call.shapes[name]) for name, blob in input_blobs.items()
            }
        for gradient in op_call.select_operands(function.reads, "d"):
            inputs[gradient] = round_to_float32(generator.uniform(-2, 2, op_call.shapes[gradient[1:]]))
        shapes = op_call.shapes | {"d" + name: shape for name, shape in op_call.shapes.items()}
        if (case := OpCase(function, shapes, op_call.attributes, inputs, name)).outputs:
            yield case


def _create_gemm_case(m: int, n: int, k: int) -> OpCase:
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n)}
    generator = np.random.default_rng(0)
    inputs = {name: round_to_float32(generator.uniform(-2, 2, shapes[name])) for name in "ab"}
    return OpCase(ops.gemm.forward, dict(shapes), {}, inputs)


@cache
def get_samples_by_op() -> dict[Op, list[tuple[LayerSample, dict[str, Any]]]]:
    """Map each op to the samples that declare it, each with the op's attributes there."""
    samples_by_op: dict[Op, list[tuple[LayerSample, dict[str, Any]]]] = {}
    for sample in iterate_samples():
        op_calls = get_graph(_create_harness(_create_definition(sample), sample).net).nodes[-1].reshape().op_calls
        for op, attributes in {op_call.op: op_call.attributes for op_call in op_calls}.items():
            samples_by_op.setdefault(op, []).append((sample, attributes))
    return samples_by_op


def create_edge_cases(function: OpFunction) -> list[OpCase]:
    if function.op is ops.gemm:
        return [_create_gemm_case(*sizes) for sizes in GEMM_SHAPES]
    op_samples = get_samples_by_op().get(function.op, ())
    return [
        case for sample, _ in op_samples for case in _iterate_layer_cases(function, _create_definition(sample), sample)
    ]


def create_shape_cases(function: OpFunction, shape: Sequence[Any], params: Mapping[str, Any]) -> list[OpCase]:
    """`shape` is a bottom's, or a list with each bottom's. `params` are the layer's, as NetSpec takes them."""
    if function.op is ops.gemm:
        if len(shape) != 3 or params or min(shape) < 1:
            raise DefinitionError("the shape of a GEMM is (M, N, K), and it has no other attributes")
        return [_create_gemm_case(*shape)]
    if function.op not in get_samples_by_op():
        raise DefinitionError(f"there is no sample layer for {function.op}")
    simplest_sample, _ = get_samples_by_op()[function.op][0]
    is_list = bool(shape) and isinstance(shape[0], Sequence)
    bottoms = tuple(map(tuple, shape)) if is_list else (tuple(shape),) * len(simplest_sample.bottoms)
    if any(size < 1 for op_call in bottoms for size in op_call):
        raise DefinitionError(f"each size must be above 0, but the shape is {shape}")
    if "convolution_param" in simplest_sample.params:
        params = {"convolution_param": params}
    inherited_params = {
        name: value for name, value in simplest_sample.params.items() if name not in _SHAPE_SPECIFIC_PARAMS
    }
    sample = simplest_sample._replace(bottoms=bottoms, params=inherited_params | dict(params))
    return list(_iterate_layer_cases(function, _create_definition(sample), sample))


def iterate_net_cases(function: OpFunction, net: Net) -> Iterator[OpCase]:
    """Yield cases for the layers of `net` that declare the op, at their current shapes and with random values."""
    net.reshape()
    for layer_node in get_graph(net).nodes:
        if any(op_call.op.name == function.op.name for op_call in layer_node.reshape().op_calls):
            layer = LayerParameter()
            layer.CopyFrom(layer_node.param)
            for field in "include", "exclude", "param", "loss_weight", "propagate_down":
                layer.ClearField(field)
            bottoms = tuple(blob.shape for blob in layer_node.bottoms)
            labels = type(layer_node.layer).label_bottoms
            sample = LayerSample(layer.type, bottoms, {}, labels, len(layer_node.tops), layer.phase)
            yield from _iterate_layer_cases(function, layer, sample, layer.name)
