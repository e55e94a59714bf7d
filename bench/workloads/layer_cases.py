"""A realistic case for every layer type except the data layers, as a single-layer net for any pycaffe.

Real Caffe's interpreter imports this too, so it must run on Python 3.6.
"""

import os
import tempfile

import numpy as np


class LayerCase:
    """One layer, with the prototxt settings `params` and bottoms of the shapes `bottoms`.

    Bottoms are drawn uniformly from `value_range`. `label_counts` maps the index of each integer bottom to its
    exclusive upper bound. `force_backward` is false for a layer on which Caffe aborts with that setting; a loss weight
    and Parameter layers as inputs then enable its backward pass.
    """

    def __init__(
        self,
        layer_type,
        params,
        *bottoms,
        top_count=1,
        value_range=(-2, 2),
        label_counts=None,
        has_backward=True,
        force_backward=True,
        variant="",
    ):
        self.layer_type = layer_type
        self.params = params
        self.bottoms = bottoms
        self.top_count = top_count
        self.value_range = value_range
        self.label_counts = label_counts or {}
        self.has_backward = has_backward
        self.force_backward = force_backward
        self.name = f"{layer_type}-{variant}" if variant else layer_type
        self.directions = ["forward", "backward"] if has_backward else ["forward"]

    def format_prototxt(self, direction):
        lines = ["force_backward: true"] if self.has_backward and self.force_backward else []
        for index, shape in enumerate(self.bottoms):
            source_type = "Input" if self.force_backward or index in self.label_counts else "Parameter"
            param = f"{source_type.lower()}_param {{ shape {{ dim: {list(shape)} }} }}"
            lines.append(f'layer {{ name: "x{index}" type: "{source_type}" top: "x{index}" {param} }}')
        connections = [f'bottom: "x{i}"' for i in range(len(self.bottoms))]
        connections += [f'top: "y{i}"' for i in range(self.top_count)]
        if direction == "backward" and not self.force_backward:  # the weighted sum would add to a forward pass's time
            connections.append("loss_weight: 1")
        lines.append(f'layer {{ name: "subject" type: "{self.layer_type}" {" ".join(connections)} {self.params} }}')
        return "\n".join(lines)

    def create_net(self, caffe, direction):
        """Return the net after a first pass. Its inputs and diffs are in NCHW layout, as a script writes them."""
        net = load_net(caffe, self.format_prototxt(direction))
        rng = np.random.RandomState(0)
        for index, shape in enumerate(self.bottoms):
            if index in self.label_counts:
                data = rng.randint(0, self.label_counts[index], size=shape)
            else:
                data = rng.uniform(*self.value_range, size=shape)
            net.blobs[f"x{index}"].data[...] = data
        for blob in net.layer_dict["subject"].blobs:
            blob.data[...] = rng.uniform(-0.1, 0.1, blob.data.shape)
        run_pass(net, "forward")
        if direction == "backward":
            for name in net.top_names["subject"]:
                net.blobs[name].diff[...] = rng.uniform(0.5, 1, net.blobs[name].diff.shape)
            run_pass(net, "backward")
        return net


def load_net(caffe, prototxt):
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "net.prototxt")
        with open(path, "w") as file:
            file.write(prototxt)
        return caffe.Net(path, caffe.TRAIN)


def run_pass(net, direction):
    """Run one pass. Unlike `net.forward`, this does not create NumPy views of the outputs."""
    last_index = len(net.layers) - 1
    return net._forward(0, last_index) if direction == "forward" else net._backward(last_index, 0)


def create_convolution_case(variant, params, bottom, layer_type="Convolution"):
    return LayerCase(layer_type, f"convolution_param {{ {params} }}", bottom, variant=variant)


def create_recurrent_case(layer_type, variant, step_count, stream_count, input_size, output_size):
    params = f"recurrent_param {{ num_output: {output_size} }}"
    return LayerCase(
        layer_type,
        params,
        (step_count, stream_count, input_size),
        (step_count, stream_count),
        label_counts={1: 2},
        variant=variant,
    )


