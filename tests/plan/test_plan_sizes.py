"""Plan optimisations that apply only to large, strided or reshaped feature maps."""

import numpy as np
import pytest

import jitcaffe
from jitcaffe import layers as L
from jitcaffe.devices import get_backend
from jitcaffe.errors import ShapeError
from jitcaffe.kernels.cpu.convolution import fused_blocks
from jitcaffe.kernels.cpu.runtime.executable import Pipeline
from jitcaffe.net import get_executor, get_graph
from jitcaffe.storage import Storage

FILLERS = {"weight_filler": {"type": "xavier"}, "bias_filler": {"type": "uniform", "min": -0.2, "max": 0.2}}


def check_and_get_steps(spec, shape, random):
    """Assert that the optimised net's output matches the unoptimised net's, and return its kernel steps."""
    optimised, unoptimised = (
        jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, optimise=optimise) for optimise in (True, False)
    )
    unoptimised.share_with(optimised)
    x = random.standard_normal(shape)
    expected = unoptimised.forward(x=x)["y"]
    np.testing.assert_allclose(optimised.forward(x=x)["y"], expected, atol=2e-5 * abs(expected).max())
    [segment] = get_executor(optimised).get_segments(0, len(optimised.layers) - 1)
    return segment.get_plan(get_backend()).get_forward_program().executable.steps


