"""`jitcaffe predict`."""

import argparse
import os
from pathlib import Path

import numpy as np

from jitcaffe.cli.device_flags import use_flagged_device
from jitcaffe.cli.flags import parse_positive_int
from jitcaffe.cli.net_flags import add_trained_net_flags, load_trained_net
from jitcaffe.cli.shared_flags import add_flag
from jitcaffe.data.image_codec import encode_image, read_image
from jitcaffe.data.listings import read_class_names
from jitcaffe.errors import DataError, DefinitionError
from jitcaffe.formats import atomic_write, open_for_reading, read_blob
from jitcaffe.logs import logger
from jitcaffe.tables import escape_control_characters
from jitcaffe.visualization.predictions import Predictor, draw_boxes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    add_trained_net_flags(parser)
    parser.add_argument(
        "--mean", metavar="B,G,R|FILE", default="0", help="numbers, a .binaryproto or a .npy to subtract"
    )
    parser.add_argument("--scale", metavar="X", type=float, default=1, help="multiplies the values after that")
    parser.add_argument("--rgb", action="store_true", help="the net takes RGB, not BGR")
    parser.add_argument("--labels", metavar="FILE", help="the classes' names, one a line")
    parser.add_argument("--blob", metavar="NAME", default="", help="the output to read, if there are several")
    parser.add_argument("--top", metavar="N", type=parse_positive_int, default=5, help="classes to list (default: 5)")
    parser.add_argument(
        "--threshold", metavar="X", type=float, default=0.5, help="the minimum score of a box (default: 0.5)"
    )
    parser.add_argument("--output", metavar="PATH", help="the image with boxes to write, or a directory for several")
    add_flag(parser, "gpu", metavar="N", help="the GPU to run on (default: the CPU)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.gpu:
        use_flagged_device(arguments)
    net, _ = load_trained_net(arguments, [arguments.blob] if arguments.blob else None)
    predictor = Predictor(net, _read_mean(arguments.mean), arguments.scale, arguments.rgb, arguments.blob)
    if arguments.output and not predictor.is_detector:
        raise DefinitionError(f"-output is for boxes, but no DetectionOutput layer makes '{predictor.output}'")
    labels = read_class_names(arguments.labels, predictor.count_classes()) if arguments.labels else []
    output_paths = _get_output_paths(arguments.images, arguments.output)
    for path in arguments.images:
        pixels = read_image(path, color=predictor.channels == 3)
        predictions = predictor.predict(pixels)
        if predictor.is_detector:
            predictions = [prediction for prediction in predictions if prediction.score >= arguments.threshold]
        else:
            predictions = predictions[: arguments.top]
        names = [
            escape_control_characters(labels[prediction.label]) if labels else str(prediction.label)
            for prediction in predictions
        ]
        for prediction, name in zip(predictions, names, strict=True):
            print(escape_control_characters(path), f"{prediction.score:.4f}", name, *prediction.box, sep="\t")
        if not predictions:
            logger.info("%s: no box has a score of %g or more", path, arguments.threshold)
        if output_path := output_paths.get(path):
            content = encode_image(draw_boxes(pixels, predictions, names), output_path.suffix[1:])
            with atomic_write(output_path) as file:
                file.write(content)


def _read_mean(text: str) -> np.ndarray:
    try:
        return np.array(text.split(","), float)
    except ValueError:
        if not text.endswith(".npy"):
            return _drop_batch_axis(read_blob(text).data)
    with open_for_reading(text, "a mean") as file:
        try:
            return _drop_batch_axis(np.lib.format.read_array(file).astype(float))
        except ValueError as error:
            raise DataError(str(error)) from error


def _drop_batch_axis(mean: np.ndarray) -> np.ndarray:
    return mean[0] if mean.ndim == 4 and len(mean) == 1 else mean


def _get_output_paths(images: list[str], output: str | None) -> dict[str, Path]:
    if output is None:
        return {}
    if not (is_directory := os.path.isdir(output)) and len(images) > 1:
        raise DefinitionError(f"for several images, -output must be a directory that exists, not '{output}'")
    output_paths = {image: Path(output, Path(image).name) if is_directory else Path(output) for image in images}
    written = set(map(os.path.realpath, output_paths.values()))
    if len(written) < len(output_paths) or not written.isdisjoint(map(os.path.realpath, images)):
        raise DefinitionError(f"-output {output} would write over an image, or write two images to one file")
    return output_paths