def create_classifier_cases(layer_type, params="", **options):
    """Return a case for an ImageNet batch, and one for a segmentation net's image."""
    return [
        LayerCase(layer_type, params, (256, 1000), (256,), label_counts={1: 1000}, variant="imagenet", **options),
        LayerCase(
            layer_type,
            params,
            (1, 21, 500, 500),
            (1, 1, 500, 500),
            label_counts={1: 21},
            variant="segmentation",
            **options,
        ),
    ]


FEATURE_SHAPE = (8, 64, 56, 56)
POSITIVE_RANGE = (0.1, 3)
REGION_FEATURE_SHAPE = (128, 256, 6, 6)
EMBED_PARAMS = "embed_param { input_dim: 8801 num_output: 1000 }"

SSD_PARAMS = "num_classes: 21 code_type: CENTER_SIZE keep_top_k: 200 confidence_threshold: 0.9 nms_param { top_k: 400 }"
YOLO_PARAMS = (
    "biases: [10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319] anchors_scale: [32, 16] mask: [3, 4, 5, 0, 1, 2]"
)
DEPTHWISE_PARAMS = "num_output: 128 group: 128 kernel_size: 3 pad: 1"
SSD_FEATURE_SHAPE = (1, 512, 38, 38)


def create_detection_case(layer_type, params, *bottoms, value_range=(0, 1)):
    return LayerCase(layer_type, params, *bottoms, value_range=value_range, has_backward=False)


def create_region_pooling_case(layer_type, params, feature_shape):
    """A region's first column must be a valid image index, so all columns are 0 or 1, and `spatial_scale` is large."""
    return LayerCase(layer_type, params, feature_shape, (300, 5), label_counts={1: 2})


FORK_CASES = [
    LayerCase("Permute", "permute_param { order: [0, 2, 3, 1] }", (8, 84, 38, 38)),
    LayerCase("Normalize", "norm_param { across_spatial: false channel_shared: false }", SSD_FEATURE_SHAPE),
    create_detection_case(
        "PriorBox", "prior_box_param { min_size: 30 max_size: 60 aspect_ratio: 2 }", SSD_FEATURE_SHAPE, (1, 3, 300, 300)
    ),
    create_detection_case(
        "DetectionOutput", f"detection_output_param {{ {SSD_PARAMS} }}", (1, 34928), (1, 183372), (1, 2, 34928)
    ),
    create_detection_case("Proposal", "proposal_param { min_size: 0 }", (1, 18, 38, 50), (1, 36, 38, 50), (1, 3)),
    create_detection_case(
        "Yolov3DetectionOutput",
        f"yolov3_detection_output_param {{ {YOLO_PARAMS} }}",
        (1, 75, 13, 13),
        (1, 75, 26, 26),
        value_range=(-6, 0),
    ),
    create_region_pooling_case(
        "ROIPooling", "roi_pooling_param { pooled_h: 7 pooled_w: 7 spatial_scale: 20 }", (2, 512, 38, 50)
    ),
    create_region_pooling_case(
        "PSROIPooling", "psroi_pooling_param { output_dim: 21 group_size: 7 spatial_scale: 15 }", (2, 1029, 38, 50)
    ),
    LayerCase("SmoothL1Loss", "", *[(1, 36, 38, 50)] * 4),
    LayerCase("Upsample", "upsample_param { scale: 2 }", (8, 128, 26, 26), variant="nearest"),
    LayerCase("Upsample", "", (1, 64, 180, 240), (1, 64, 180, 240), label_counts={1: 360 * 480}, variant="mask"),
    LayerCase("Interp", "interp_param { zoom_factor: 8 }", (1, 21, 60, 60)),
    LayerCase("BN", "bn_param { momentum: 0.95 }", FEATURE_SHAPE),
    LayerCase("Axpy", "", FEATURE_SHAPE[:2], FEATURE_SHAPE, FEATURE_SHAPE),
    LayerCase("ShuffleChannel", "shuffle_channel_param { group: 2 }", FEATURE_SHAPE),
    LayerCase("Reorg", "reorg_param { stride: 2 }", (8, 64, 26, 26)),
    LayerCase("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 2] }", FEATURE_SHAPE),
    LayerCase("ReLU6", "", FEATURE_SHAPE),
    LayerCase("Mish", "", FEATURE_SHAPE),
    create_convolution_case("3x3", DEPTHWISE_PARAMS, (8, 128, 56, 56), "ConvolutionDepthwise"),
    create_convolution_case("3x3", DEPTHWISE_PARAMS, (8, 128, 56, 56), "DepthwiseConvolution"),
]

