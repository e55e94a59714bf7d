"""A single-layer net for each data layer, and complete nets of the less common layers, for any pycaffe.

The data layers read the files of datasets.py. Real Caffe's interpreter imports this too, so it must run on Python 3.6.
"""

import numpy as np

from workloads.layer_cases import load_net, run_pass


class NetCase:
    """A net of the prototxt `layers`. The part of `name` before any hyphen is its layer type, or "net"."""

    def __init__(self, name, *layers, has_backward=False):
        self.name = name
        self.layer_type = name.partition("-")[0]
        self.prototxt = "\n".join(layers)
        self.directions = ["forward", "backward"] if has_backward else ["forward"]

    def create_net(self, caffe, direction):
        """Return the net after a first pass."""
        net = load_net(caffe, self.prototxt)
        rng = np.random.RandomState(0)
        if self.layer_type == "MemoryData":
            net.set_input_arrays(np.ones((1000, 3, 32, 32), np.float32), np.ones(1000, np.float32))
        for name in net.inputs:
            shape = net.blobs[name].data.shape
            if name in INTEGER_INPUT_BOUNDS:
                net.blobs[name].data[...] = rng.randint(INTEGER_INPUT_BOUNDS[name], size=shape)
            else:
                net.blobs[name].data[...] = rng.randn(*shape)
        for warm_up_direction in self.directions[: self.directions.index(direction) + 1]:
            run_pass(net, warm_up_direction)
        return net


INTEGER_INPUT_BOUNDS = {"label": 10, "words": 8801, "cont": 2, "selector": 2}  # exclusive upper bounds


def format_layer(layer_type, bottoms, tops, params=""):
    connections = [f'bottom: "{name}"' for name in bottoms.split()] + [f'top: "{name}"' for name in tops.split()]
    return f'layer {{ name: "{layer_type} {tops}" type: "{layer_type}" {" ".join(connections)} {params} }}'


def format_input(name, *shape):
    return format_layer("Input", "", name, f"input_param {{ shape {{ dim: {list(shape)} }} }}")


def format_weighted_layer(layer_type, bottoms, top, num_output, params=""):
    message = {"InnerProduct": "inner_product", "Embed": "embed", "LSTM": "recurrent"}.get(layer_type, "convolution")
    filler = 'weight_filler { type: "xavier" }'
    return format_layer(layer_type, bottoms, top, f"{message}_param {{ num_output: {num_output} {params} {filler} }}")


def format_data_layer(layer_type, params, transform=""):
    message = {"Data": "data", "HDF5Data": "hdf5_data"}.get(layer_type, layer_type.replace("Data", "_data").lower())
    transform = transform and f"transform_param {{ {transform} }}"
    return format_layer(layer_type, "", "data label", f"{message}_param {{ {params} }} {transform}")


def create_data_case(name, params, transform=""):
    return NetCase(name, format_data_layer(name.partition("-")[0], params, transform))


def create_database_case(variant, name, batch_size, transform=""):
    backend = name.rpartition("_")[2].upper()
    return create_data_case(
        f"Data-{variant}", f'source: "{name}" batch_size: {batch_size} backend: {backend}', transform
    )


def create_hdf5_output_case(name, *shape):
    output = format_layer("HDF5Output", "data label", "", 'hdf5_output_param { file_name: "out.h5" }')
    return NetCase(name, format_input("data", *shape), format_input("label", shape[0]), output)


IMAGENET_TRANSFORM = 'crop_size: 227 mirror: true mean_file: "mean"'
IMAGE_DATA_PARAMS = 'source: "images.txt" batch_size: 32 new_height: 256 new_width: 256'
DUMMY_DATA_PARAMS = 'shape {{ dim: [100, 3, 32, 32] }} shape {{ dim: 100 }} data_filler {{ type: "{}" }}'

