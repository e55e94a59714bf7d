"""`check`, `check_gradient`, `compare` and `assembly`. Most kernels here are plain Python, to save compiling."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numba import njit

import jitcaffe
from jitcaffe import ops, random_state
from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.lab.op_cases import get_samples_by_op

EXAMPLES = Path(__file__).parents[2] / "examples"


def create_faulty_relu(fault):
    @ops.relu.forward.implementation()
    def faulty(x, y, negative_slope):
        y[:] = np.where(x > 0, x, negative_slope * x)
        fault(x, y)

    return faulty


def test_correct_kernel_passes_in_both_dtypes():
    observed = []
    assert jitcaffe.check(create_faulty_relu(lambda x, y: observed.append(x.dtype.name))) == len(observed) > 20
    assert set(observed) == {"float32", "float64"}


def test_wrong_value_is_reported_for_smallest_case():
    def corrupt(x, y):
        y[8:9] += 0.001

    with pytest.raises(KernelError, match=r"'faulty'.* float32 for x=\(3, 5\).*y\[1, 3\] is"):
        jitcaffe.check(create_faulty_relu(corrupt))


def test_check_detects_unwritten_element():
    @ops.relu.forward.implementation()
    def skip_remainder(x, y):
        end = x.size if x.size < 8 else x.size // 8 * 8
        y[:end] = np.maximum(x[:end], 0)

    with pytest.raises(KernelError, match=r"y\[1, 3\] is NaN.*unwritten"):
        jitcaffe.check(skip_remainder)


@pytest.mark.parametrize("operation", ["store", "add"])
def test_check_detects_out_of_bounds_write(operation):
    adds = operation == "add"

    @njit
    def overrun(x, y):
        y[y.size] = y[y.size] + 1 if adds else 0

    with pytest.raises(KernelError, match="writes past the end of y, at element 1 of 1"):
        jitcaffe.check(create_faulty_relu(overrun))


def test_check_detects_modified_input():
    with pytest.raises(KernelError, match="changes its input x"):
        jitcaffe.check(create_faulty_relu(lambda x, y: x.fill(0)))


def test_check_detects_missing_accumulation():
    def compute_gradient(dy, x, dw, keep):
        dw[:] = keep * dw + dy.T @ x.reshape(len(x), -1)

    assert jitcaffe.check(ops.inner_product.dw.implementation()(lambda dy, x, dw: compute_gradient(dy, x, dw, 1)))
    with pytest.raises(KernelError, match="must add to dw"):
        jitcaffe.check(ops.inner_product.dw.implementation()(lambda dy, x, dw: compute_gradient(dy, x, dw, 0)))
    with pytest.raises(KernelError, match="must add to c"):
        jitcaffe.check(ops.gemm.forward.implementation()(lambda a, b, c: np.matmul(a, b, c)))


def test_check_accepts_max_pooling_with_argmax_output():
    def pool(x, y, choices, kernel_size, stride, pad):
        y[:] = -np.inf
        for (n, c, row, column), _ in np.ndenumerate(y):
            for tap, (i, j) in enumerate(np.ndindex(kernel_size)):
                i, j = i + row * stride[0] - pad[0], j + column * stride[1] - pad[1]
                if 0 <= i < x.shape[2] and 0 <= j < x.shape[3] and x[n, c, i, j] > y[n, c, row, column]:
                    y[n, c, row, column], choices[n, c, row, column] = x[n, c, i, j], tap

    assert jitcaffe.check(ops.max_pool.forward.implementation(supports=lambda x: x[1] < 10)(pool)) >= 10


def test_check_accepts_list_operands():
    assert jitcaffe.check(ops.concatenate.forward.implementation()(lambda x, y: np.concatenate(x, 1, y)))


@pytest.mark.parametrize(
    "kernel", [entry for entry in ops.convolution.named_kernels if entry.name == "im2col"], ids=str
)
def test_im2col_kernels_pass_check(kernel):
    assert jitcaffe.check(kernel) == 40


def convolve_last_two_axes(x, w, bias, y):
    """Correct for two spatial axes. With three, it sums the wrong elements and raises nothing."""
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[-2:], axis=(-2, -1))
    windows = windows.reshape(*x.shape[:2], -1, *windows.shape[-4:])[:, :, 0]
    weights = w.reshape(*w.shape[:2], -1, *w.shape[-2:])[:, :, 0]
    result = np.einsum("nchwij,ocij->nohw", windows, weights) + bias[:, None, None]
    y.reshape(*y.shape[:2], -1, *y.shape[-2:])[...] = result[:, :, None]


def convolve_any_axes(x, w, bias, y):
    spatial_axes = tuple(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], axis=spatial_axes)
    result = np.tensordot(windows, w, ([1, *range(x.ndim, windows.ndim)], range(1, w.ndim))) + bias
    y[...] = np.moveaxis(result, -1, 1)


def build_convolution_net(shape, kernel):
    spec = jitcaffe.NetSpec()
    spec.x = jitcaffe.layers.Input(shape={"dim": list(shape)})
    spec.y = jitcaffe.layers.Convolution(spec.x, num_output=2, kernel_size=3, weight_filler={"value": 1})
    return jitcaffe.Net(spec.to_proto(), jitcaffe.TEST, kernels=[kernel])


@pytest.mark.parametrize("shape", [(1, 2, 5), (1, 2, 5, 5, 5)])
def test_kernel_runs_only_on_its_declared_spatial_axes(shape):
    kernel = ops.convolution.forward.implementation()(convolve_last_two_axes)
    assert jitcaffe.check(kernel)
    with pytest.raises(KernelError, match=rf"spatial_axes=\[2\], but the layer has {len(shape) - 2} spatial axes"):
        build_convolution_net(shape, kernel)

    kernel = ops.convolution.forward.implementation(spatial_axes=[1, 2, 3])(convolve_any_axes)
    assert jitcaffe.check(kernel)
    output = build_convolution_net(shape, kernel).forward(x=np.ones(shape))["y"]
    np.testing.assert_array_equal(output, 2 * 3 ** (len(shape) - 2))


def test_check_covers_the_declared_spatial_axes():
    kernel = ops.convolution.forward.implementation(spatial_axes=[2, 3])(convolve_last_two_axes)
    with pytest.raises(KernelError, match=r"fails in float32 for x=\(2, 3, 4, 5, 6\)"):
        jitcaffe.check(kernel)


@pytest.mark.parametrize("spatial_axes", [[], [2, 4], 3])
def test_spatial_axes_must_be_checkable(spatial_axes):
    with pytest.raises(jitcaffe.errors.DefinitionError, match="spatial_axes must be a list"):
        ops.convolution.forward.implementation(spatial_axes=spatial_axes)(convolve_any_axes)


def test_check_covers_other_ranks_of_an_op_without_windows():
    def normalize_third_last_axis(x, y):
        axis = max(1, x.ndim - 3)
        y[...] = np.exp(x) / np.exp(x).sum(axis, keepdims=True)

    declare = ops.softmax.forward.implementation(supports=lambda x, view: view.outer == x[0] and view.channels == x[1])
    with pytest.raises(KernelError, match=r"fails in float32 for x=\(2, 3, 2, 4, 5\)"):
        jitcaffe.check(declare(normalize_third_last_axis))


def test_every_op_has_samples():
    unchecked = {op for op in vars(ops).values() if isinstance(op, ops.base.Op)} - {ops.gemm, *get_samples_by_op()}
    assert not [op for op in unchecked if op.forward.is_pure]


def test_check_rejects_kernel_that_supports_no_case():
    kernel = ops.sigmoid.forward.implementation(supports=lambda x: x == (3, 1000))(lambda x, y: y.fill(0.5))
    with pytest.raises(KernelError, match="ran in no case"):
        jitcaffe.check(kernel)
    with pytest.raises(KernelError, match=r"fails in float32 for x=\(3, 1000\)"):
        jitcaffe.check(kernel, shape=(3, 1000))


def test_invalid_kernel_declaration_raises():
    with pytest.raises(DefinitionError, match="must be 'cpu' or 'cuda'"):
        ops.relu.forward.implementation(device="gpu")
    with pytest.raises(DefinitionError, match="parameter for its output, y"):
        ops.relu.forward.implementation()(lambda x, out: None)
    with pytest.raises(KernelError, match="did you mean 'negative_slope'"):
        jitcaffe.check(ops.relu.forward.implementation()(lambda x, y, negative_slop: None))
    with pytest.raises(KernelError, match="does not compile"):
        jitcaffe.check(ops.relu.forward.implementation()(njit(lambda x, y: x[0, 0])))
    with pytest.raises(DefinitionError, match="is no kernel"):
        jitcaffe.check(lambda x, y: None)
    with pytest.raises(AttributeError, match="forward, dbias, dw, dx"):
        ops.convolution.dy.implementation()


def test_check_preserves_random_state():
    jitcaffe.set_random_seed(5)
    jitcaffe.check(create_faulty_relu(lambda x, y: None))
    assert random_state.get_generator().random() == np.random.default_rng(5).random()


class Gain(jitcaffe.Layer):
    """Multiplies by a learned scalar. `param_str` selects a fault in `backward`."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        if self.param_str != "unwritten":
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data * (1.001 if self.param_str == "wrong" else 1)
        self.blobs[0].diff[...] *= self.param_str != "overwrites"
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("wrong", r"bottom\[0\].diff gives a slope"), ("unwritten", "unwritten"), ("overwrites", r"add to blobs\[0\]")],
)
def test_check_gradient_detects_faulty_backward(fault, message):
    jitcaffe.check_gradient(Gain, (2, 3))
    with pytest.raises(KernelError, match=f"layer 'Gain'.*{message}"):
        jitcaffe.check_gradient(Gain, (2, 3), param_str=fault)
    assert not any("Gain" in name and "." in name for name in jitcaffe.layer_type_list())


