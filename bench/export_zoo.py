"""Export each DIRECTORY/NAME/deploy.prototxt, and check it in ONNX Runtime.

    python bench/export_zoo.py DIRECTORY [NAME...]

A net uses the weights in its directory, or else random ones. It is exported at batch size 1, and checked at batch
size 2 if its batch axis is dynamic.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import jitcaffe
from jitcaffe.export import translate_net, verification
from jitcaffe.export.net_copy import create_exportable_copy, get_default_outputs
from jitcaffe.layer_types.recurrent import Recurrent


def write_random_weights(net):
    """Write weights that keep activations near 1 through a deep net, and positive variances."""
    rng = np.random.default_rng(0)
    is_detector = any(layer.type == "DetectionOutput" for layer in net.layers)
    bias_range = 6 if is_detector else 0.2  # large biases produce some detections
    for layer in net.layers:
        for index, blob in enumerate(layer.blobs):
            values = rng.random(blob.shape, np.float32)
            if "Convolution" in layer.type or layer.type in ("InnerProduct", "Deconvolution", "Embed", "LSTM"):
                value_range = 4 / np.sqrt(blob.count / blob.shape[0]) if len(blob.shape) > 1 else bias_range
                blob.write((values - 0.5) * value_range)
            else:
                is_shift = (layer.type, index) in (("BatchNorm", 0), ("Scale", 1), ("BN", 1), ("BN", 2))
                blob.write(0.2 * (values - 0.5) if is_shift else 0.7 + 0.4 * values)


def check_export(directory):
    net = jitcaffe.Net(directory / "deploy.prototxt", jitcaffe.TEST)
    if weights := next(directory.glob("*.caffemodel*"), None):
        net.copy_from(weights)
    else:
        write_random_weights(net)
    outputs = get_default_outputs(net)
    is_recurrent = any(isinstance(layer, Recurrent) for layer in net.layers)
    shapes = {name: (1, *net.blobs[name].shape[1:]) for name in net.inputs if not is_recurrent}
    net = create_exportable_copy(net, shapes, outputs)
    model, discontinuous_inputs = translate_net(net, outputs)
    onnx.checker.check_model(model)
    has_dynamic_batch = bool(model.graph.input[0].type.tensor_type.shape.dim[0].dim_param)
    if has_dynamic_batch:
        for blob in map(net.blobs.get, net.inputs):
            blob.reshape(2 * blob.shape[0], *blob.shape[1:])
    max_error = verification.compare_outputs(
        model, net, outputs, verification.create_random_inputs(net), discontinuous_inputs
    )
    first_output = net.blobs[outputs[0]].read()
    description = f"{'trained' if weights else 'random'} weights, {'dynamic' if has_dynamic_batch else 'fixed'} batch"
    distinct_count = len(np.unique(first_output))
    return (
        f"{max_error:.1e}  {description}; {outputs[0]} is {first_output.shape}, with {distinct_count} distinct values"
    )


if __name__ == "__main__":
    directories = [path.parent for path in sorted(Path(sys.argv[1]).glob("*/deploy.prototxt"))]
    if names := sys.argv[2:]:
        directories = [directory for directory in directories if directory.name in names]
    failure_count = 0
    for directory in directories:
        try:
            print(f"{directory.name:22}{check_export(directory)}", flush=True)
        except jitcaffe.Error as error:
            failure_count += 1
            print(f"{directory.name:22}FAILED: {error}", flush=True)
    print(f"{len(directories) - failure_count} passed, {failure_count} failed")
    sys.exit(bool(failure_count) or not directories)
