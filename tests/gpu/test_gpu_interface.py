"""The public GPU API: device selection, errors, array sharing, `explain` and timers."""

import copy
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
from google.protobuf import text_format
from numba import cuda
from processes import NO_GPU_VARIABLES, run_python

import jitcaffe
from jitcaffe import devices
from jitcaffe.errors import DefinitionError, ResourceError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED, device_registry
from jitcaffe.kernels.runtime.device_context import current_device, use_device
from jitcaffe.lab.timeline import measure_timeline
from jitcaffe.net import get_executor
from jitcaffe.proto.caffe_pb2 import NetParameter, SolverParameter

NET = """force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 3, 2, 2] } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "a"
        convolution_param { num_output: 2 kernel_size: 1 bias_term: false weight_filler { type: "gaussian" } } }
layer { name: "tanh" type: "TanH" bottom: "a" top: "y" }
"""
MIXED_DEVICE_NET = """
layer { name: "feed" type: "MemoryData" top: "x" top: "label"
        memory_data_param { batch_size: 1 channels: 8 height: 3 width: 3 } }
layer { name: "in" type: "Input" top: "rois" input_param { shape { dim: [1, 5] } } }
layer { name: "each" type: "Convolution" bottom: "x" top: "a"
        convolution_param { num_output: 8 group: 8 kernel_size: 3 pad: 1 } }
layer { name: "conv" type: "Convolution" bottom: "a" top: "b" convolution_param { num_output: 2 kernel_size: 1 } }
layer { name: "roi" type: "ROIPooling" bottom: "b" bottom: "rois" top: "c"
        roi_pooling_param { pooled_h: 1 pooled_w: 1 } }
layer { name: "drop" type: "Dropout" bottom: "c" top: "c" }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "c" bottom: "label" top: "loss" propagate_down: [false, false] }
"""


def build_net(text, phase=jitcaffe.TEST):
    return jitcaffe.Net(text_format.Parse(text, NetParameter()), phase)


