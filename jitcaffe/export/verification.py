"""Compares an exported model, run in ONNX Runtime, with its net."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitcaffe import ops
from jitcaffe.errors import DataError, import_optional
from jitcaffe.layer_types.forks.bases import DetectionLayer
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_graph
from jitcaffe.ops import forks

TOLERANCE = 1e-3  # of an output's largest magnitude
_SKIP_OPTIONS = "-nocheck or check=False"


def check_model(
    model: Any, net: Net, outputs: Sequence[str], discontinuous_inputs: Mapping[int, Sequence[str]]
) -> None:
    """Compare `model` with `net` on random input, and log which of the `outputs` that comparison has checked."""
    max_difference = compare_outputs(model, net, outputs, create_random_inputs(net), discontinuous_inputs)
    for name in outputs:
        values = net.blobs[name].read()
        if values.size and not np.isfinite(values).any():
            cause = f"on random input, '{name}' holds only NaN or infinity, so the model cannot be checked"
            raise DataError(
                f"{get_graph(net).source}: {cause}; inspect the weights, or skip the check with {_SKIP_OPTIONS}"
            )
    unchecked_outputs = [name for name in outputs if _is_trivial(net, name)]
    if not unchecked_outputs:
        logger.info("ONNX Runtime agrees: on random input, the largest relative difference is %.1e.", max_difference)
    for name in unchecked_outputs:
        logger.warning("Output '%s' is unchecked: on random input, it holds only zeros or no detections.", name)


def _is_trivial(net: Net, output: str) -> bool:
    """Whether the output's last value is one that a wrong model would be likely to give as well."""
    values = net.blobs[output].read()
    if any(isinstance(layer, DetectionLayer) and output in layer.param.top for layer in net.layers):
        # Without a detection, SSD's and YOLO's rows are an image index and -1s.
        return not values.size or (values.ndim == 4 and bool(np.all(values[..., 1] < 0)))
    return not values.any()


def run_model(model: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    runtime = import_optional("onnxruntime", f"checking an export, unless skipped with {_SKIP_OPTIONS},", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    try:
        session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return session.run(None, {graph_input.name: inputs[graph_input.name] for graph_input in session.get_inputs()})
    except Exception as error:  # its errors have no base class of their own
        raise DataError(f"ONNX Runtime cannot run the exported model: {error}") from error


def create_random_inputs(net: Net) -> dict[str, np.ndarray]:
    """Values in [0, 1), which are valid indices too. Sequence flags and image sizes get meaningful values."""
    random = np.random.default_rng(0)
    inputs = {name: random.random(net.blobs[name].shape, np.float32) for name in net.inputs}
    inputs_by_storage = {net.blobs[name].data_storage: values for name, values in inputs.items()}
    calls = (call for node in get_graph(net).nodes for call in node.reshape().op_calls)
    for op, blobs, shapes, attributes in calls:
        if op is ops.recurrence and (flags := inputs_by_storage.get(blobs["cont"].data_storage)) is not None:
            flags[:1], flags[1:] = 0, 1
        if op is forks.decode_anchors and (sizes := inputs_by_storage.get(blobs["sizes"].data_storage)) is not None:
            images, _, rows, columns = shapes["offsets"]
            sizes.reshape(images, -1)[:, :3] = rows * attributes["stride"], columns * attributes["stride"], 1
    return inputs


def compute_relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The maximum error over the maximum of `abs(expected)`. NaN and infinity must be at the same indices."""
    if actual.shape != expected.shape:
        return np.inf
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return np.inf
    max_error = np.abs(actual[is_finite] - expected[is_finite]).max(initial=0)
    return float(np.nan_to_num(max_error / (np.abs(expected[is_finite]).max(initial=0) or 1), nan=np.inf))


def compare_outputs(
    model: Any,
    net: Net,
    outputs: Sequence[str],
    inputs: Mapping[str, np.ndarray],
    discontinuous_inputs: Mapping[int, Sequence[str]] | None = None,
) -> float:
    """The largest difference of any output. Raises if it is beyond the tolerance.

    A rounding error can reorder detections or move a maximum. `discontinuous_inputs` names the input tensors of
    such layers, by layer index. These are compared too, and the net then continues from the model's values.
    """
    discontinuous_inputs = discontinuous_inputs or {}
    produced_names = {name for node in model.graph.node for name in node.output}
    output_names = [output.name for output in model.graph.output]
    input_names = {name for names in discontinuous_inputs.values() for name in names}
    probes = sorted((produced_names & input_names).difference(output_names))
    for name in probes:
        model.graph.output.add(name=name)
    try:
        actual = dict(zip(output_names + probes, run_model(model, inputs), strict=True))
    finally:
        del model.graph.output[len(output_names) :]
    for name, values in inputs.items():
        net.blobs[name].reshape(values.shape)
        net.blobs[name].write(values)
    start = 0
    differences = []
    for index, names in discontinuous_inputs.items():
        net._forward(start, index - 1)
        start = index
        for name, blob in zip(names, get_graph(net).nodes[index].bottoms, strict=True):
            if name in actual:
                differences.append(_check_difference(actual[name], blob.read(), name, net))
                blob.write(actual[name])
    net._forward(start, len(net.layers) - 1)
    pairs = zip(output_names, outputs, strict=True)
    return max(
        differences + [_check_difference(actual[output], net.blobs[name].read(), name, net) for output, name in pairs]
    )


def _check_difference(actual: np.ndarray, expected: np.ndarray, name: str, net: Net) -> float:
    if (relative_difference := compute_relative_difference(actual, expected)) > TOLERANCE:
        shapes = f"has shape {actual.shape}, not {expected.shape}"
        cause = (
            shapes if actual.shape != expected.shape else f"is off by {relative_difference:.2g} of its largest value"
        )
        raise DataError(f"{get_graph(net).source}: in ONNX Runtime, on random input, the exported '{name}' {cause}")
    return relative_difference
