"""Edge cases for each op, given as layers that declare it. Each op's first sample is its simplest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jitcaffe.blob import Shape
from jitcaffe.proto.caffe_pb2 import TEST, TRAIN, EltwiseParameter, LRNParameter, PoolingParameter, ReductionParameter


class LayerSample(NamedTuple):
    """A layer, whose `params` are NetSpec's. `labels` index the bottoms that hold zeros and ones."""

    type: str
    bottoms: tuple[Shape, ...]
    params: dict[str, Any]
    labels: tuple[int, ...] = ()
    tops: int = 1
    phase: int = TRAIN
    in_place: bool = False


# The layer types whose inputs and parameters must be positive.
POSITIVE_INPUT_LAYER_TYPES = {"Log", "Power", "BatchNorm", "MultinomialLogisticLoss", "InfogainLoss"}

# Sizes lie below and above the vector and tile sizes, and the last shape is large enough for several threads.
_FEATURE_MAP_SHAPES: list[Shape] = [
    (1, 1, 1, 1),
    (1, 2, 3, 1),
    (2, 3, 5, 7),
    (1, 16, 4, 4),
    (3, 19, 6, 5),
    (2, 35, 23, 29),
]

# Zero, one and three spatial axes, for the layers that accept any rank.
_OTHER_RANKS: list[Shape] = [(3, 5), (2, 3, 7), (2, 3, 2, 4, 5)]
_FOUR_AXES_ONLY = {"LRN", "MVN"}

_CONVOLUTION_CASES: list[tuple[Shape, int, dict[str, Any]]] = [
    ((1, 1, 1, 1), 1, {"kernel_size": 1}),
    ((2, 21, 5, 3), 19, {"kernel_size": 1, "bias_term": False}),
    ((2, 9, 6, 5), 17, {"kernel_size": 1, "stride": 2}),
    ((1, 1, 3, 3), 1, {"kernel_size": 3}),
    ((2, 3, 6, 7), 5, {"kernel_size": 3}),
    ((1, 2, 1, 2), 3, {"kernel_size": 3, "pad": 1}),
    ((2, 16, 8, 8), 32, {"kernel_size": 3, "pad": 1, "bias_term": False}),
    ((2, 35, 17, 18), 37, {"kernel_size": 3, "pad": 1}),
    ((2, 5, 9, 8), 6, {"kernel_size": 3, "pad": 1, "stride": 2}),
    ((1, 10, 9, 11), 12, {"kernel_size": 5, "pad": 2}),
    ((1, 3, 15, 12), 8, {"kernel_size": 7, "stride": 2, "pad": 3}),
    ((2, 3, 5, 9), 4, {"kernel_h": 1, "kernel_w": 4, "stride_h": 2, "stride_w": 3, "pad_h": 0, "pad_w": 2}),
    ((2, 3, 7, 8), 4, {"kernel_size": 3, "dilation": 2, "pad": 1}),
    ((2, 10, 5, 6), 6, {"kernel_size": 3, "group": 2}),
    ((2, 19, 6, 5), 19, {"kernel_size": 3, "pad": 1, "group": 19}),
    # One and three spatial axes.
    ((2, 3, 7), 5, {"kernel_size": 3}),
    ((2, 4, 9), 6, {"kernel_size": 3, "pad": 1, "stride": 2, "dilation": 2, "group": 2}),
    ((2, 3, 4, 5, 6), 5, {"kernel_size": [2, 3, 2]}),
    ((1, 2, 3, 4, 5), 3, {"kernel_size": 3, "pad": 1}),
    ((2, 4, 5, 4, 3), 6, {"kernel_size": 2, "pad": 1, "stride": [2, 1, 3], "dilation": [1, 2, 1], "group": 2}),
]

_POOLING_CASES: list[tuple[Shape, dict[str, Any]]] = [
    ((1, 1, 2, 2), {"kernel_size": 2, "stride": 2}),
    ((2, 3, 5, 7), {"kernel_size": 2, "stride": 2}),
    ((2, 19, 8, 6), {"kernel_size": 3, "stride": 2}),
    ((1, 5, 4, 5), {"kernel_size": 3}),
    ((2, 35, 13, 11), {"kernel_size": 3, "pad": 1}),
    ((1, 3, 6, 7), {"kernel_size": 3, "stride": 2, "pad": 1}),
    ((2, 4, 7, 9), {"kernel_h": 2, "kernel_w": 4, "stride_h": 3, "stride_w": 1}),
    ((3, 17, 7, 7), {"global_pooling": True}),
]

