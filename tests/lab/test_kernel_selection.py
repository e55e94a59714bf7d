"""Nets, solvers and commands that run user-selected kernels."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import jitcaffe
from jitcaffe import layers, ops
from jitcaffe.cli import main
from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.proto.caffe_pb2 import SolverParameter

calls = Counter()


@pytest.fixture(autouse=True)
def clear_calls():
    calls.clear()


@ops.relu.forward.implementation()
def my_relu(x, y):
    calls["relu"] += 1
    np.maximum(x, 0, out=y)


@ops.relu.dx.implementation(layout="channels_last")
def my_relu_dx(dy, x, dx):
    calls["relu dx"] += 1
    dx[:] = dy * (x > 0)


@ops.gemm.forward.implementation()
def my_gemm(a, b, c):
    calls["gemm"] += 1
    assert a.flags.c_contiguous and b.flags.c_contiguous
    c += a @ b


@ops.im2col.forward.implementation()
def my_im2col(x, y, kernel_size, stride, pad):
    calls["im2col"] += 1
    y[:] = ops.im2col.reference(x, list(map(ops.regions.Window, kernel_size, stride, pad)), 1)


def pack_transposed(w):
    calls["pack"] += 1
    return w[:, :, 0, 0].T


@ops.convolution.forward.implementation(
    layout="channels_last", pack=pack_transposed, supports=lambda kernel_size: kernel_size == (1, 1)
)
def pointwise(x, w, bias, y):
    calls["pointwise"] += 1
    y[:] = x @ w + bias


@ops.inner_product.dw.implementation()
def my_dw(dy, x, dw):
    calls["dw"] += 1
    dw += dy.T @ x.reshape(len(x), -1)


def create_definition(groups=1, transpose=False):
    spec = jitcaffe.NetSpec()
    filler = {"weight_filler": {"type": "xavier"}, "bias_filler": {"type": "gaussian"}}
    spec.data = layers.Input(shape={"dim": [2, 6, 7, 6]})
    spec.conv1 = layers.Convolution(spec.data, num_output=8, kernel_size=3, pad=1, group=groups, **filler)
    spec.relu1 = layers.ReLU(spec.conv1, in_place=True)
    spec.conv2 = layers.Convolution(spec.relu1, num_output=5, kernel_size=1, bias_term=False, **filler)
    spec.relu2 = layers.ReLU(spec.conv2, in_place=True)
    spec.fc = layers.InnerProduct(spec.relu2, num_output=3, transpose=transpose, **filler)
    spec.loss = layers.Reduction(spec.fc, operation=jitcaffe.params.Reduction.SUMSQ, loss_weight=1)
    param = spec.to_proto()
    param.force_backward = True
    return param


def build_net(kernels=(), phase=jitcaffe.TEST, **variant):
    jitcaffe.set_random_seed(0)
    net = jitcaffe.Net(create_definition(**variant), phase, kernels=kernels)
    net.blobs["data"].data[...] = np.random.default_rng(0).normal(size=(2, 6, 7, 6))
    return net


def compute_results(net):
    """Return the output and all gradients after two passes, so that parameter gradients have accumulated."""
    for _ in range(2):
        net.forward()
        net.backward()
    diffs = [blob.diff for blobs in net.params.values() for blob in blobs]
    return [net.blobs["fc"].data, net.blobs["data"].diff, *diffs]


@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST])
@pytest.mark.parametrize(
    ("kernels", "variant", "called"),
    [
        ({"relu1": [my_relu, my_relu_dx]}, {}, {"relu", "relu dx"}),
        ({"conv2": pointwise, ops.inner_product: my_dw}, {}, {"pointwise", "pack", "dw"}),
        ([my_gemm, my_im2col], {"groups": 2}, {"gemm", "im2col"}),
        ({"fc": my_gemm}, {"transpose": True}, {"gemm"}),
        ("im2col", {"groups": 2}, set()),
        ({"conv1": "winograd", ops.convolution: "direct"}, {}, set()),
    ],
    ids=["relu", "packed", "gemm-im2col", "gemm", "im2col", "named"],
)
def test_selected_kernels_match_default_results(kernels, variant, called, phase):
    for actual, expected in zip(
        *(compute_results(build_net(selection, phase, **variant)) for selection in (kernels, ())), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    assert set(calls) == called


def test_selected_kernel_is_not_fused():
    net = build_net({"relu1": my_relu, "conv1": "winograd"})
    net.forward()
    assert calls == {"relu": 1}
    rows = [re.split(" {2,}", line) for line in net.explain().splitlines()]
    assert ["conv1", "convolution.forward", "winograd", "asked for"] in rows
    assert ["relu1", "relu.forward", "my_relu", "asked for"] in rows
    assert ["conv2 + relu2", "convolution.forward", "direct", "estimated quickest"] in rows
    assert "convolution.dw" not in net.explain()
    net.backward()
    assert re.search("conv1 +convolution.dw +winograd", net.explain())


def test_fused_block_is_explained_and_excludes_selected_kernel():
    def explain_net(kernels):
        spec = jitcaffe.NetSpec()
        spec.data = layers.Input(shape={"dim": [1, 96, 256, 256]})
        spec.depthwise = layers.Convolution(spec.data, num_output=96, kernel_size=3, pad=1, group=96)
        spec.narrow = layers.Convolution(spec.depthwise, num_output=16, kernel_size=1)
        return jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, kernels=kernels).explain()

    assert re.search(r"depthwise \+ narrow +convolution.forward +band by band", explain_net(()))
    assert re.search(r"\nnarrow +convolution.forward +pointwise", explain_net({"narrow": pointwise}))


def test_layer_selection_overrides_op_selection():
    build_net({"relu2": "default", ops.relu: my_relu}).forward()
    assert calls == {"relu": 1}


def test_weights_are_repacked_only_after_change():
    net = build_net({"conv2": pointwise})
    net.forward()
    pack_count = calls["pack"]
    default_net = build_net()
    net.forward()
    assert calls["pack"] == pack_count
    for current_net in net, default_net:
        current_net.params["conv2"][0].data[...] *= 2
    assert net.forward()["loss"] == pytest.approx(default_net.forward()["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("kernels", "error", "message"),
    [
        ({"relu": my_relu}, DefinitionError, "no layer: 'relu'; did you mean 'relu"),
        ({"conv1": my_relu}, KernelError, "of no use to layer 'conv1'"),
        ([pointwise], KernelError, r"layer 'conv1'.*'pointwise'.*no parameter for pad"),
        ({"conv1": "vinograd"}, KernelError, "no built-in kernel 'vinograd'.*winograd"),
        ({"conv2": "winograd"}, DefinitionError, "layer 'conv2'.*Winograd convolution needs"),
        ({"relu1": np.maximum}, DefinitionError, "neither a kernel"),
        ({3: my_relu}, DefinitionError, "names or ops"),
        ([ops.elu.forward.implementation()(lambda x, y: None)], KernelError, "of no use to any layer"),
        ({"fc": ops.inner_product.forward.implementation()(lambda x, w, y: None)}, KernelError, "parameter for bias"),
        ([ops.relu.forward.implementation(dtypes=["float64"])(lambda x, y: None)], KernelError, "for float32"),
    ],
)
def test_unusable_kernel_selection_raises(kernels, error, message):
    with pytest.raises(error, match=message):
        build_net(kernels).forward()


def test_supports_predicate_is_reevaluated_after_reshape():
    net = build_net([ops.relu.forward.implementation(supports=lambda x: x[0] == 2)(my_relu.function)])
    net.forward()
    net.blobs["data"].reshape(3, 6, 7, 6)
    with pytest.raises(KernelError, match=r"layer 'relu1'.*does not support x=\(3,"):
        net.forward()


def test_solver_assigns_kernels_to_nets_with_matching_layers():
    param = SolverParameter(
        net_param=create_definition(), base_lr=1e-3, lr_policy="fixed", test_iter=[1], test_interval=9
    )
    param.net_param.layer[2].include.add(phase=jitcaffe.TEST)
    jitcaffe.get_solver(param, kernels={"relu1": my_relu, "fc": my_dw}).step(3)
    assert calls == {"relu": 1, "dw": 3}


KERNEL_FILE = """
import jitcaffe

@jitcaffe.ops.relu.forward.implementation()
def zero(x, y):
    y[:] = 0
"""


def test_commands_accept_kernels_flag(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(KERNEL_FILE)
    (tmp_path / "net").write_text(str(create_definition()))
    flags = ["time", "-model", "net", "-iterations", "1", "-trace", "trace.json", "-kernels"]
    assert main([*flags, "relu2=mine.py:zero,im2col"]) == 0
    assert re.search(r"relu2 +relu.forward +zero .*GB/s +\d+%", capfd.readouterr().err)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    traced_kernels = {(event["name"], event["cat"], event["args"]["kernel"]) for event in events}
    assert {("relu2", "relu.forward", "zero"), ("conv1", "convolution.dw", "im2col")} <= traced_kernels
    for entry, message in ("mine.py:zer", "did you mean 'zero'"), ("other.py", "no such Python file"):
        assert main([*flags, entry]) == 1
        assert message in capfd.readouterr().err
    (tmp_path / "solver").write_text('net: "net" max_iter: 1 lr_policy: "fixed" snapshot_after_train: false')
    assert main(["train", "-solver", "solver", "-kernels", "mine.py"]) == 0
    assert main(["train", "-solver", "solver", "-kernels", "fc=mine.py"]) == 1