DATA_CASES = [
    create_data_case("ImageData-jpeg", IMAGE_DATA_PARAMS, IMAGENET_TRANSFORM),
    create_data_case("WindowData", 'source: "windows.txt" batch_size: 32 context_pad: 16', IMAGENET_TRANSFORM),
    create_database_case("jpeg", "jpeg_lmdb", 32, "crop_size: 227 mirror: true"),
    create_database_case("imagenet", "imagenet_lmdb", 64, IMAGENET_TRANSFORM),
    create_database_case("png", "png_lmdb", 100),
    create_database_case("floats", "floats_lmdb", 64),
    create_database_case("cifar", "cifar_lmdb", 100, 'mean_file: "cifar_mean"'),
    create_database_case("cifar-cropped", "cifar_lmdb", 100, "crop_size: 28 mirror: true mean_value: [125, 123, 114]"),
    create_database_case("mnist-lmdb", "mnist_lmdb", 64, "scale: 0.004"),
    create_database_case("mnist-leveldb", "mnist_leveldb", 64, "scale: 0.004"),
    create_data_case("HDF5Data", 'source: "one_file.txt" batch_size: 100'),
    create_data_case("HDF5Data-shuffled", 'source: "one_file.txt" batch_size: 100 shuffle: true'),
    create_data_case("HDF5Data-two-files", 'source: "two_files.txt" batch_size: 100 shuffle: true'),
    create_data_case("MemoryData", "batch_size: 100 channels: 3 height: 32 width: 32"),
    create_data_case("DummyData-gaussian", DUMMY_DATA_PARAMS.format("gaussian")),
    create_data_case("DummyData-uniform", DUMMY_DATA_PARAMS.format("uniform")),
    create_hdf5_output_case("HDF5Output", 100, 3, 32, 32),
    create_hdf5_output_case("HDF5Output-maps", 100, 64, 32, 32),
]


def format_classifier_head(bottom):
    return format_weighted_layer("InnerProduct", bottom, "scores", 10), format_layer(
        "SoftmaxWithLoss", "scores label", "loss"
    )


def format_small_classifier(bottom, stride=1):
    return (
        format_weighted_layer("Convolution", bottom, "maps", 32, f"kernel_size: 5 stride: {stride}"),
        format_layer("Pooling", "maps", "pooled", "pooling_param { kernel_size: 3 stride: 2 }"),
        format_layer("ReLU", "pooled", "pooled"),
        *format_classifier_head("pooled"),
    )


def format_dcgan_generator():
    """Yield the layers of DCGAN's generator."""
    yield from (
        format_input("code", 16, 100),
        format_input("target", 16, 3, 64, 64),
        format_weighted_layer("InnerProduct", "code", "flat", 8192),
    )
    yield format_layer("Reshape", "flat", "up0", "reshape_param { shape { dim: [0, 512, 4, 4] } }")
    for index, channels in enumerate((256, 128, 64, 3)):
        yield format_layer("ReLU", f"up{index}", f"up{index}")
        yield format_weighted_layer(
            "Deconvolution", f"up{index}", f"up{index + 1}", channels, "kernel_size: 4 stride: 2 pad: 1"
        )
    yield from (format_layer("TanH", "up4", "up4"), format_layer("EuclideanLoss", "up4 target", "loss"))


def format_language_model():
    """Yield the layers of LRCN's language model, at half its width."""
    yield from (format_input(name, 20, 16) for name in ("words", "cont", "label"))
    yield format_weighted_layer("Embed", "words", "vectors", 500, "input_dim: 8801")
    yield format_weighted_layer("LSTM", "vectors cont", "states", 500)
    yield format_weighted_layer("InnerProduct", "states", "scores", 8801, "axis: 2")
    yield format_layer("SoftmaxWithLoss", "scores label", "loss", "softmax_param { axis: 2 }")


def format_tiny_layers():
    """Yield the layers that take microseconds, with the minimum of other work that a real net would have."""
    yield from (format_input("data", 64, 1, 28, 28), format_input("label", 64), format_input("unused", 64))
    yield from (format_layer("Silence", "unused", ""), format_layer("Flatten", "data", "flat"))
    yield format_weighted_layer("InnerProduct", "flat", "wide", 100)
    yield format_layer("Reshape", "wide", "square", "reshape_param { shape { dim: [0, 10, 10] } }")
    yield from format_classifier_head("square")  # the second consumer of the scores inserts a Split
    yield from (
        format_layer("Softmax", "scores", "prob"),
        format_layer("MultinomialLogisticLoss", "prob label", "second_loss"),
    )


NET_CASES = [
    NetCase("net-deconvolution", *format_dcgan_generator(), has_backward=True),
    NetCase("net-LSTM", *format_language_model(), has_backward=True),
    NetCase("net-tiny-layers", *format_tiny_layers(), has_backward=True),
    NetCase(
        "net-ImageData",
        format_data_layer("ImageData", IMAGE_DATA_PARAMS, IMAGENET_TRANSFORM),
        *format_small_classifier("data", stride=4),
    ),
    NetCase(
        "MemoryData-in-net",
        next(case.prototxt for case in DATA_CASES if case.layer_type == "MemoryData"),
        *format_small_classifier("data"),
    ),
]