LAYER_CASES = [
    create_convolution_case("7x7", "num_output: 64 kernel_size: 7 stride: 2 pad: 3", (4, 3, 224, 224)),
    create_convolution_case("3x3", "num_output: 128 kernel_size: 3 pad: 1", (8, 128, 28, 28)),
    create_convolution_case("1x1", "num_output: 128 kernel_size: 1", (8, 512, 28, 28)),
    create_convolution_case("depthwise", "num_output: 128 kernel_size: 3 pad: 1 group: 128", (4, 128, 56, 56)),
    create_convolution_case("4x4", "num_output: 64 kernel_size: 4 stride: 2 pad: 1", (8, 128, 16, 16), "Deconvolution"),
    LayerCase("InnerProduct", "inner_product_param { num_output: 1000 }", (64, 2048)),
    LayerCase("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", FEATURE_SHAPE, variant="max"),
    LayerCase("Pooling", "pooling_param { pool: AVE global_pooling: true }", (8, 2048, 7, 7), variant="global"),
    LayerCase("LRN", "lrn_param { local_size: 5 alpha: 0.0001 }", (8, 96, 55, 55)),
    LayerCase("BatchNorm", "", FEATURE_SHAPE),
    LayerCase("Scale", "scale_param { bias_term: true }", FEATURE_SHAPE),
    *(
        LayerCase(layer_type, "", FEATURE_SHAPE)
        for layer_type in ("Bias", "PReLU", "ReLU", "Sigmoid", "TanH", "ELU", "AbsVal", "BNLL", "Exp")
    ),
    LayerCase("Log", "", FEATURE_SHAPE, value_range=POSITIVE_RANGE),
    LayerCase("Power", "power_param { scale: 0.017 shift: -2 }", FEATURE_SHAPE, variant="linear"),
    LayerCase("Power", "power_param { power: 2 }", FEATURE_SHAPE, variant="square"),
    LayerCase(
        "Power", "power_param { power: -0.75 shift: 1 }", FEATURE_SHAPE, value_range=POSITIVE_RANGE, variant="any"
    ),
    LayerCase("Threshold", "", FEATURE_SHAPE, has_backward=False),
    LayerCase("Clip", "clip_param { min: 0 max: 1 }", FEATURE_SHAPE),
    LayerCase("Swish", "", FEATURE_SHAPE),
    LayerCase("Dropout", "", (256, 4096)),
    LayerCase("Softmax", "", (256, 1000), variant="imagenet"),
    LayerCase("Softmax", "", (1, 21, 500, 500), variant="segmentation"),
    LayerCase("Softmax", "softmax_param { axis: 2 }", (8, 8732, 2), variant="anchors"),
    *create_classifier_cases("SoftmaxWithLoss"),
    LayerCase("SoftmaxWithLoss", "", (64, 10), (64,), label_counts={1: 10}, variant="mnist"),
    *create_classifier_cases("Accuracy", has_backward=False),
    LayerCase("InfogainLoss", "", (256, 100), (256,), (100, 100), label_counts={1: 100, 2: 2}, force_backward=False),
    LayerCase("MultinomialLogisticLoss", "", (256, 1000), (256,), value_range=(0.01, 1), label_counts={1: 1000}),
    LayerCase("HingeLoss", "", (256, 1000), (256,), label_counts={1: 1000}),
    LayerCase("SigmoidCrossEntropyLoss", "", (100, 784), (100, 784), label_counts={1: 2}),
    LayerCase("EuclideanLoss", "", (64, 3, 64, 64), (64, 3, 64, 64)),
    LayerCase("ContrastiveLoss", "", (256, 512), (256, 512), (256,), value_range=(0, 0.1), label_counts={2: 2}),
    LayerCase("Eltwise", "", FEATURE_SHAPE, FEATURE_SHAPE),
    LayerCase("Concat", "", *[(8, channels, 28, 28) for channels in (64, 128, 32, 32)]),
    LayerCase("Slice", "", FEATURE_SHAPE, top_count=2),
    LayerCase("Split", "", FEATURE_SHAPE, top_count=2),
    LayerCase("Flatten", "", REGION_FEATURE_SHAPE),
    LayerCase("Reshape", "reshape_param { shape { dim: [0, 2, -1, 0] } }", REGION_FEATURE_SHAPE),
    LayerCase("Silence", "", FEATURE_SHAPE, top_count=0),
    LayerCase("Input", "input_param { shape { dim: [8, 3, 224, 224] } }", has_backward=False),
    LayerCase("Python", 'python_param { module: "workloads.python_layer" layer: "Doubling" }', (64, 1000)),
    LayerCase("Parameter", "parameter_param { shape { dim: [512, 512] } }", has_backward=False),
    LayerCase("Reduction", "reduction_param { operation: SUMSQ axis: 1 }", FEATURE_SHAPE),
    LayerCase("Crop", "crop_param { offset: 19 }", (1, 21, 544, 544), (1, 3, 500, 500)),
    LayerCase("Tile", "tile_param { tiles: 64 }", (8, 1, 56, 56), variant="channels"),
    LayerCase("Tile", "tile_param { axis: 2 tiles: 196 }", (32, 256, 1), variant="pixels"),
    LayerCase("Im2col", "convolution_param { kernel_size: 3 pad: 1 }", (8, 64, 28, 28), variant="3x3"),
    LayerCase("Im2col", "convolution_param { kernel_size: 11 stride: 4 }", (8, 3, 227, 227), variant="11x11"),
    LayerCase("BatchReindex", "", REGION_FEATURE_SHAPE, (128,), label_counts={1: 128}, force_backward=False),
    LayerCase("Filter", "", REGION_FEATURE_SHAPE, (128,), label_counts={1: 2}, force_backward=False),
    LayerCase("Filter", "", (128, 512, 7, 7), (128,), label_counts={1: 2}, force_backward=False, variant="vgg"),
    LayerCase("Embed", EMBED_PARAMS, (20, 100), label_counts={0: 8801}, force_backward=False),
    LayerCase("ArgMax", "argmax_param { top_k: 5 }", (256, 1000), has_backward=False, variant="imagenet"),
    LayerCase("ArgMax", "argmax_param { axis: 1 }", (1, 21, 500, 500), has_backward=False, variant="segmentation"),
    LayerCase("MVN", "", FEATURE_SHAPE),
    LayerCase("SPP", "spp_param { pyramid_height: 3 }", (32, 256, 13, 13)),
    LayerCase("LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }", (100, 32, 16, 16), variant="within"),
    create_recurrent_case("LSTM", "captions", 20, 32, 1000, 1000),
    create_recurrent_case("LSTM", "batch", 32, 16, 512, 256),
    create_recurrent_case("LSTM", "stream", 80, 1, 256, 256),
    create_recurrent_case("RNN", "batch", 32, 16, 512, 256),
    LayerCase("LSTMUnit", "", (1, 64, 512), (1, 64, 2048), (1, 64), top_count=2, label_counts={2: 2}),
    *FORK_CASES,
]
