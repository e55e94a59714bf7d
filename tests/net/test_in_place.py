"""In-place layers give the same gradients as their out-of-place equivalents."""

import numpy as np
import pytest
from google.protobuf import text_format
from layer_cases import collect_cases
from layer_harness import CaseHarness, assert_close

import jitcaffe
from jitcaffe.proto.caffe_pb2 import NetParameter

INPUT_SHAPE = 2, 4, 3, 3
LAYERS = {
    "Sigmoid": ("Sigmoid", ""),
    "TanH": ("TanH", ""),
    "Exp": ("Exp", ""),
    "Softmax": ("Softmax", ""),
    "LRN": ("LRN", "lrn_param { local_size: 3 alpha: 1 }"),
    "MVN": ("MVN", ""),
    "ELU": ("ELU", ""),
    "negative_ELU": ("ELU", "elu_param { alpha: -0.5 }"),
    "ReLU": ("ReLU", ""),
    "leaky_ReLU": ("ReLU", "relu_param { negative_slope: 0.25 }"),
    "negative_ReLU": ("ReLU", "relu_param { negative_slope: -0.5 }"),
    "ReLU6": ("ReLU6", ""),
    "linear_Power": ("Power", "power_param { scale: -3 shift: 1 }"),
    "square_Power": ("Power", "power_param { power: 2 }"),
    "Scale": ("Scale", "scale_param { bias_term: true }"),
    "Bias": ("Bias", ""),
    "BatchNorm": ("BatchNorm", ""),
    "global_BatchNorm": ("BatchNorm", "batch_norm_param { use_global_stats: true }"),
    "Dropout": ("Dropout", ""),
    "Convolution": ("Convolution", "convolution_param { num_output: 4 kernel_size: 1 }"),
    "Flatten": ("Flatten", ""),
    "Reshape": ("Reshape", "reshape_param { shape { dim: 0 dim: 0 dim: -1 } }"),
    "python_Exp": ("Python", f'python_param {{ module: "{__name__}" layer: "PythonExp" }}'),
    "python_Square": ("Python", f'python_param {{ module: "{__name__}" layer: "PythonSquare" }}'),
}
PRODUCERS = [name for name in LAYERS if name not in ("Flatten", "Reshape")]
OVERWRITERS = ["Scale", "ReLU", "Dropout", "linear_Power", "BatchNorm", "python_Square"]


class PythonExp(jitcaffe.Layer):
    """Its backward pass reads its top."""

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = np.exp(bottom[0].data / 4)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * top[0].data / 4


class PythonSquare(PythonExp):
    """Its backward pass reads its bottom."""

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data ** 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * 2 * bottom[0].data


def build_chain(layer_names, first_in_place, phase=jitcaffe.TRAIN):
    """A chain of `LAYERS`. Those from index `first_in_place` on work in place."""
    definition = NetParameter(force_backward=True)
    definition.layer.add(name="data", type="Input", top=["data"]).input_param.shape.add(dim=INPUT_SHAPE)
    for index, name in enumerate(layer_names):
        layer_type, settings = LAYERS[name]
        bottom = definition.layer[-1].top[0]
        top = bottom if index >= first_in_place else f"top{index}"
        layer = definition.layer.add(name=f"layer{index}", type=layer_type, bottom=[bottom], top=[top])
        text_format.Merge(settings, layer)
    jitcaffe.set_random_seed(0)
    return jitcaffe.Net(definition, phase, dtype=np.float64)


def compute_gradients(net):
    """The diffs of the input and of the parameters, from the second of two passes."""
    random = np.random.default_rng(0)
    parameters = [blob for blobs in net.params.values() for blob in blobs]
    for blob in parameters:
        blob.write(random.uniform(0.5, 1.5, blob.shape))
    [output_name] = net.outputs
    for _ in range(2):
        net.clear_param_diffs()
        net.forward(data=3 * random.normal(size=INPUT_SHAPE))
        net.backward(**{output_name: random.normal(size=net.blobs[output_name].shape)})
    return [blob.read_diff().copy() for blob in (net.blobs["data"], *parameters)]


def assert_gradients_match_out_of_place(layer_names, first_in_place, phase=jitcaffe.TRAIN, has_hook=False):
    expected_gradients = compute_gradients(build_chain(layer_names, len(layer_names), phase))
    net = build_chain(layer_names, first_in_place, phase)
    if has_hook:
        net.after_forward(lambda index: None)
    assert np.abs(expected_gradients[0]).max() > 1e-6
    for actual, expected in zip(compute_gradients(net), expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("first_in_place", [0, 1])
@pytest.mark.parametrize("overwriter", OVERWRITERS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_in_place_layer_preserves_gradient_of_producer(producer, overwriter, first_in_place):
    assert_gradients_match_out_of_place([producer, overwriter], first_in_place)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST])
@pytest.mark.parametrize(
    ("layer_names", "first_in_place"),
    [
        (["Sigmoid", "Flatten", "linear_Power"], 2),
        (["TanH", "Reshape", "Scale"], 2),
        (["Convolution", "ReLU", "Dropout", "linear_Power"], 1),
        (["Convolution", "BatchNorm", "Scale", "ReLU", "BatchNorm", "Scale", "TanH", "Bias"], 1),
    ],
    ids=str,
)
def test_overwrite_is_found_through_aliases_and_chains(layer_names, first_in_place, phase, has_hook):
    assert_gradients_match_out_of_place(layer_names, first_in_place, phase, has_hook)


def test_backward_of_producer_alone_reads_its_own_forward_pass():
    net = build_chain(["Sigmoid", "linear_Power"], first_in_place=1)
    net.forward(data=np.ones(INPUT_SHAPE))
    net.forward(data=np.zeros(INPUT_SHAPE), end="layer0")
    net.blobs["top0"].write_diff(1)
    np.testing.assert_allclose(net.backward(start="layer0")["data"], 0.25)


@pytest.mark.parametrize(
    ("layer_names", "saving_layer_names"),
    [
        (["Convolution", "ReLU", "Dropout"], []),
        (["Convolution", "Bias", "leaky_ReLU", "Dropout"], []),
        (["Convolution", "global_BatchNorm", "linear_Power", "ReLU6"], []),
        (["Convolution", "BatchNorm", "Scale", "ReLU", "Dropout"], ["Scale"]),  # whose gain gradient needs its input
    ],
    ids=str,
)
def test_common_chains_save_only_what_gradients_require(layer_names, saving_layer_names):
    net = build_chain(layer_names, first_in_place=1)
    compute_gradients(net)
    assert [layer.type for layer in net.layers if layer._get_trace().saved_operands] == saving_layer_names


@pytest.mark.parametrize(
    "case", [case for case in collect_cases("CASES") if case.has_gradient and case.bottoms], ids=str
)
def test_every_layer_rejects_in_place_or_gives_true_gradient(case):
    try:
        in_place = CaseHarness(case, in_place=True)
        in_place.forward()
    except jitcaffe.errors.DefinitionError:
        assert not case.in_place
        return
    out_of_place = CaseHarness(case)
    out_of_place.forward()
    for actual, expected in zip(in_place.backward(), out_of_place.backward(), strict=True):
        assert_close(actual, expected, 1e-9, "gradient")
