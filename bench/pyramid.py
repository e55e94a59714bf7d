"""Time a fully convolutional net, such as MTCNN's P-Net, over image pyramids in `jitcaffe.dnn` and in OpenCV 4.

python bench/pyramid.py /path/to/opencv4/python det1.prototxt det1.caffemodel
"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HEIGHT, WIDTH = 288, 384
LEVEL_COUNT = 10
SCALE_FACTOR = 0.709
IMAGE_COUNT = 40
ROUND_COUNT = 3


def generate_pyramid(image_index):
    """Return the levels of a random image, whose size depends on `image_index`."""
    height = HEIGHT + image_index * 7 % 41 - 20
    width = WIDTH + image_index * 13 % 59 - 29
    sizes = ((int(height * SCALE_FACTOR**level), int(width * SCALE_FACTOR**level)) for level in range(LEVEL_COUNT))
    return [np.random.default_rng(image_index).standard_normal((1, 3, *size), np.float32) for size in sizes]


def measure_engine(module, prototxt, weights):
    net = importlib.import_module(module).dnn.readNetFromCaffe(prototxt, weights)
    outputs = net.getUnconnectedOutLayersNames()

    def measure_milliseconds(images):
        start = time.perf_counter()
        for image in images:
            net.setInput(image)
            net.forward(outputs)
        return 1000 * (time.perf_counter() - start)

    for image_index in range(IMAGE_COUNT, 2 * IMAGE_COUNT):  # a warm-up, which compiles kernels and allocates memory
        measure_milliseconds(generate_pyramid(image_index))
    new_size_times = [measure_milliseconds(generate_pyramid(image_index)) for image_index in range(IMAGE_COUNT)]
    repeated_pyramid = generate_pyramid(0)
    return {
        "every size new": float(np.median(new_size_times)),
        "sizes seen before": min(measure_milliseconds(repeated_pyramid) for _ in range(20)),
        "the smallest level": min(measure_milliseconds(repeated_pyramid[-1:]) for _ in range(500)),
    }


def main(python, *files):
    paths = [str(Path(path).resolve()) for path in (__file__, *files)]
    rounds = {"cv2": [], "jitcaffe": []}
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(ROUND_COUNT):
            for module, interpreter in ("cv2", python), ("jitcaffe", sys.executable):
                command = [interpreter, paths[0], "--as", module, *paths[1:]]
                rounds[module].append(json.loads(subprocess.check_output(command, cwd=directory)))
    print(f"{'':20}{'OpenCV ms':>12}{'jitcaffe ms':>13}{'speed-up':>10}")
    for case in rounds["cv2"][0]:
        opencv_time = min(times[case] for times in rounds["cv2"])
        jitcaffe_time = min(times[case] for times in rounds["jitcaffe"])
        print(f"{case:20}{opencv_time:12.3f}{jitcaffe_time:13.3f}{opencv_time / jitcaffe_time:10.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as"]:
        print(json.dumps(measure_engine(*sys.argv[2:])))
    elif len(sys.argv) == 4:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
