"""Users' kernels in GPU mode: through `check`, `compare` and `kernels=`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from numba import cuda, njit

import jitcaffe
from jitcaffe import ops
from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.runtime.device_context import current_device, use_device
from jitcaffe.lab import checking, comparison, op_cases, simd
from jitcaffe.proto.caffe_pb2 import NetParameter

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpu_kernels.py"))
gpu_relu = EXAMPLE["gpu_relu"]
DOUBLE = np.dtype(np.float64)
on_gpu = ops.relu.forward.implementation(device="cuda")
needs_real_gpu = pytest.mark.skipif(IS_SIMULATED, reason="the simulator compiles nothing")
NET = """force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 3, 2, 3] } } }
layer { name: "before" type: "TanH" bottom: "x" top: "a" }
layer { name: "relu" type: "ReLU" bottom: "a" top: "b" relu_param { negative_slope: 0.25 } }
layer { name: "scale" type: "Scale" bottom: "b" top: "c" scale_param { filler { type: "gaussian" } } }
layer { name: "conv" type: "Convolution" bottom: "c" top: "d"
        convolution_param { num_output: 2 kernel_size: 1 weight_filler { type: "gaussian" } } }
layer { name: "join" type: "Concat" bottom: "d" bottom: "x" top: "y" }
"""


@pytest.fixture(autouse=True)
def limit_simulated_case_sizes(monkeypatch):
    def list_small_cases(op_function):
        return [case for case in op_cases.create_edge_cases(op_function) if case.size < 100 or not IS_SIMULATED]

    for module in checking, comparison:
        monkeypatch.setattr(module, "create_edge_cases", list_small_cases)


def build_net(kernels=()):
    jitcaffe.set_random_seed(1)
    return jitcaffe.Net(text_format.Parse(NET, NetParameter()), jitcaffe.TEST, kernels=kernels)


def assert_matches_cpu(kernels):
    """Compare three passes with different inputs and weights. The third replays a CUDA graph."""
    net = build_net(kernels)
    cpu_net = build_net()
    random = np.random.default_rng(0)
    for _ in range(3):
        x, dy, w = (random.normal(size=shape) for shape in ((2, 3, 2, 3), (2, 5, 2, 3), (2, 3, 1, 1)))
        results = []
        for current_net, cuda_device in (net, current_device.gpu), (cpu_net, None):
            with use_device(cuda_device):
                current_net.params["conv"][0].write(w)
                y, dx = current_net.forward(x=x)["y"].copy(), current_net.backward(y=dy)["x"].copy()
                results.append([y, dx, current_net.params["conv"][0].read_diff().copy()])
        for actual, expected in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    return net


def find_explain_row(net, start):
    [row] = [row for row in (" ".join(line.split()) for line in net.explain().splitlines()) if row.startswith(start)]
    return row


@on_gpu
def launch_gpu_relu(x, y, negative_slope):
    gpu_relu.function[max(1, -(-y.size // 32)), 32](x, y, negative_slope)


@ops.relu.forward.implementation(device="cpu")
@njit
def cpu_relu(x, y, negative_slope):
    simd.parallel_for(_rectify_element, x.size, x, y, negative_slope)


@njit
def _rectify_element(i, x, y, negative_slope):
    y[i] = x[i] if x[i] > 0 else negative_slope * x[i]


@ops.affine.forward.implementation(device="cuda", launch=lambda view: ((view[1], view[0]), view[2]))
@cuda.jit
def affine_with_optional_bias(x, gain, bias, y, view):
    i = (cuda.blockIdx.y * view[1] + cuda.blockIdx.x) * view[2] + cuda.threadIdx.x
    n, c, row, column = cuda.blockIdx.y, cuda.blockIdx.x, i // y.shape[3] % y.shape[2], i % y.shape[3]
    y[n, c, row, column] = x[n, c, row, column] * gain[c]
    if bias is not None:
        y[n, c, row, column] += bias[c]


@ops.convolution.forward.implementation(
    device="cuda",
    layout="channels_last",
    pack=lambda w: np.ascontiguousarray(w[:, :, 0, 0].T),
    launch=lambda y: (y[:3], y[3]),
)
@cuda.jit
def packed_pointwise(x, w, bias, y):
    n, row, column, output = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z, cuda.threadIdx.x
    total = bias[output]
    for channel in range(w.shape[0]):
        total += x[n, row, column, channel] * w[channel, output]
    y[n, row, column, output] = total


@ops.convolution.dw.implementation(device="cuda")
@cuda.jit
def accumulate_weight_gradient(dy, x, dw):
    output, channel = divmod(cuda.grid(1), dw.shape[1])
    for n in range(x.shape[0] if output < dw.shape[0] else 0):
        for row in range(x.shape[2]):
            for column in range(x.shape[3]):
                dw[output, channel, 0, 0] += dy[n, output, row, column] * x[n, channel, row, column]


@ops.concatenate.forward.implementation(device="cuda", launch=lambda y: (y[:2], (y[2], y[3])))
@cuda.jit
def concatenate_pair(x, y, axis):
    n, c, row, column, split = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x, cuda.threadIdx.y, x[0].shape[1]
    y[n, c, row, column] = x[0][n, c, row, column] if c < split else x[1][n, c - split, row, column]


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize(
    "kernel",
    [
        gpu_relu,
        launch_gpu_relu,
        cpu_relu,
        affine_with_optional_bias,
        packed_pointwise,
        accumulate_weight_gradient,
        concatenate_pair,
    ],
    ids=lambda kernel: kernel.name,
)
def test_net_runs_user_kernel(kernel):
    net = assert_matches_cpu([kernel])
    device_label = "host" if kernel is cpu_relu else "GPU"
    assert f"{device_label} {kernel.name} asked for" in " ".join(net.explain().split())
    first = (
        "before tanh" if kernel.replaced_function.op is ops.relu else "before + relu formulas"
    )  # the built-in ReLU is fused
    assert find_explain_row(net, f"{first}.forward") == f"{first}.forward GPU built-in"


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize(
    "kernel, graphs", [(gpu_relu, 1), (launch_gpu_relu, 2), (cpu_relu, 2)], ids=["jit", "plain", "cpu"]
)
def test_only_cuda_jit_kernel_is_captured_in_graph(kernel, graphs, cuda_device, monkeypatch):
    net = build_net([kernel])
    recorded = []
    record = cuda_device.create_graph
    monkeypatch.setattr(
        cuda_device, "create_graph", lambda *arguments: recorded.append(arguments) or record(*arguments)
    )
    for _ in range(3):
        net._forward(0, len(net.layers) - 1)
    assert len(recorded) == graphs


def test_net_runs_user_gemm():
    jitcaffe.set_random_seed(1)
    net = EXAMPLE["small_net"](kernels=[gpu_relu, EXAMPLE["tiled_gemm"]])
    x = np.linspace(-1, 1, 60).reshape(3, 20)
    scores = np.exp(np.maximum(x @ net.params["fc"][0].read().T, 0))
    np.testing.assert_allclose(net.forward(data=x)["prob"], scores / scores.sum(1, keepdims=True), atol=1e-5)
    assert find_explain_row(net, "fc") == "fc inner_product.forward GPU gemm with tiled_gemm asked for"


@ops.euclidean_loss.forward.implementation(device="cuda", launch=lambda: (1, 1, 8), supports=lambda a: len(a) == 4)
@cuda.jit
def compute_euclidean_loss(a, b, y, difference):
    total = cuda.shared.array(0, DOUBLE)
    total[0] = 0
    for n in range(a.shape[0]):
        for c in range(a.shape[1]):
            for row in range(a.shape[2]):
                for column in range(a.shape[3]):
                    difference[n, c, row, column] = a[n, c, row, column] - b[n, c, row, column]
                    total[0] += difference[n, c, row, column] ** 2
    y[()] = total[0] / (2 * a.shape[0])


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize(
    "kernel",
    [gpu_relu, launch_gpu_relu, cpu_relu, compute_euclidean_loss, EXAMPLE["tiled_gemm"]],
    ids=lambda kernel: kernel.name,
)
def test_correct_kernel_passes_check(kernel, cuda_device):
    cases = checking.create_edge_cases(kernel.replaced_function)
    if kernel is compute_euclidean_loss:
        cases = [case for case in cases if len(case.shapes["a"]) == 4]
    assert jitcaffe.check(kernel) == 2 * len(cases) > 2
    assert current_device.gpu is cuda_device


@cuda.jit
def write_wrong_values(x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] = abs(x[i])


@cuda.jit
def skip_first_element(x, y):
    i = cuda.grid(1)
    if 0 < i < y.size:
        y[i] = max(x[i], 0)


@cuda.jit
def modify_input(x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i], x[i] = max(x[i], 0), 7


@cuda.jit
def write_out_of_bounds(x, y):
    i = cuda.grid(1)
    y[i] = max(x[min(i, x.size - 1)], 0)


@pytest.mark.parametrize(
    "function, expected_message",
    [
        (write_wrong_values, r"y\[.*\] is .*, not -?0"),
        (skip_first_element, "left unwritten"),
        (modify_input, "changes its input x"),
        (write_out_of_bounds, "IndexError" if IS_SIMULATED else "writes past the end of y"),
    ],
    ids=["wrong_values", "unwritten_element", "modified_input", "out_of_bounds"],
)
def test_check_detects_faulty_kernel(function, expected_message):
    with pytest.raises(KernelError, match=expected_message):
        jitcaffe.check(on_gpu(function))


def test_check_detects_missing_accumulation():
    @ops.gemm.forward.implementation(device="cuda")
    @cuda.jit
    def overwrite_output(a, b, c):
        row, column = divmod(cuda.grid(1), c.shape[1])
        if row < c.shape[0]:
            c[row, column] = 0
            for k in range(a.shape[1]):
                c[row, column] += a[row, k] * b[k, column]

    with pytest.raises(KernelError, match="must add to c"):
        jitcaffe.check(overwrite_output)


@pytest.mark.parametrize("kernel", [gpu_relu, cpu_relu], ids=lambda kernel: kernel.name)
def test_compare_times_the_built_in_kernel_of_the_same_device(kernel, cuda_device, monkeypatch):
    events, executable_types, wait = [], [], cuda_device.synchronize

    class RecordingHarness(comparison.KernelHarness):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            executable_types.append(type(executable := self.executable).__name__)
            self.executable = lambda: events.append("run") or executable()

    monkeypatch.setattr(comparison, "KernelHarness", RecordingHarness)
    monkeypatch.setattr(cuda_device, "synchronize", lambda: events.append("wait") or wait())
    rows = jitcaffe.compare(kernel, shape=(2, 3, 4), seconds=0)
    assert [row.kernel for row in rows] == [kernel.name, "default"]
    assert all(row.median > 0 and row.speed.share > 0 for row in rows)
    assert executable_types == ["CpuExecutable" if kernel is cpu_relu else "CudaExecutable"] * 2
    assert events.count("run") == 12
    assert " ".join(events).count("wait run wait") == (0 if kernel is cpu_relu else 10)


def test_assembly_returns_cpu_code_in_either_mode():
    with use_device(None):
        expected = jitcaffe.assembly(ops.relu.forward, (2, 3)).splitlines()[0]
    assert jitcaffe.assembly(ops.relu.forward, (2, 3)).splitlines()[0] == expected
    assert "cpu_relu" in jitcaffe.assembly(cpu_relu, (2, 3))
    with pytest.raises(KernelError, match="inspect_asm"):
        jitcaffe.assembly(gpu_relu, (2, 3))


def test_gpu_kernel_raises_only_in_cpu_mode():
    with use_device(None):
        net = build_net([gpu_relu])
        with pytest.raises(KernelError, match="layer 'relu'.*gpu_relu.* needs a GPU.*set_mode_gpu"):
            net.forward()
        for attempt in lambda: jitcaffe.check(gpu_relu), lambda: jitcaffe.compare(gpu_relu, (2, 3)):
            with pytest.raises(KernelError, match=r"^kernel 'gpu_relu' for ops.relu.forward needs a GPU"):
                attempt()
    assert net.forward(x=np.ones((2, 3, 2, 3)))["y"][0, -1, 0, 0] == 1


def test_invalid_kernel_declaration_raises():
    with pytest.raises(DefinitionError, match="must be declared with device='cuda'"):
        ops.relu.forward.implementation()(write_wrong_values)
    with pytest.raises(DefinitionError, match="must be declared with device='cpu'"):
        on_gpu(cpu_relu.function)
    with pytest.raises(DefinitionError, match="no use for `launch`"):
        ops.relu.forward.implementation(device="cuda", launch=lambda: (1, 1))(launch_gpu_relu.function)


@pytest.mark.parametrize(
    "launch_config",
    [None, 4, (1,), (1.5, 2), (1, 0), (-1, 1), (1, (64, 32)), ((1, 70000), 1), ((), 1), (1, 1, 1 << 20)],
)
def test_invalid_launch_config_is_rejected(launch_config):
    kernel = ops.relu.forward.implementation(device="cuda", launch=lambda: launch_config)(gpu_relu.function)
    with pytest.raises(KernelError, match="layer 'relu'.*launch must return"):
        build_net([kernel]).forward()


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("kernel", [gpu_relu, launch_gpu_relu], ids=lambda kernel: kernel.name)
def test_user_kernel_accepts_empty_batch(kernel):
    net = build_net([kernel])
    net.blobs["x"].reshape(0, 3, 2, 3)
    assert net.forward()["y"].shape == (0, 5, 2, 3)


@needs_real_gpu
def test_compilation_failure_raises_kernel_error():
    with pytest.raises(KernelError, match="does not compile"):
        build_net([on_gpu(cuda.jit(lambda x, y, negative_slope: x[0, 0]))]).forward()


@needs_real_gpu
def test_kernel_in_debug_mode_runs_outside_graph():
    assert_matches_cpu([on_gpu(cuda.jit(debug=True, opt=False)(gpu_relu.function.py_func))])


@needs_real_gpu
def test_declared_signature_is_enforced():
    typed = cuda.jit("void(float32[:], float32[:], float32)")(gpu_relu.function.py_func)
    with pytest.raises(KernelError, match="no signature for .*float64"):
        jitcaffe.check(on_gpu(typed))
    assert jitcaffe.check(ops.relu.forward.implementation(device="cuda", dtypes=[np.float32])(typed))
