"""Convolution, Deconvolution and InnerProduct."""

from jitcaffe import TEST
from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase


def create_convolution_case(params, *bottoms, type_name="Convolution", **options):
    return Case(type_name, f"convolution_param {{ {params} }}", bottoms, tops=len(bottoms), **options)


def create_deconvolution_case(params, *bottoms, **options):
    return create_convolution_case(params, *bottoms, type_name="Deconvolution", **options)


def create_inner_product_case(params, bottom, **options):
    return Case("InnerProduct", f"inner_product_param {{ {params} }}", [bottom], **options)


def create_error_case(params, bottom, error, message, type_name="Convolution"):
    return ErrorCase(type_name, f"convolution_param {{ {params} }}", [bottom], error, message)


WINOGRAD_SLACK = 10

CASES = [
    create_convolution_case("num_output: 5 kernel_size: 3", (2, 3, 6, 7), top_shapes=[(2, 5, 4, 5)]),
    create_convolution_case("num_output: 19 kernel_size: 1 bias_term: false", (2, 21, 5, 3)),
    create_convolution_case("num_output: 17 kernel_size: 1 stride: 2", (2, 9, 6, 5), top_shapes=[(2, 17, 3, 3)]),
    create_convolution_case("num_output: 8 kernel_size: 7 stride: 2 pad: 3", (1, 3, 15, 12), phase=TEST),
    create_convolution_case(
        "num_output: 4 kernel_h: 1 kernel_w: 4 stride_h: 2 stride_w: 3 pad_h: 0 pad_w: 2", (2, 3, 5, 9)
    ),
    create_convolution_case("num_output: 4 kernel_size: 3 dilation: 2 pad: 1", (2, 3, 7, 8), top_shapes=[(2, 4, 5, 6)]),
    create_convolution_case("num_output: 3 kernel_size: 2 pad: 3", (1, 2, 2, 3)),
    create_convolution_case("num_output: 6 kernel_size: 3 group: 2", (2, 10, 5, 6)),
    create_convolution_case("num_output: 19 kernel_size: 3 pad: 1 group: 19", (2, 19, 6, 5)),
    create_convolution_case("num_output: 19 kernel_size: 3 pad: 1 stride: 2 group: 19", (2, 19, 6, 7)),
    create_convolution_case("num_output: 12 kernel_size: 3 group: 6", (2, 6, 5, 5)),
    create_convolution_case("num_output: 64 kernel_size: 3 pad: 1", (2, 64, 17, 18), slack=WINOGRAD_SLACK),
    create_convolution_case("num_output: 48 kernel_size: 5 pad: 2", (2, 48, 13, 14), slack=WINOGRAD_SLACK),
    create_convolution_case("num_output: 4 kernel_size: 3 stride: 2", (2, 3, 11), top_shapes=[(2, 4, 5)]),
    create_convolution_case("num_output: 4 kernel_size: [2, 3, 2] pad: [0, 1, 1] group: 2", (2, 4, 3, 4, 5)),
    create_convolution_case("num_output: 4 kernel_size: 1", (3, 5), top_shapes=[(3, 4)]),
    create_convolution_case("num_output: 4 kernel_size: 2 axis: 2", (2, 3, 2, 4, 5), top_shapes=[(2, 3, 4, 3, 4)]),
    create_convolution_case("num_output: 3 kernel_size: 2", (2, 3, 4, 4), (2, 3, 4, 4)),
    create_deconvolution_case("num_output: 5 kernel_size: 3", (2, 3, 4, 5), top_shapes=[(2, 5, 6, 7)]),
    create_deconvolution_case("num_output: 9 kernel_size: 4 stride: 2 pad: 1", (2, 7, 4, 3), top_shapes=[(2, 9, 8, 6)]),
    create_deconvolution_case("num_output: 3 kernel_size: 2 stride: 3", (1, 2, 3, 3)),
    create_deconvolution_case("num_output: 11 kernel_size: 4 stride: 2 group: 11 bias_term: false", (2, 11, 3, 4)),
    create_deconvolution_case("num_output: 4 kernel_size: 3 dilation: 2 stride: 2 group: 2", (2, 6, 3, 4)),
    create_deconvolution_case("num_output: 2 kernel_size: 2 stride: [1, 2, 2]", (2, 3, 2, 3, 2)),
    create_inner_product_case("num_output: 19", (7, 3, 4, 5), top_shapes=[(7, 19)]),
    create_inner_product_case("num_output: 37", (1, 70), phase=TEST),
    create_inner_product_case("num_output: 70", (40, 300), phase=TEST),
    create_inner_product_case("num_output: 1 bias_term: false", (5, 9)),
    create_inner_product_case("num_output: 11 transpose: true", (4, 6, 3)),
    create_inner_product_case("num_output: 4 axis: -1", (2, 3, 5), top_shapes=[(2, 3, 4)]),
    create_inner_product_case("num_output: 4 axis: 0", (2, 3), top_shapes=[(4,)]),
]

MAP_SHAPE = (1, 4, 5, 5)

ERROR_CASES = [
    create_error_case("kernel_size: 3", MAP_SHAPE, DefinitionError, "num_output"),
    create_error_case("num_output: 2", MAP_SHAPE, DefinitionError, "kernel_size must be specified"),
    create_error_case("num_output: 2 kernel_size: [1, 2, 3]", MAP_SHAPE, DefinitionError, "each of the 2 spatial axes"),
    create_error_case(
        "num_output: 2 kernel_size: 3 kernel_h: 3", MAP_SHAPE, DefinitionError, "cannot go with kernel_size"
    ),
    create_error_case("num_output: 2 kernel_size: 3 stride: 0", MAP_SHAPE, DefinitionError, "must be above 0"),
    create_error_case("num_output: 3 kernel_size: 3 group: 3", MAP_SHAPE, DefinitionError, "must divide"),
    create_error_case("num_output: 2 kernel_size: 3 dilation: 3", MAP_SHAPE, ShapeError, "kernel spans 7"),
    create_error_case(
        "num_output: 2 kernel_size: 2 pad: 3", MAP_SHAPE, ShapeError, "leaves no output", "Deconvolution"
    ),
    ErrorCase("InnerProduct", "", [MAP_SHAPE], DefinitionError, "num_output"),
    ErrorCase("InnerProduct", "inner_product_param { num_output: 2 axis: 4 }", [MAP_SHAPE], ShapeError, "axis 4"),
]