def test_compare_checks_kernel_before_timing():
    with pytest.raises(KernelError, match="fails"):
        jitcaffe.compare(create_faulty_relu(lambda x, y: y.fill(1)), shape=(4, 5))


def test_activation_example_runs():
    example = runpy.run_path(EXAMPLES / "activation.py")
    for name in "plain_relu", "vector_relu":
        results = jitcaffe.compare(example[name], shape=(8, 32, 28, 28), seconds=0)
        assert [entry.kernel for entry in results] == [name, "default"]
        assert results[0].compile_time > 0
        assert re.search(rf"8x32x28x28 +{name} .* GB/s +\d+%", str(results))
    assert "plain_relu" in jitcaffe.assembly(example["plain_relu"], (4, 5))
    assert "ret" in jitcaffe.assembly(ops.relu.forward, (4, 5))


def test_convolution_example_runs():
    example = runpy.run_path(EXAMPLES / "convolution.py")
    results = jitcaffe.compare(example["vector_convolution"], net=example["small_net"](), seconds=0)
    timed = [(entry.case, entry.kernel) for entry in results if entry.speed]
    names = ["vector_convolution", "default", "im2col", "direct"]
    assert timed == [*(("conv1", name) for name in [*names, "winograd"]), *(("conv2", name) for name in names)]
    assert "conv2: winograd cannot run" in str(results)
    assert jitcaffe.check(example["plain_gemm"])


def test_layer_example_runs(capsys):
    try:
        runpy.run_path(EXAMPLES / "new_layer.py", run_name="__main__")
    finally:
        jitcaffe.layer_types.registry.factories.pop("Snake")
    assert "right" in capsys.readouterr().out


def test_kernel_docs_are_current_and_tutorial_runs(tmp_path, monkeypatch, capsys):
    docs = EXAMPLES.with_name("docs")
    page = (docs / "kernels.md").read_text()
    assert runpy.run_path(docs / "list_ops.py")["regenerate_table"](page) == page, "run docs/list_ops.py"
    spec = jitcaffe.NetSpec()
    spec.data = jitcaffe.layers.Input(shape={"dim": [2, 3]})
    spec.relu1 = jitcaffe.layers.ReLU(spec.data)
    monkeypatch.chdir(tmp_path)
    Path("deploy.prototxt").write_text(str(spec.to_proto()))
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert re.search("relu1 +relu.forward +mine +asked for", capsys.readouterr().out)
