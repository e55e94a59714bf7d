"""Cases for the layers of Caffe forks, except the detection layers."""

import numpy as np

from jitcaffe import TEST
from jitcaffe.errors import DataError, DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, Values, create_constant, create_uniform

MAP_SHAPE = (2, 12, 4, 6)
REGIONS = create_constant(
    [[0, 0, 0, 11, 7], [1, 2.5, 1, 9, 30], [1, 40, 40, 50, 50], [0, 5, 5, 2, 2], [0, -6, -3, 4, 4]]
)
ROI = "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"
PSROI = "psroi_pooling_param { output_dim: 3 group_size: 2 spatial_scale: 0.5 }"
RAMP = create_constant(np.arange(16).reshape(1, 1, 4, 4))
POSITIVE_PARAMETERS = {"parameter_range": (0.5, 1.5)}


def create_masks(shape, pixels):
    """Unpooling masks of `shape`, with distinct indices below `pixels` in each channel."""

    def draw(random):
        return random.random((*shape[:2], pixels)).argsort()[..., : shape[2] * shape[3]].reshape(shape)

    return Values(shape, draw)


def standardize(x, eps):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + eps)


def normalize_with_stored_statistics(x, scale, shift, mean, variance):
    scale, shift, mean, variance = (values.reshape(-1, 1, 1) for values in (scale, shift, mean, variance))
    return [(x - mean) / np.sqrt(variance + 1e-5) * scale + shift]


def create_normalize_case(params, axes):
    def expected(x, scale):
        return [x / np.sqrt((x**2).sum(axes, keepdims=True) + 0.5) * scale.reshape(-1, 1, 1)]

    return Case("Normalize", f"norm_param {{ eps: 0.5 {params} }}", [MAP_SHAPE], expected=expected, in_place=True)


