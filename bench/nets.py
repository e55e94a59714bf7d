"""Well-known image classifiers, with random weights. `python bench/nets.py DIRECTORY` writes their files."""

import sys
from pathlib import Path

import numpy as np

import jitcaffe
from jitcaffe import layers as L
from jitcaffe import params as P

FILLERS = {"weight_filler": {"type": "msra"}, "bias_filler": {"value": 0.01}}


def relu(x):
    return L.ReLU(x, in_place=True)


def conv(x, out_channels, kernel_size=1, stride=1, pad=None, **params):
    pad = kernel_size // 2 if pad is None else pad
    return L.Convolution(
        x, num_output=out_channels, kernel_size=kernel_size, stride=stride, pad=pad, **FILLERS, **params
    )


def conv_bn(x, *args, **params):
    x = L.BatchNorm(conv(x, *args, bias_term=False, **params), in_place=True)
    return L.Scale(x, bias_term=True, in_place=True)


def dense(x, out_channels):
    return L.InnerProduct(x, num_output=out_channels, **FILLERS)


def max_pool(x, kernel_size=3, stride=2, pad=0):
    return L.Pooling(x, kernel_size=kernel_size, stride=stride, pad=pad)


def global_average_pool(x):
    return L.Pooling(x, pool=P.Pooling.AVE, global_pooling=True)


def lrn(x):
    return L.LRN(x, local_size=5, alpha=1e-4, beta=0.75)


def fully_connected_head(x):
    for _ in range(2):
        x = L.Dropout(relu(dense(x, 4096)), in_place=True)
    return dense(x, 1000)


def build_lenet(x):
    for channels in 20, 50:
        x = max_pool(conv(x, channels, 5, pad=0), 2)
    return dense(relu(dense(x, 500)), 10)


def build_alexnet(x):
    x = max_pool(lrn(relu(conv(x, 96, 11, stride=4, pad=0))))
    x = max_pool(lrn(relu(conv(x, 256, 5, group=2))))
    for channels, groups in (384, 1), (384, 2), (256, 2):
        x = relu(conv(x, channels, 3, group=groups))
    return fully_connected_head(max_pool(x))


def build_vgg16(x):
    for channels, layer_count in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(layer_count):
            x = relu(conv(x, channels, 3))
        x = max_pool(x, 2)
    return fully_connected_head(x)


def inception(x, channels_1x1, reduce_3x3, channels_3x3, reduce_5x5, channels_5x5, pool_projection):
    return L.Concat(
        relu(conv(x, channels_1x1)),
        relu(conv(relu(conv(x, reduce_3x3)), channels_3x3, 3)),
        relu(conv(relu(conv(x, reduce_5x5)), channels_5x5, 5)),
        relu(conv(max_pool(x, stride=1, pad=1), pool_projection)),
    )


INCEPTION_STAGES = [
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
]


def build_googlenet(x):
    x = lrn(max_pool(relu(conv(x, 64, 7, stride=2))))
    x = lrn(relu(conv(relu(conv(x, 64)), 192, 3)))
    for stage in INCEPTION_STAGES:
        x = max_pool(x)
        for widths in stage:
            x = inception(x, *widths)
    return dense(L.Dropout(global_average_pool(x), dropout_ratio=0.4, in_place=True), 1000)


def build_resnet50(x):
    x = max_pool(relu(conv_bn(x, 64, 7, stride=2)))
    for width, block_count, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(block_count):
            shortcut = x if block else conv_bn(x, 4 * width, stride=stride)
            x = relu(conv_bn(x, width, stride=1 if block else stride))
            x = relu(L.Eltwise(shortcut, conv_bn(relu(conv_bn(x, width, 3)), 4 * width)))
    return dense(global_average_pool(x), 1000)


def build_squeezenet(x):
    """Version 1.1."""
    x = relu(conv(x, 64, 3, stride=2, pad=0))
    for stage in [16, 16], [32, 32], [48, 48, 64, 64]:
        x = max_pool(x)
        for width in stage:
            x = relu(conv(x, width))
            x = L.Concat(relu(conv(x, 4 * width)), relu(conv(x, 4 * width, 3)))
    return global_average_pool(relu(conv(L.Dropout(x, in_place=True), 1000)))


