"""Run a model in another engine, in that engine's own Python, which may be 3.6.

Without arguments, it lists the installed engines and their versions. Otherwise it saves one output, and then
answers each line of its input with the time of one more pass, in seconds.
"""

import importlib
import importlib.util
import json
import sys
import time

import numpy as np


def load_caffe(caffe, prototxt, caffemodel, onnx, thread_count, shape):
    net = caffe.Net(prototxt, caffe.TEST, weights=caffemodel)
    return lambda images: net.forward(data=images)["prob"]


def load_opencv(cv2, prototxt, caffemodel, onnx, thread_count, shape):
    cv2.setNumThreads(thread_count)
    net = cv2.dnn.readNetFromCaffe(prototxt, caffemodel) if cv2.__version__ < "5" else cv2.dnn.readNetFromONNX(onnx)

    def run(images):
        net.setInput(images)
        return net.forward()

    return run


def load_onnxruntime(onnxruntime, prototxt, caffemodel, onnx, thread_count, shape):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"data": images})[0]


def load_openvino(openvino, prototxt, caffemodel, onnx, thread_count, shape):
    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32"}
    model = core.read_model(onnx)
    model.reshape(list(shape))
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda images: request.infer([images])[0]


LOADERS = {"caffe": load_caffe, "cv2": load_opencv, "onnxruntime": load_onnxruntime, "openvino": load_openvino}


def is_installed(module):
    if importlib.util.find_spec(module) is None:
        return False
    return module != "caffe" or importlib.import_module("caffe").__name__ == "caffe"  # and not jitcaffe's alias


def serve_requests(module, prototxt, caffemodel, onnx, thread_count, images_path, output_path):
    images = np.load(images_path)
    run = LOADERS[module](importlib.import_module(module), prototxt, caffemodel, onnx, int(thread_count), images.shape)
    np.save(output_path, run(images))
    for _ in sys.stdin:
        start = time.perf_counter()
        run(images)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_requests(*sys.argv[1:])
    else:
        print(json.dumps({name: importlib.import_module(name).__version__ for name in filter(is_installed, LOADERS)}))
