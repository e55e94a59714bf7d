"""The offsets of Crop layers without a `crop_param`."""

import numpy as np
import pytest
from layer_types.test_forks import INPUT, build_net, format_convolution, format_layer


def build_padded_crop(window, crop_settings=""):
    return build_net(
        INPUT, format_convolution("wide", "x", 2, window), format_layer("y", "Crop", "wide x", crop_settings)
    )


def assert_crop_offsets(net, row_offset, column_offset):
    output = net.forward(x=np.random.default_rng(0).normal(size=(2, 3, 12, 12)))["y"]
    expected = net.blobs["wide"].data[..., row_offset : row_offset + 12, column_offset : column_offset + 12]
    np.testing.assert_array_equal(output, expected)


@pytest.mark.parametrize(
    ("window", "offsets"),
    [
        ("kernel_size: 3 pad: 4", (3, 3)),
        ("kernel_size: 3 pad: [35, 1]", (34, 0)),
        ("kernel_h: 1 kernel_w: 5 pad_h: 2 pad_w: 3", (2, 1)),
    ],
)
def test_pad_larger_than_kernel_is_cropped_off(caplog, window, offsets):
    assert_crop_offsets(build_padded_crop(window), *offsets)
    assert "no offset" not in caplog.text


@pytest.mark.parametrize(
    ("window", "crop_settings", "expected_warning"),
    [
        ("kernel_size: 3 pad: 1", "", ""),
        ("kernel_size: 3 pad: 3", "", "axis: 2 offset: [2]"),
        ("kernel_size: 3 dilation: 4 pad: 6", "", "axis: 2 offset: [2]"),
        ("kernel_size: 2 pad: 4", "", ""),  # the shift is 3.5
        ("kernel_size: 3 pad: 4", "crop_param { axis: 2 }", "axis: 2 offset: [3]"),
        ("kernel_size: 3 pad: 4", "crop_param { offset: 0 }", ""),
    ],
)
def test_other_crops_keep_offset_zero(caplog, window, crop_settings, expected_warning):
    caplog.set_level("WARNING", "jitcaffe")
    assert_crop_offsets(build_padded_crop(window, crop_settings), 0, 0)
    assert expected_warning in caplog.text and bool(caplog.text) == bool(expected_warning)


def test_skip_connection_and_final_crop_align_with_the_input():
    """A net in the form of FCN-16s, with symmetric filters, keeps the centre of mass of an impulse."""
    smooth = "convolution_param { num_output: 1 bias_term: false weight_filler { value: 1 } %s }"
    net = build_net(
        format_layer("x", "Input", "", "input_param { shape { dim: [1, 1, 48, 48] } }"),
        format_layer("padded", "Convolution", "x", smooth % "kernel_size: 3 pad: 20"),
        format_layer("joined", "Concat", "padded padded"),
        format_layer("fine", "Convolution", "joined", smooth % "kernel_size: 1"),
        format_layer("pooled", "Pooling", "fine", "pooling_param { pool: AVE kernel_h: 2 kernel_w: 2 stride: 2 }"),
        format_layer("coarse", "Convolution", "pooled", smooth % "kernel_size: 5"),
        format_layer("upsampled", "Deconvolution", "coarse", smooth % "kernel_size: 4 stride: 2"),
        format_layer("skip", "Crop", "fine upsampled"),
        format_layer("sum", "Eltwise", "skip upsampled"),
        format_layer("y", "Crop", "sum x"),
    )
    impulse = np.zeros((1, 1, 48, 48))
    impulse[..., 20:22, 26:28] = 1
    outputs = net.forward(["skip"], x=impulse)
    output = outputs["y"][0, 0]
    centre = [np.average(indices, weights=output) for indices in np.indices(output.shape)]
    np.testing.assert_allclose(centre, [20.5, 26.5], atol=1e-3)
    assert list(net.layer_dict["skip"].param.crop_param.offset) == [3]