def generate_values(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def convolve_pointwise(x, w):
    return np.einsum("nchw,oc->nohw", x, w[:, :, 0, 0])


def assert_runs(net, batch):
    x = generate_values(batch, 3, 2, 2)
    net.blobs["x"].reshape(x.shape)
    np.testing.assert_allclose(
        net.forward(x=x)["y"], np.tanh(convolve_pointwise(x, net.params["conv"][0].read())), atol=1e-5
    )


def test_each_thread_starts_on_the_cpu_and_set_device_does_not_switch(cuda_device):
    observed = []

    def record_devices():
        for step in lambda: None, lambda: jitcaffe.set_device(0), jitcaffe.set_mode_gpu, jitcaffe.set_mode_cpu:
            step()
            observed.append(current_device.gpu)

    (thread := threading.Thread(target=record_devices)).start()
    thread.join()
    assert observed == [None, None, cuda_device, None] and current_device.gpu is cuda_device


@pytest.mark.parametrize("starts_on_gpu", [True, False])
def test_mode_change_during_a_pass_applies_from_the_next_pass(cuda_device, starts_on_gpu):
    net = jitcaffe.Net(text_format.Parse(NET, NetParameter()), jitcaffe.TEST)
    set_other_mode = jitcaffe.set_mode_cpu if starts_on_gpu else jitcaffe.set_mode_gpu
    net.before_forward(lambda index: set_other_mode())
    expected_devices = [cuda_device, None] if starts_on_gpu else [None, cuda_device]
    with use_device(expected_devices[0]):
        for expected_device in expected_devices:
            assert_runs(net, 2)
            segments = get_executor(net).get_segments(0, len(net.layers) - 1)
            assert {segment.last_forward.backend.device for segment in segments} == {expected_device}


def test_invalid_device_id_keeps_current_device(cuda_device):
    with pytest.raises(ResourceError, match="there is no GPU 99: this machine has .*JITCAFFE_CPU_ONLY=1"):
        jitcaffe.set_device(99)
    with pytest.raises(DefinitionError, match="negative"):
        jitcaffe.set_device(-1)
    jitcaffe.set_mode_gpu()
    assert current_device.gpu is cuda_device


class NoDriver:
    def __len__(self):
        raise OSError("libcuda.so.1 cannot\nbe opened")


@pytest.mark.parametrize(
    "gpus, cause", [([], "detects no GPU"), (NoDriver(), r"driver.*\(libcuda.so.1 cannot be opened")]
)
def test_missing_gpu_or_driver_raises_unless_cpu_only(gpus, cause, monkeypatch):
    monkeypatch.setattr(cuda, "gpus", gpus)
    monkeypatch.setattr(device_registry, "_open_device_once", device_registry._open_device_once.__wrapped__)
    jitcaffe.set_mode_cpu()
    for attempt in jitcaffe.set_mode_gpu, lambda: jitcaffe.set_device(0), devices.list_gpu_ids:
        with pytest.raises(ResourceError, match=f"{cause}.*JITCAFFE_CPU_ONLY=1"):
            attempt()
        with monkeypatch.context() as patch:
            patch.setenv("JITCAFFE_CPU_ONLY", "1")
            assert not attempt()
        assert current_device.gpu is None


@pytest.mark.parametrize("hides_extra", [False, True])
def test_missing_gpu_or_cuda_extra_raises_in_new_process(hides_extra):
    script = f"""
import sys, jitcaffe
if {hides_extra}:
    sys.modules["numba_cuda"] = None
try:
    jitcaffe.set_mode_gpu()
except jitcaffe.errors.ResourceError as error:
    print(error)
"""
    [message] = run_python(script, **NO_GPU_VARIABLES).splitlines()
    assert "pip install 'jitcaffe[cuda]'" in message or ("NVIDIA driver" in message and not hides_extra)


def test_unknown_or_unsupported_arithmetic_raises(cuda_device, monkeypatch):
    monkeypatch.setenv("JITCAFFE_GPU_ARITHMETIC", "fp8")
    with pytest.raises(DefinitionError, match="one of fma, 3xtf32, tf32, tf32\\+bf16, not 'fp8'"):
        jitcaffe.set_mode_gpu()
    monkeypatch.setenv("JITCAFFE_GPU_ARITHMETIC", "tf32")
    monkeypatch.setattr(cuda_device, "capability", (7, 5))
    with pytest.raises(ResourceError, match="no tensor cores"):
        jitcaffe.set_mode_gpu()
    monkeypatch.setenv("JITCAFFE_GPU_ARITHMETIC", "tf32+bf16")
    monkeypatch.setattr(cuda_device, "capability", (8, 6))
    with pytest.raises(ResourceError, match="not of compute capability 9.0"):
        jitcaffe.set_mode_gpu()


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_tensor_cores_are_off_by_default(cuda_device, monkeypatch, capability):
    monkeypatch.delenv("JITCAFFE_GPU_ARITHMETIC", raising=False)
    monkeypatch.setattr(cuda_device, "arithmetic", None)
    monkeypatch.setattr(cuda_device, "capability", capability)
    jitcaffe.set_mode_gpu()
    assert cuda_device.arithmetic == "fma"


def test_forked_child_gets_an_error_from_the_gpu_and_can_use_the_cpu():
    script = f"""
import os, jitcaffe
from google.protobuf import text_format
from jitcaffe.net import get_executor
from jitcaffe.proto.caffe_pb2 import NetParameter

def create_net():
    return jitcaffe.Net(text_format.Parse({NET!r}, NetParameter()), jitcaffe.TEST)

jitcaffe.set_mode_gpu()
net = create_net()
net._forward(0, 2)
if not os.fork():
    for use_gpu in jitcaffe.set_mode_gpu, lambda: net.blobs["y"].data, net.forward, create_net().forward:
        try:
            use_gpu()
        except jitcaffe.errors.ResourceError as error:
            print("forked from it" in str(error))
    jitcaffe.set_mode_cpu()
    print(create_net().forward()["y"].shape, flush=True)
    os._exit(0)
print(os.wait()[1], net.forward()["y"].shape)
"""
    assert run_python(script).splitlines() == ["True"] * 4 + ["(2, 2, 2, 2)", "0 (2, 2, 2, 2)"]


class AllocationQuota:
    """Fails device allocations with the driver's error once `limit` bytes are in use."""

    def __init__(self, monkeypatch):
        self.limit, self.used, self._allocate = sys.maxsize, 0, cuda.device_array
        monkeypatch.setattr(cuda, "device_array", self)

    def __call__(self, count, dtype, **options):
        if self.used + (size := count * np.dtype(dtype).itemsize) > self.limit:
            error = cuda.cudadrv.driver.CudaAPIError(2, "CUDA_ERROR_OUT_OF_MEMORY")
            error.code = 2  # the simulator's class does not keep it
            raise error
        array = self._allocate(count, dtype, **options)
        self.used = self.used + size
        weakref.finalize(array, lambda: setattr(self, "used", self.used - size))
        return array


@pytest.mark.parametrize("limit", [8_000, 60_000, 100_000])
def test_smaller_batch_runs_after_out_of_memory(limit, monkeypatch):
    quota = AllocationQuota(monkeypatch)
    net = build_net(NET)
    assert_runs(net, 2)
    quota.limit = limit
    for batch in 2000, 1000:
        with pytest.raises(ResourceError, match="GPU 0 .* is out of memory: .* try a smaller batch"):
            assert_runs(net, batch)
    assert_runs(net, 3)
    gc.collect()
    assert quota.used < 8_000


def test_ascending_batch_sizes_keep_no_more_memory_than_largest(monkeypatch):
    quota = AllocationQuota(monkeypatch)

    def measure_bytes(batch_sizes):
        gc.collect()
        initial_bytes = quota.used
        net = build_net(NET)
        net.blobs["x"].reshape(max(batch_sizes), 3, 2, 2)
        net.reshape()  # so that no blob outgrows its storage, which would drop the earlier plans
        for batch_size in batch_sizes:
            net.blobs["x"].reshape(batch_size, 3, 2, 2)
            net.forward()
        gc.collect()
        return quota.used - initial_bytes

    assert measure_bytes(range(8, 65, 8)) <= 1.2 * measure_bytes([64])


def test_copied_net_is_independent_on_gpu():
    original = build_net(NET)
    assert_runs(original, 2)
    expected = original.blobs["y"].read().copy()
    duplicate = copy.deepcopy(original)
    np.testing.assert_array_equal(duplicate.blobs["y"].read(), expected)
    duplicate.params["conv"][0].data[...] *= 2
    assert_runs(duplicate, 2)
    np.testing.assert_array_equal(original.forward()["y"], expected)


def test_cpu_mode_or_freed_memory_recovers_from_out_of_memory(monkeypatch):
    quota = AllocationQuota(monkeypatch)
    net = build_net(NET)
    quota.limit = 0
    with pytest.raises(ResourceError, match="out of memory"):
        assert_runs(net, 2)
    with use_device(None):
        assert_runs(net, 2)
    quota.limit = sys.maxsize
    assert_runs(net, 2)


def test_blob_shrunk_after_out_of_memory_keeps_contents(monkeypatch):
    quota = AllocationQuota(monkeypatch)
    net = build_net(NET)
    net.blobs["a"].data_storage.retain()
    assert_runs(net, 2)
    quota.limit = 0
    with pytest.raises(ResourceError):
        net.backward()
    net.blobs["a"].reshape(1, 2, 2, 2)
    expected = convolve_pointwise(generate_values(2, 3, 2, 2), net.params["conv"][0].read())[:1]
    np.testing.assert_allclose(net.blobs["a"].data, expected, atol=1e-5)


def test_solver_result_is_independent_of_failed_allocation(monkeypatch):
    def create_solver():
        text = NET + 'layer { name: "loss" type: "Reduction" bottom: "y" top: "loss" loss_weight: 1 }'
        param = SolverParameter(base_lr=0.1, momentum=0.9, lr_policy="fixed", random_seed=1)
        text_format.Parse(text, param.net_param)
        (new_solver := jitcaffe.get_solver(param)).net.blobs["x"].write(generate_values(2, 3, 2, 2))
        return new_solver

    (first := create_solver()).step(1)  # allocates the index tables that later solvers share
    quota = AllocationQuota(monkeypatch)
    (uninterrupted := create_solver()).step(1)
    gc.collect()
    required_bytes, live_solvers = quota.used, [first]
    for limit in range(0, required_bytes, required_bytes // 8):
        limited_solver = create_solver()
        live_solvers.append(limited_solver)  # otherwise the next solver would reuse its memory
        gc.collect()
        quota.limit = quota.used + limit
        with pytest.raises(ResourceError, match="out of memory"):
            limited_solver.step(1)
        quota.limit = sys.maxsize
        limited_solver.step(1)
        assert limited_solver.iter == 1
        np.testing.assert_array_equal(
            limited_solver.net.params["conv"][0].read(), uninterrupted.net.params["conv"][0].read()
        )


def test_device_arrays_use_nchw_layout():
    net = build_net(NET)
    x = generate_values(2, 3, 2, 2)
    dy = generate_values(2, 2, 2, 2)
    for w in generate_values(2, 3, 1, 1), 2 * generate_values(2, 3, 1, 1), -generate_values(2, 3, 1, 1):
        net.blobs["x"].gpu_data.copy_to_device(x := x + 1)
        net.params["conv"][0].gpu_data.copy_to_device(w)
        net._forward(0, 2)
        np.testing.assert_allclose(net.blobs["a"].gpu_data.copy_to_host(), a := convolve_pointwise(x, w), atol=1e-5)
        net.blobs["y"].gpu_diff.copy_to_device(dy)
        net._backward(2, 0)
        dx = convolve_pointwise(dy / np.cosh(a) ** 2, w.swapaxes(0, 1))
        np.testing.assert_allclose(net.blobs["x"].gpu_diff.copy_to_host(), dx, atol=1e-4)
        np.testing.assert_array_equal(net.blobs["x"].data, x)


def test_cuda_array_interface_stays_valid_for_blob_lifetime(monkeypatch):
    (blob := jitcaffe.Blob((2, 3), np.float64)).write(x := generate_values(2, 3))
    if IS_SIMULATED:  # simulated arrays are host arrays, with only `__array_interface__`
        interface = property(lambda array: array._ary.__array_interface__)
        monkeypatch.setattr(type(blob.gpu_data), "__cuda_array_interface__", interface, raising=False)
    array_interface = blob.__cuda_array_interface__
    assert (
        array_interface["shape"],
        array_interface["typestr"],
        array_interface["strides"],
        array_interface["data"][1],
    ) == ((2, 3), "<f8", None, False)
    memory = blob.data_storage.pointer(None).buffer.device_buffers[0].array
    memory = weakref.ref(memory._ary if IS_SIMULATED else memory)
    blob.reshape(5, 3)
    gc.collect()
    assert memory() is not None
    if IS_SIMULATED:
        observed = np.asarray(type("Memory", (), {"__array_interface__": array_interface})())
    else:
        observed = cuda.from_cuda_array_interface(array_interface).copy_to_host()
    np.testing.assert_array_equal(observed, x)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalar_and_empty_blobs_have_device_arrays(shape):
    (blob := jitcaffe.Blob(shape)).write(3)
    assert blob.gpu_data.shape == blob.gpu_diff.shape == shape
    np.testing.assert_array_equal(blob.data, np.full(shape, 3))


def test_blob_has_no_cuda_array_interface_in_cpu_mode():
    jitcaffe.set_mode_cpu()
    assert not hasattr(jitcaffe.Blob((2,)), "__cuda_array_interface__")
    with pytest.raises(ResourceError, match="set_mode_gpu"):
        _ = jitcaffe.Blob((2,)).gpu_diff


@pytest.fixture
def mixed_device_net():
    net = build_net(MIXED_DEVICE_NET, jitcaffe.TRAIN)
    net.set_input_arrays(generate_values(1, 8, 3, 3), np.zeros(1, np.float32))
    return net


def test_explain_reports_device_of_each_op(mixed_device_net):
    rows = [" ".join(line.split()) for line in mixed_device_net.explain().splitlines()]
    assert rows[0] == "Layers Pass Runs on Kernel Why"
    assert {
        "feed forward host MemoryData runs in Python",
        "each convolution.forward GPU depthwise",
        "conv convolution.forward GPU direct",
        "roi region_pool.forward GPU built-in",
        "drop dropout_mask.forward GPU built-in",
        "loss class_indices.forward GPU built-in",
    } <= set(rows)
    jitcaffe.set_mode_cpu()
    assert "Runs on" not in mixed_device_net.explain() and "GPU" not in mixed_device_net.explain()


def test_timeline_includes_host_and_device_ops(mixed_device_net):
    spans = {span.layers: span for span in measure_timeline(mixed_device_net, 1)}
    assert [spans[name].kernel for name in ("feed", "conv", "roi")] == ["Python", "direct", "built-in"]
    assert all(spans[name].seconds > 0 and spans[name].speed.share > 0 for name in ("conv", "roi"))


def test_timer_synchronizes_device_before_reading_clock(cuda_device, monkeypatch):
    clock = [0]
    monkeypatch.setattr(cuda_device, "synchronize", lambda: clock.append(clock[-1] + len(clock)))
    monkeypatch.setattr(jitcaffe.timer.time, "perf_counter", lambda: clock[-1])
    (stopwatch := jitcaffe.Timer()).start()
    assert stopwatch.ms == 2000 and clock == [0, 1, 3]
