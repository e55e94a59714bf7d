"""Cases for the layers that reshape, crop, tile or reduce their input."""

import numpy as np

from jitcaffe.errors import DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, create_constant

IMAGE_SHAPE = (2, 3, 4, 5)


def create_reshape_case(params, shape):
    return Case("Reshape", f"reshape_param {{ {params} }}", [IMAGE_SHAPE], top_shapes=[shape], expected=lambda x: [x])


def create_reshape_error_case(params, error, message):
    return ErrorCase("Reshape", f"reshape_param {{ {params} }}", [IMAGE_SHAPE], error, message)


def create_crop_case(params, shape, reference_shape, top_shape):
    return Case(
        "Crop", f"crop_param {{ {params} }}", [shape, reference_shape], top_shapes=[top_shape], constant_bottoms=(1,)
    )


def create_im2col_case(params, shape, top_shape):
    return Case("Im2col", f"convolution_param {{ {params} }}", [shape], top_shapes=[top_shape])


CASES = [
    Case("Flatten", "", [IMAGE_SHAPE], top_shapes=[(2, 60)]),
    Case("Flatten", "flatten_param { axis: 0 end_axis: -2 }", [IMAGE_SHAPE], top_shapes=[(24, 5)]),
    create_reshape_case("shape { dim: [0, -1, 2] }", (2, 30, 2)),
    create_reshape_case("shape { dim: [2, 2] } axis: 2 num_axes: 1", (2, 3, 2, 2, 5)),
    create_reshape_case("shape { dim: 1 } axis: -1", (2, 3, 4, 5, 1)),
    Case("Silence", "", [IMAGE_SHAPE, (7,)], tops=0),
    Case("Parameter", "parameter_param { shape { dim: [3, 4] } }", [], top_shapes=[(3, 4)], has_gradient=False),
    Case("Reduction", "", [IMAGE_SHAPE], top_shapes=[()]),
    Case(
        "Reduction",
        "reduction_param { operation: MEAN axis: 1 coeff: 3 }",
        [create_constant([[1, 2, 6]])],
        expected=[[9]],
    ),
    Case("Reduction", "reduction_param { operation: MEAN axis: -1 }", [(3, 2, 37)], top_shapes=[(3, 2)]),
    Case("Reduction", "reduction_param { operation: ASUM axis: 1 coeff: -2 }", [IMAGE_SHAPE], top_shapes=[(2,)]),
    Case("Reduction", "reduction_param { operation: SUMSQ axis: 2 }", [IMAGE_SHAPE], top_shapes=[(2, 3)]),
    Case("Reduction", "reduction_param { operation: SUMSQ }", [(3, 5, 60, 70)], top_shapes=[()]),
    create_crop_case("offset: [1, 2]", (2, 19, 6, 7), (1, 1, 4, 3), (2, 19, 4, 3)),
    create_crop_case("axis: 0 offset: 1", (3, 9, 6, 7), (2, 5, 4, 6), (2, 5, 4, 6)),
    create_crop_case("axis: 1 offset: 2", (2, 9, 6, 7), (2, 1, 4, 3), (2, 1, 4, 3)),
    create_crop_case("axis: -1", (2, 3, 4, 2, 9), (1, 1, 1, 1, 5), (2, 3, 4, 2, 5)),
    Case("Tile", "tile_param { tiles: 3 }", [IMAGE_SHAPE], top_shapes=[(2, 9, 4, 5)]),
    Case("Tile", "tile_param { axis: 0 tiles: 2 }", [(3, 9000)], top_shapes=[(6, 9000)]),
    Case("Tile", "tile_param { axis: 2 tiles: 4 }", [IMAGE_SHAPE], top_shapes=[(2, 3, 16, 5)]),
    Case("Tile", "tile_param { axis: -1 tiles: 37 }", [(2, 5, 1)], top_shapes=[(2, 5, 37)]),
    create_im2col_case("kernel_size: 3 pad: 1", (2, 3, 5, 21), (2, 27, 5, 21)),
    create_im2col_case("kernel_h: 2 kernel_w: 3 stride: 2 dilation: 2", (2, 3, 8, 9), (2, 18, 3, 3)),
    create_im2col_case("kernel_size: 4 stride: 3 pad: 2 axis: 0", (3, 40), (12, 14)),
    create_im2col_case("kernel_size: [2, 1, 3] pad: [1, 0, 2] axis: 2", (2, 2, 2, 3, 4, 5), (2, 2, 12, 4, 4, 7)),
    Case(
        "Im2col",
        "convolution_param { kernel_size: 2 pad: 1 }",
        [create_constant([[[1, 2, 3]]])],
        expected=[np.array([[0, 1, 2, 3], [1, 2, 3, 0]])],
    ),
]

ERROR_CASES = [
    ErrorCase("Flatten", "flatten_param { axis: 3 end_axis: 1 }", [IMAGE_SHAPE], ShapeError, "lies after end_axis"),
    create_reshape_error_case("shape { dim: [-1, -1] }", DefinitionError, "one -1"),
    create_reshape_error_case("shape { dim: [7, -1] }", ShapeError, "120 values .* cannot take"),
    create_reshape_error_case("shape { dim: [2, 3] }", ShapeError, "120 values .* cannot take"),
    create_reshape_error_case("shape { dim: [0, 0] } axis: 3", ShapeError, "no size to copy"),
    create_reshape_error_case("shape { dim: 1 } axis: 3 num_axes: 2", ShapeError, "do not fit"),
    ErrorCase("Reduction", "reduction_param { axis: 4 }", [IMAGE_SHAPE], ShapeError, "axis 4 is out of range"),
    ErrorCase("Crop", "crop_param { offset: 2 }", [IMAGE_SHAPE, (2, 3, 3, 3)], ShapeError, "does not fit"),
    ErrorCase(
        "Crop", "crop_param { offset: [0, 0, 0] }", [IMAGE_SHAPE, IMAGE_SHAPE], DefinitionError, "2 cropped axes"
    ),
    ErrorCase("Crop", "", [IMAGE_SHAPE, (2, 3)], ShapeError, "needs 4 axes"),
    ErrorCase("Tile", "", [IMAGE_SHAPE], DefinitionError, "tiles must be specified"),
    ErrorCase("Im2col", "convolution_param { kernel_size: 6 }", [IMAGE_SHAPE], ShapeError, "kernel spans 6"),
    ErrorCase("Im2col", "convolution_param { kernel_size: 1 }", [(2, 3)], ShapeError, "needs a spatial axis"),
]
