"""Run nets with random weights through `jitcaffe.dnn` and OpenCV 4, compare their outputs, and time both.

    python bench/beside_opencv.py /path/to/opencv4/python zoo/*/deploy.prototxt [--seconds 2]

The exit status is 1 if jitcaffe fails on a net, or differs from OpenCV. If OpenCV cannot run a net, jitcaffe's
outputs only need to be finite.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TOLERANCE = 1e-3  # of the largest magnitude
ROUND_COUNT = 3  # the engines alternate, so that background load affects both


def write_random_model(prototxt, directory):
    """Write inputs, and weights that keep activations near 1. Return the names of the layers to compare."""
    import jitcaffe

    net = jitcaffe.Net(prototxt, jitcaffe.TEST)
    rng = np.random.default_rng(0)
    for name, blobs in net.params.items():
        layer_type = net.layer_dict[name].type
        for index, blob in enumerate(blobs):
            values = rng.random(blob.shape, np.float32)
            if layer_type in ("BatchNorm", "BN", "Scale", "Normalize"):
                is_shift = index in {"BatchNorm": (0,), "BN": (1, 2), "Scale": (1,)}.get(layer_type, ())
                blob.write((values - 0.5) / 5 if is_shift else 0.7 + values / 2)
            else:
                value_range = math.sqrt(18 * blob.shape[0] / blob.count) if blob.shape[1:] else 0.2
                blob.write((values - 0.5) * value_range)
    for name in net.params:
        if name.endswith("mbox_conf") and len(net.params[name]) > 1:  # so that an SSD has confident detections
            net.params[name][1].write(rng.normal(0, 1.5, net.params[name][1].shape))
    net.save(directory / "weights.caffemodel")
    names = net.inputs or net.top_names[net._layer_names[0]]
    inputs = {name: rng.random(net.blobs[name].shape, np.float32) for name in names}
    if "im_info" in inputs:
        inputs["im_info"][:] = *inputs["data"].shape[2:], 1
    np.savez(directory / "inputs.npz", **inputs)
    # A saturated Softmax or Sigmoid would hide differences, so the last layer with weights is compared too.
    dnn_net = jitcaffe.dnn.readNetFromCaffe(prototxt)
    return [*dnn_net.getUnconnectedOutLayersNames(), dnn_net.getLayer(list(net.params)[-1]).name]


def write_opencv_definition(prototxt, directory):
    """Return the path of a definition with Axpy's last two bottoms swapped, since OpenCV 4 reverses them."""
    from jitcaffe import formats

    net = formats.read_net(prototxt)
    axpy_layers = [layer for layer in net.layer if layer.type == "Axpy"]
    if not axpy_layers:
        return prototxt
    for layer in axpy_layers:
        layer.bottom[1], layer.bottom[2] = layer.bottom[2], layer.bottom[1]
    formats.write_text(directory / "net.prototxt", net)
    return directory / "net.prototxt"


def load_model(dnn, prototxt, directory):
    """Return a function that sets the inputs, and returns the outputs of the named layers."""
    net = dnn.readNetFromCaffe(prototxt, str(directory / "weights.caffemodel"))
    inputs = dict(np.load(directory / "inputs.npz"))

    def run(*names):
        for name, values in inputs.items():
            net.setInput(values, name)
        return net.forward(*names)

    return run


def measure_min_seconds(run, duration):
    times = [math.inf]
    end = time.perf_counter() + duration
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def run_as_opencv_worker(prototxt, directory, duration, *names):
    """Save the outputs of the layers `names`, or without any, print the time of a pass."""
    import cv2

    if names:
        np.savez(Path(directory, "outputs.npz"), *load_model(cv2.dnn, prototxt, Path(directory))(names))
    else:
        print(measure_min_seconds(load_model(cv2.dnn, prototxt, Path(directory)), float(duration)))


def compute_error(actual, expected):
    if actual.shape != expected.shape:
        return math.inf
    if actual.shape[:2] + actual.shape[3:] == (1, 1, 7):  # detections with nearly equal scores may be reordered
        distances = np.abs(actual[0, 0, :, None] - expected[0, 0]).max(2) / np.abs(expected[0, 0]).max(1, initial=1)
        return max(distances.min(0).max(), distances.min(1).max(), np.abs(actual - expected)[..., [0, 2]].max())
    return np.abs(actual - expected).max() / (np.abs(expected).max() or 1)


def compare_net(python, prototxt, duration, directory):
    """Return a line of the table, and whether the net passed."""
    import jitcaffe

    def run_opencv(*names):
        command = [python, __file__, "--as-opencv", definition, directory, str(duration / ROUND_COUNT), *names]
        return subprocess.run(command, capture_output=True, text=True, cwd=directory)

    names = write_random_model(prototxt, directory)
    definition = write_opencv_definition(prototxt, directory)
    outputs = load_model(jitcaffe.dnn, prototxt, directory)(names)
    if (attempt := run_opencv(*names)).returncode:
        message = attempt.stderr.rpartition("error:")[2].strip()[:80]
        return f"OpenCV fails: {message!r}", all(np.isfinite(output).all() for output in outputs)
    error = np.max(list(map(compute_error, outputs, np.load(directory / "outputs.npz").values())))
    line = f"{error:14.1e}"
    if duration:
        run = load_model(jitcaffe.dnn, prototxt, directory)
        run()
        rounds = [
            (float(run_opencv().stdout), measure_min_seconds(run, duration / ROUND_COUNT)) for _ in range(ROUND_COUNT)
        ]
        opencv_seconds, jitcaffe_seconds = np.min(rounds, 0)
        line += f"{opencv_seconds * 1e3:12.2f}{jitcaffe_seconds * 1e3:13.2f}{opencv_seconds / jitcaffe_seconds:9.2f}x"
    return line, error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="an interpreter that has OpenCV 4")
    parser.add_argument("prototxts", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=0, help="timing duration per net and engine (default: 0)")
    options = parser.parse_args()
    header = f"{'net':24}{'difference':>14}"
    if options.seconds:
        header += f"{'OpenCV ms':>12}{'jitcaffe ms':>13}{'speed-up':>10}"
    print(header)
    failure_count = 0
    for path in options.prototxts:
        with tempfile.TemporaryDirectory() as directory:
            line, passed = compare_net(options.python, str(path.resolve()), options.seconds, Path(directory))
        print(f"{path.resolve().parent.name:24}{line}{'' if passed else '  FAILED'}", flush=True)
        failure_count += not passed
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(run_as_opencv_worker(*sys.argv[2:]) if sys.argv[1:2] == ["--as-opencv"] else main())