def depthwise_bn_relu(x, channels, stride):
    return relu(conv_bn(x, channels, 3, stride=stride, group=channels))


def build_mobilenet_v1(x):
    channels = 32
    x = relu(conv_bn(x, channels, 3, stride=2))
    for out_channels, block_count, stride in (64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2):
        for block in range(block_count):
            x = relu(conv_bn(depthwise_bn_relu(x, channels, 1 if block else stride), out_channels))
            channels = out_channels
    return conv(global_average_pool(x), 1000)


def build_mobilenet_v2(x):
    """With plain ReLUs, since Caffe 1.0 has no ReLU6."""
    channels = 16
    x = relu(conv_bn(x, 32, 3, stride=2))
    x = conv_bn(depthwise_bn_relu(x, 32, 1), channels)
    for out_channels, block_count, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for block in range(block_count):
            expanded = depthwise_bn_relu(relu(conv_bn(x, 6 * channels)), 6 * channels, 1 if block else stride)
            projected = conv_bn(expanded, out_channels)
            x = L.Eltwise(x, projected) if block else projected
            channels = out_channels
    return conv(global_average_pool(relu(conv_bn(x, 1280))), 1000)


# For each net: the function from the input top to the scores' top, and the shape of one image.
NETS = {
    "lenet": (build_lenet, (1, 28, 28)),
    "alexnet": (build_alexnet, (3, 227, 227)),
    "googlenet": (build_googlenet, (3, 224, 224)),
    "vgg16": (build_vgg16, (3, 224, 224)),
    "resnet50": (build_resnet50, (3, 224, 224)),
    "squeezenet": (build_squeezenet, (3, 227, 227)),
    "mobilenet_v1": (build_mobilenet_v1, (3, 224, 224)),
    "mobilenet_v2": (build_mobilenet_v2, (3, 224, 224)),
}
# Net names and batch sizes.
INFERENCE_WORKLOADS = [*((name, 1) for name in NETS), ("lenet", 64), ("alexnet", 16), ("resnet50", 8)]


def create_definition(name, batch_size=1, with_loss=False):
    """Return a NetParameter. Its inputs are `data` and, with a loss, `label`. Its output is `prob` or `loss`."""
    return assemble_definition(*NETS[name], batch_size, with_loss)


def assemble_definition(build_net, image_shape, batch_size, with_loss):
    spec = jitcaffe.NetSpec()
    spec.data = L.Input(shape={"dim": [batch_size, *image_shape]})
    if with_loss:
        spec.label = L.Input(shape={"dim": [batch_size]})
        spec.loss = L.SoftmaxWithLoss(build_net(spec.data), spec.label)
    else:
        spec.prob = L.Softmax(build_net(spec.data))
    return spec.to_proto()


def write_random_inputs(net):
    rng = np.random.default_rng(0)
    net.blobs["data"].write(rng.normal(size=net.blobs["data"].shape))
    if "label" in net.blobs:
        net.blobs["label"].write(rng.integers(10, size=net.blobs["label"].shape))


def create_test_net(name, batch_size=1, **options):
    """Return a TEST net with a random input. BatchNorm is calibrated on such inputs, to keep activations in range."""
    jitcaffe.set_random_seed(0)
    net = jitcaffe.Net(create_definition(name, batch_size), jitcaffe.TEST, **options)
    if any(layer.type == "BatchNorm" for layer in net.layers):
        training_net = jitcaffe.Net(create_definition(name, 2), jitcaffe.TRAIN)
        training_net.share_with(net)
        write_random_inputs(training_net)
        training_net.forward()
    write_random_inputs(net)
    return net


def write_model_files(name, directory, batch_size=1):
    """Write the prototxt and caffemodel files into `directory`, and return their paths."""
    prototxt = Path(directory, f"{name}-{batch_size}.prototxt")
    caffemodel = Path(directory, f"{name}.caffemodel")
    prototxt.write_text(str(create_definition(name, batch_size)))
    if not caffemodel.exists():
        create_test_net(name).save(caffemodel)
    return prototxt, caffemodel


if __name__ == "__main__":
    for net_name in sys.argv[2:] or NETS:
        print(*write_model_files(net_name, sys.argv[1]))