def test_fused_blocks_match_unfused_layers(monkeypatch):
    monkeypatch.setattr(fused_blocks, "get_cache_size", lambda level: 96 << 10)
    monkeypatch.setattr(fused_blocks, "get_thread_count", lambda: 2)
    random = np.random.default_rng(0)
    fused_count = 0
    for _ in range(40):
        batch, height, width = (int(random.integers(*limits)) for limits in ((1, 5), (20, 90), (5, 24)))
        size, stride = int(random.choice([3, 3, 5])), int(random.integers(1, 3))
        pad = int(random.choice([size // 2, size // 2, 0]))
        spec = jitcaffe.NetSpec()
        shape = (batch, 16, height, width)
        spec.x = L.Input(shape={"dim": shape})
        spec.wide = L.ReLU(L.Convolution(spec.x, num_output=40, kernel_size=1, **FILLERS))
        window = {"kernel_size": size, "stride": stride, "pad": pad}
        spec.mixed = L.PReLU(L.Convolution(spec.wide, num_output=40, group=40, **window, **FILLERS))
        narrow = L.Convolution(spec.mixed, num_output=16, kernel_size=1, **FILLERS)
        spec.y = L.Eltwise(narrow, spec.x) if stride == 1 and pad else narrow
        fused_count += any(isinstance(step, Pipeline) for step in check_and_get_steps(spec, shape, random))
    assert fused_count >= 10


@pytest.mark.parametrize("sizes", [(8, 8), (9, 11)])
def test_pixels_skipped_by_stride_are_not_computed(sizes):
    spec = jitcaffe.NetSpec()
    shape = (1, 16, *sizes)
    spec.x = L.Input(shape={"dim": shape})
    spec.inner = L.ReLU(L.Convolution(spec.x, num_output=8, kernel_size=3, pad=1, **FILLERS))
    spec.block = L.ReLU(L.Eltwise(L.Convolution(spec.inner, num_output=16, kernel_size=1, **FILLERS), spec.x))
    spec.y = L.Concat(*(L.Convolution(spec.block, num_output=8, kernel_size=1, stride=2, **FILLERS) for _ in range(2)))
    steps = check_and_get_steps(spec, shape, np.random.default_rng(0))
    rows = {step.arguments[3].rows for step in steps if step.kernel.name == "_gemm"}
    assert rows == {-(-sizes[0] // 2) * -(-sizes[1] // 2)}


@pytest.mark.parametrize("dilation, pad", [(2, 2), (2, 0), (3, 5), (4, 4)])
def test_dilated_winograd_convolution_matches_reference(dilation, pad):
    spec = jitcaffe.NetSpec()
    shape = (1, 64, 50, 47)
    spec.x = L.Input(shape={"dim": shape})
    spec.y = L.Convolution(spec.x, num_output=64, kernel_size=3, dilation=dilation, pad=pad, **FILLERS)
    net = jitcaffe.Net(spec.to_proto(), jitcaffe.TEST)
    x = np.random.default_rng(0).standard_normal(shape)
    [(op, _, _, settings)] = get_graph(net).nodes[1].reshape().op_calls
    weights, bias = (blob.read().astype(float) for blob in net.params["y"])
    y = net.forward(x=x)["y"]
    np.testing.assert_allclose(y, op.reference(x=x, w=weights, bias=bias, **settings).reshape(y.shape), atol=1e-4)


def test_layer_shapes_follow_return_to_cached_size():
    spec = jitcaffe.NetSpec()
    spec.x = L.Input(shape={"dim": [1, 4, 9, 9]})
    spec.y = L.Convolution(spec.x, num_output=4, kernel_size=3, **FILLERS)
    net = jitcaffe.Net(spec.to_proto(), jitcaffe.TEST)
    for size in 9, 5, 9:
        net.blobs["x"].reshape(1, 4, size, size)
        net.reshape()
        assert net.layers[1]._get_trace().op_calls[0].shapes["y"] == (1, 4, size - 2, size - 2)


@pytest.mark.parametrize("overwrites", [False, True])
def test_relu_gradient_is_exact_whether_or_not_output_is_overwritten(tmp_path, overwrites):
    spec = jitcaffe.NetSpec()
    spec.x = L.Input(shape={"dim": [4, 8, 12, 12]})
    normal = L.BatchNorm(L.Convolution(spec.x, num_output=16, kernel_size=1, **FILLERS))
    scale = {"bias_term": True, "filler": {"type": "gaussian"}, "bias_filler": {"type": "gaussian"}, "in_place": True}
    rectified = L.ReLU(L.Scale(normal, **scale), in_place=True)
    last = L.Scale(rectified, **scale) if overwrites else rectified
    spec.loss = L.EuclideanLoss(L.Convolution(last, num_output=8, kernel_size=1, **FILLERS), spec.x)
    (tmp_path / "net.prototxt").write_text(str(spec.to_proto()))
    (tmp_path / "solver.prototxt").write_text(f'net: "{tmp_path}/net.prototxt" base_lr: 1 lr_policy: "fixed"')
    solver = jitcaffe.get_solver(tmp_path / "solver.prototxt", dtype=np.float64)
    unoptimised = jitcaffe.Net(spec.to_proto(), jitcaffe.TRAIN, optimise=False, dtype=np.float64)
    pairs = [
        pair
        for name in unoptimised.params
        for pair in zip(unoptimised.params[name], solver.net.params[name], strict=True)
    ]
    for reference_blob, solver_blob in pairs:
        reference_blob.write(solver_blob.read())
    x = np.random.default_rng(0).standard_normal((4, 8, 12, 12))
    unoptimised.forward(x=x)
    unoptimised.backward()
    solver.net.blobs["x"].write(x)
    solver.step(1)
    for reference_blob, solver_blob in pairs:
        np.testing.assert_allclose(solver_blob.read_diff(), reference_blob.read_diff(), atol=1e-8)


def _add_hard_swish(x):
    return L.Eltwise(x, L.Power(L.ReLU6(L.Power(x, shift=3)), scale=1 / 6), operation=0)


def _add_power_chain(x):
    for _ in range(11):
        x = L.Power(x, scale=0.9, shift=0.1)
    return x


ACTIVATIONS = {  # each with the number of element-wise kernels that remain after fusion
    "ReLU6": (L.ReLU6, 0),
    "clip from zero": (lambda x: L.Clip(x, min=0, max=1), 0),
    "clip from elsewhere": (lambda x: L.Clip(x, min=-1, max=1), 1),
    "leaky ReLU6": (lambda x: L.ReLU6(x, relu6_param={"negative_slope": 0.1}), 1),
    "swish": (lambda x: L.Eltwise(x, L.Sigmoid(x), operation=0), 1),
    "hard swish": (_add_hard_swish, 1),
    "a square of one result": (lambda x: L.Eltwise(*[L.TanH(x)] * 2, operation=0), 1),
    "a long row": (_add_power_chain, 2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_fused(name):
    activation, elementwise_count = ACTIVATIONS[name]
    spec = jitcaffe.NetSpec()
    shape = (1, 20, 9, 11)
    spec.x = L.Input(shape={"dim": shape})
    wide = {**FILLERS, "weight_filler": {"type": "gaussian"}}
    spec.y = activation(L.Convolution(spec.x, num_output=21, kernel_size=1, **wide))
    steps = check_and_get_steps(spec, shape, np.random.default_rng(0))
    assert sum(step.kernel.name == "_map_elementwise" for step in steps) == elementwise_count


@pytest.mark.parametrize("is_read_again", [False, True])
def test_elementwise_kernel_overwrites_temporary_only_as_last_consumer(is_read_again):
    spec = jitcaffe.NetSpec()
    shape = (1, 16, 9, 11)
    spec.x = L.Input(shape={"dim": shape})
    wide = L.Convolution(spec.x, num_output=16, kernel_size=1, **FILLERS)
    pooled = L.Pooling(L.TanH(wide), kernel_size=3, pad=1)
    spec.y = L.Eltwise(pooled, wide) if is_read_again else pooled
    elementwise_step = next(
        step
        for step in check_and_get_steps(spec, shape, np.random.default_rng(0))
        if step.kernel.name == "_map_elementwise"
    )
    [x], [y] = elementwise_step.arguments[1:3]
    assert (x.start.buffer is y.start.buffer) != is_read_again


def _build_net_pair():
    spec = jitcaffe.NetSpec()
    spec.x = L.Input(shape={"dim": [1, 4, 9, 9]})
    spec.inner = L.Convolution(spec.x, num_output=4, kernel_size=3, **FILLERS)
    spec.y = L.Convolution(spec.inner, num_output=4, kernel_size=3, **FILLERS)
    optimised, unoptimised = (
        jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, optimise=optimise) for optimise in (True, False)
    )
    unoptimised.share_with(optimised)
    return optimised, unoptimised


def test_new_input_does_not_copy_previous_input(monkeypatch):
    (optimised, unoptimised) = _build_net_pair()
    random = np.random.default_rng(0)
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "_clone", lambda self: pytest.fail("an input was copied"))
        for size in 9, 9, 9, 6, 7, 6:
            x = random.standard_normal((1, 4, size, size))
            for net in optimised, unoptimised:
                net.blobs["x"].reshape(x.shape)
                net.reshape()
                net.forward(x=x)
    np.testing.assert_allclose(optimised.blobs["inner"].data, unoptimised.blobs["inner"].data, atol=1e-5)


@pytest.mark.parametrize(
    "invalid_input", [np.full((1, 4, 9, 9), "text"), np.zeros((1, 4, 2, 2))], ids=["values", "size"]
)
def test_elided_blobs_survive_rejected_input(invalid_input):
    optimised, unoptimised = _build_net_pair()
    for net in optimised, unoptimised:
        net.forward(x=np.random.default_rng(0).standard_normal((1, 4, 9, 9)))
    optimised.blobs["x"].reshape(invalid_input.shape)
    with pytest.raises((ValueError, ShapeError)):
        optimised.forward(x=invalid_input)
    np.testing.assert_allclose(optimised.blobs["inner"].data, unoptimised.blobs["inner"].data, atol=1e-5)