_UNARY_LAYERS: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in ("ReLU", "Sigmoid", "TanH", "ELU", "AbsVal", "BNLL", "Exp", "Log", "Swish", "Threshold")),
    *((name, {}) for name in ("PReLU", "Scale", "Bias", "BatchNorm", "Softmax", "MVN", "LRN", "Split")),
    ("ReLU", {"negative_slope": 0.25}),
    ("ELU", {"alpha": 0.5}),
    ("Exp", {"base": 2, "scale": 0.5, "shift": 1}),
    ("Log", {"base": 10, "scale": 2, "shift": 0.5}),
    ("Swish", {"beta": 1.5}),
    ("Threshold", {"threshold": 0.5}),
    ("Clip", {"min": -1, "max": 0.5}),
    ("Power", {"power": 1.5, "scale": 0.5, "shift": 1}),
    ("Scale", {"bias_term": True}),
    ("Softmax", {"axis": -1}),
    ("PReLU", {"channel_shared": True}),
    ("BatchNorm", {"use_global_stats": True}),
    ("MVN", {"normalize_variance": False}),
    ("LRN", {"local_size": 3, "alpha": 0.5, "k": 2}),
    ("LRN", {"local_size": 3, "norm_region": LRNParameter.WITHIN_CHANNEL}),
    ("Tile", {"tiles": 3}),
    ("ArgMax", {"axis": 1}),
    *(
        ("Reduction", {"operation": operation, "axis": 1, "coeff": 0.5})
        for operation in (ReductionParameter.SUM, ReductionParameter.ASUM, ReductionParameter.SUMSQ)
    ),
]

_BINARY_LAYERS: list[tuple[str, dict[str, Any]]] = [
    *(("Eltwise", {"operation": operation}) for operation in EltwiseParameter.EltwiseOp.values()),
    ("Eltwise", {"coeff": [0.5, -2]}),
    *((name, {}) for name in ("Concat", "EuclideanLoss", "SigmoidCrossEntropyLoss")),
]


def iterate_samples() -> Iterator[LayerSample]:
    for shape, output_count, window in _CONVOLUTION_CASES:
        for name in "Convolution", "Deconvolution":
            if name == "Convolution" or min(shape[2:]) > window.get("pad", 0):
                yield LayerSample(name, (shape,), {"convolution_param": {"num_output": output_count, **window}})
        yield LayerSample("Im2col", (shape,), {"convolution_param": window})
    for shape, output_count in ((1, 1), 1), ((1, 70), 37), ((5, 9), 1), ((7, 3, 4, 5), 19), ((33, 130), 65):
        for extra_params in {}, {"transpose": True, "bias_term": False}:
            yield LayerSample("InnerProduct", (shape,), {"num_output": output_count, **extra_params})
    for shape, window in _POOLING_CASES:
        for pool in PoolingParameter.MAX, PoolingParameter.AVE:
            yield LayerSample("Pooling", (shape,), {"pool": pool, **window})
    yield LayerSample("Pooling", ((2, 3, 5, 7),), {"kernel_size": 3, "stride": 2}, tops=2)
    for shape in _FEATURE_MAP_SHAPES:
        yield from (LayerSample(name, (shape,), params) for name, params in _UNARY_LAYERS)
        yield from (LayerSample(name, (shape, shape), params) for name, params in _BINARY_LAYERS)
        yield LayerSample("Pooling", (shape,), {"pool": PoolingParameter.STOCHASTIC, "kernel_size": 1}, phase=TEST)
        yield LayerSample("Power", (shape,), {"scale": -3, "shift": 1}, in_place=True)
        yield LayerSample("Silence", (shape,), {}, tops=0)
        yield LayerSample("Slice", ((2 * shape[0], *shape[1:]),), {"axis": 0}, tops=2)
        yield LayerSample("Crop", ((*shape[:2], shape[2] + 3, shape[3] + 1), shape), {"offset": [2, 1]})
    for shape in _OTHER_RANKS:
        yield from (
            LayerSample(name, (shape,), params) for name, params in _UNARY_LAYERS if name not in _FOUR_AXES_ONLY
        )
        yield from (LayerSample(name, (shape, shape), params) for name, params in _BINARY_LAYERS)
        yield LayerSample("Slice", ((2 * shape[0], *shape[1:]),), {"axis": 0}, tops=2)
        yield LayerSample("Crop", (tuple(size + 2 for size in shape), shape), {"axis": 0, "offset": 1})
    for batch_size, width in (1, 2), (5, 3), (33, 37):
        score_shape = (batch_size, width)
        label_shape = (batch_size,)
        for name in "SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss", "Accuracy":
            yield LayerSample(name, (score_shape, label_shape), {}, labels=(1,))
        yield LayerSample("InfogainLoss", (score_shape, label_shape, (width, width)), {}, labels=(1,))
        yield LayerSample("ContrastiveLoss", (score_shape, score_shape, label_shape), {"margin": 4}, labels=(2,))
        yield LayerSample("Embed", (label_shape,), {"input_dim": 3, "num_output": width}, labels=(0,))
        yield LayerSample(
            "LSTMUnit", ((1, batch_size, width), (1, batch_size, 4 * width), (1, batch_size)), {}, labels=(2,), tops=2
        )
        for name in "LSTM", "RNN":
            yield LayerSample(
                name, ((3, batch_size, 4), (3, batch_size)), {"recurrent_param": {"num_output": width}}, labels=(1,)
            )


# (m, n, k)
GEMM_SHAPES = [(1, 1, 1), (1, 37, 70), (5, 1, 9), (2, 3, 1), (3, 5, 7), (16, 16, 16), (7, 19, 60), (65, 33, 130)]