def compute_reorg(x, stride, reverse):
    """Reference for Reorg: map each input index to one in a shape with `stride`**2 times fewer channels."""
    batch, channels, height, width = x.shape
    n, c, h, w = np.indices(x.shape)
    offset, output_channel = np.divmod(c, channels // stride**2)
    indices = n, output_channel, h * stride + offset // stride, w * stride + offset % stride
    paired = np.ravel_multi_index(indices, (batch, channels // stride**2, height * stride, width * stride)).ravel()
    return [x.ravel()[np.argsort(paired) if reverse else paired]]


def create_reorg_case(reverse, shape):
    params = f"reorg_param {{ stride: 2 reverse: {reverse} }}"
    return Case("Reorg", params, [MAP_SHAPE], top_shapes=[shape], expected=lambda x: compute_reorg(x, 2, reverse))


def create_interp_case(params, sizes):
    return Case("Interp", f"interp_param {{ {params} }}", [(2, 3, 5, 7)], top_shapes=[(2, 3, *sizes)])


def create_unpooling_case(params, sizes):
    bottoms = [(2, 19, 3, 2), create_masks((2, 19, 3, 2), sizes[0] * sizes[1])]
    return Case("Upsample", f"upsample_param {{ {params} }}", bottoms, top_shapes=[(2, 19, *sizes)])


CASES = [
    Case("Permute", "permute_param { order: [0, 2, 3, 1] }", [MAP_SHAPE], expected=lambda x: [x.transpose(0, 2, 3, 1)]),
    Case("Permute", "permute_param { order: [3, 1] }", [(9, 2, 1, 17)], top_shapes=[(17, 2, 9, 1)]),
    Case("Permute", "", [(3, 4)], expected=lambda x: [x]),
    Case(
        "ShuffleChannel",
        "shuffle_channel_param { group: 3 }",
        [MAP_SHAPE],
        expected=lambda x: [x[:, [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]]],
        in_place=True,
    ),
    create_reorg_case(False, (2, 48, 2, 3)),
    create_reorg_case(True, (2, 3, 8, 12)),
    Case(
        "CropCenter",
        "crop_center_param { crop_size: [0, 3, 1, 2] }",
        [MAP_SHAPE],
        expected=lambda x: [x[:, 3:9, 1:3, 2:4]],
    ),
    Case("ReLU6", "", [create_uniform(MAP_SHAPE, -8, 8)], expected=lambda x: [x.clip(0, 6)], in_place=True),
    Case("ReLU6", "relu6_param { negative_slope: 0.25 }", [create_uniform(MAP_SHAPE, -8, 8)], in_place=True),
    Case("Mish", "", [MAP_SHAPE], in_place=True),
    Case("Mish", "", [create_constant([-200, -30, 0, 19, 21, 200])]),
    Case("Axpy", "", [(2, 12, 1, 1), MAP_SHAPE, MAP_SHAPE], expected=lambda a, x, y: [a * x + y]),
    Case("Axpy", "", [(1, 9), (1, 9, 3, 4), (1, 9, 3, 4)], expected=lambda a, x, y: [a[..., None, None] * x + y]),
    Case("DepthwiseConvolution", "convolution_param { num_output: 12 group: 12 kernel_size: 3 pad: 1 }", [MAP_SHAPE]),
    Case(
        "ConvolutionDepthwise",
        "convolution_param { kernel_size: 1 bias_term: false }",
        [MAP_SHAPE],
        expected=lambda x, w: [x * w.reshape(12, 1, 1)],
    ),
    Case(
        "Pooling",
        "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }",
        [MAP_SHAPE],
        top_shapes=[(2, 12, 1, 2)],
    ),
    Case(
        "Dropout",
        "dropout_param { scale_train: false }",
        [MAP_SHAPE],
        phase=TEST,
        expected=lambda x: [x / 2],
        in_place=True,
    ),
    create_normalize_case("", (1, 2, 3)),
    create_normalize_case("across_spatial: false channel_shared: false", 1),
    Case("BN", "bn_param { bn_mode: INFERENCE }", [MAP_SHAPE], expected=lambda x, a, b: [x * a + b], in_place=True),
    Case(
        "BN",
        "bn_param { scale_filler {} }",
        [MAP_SHAPE],
        phase=TEST,
        expected=lambda x, a, b: [standardize(x, 1e-9) * a + b],
        in_place=True,
    ),
    Case(
        "BN",
        "",
        [MAP_SHAPE],
        tops=3,
        constant_tops=(1, 2),
        expected=lambda x, a, b: [standardize(x, 1e-9) * a + b, x.mean((0, 2, 3)), x.var((0, 2, 3))],
    ),
    Case(
        "BN",
        "bn_param { frozen: true }",
        [MAP_SHAPE],
        expected=normalize_with_stored_statistics,
        constant_parameters=(2, 3),
        **POSITIVE_PARAMETERS,
    ),
    Case("BN", "bn_param { momentum: 0.5 }", [MAP_SHAPE], constant_parameters=(2, 3), in_place=True),
    Case(
        "BatchNorm",
        "batch_norm_param { scale_bias: true }",
        [MAP_SHAPE],
        phase=TEST,
        expected=lambda x, mean, variance, unused, scale, shift: normalize_with_stored_statistics(
            x, scale, shift, mean, variance
        ),
        constant_parameters=(0, 1, 2),
        **POSITIVE_PARAMETERS,
    ),
    Case("BatchNorm", "batch_norm_param { bias_filler {} }", [MAP_SHAPE], constant_parameters=(0, 1, 2), in_place=True),
    Case("Upsample", "upsample_param { scale: 3 }", [MAP_SHAPE], expected=lambda x: [x.repeat(3, 2).repeat(3, 3)]),
    Case("Upsample", "", [MAP_SHAPE], expected=lambda x: [x]),
    Case(
        "Upsample",
        "",
        [create_constant([[[[5, 7]]]]), create_constant([[[[4, 3]]]])],
        expected=[[[0, 0, 0, 7], [5, 0, 0, 0]]],
    ),
    create_unpooling_case("pad_out_h: true", (5, 4)),
    create_unpooling_case("scale_h: 3 scale_w: 2 pad_out_w: true", (9, 3)),
    create_unpooling_case("upsample_h: 7 upsample_w: 5", (7, 5)),
    Case(
        "Interp",
        "interp_param { zoom_factor: 2 }",
        [create_constant([[[[0, 2], [4, 8]]]])],
        expected=[[0, 1, 2, 2, 3.5, 5, 4, 6, 8]],
    ),
    create_interp_case("shrink_factor: 2", (3, 4)),
    create_interp_case("shrink_factor: 3 zoom_factor: 4 pad_beg: -1", (5, 5)),
    create_interp_case("height: 1 width: 12 pad_end: -2", (1, 12)),
    Case("Interp", "", [(2, 3, 1, 1), MAP_SHAPE], top_shapes=[(2, 3, 4, 6)]),
    Case("ROIPooling", ROI, [(2, 70, 4, 6), REGIONS], top_shapes=[(5, 70, 2, 3)]),
    Case(
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 2 }",
        [RAMP, create_constant([[0, 0.5, 0, 3, 3], [0, 3, 3, 6, 6]])],
        expected=[[6, 7, 14, 15, 15, 0, 0, 0]],
    ),
    Case("PSROIPooling", PSROI, [MAP_SHAPE, REGIONS], top_shapes=[(5, 3, 2, 2)]),
    Case(
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: 1 }",
        [create_constant(np.arange(64).reshape(1, 4, 4, 4)), create_constant([[0, 0, 0, 3, 2]])],
        expected=[[2.5, 20.5, 38.5, 56.5]],
    ),
    Case(
        "SmoothL1Loss",
        "",
        [create_constant([[0.5, 3], [0, -2]]), create_constant([[0, 1], [0, 0]])],
        expected=[(0.125 + 1.5 + 1.5) / 2],
    ),
    Case("SmoothL1Loss", "", [MAP_SHAPE] * 3),
    Case(
        "SmoothL1Loss",
        "smooth_l1_loss_param { sigma: 2 }",
        [
            create_constant([[0.0625, 1]]),
            create_constant([[0, 0]]),
            create_constant([[2, 3]]),
            create_constant([[5, 7]]),
        ],
        expected=[5 / 32 + 7 * 2.875],
    ),
]

ERROR_CASES = [
    ErrorCase("Permute", "permute_param { order: [0, 4] }", [MAP_SHAPE], ShapeError, "different axes"),
    ErrorCase("Permute", "permute_param { order: [1, 1] }", [MAP_SHAPE], ShapeError, "different axes"),
    ErrorCase("Permute", "", [MAP_SHAPE], DefinitionError, "in place", in_place=True),
    ErrorCase("ShuffleChannel", "shuffle_channel_param { group: 5 }", [MAP_SHAPE], ShapeError, "must divide"),
    ErrorCase("Reorg", "", [MAP_SHAPE], DefinitionError, "stride must be specified"),
    ErrorCase("Reorg", "reorg_param { stride: 2 }", [(1, 4, 3, 4)], ShapeError, "evenly"),
    ErrorCase("CropCenter", "crop_center_param { crop_size: 1 }", [MAP_SHAPE], ShapeError, "each axis"),
    ErrorCase("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 0] }", [MAP_SHAPE], ShapeError, "leaves nothing"),
    ErrorCase("Axpy", "", [(2, 11), MAP_SHAPE, MAP_SHAPE], ShapeError, "needs bottoms of"),
    ErrorCase(
        "Pooling",
        "pooling_param { kernel_size: 2 ceil_mode: false round_mode: CEIL }",
        [MAP_SHAPE],
        DefinitionError,
        "one",
    ),
    ErrorCase("BN", "", [MAP_SHAPE], DefinitionError, "marks of neither.*SegNet.*PSPNet"),
    ErrorCase("BN", "bn_param { bn_mode: LEARN frozen: true }", [MAP_SHAPE], DefinitionError, "marks of both"),
    ErrorCase("Upsample", "upsample_param { upsample_h: 8 }", [MAP_SHAPE], DefinitionError, "YOLO.*upsample_h.*SegNet"),
    ErrorCase("Upsample", "upsample_param { upsample_h: 8 }", [MAP_SHAPE, MAP_SHAPE], DefinitionError, "upsample_w"),
    ErrorCase("Upsample", "", [MAP_SHAPE, (2, 12, 4, 5)], ShapeError, "mask"),
    *(
        ErrorCase("Upsample", "", [(1, 1, 1, 1), create_constant([[[[i]]]])], DataError, "below 4")
        for i in (-1, 4, np.nan)
    ),
    ErrorCase("Interp", "", [MAP_SHAPE], DefinitionError, "zoom_factor"),
    ErrorCase("Interp", "interp_param { zoom_factor: 2 pad_beg: 1 }", [MAP_SHAPE], DefinitionError, "only crop"),
    ErrorCase("Interp", "interp_param { zoom_factor: 2 pad_end: -4 }", [MAP_SHAPE], ShapeError, "cannot resize"),
    ErrorCase("ROIPooling", "", [MAP_SHAPE, REGIONS], DefinitionError, "pooled_h"),
    ErrorCase("ROIPooling", ROI, [MAP_SHAPE, (3, 4)], ShapeError, "4 coordinates"),
    ErrorCase("ROIPooling", ROI, [MAP_SHAPE, create_constant([[2, 0, 0, 1, 1]])], DataError, "region 0.*2 images"),
    ErrorCase("PSROIPooling", PSROI, [MAP_SHAPE, create_constant([[0, 0, np.nan, 1, 1]])], DataError, "region 0"),
    ErrorCase("PSROIPooling", PSROI, [(2, 11, 4, 4), REGIONS], ShapeError, "12 channels"),
    ErrorCase("SmoothL1Loss", "", [MAP_SHAPE, MAP_SHAPE, (2, 12)], ShapeError, "must agree"),
]
