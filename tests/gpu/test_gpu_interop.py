"""jitcaffe with CuPy and PyTorch in one process. These tests need a real GPU, and skip without the library."""

import threading

import numpy as np
import pytest
from solver_samples import make_solver
from test_gpu_interface import NET, build_net, convolve_pointwise, generate_values

from jitcaffe.kernels.cuda.runtime import IS_SIMULATED

pytestmark = pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")


def test_cupy_reads_and_writes_blobs_in_place():
    cupy = pytest.importorskip("cupy")
    net = build_net(NET)
    for scale in 1, 2, 3:
        x = scale * generate_values(2, 3, 2, 2)
        view = cupy.asarray(net.blobs["x"])
        assert view.data.ptr == net.blobs["x"].__cuda_array_interface__["data"][0]
        view[...] = cupy.asarray(x)
        cupy.cuda.Device().synchronize()
        net._forward(0, 2)
        expected = np.tanh(convolve_pointwise(x, net.params["conv"][0].read()))
        np.testing.assert_allclose(cupy.asarray(net.blobs["y"]).get(), expected, atol=1e-5)


def test_pytorch_gradient_matches_shared_diff():
    torch = pytest.importorskip("torch")
    net = build_net(NET)
    for _ in range(3):
        x = torch.randn(2, 3, 2, 2, device="cuda", requires_grad=True)
        torch.as_tensor(net.blobs["x"], device="cuda").copy_(x.detach())
        torch.as_tensor(net.blobs["y"].gpu_diff, device="cuda").fill_(1)
        weights = torch.as_tensor(net.params["conv"][0], device="cuda").clone()
        torch.cuda.synchronize()
        net._forward(0, 2)
        net._backward(2, 0)
        torch.nn.functional.conv2d(x.double(), weights.double()).tanh().sum().backward()
        torch.testing.assert_close(torch.as_tensor(net.blobs["x"].gpu_diff, device="cuda"), x.grad)


def test_building_graphs_does_not_disturb_pytorch_on_another_thread():
    torch = pytest.importorskip("torch")
    is_done = threading.Event()
    results = []

    def use_default_stream():
        try:
            while not is_done.is_set():
                results.append(torch.ones(1000, device="cuda").sum().item())
                torch.cuda.synchronize()
        except RuntimeError as error:
            results.append(error)

    thread = threading.Thread(target=use_default_stream)
    thread.start()
    try:
        for _ in range(10):
            make_solver().step(4)
    finally:
        is_done.set()
        thread.join()
    assert set(results) == {1000}


def test_streams_are_non_blocking(cuda_device):
    from jitcaffe.kernels.cuda.runtime.commands import call_driver, get_driver

    with cuda_device:
        flags = {
            int(call_driver("cuStreamGetFlags", int(stream)))
            for stream in (cuda_device.stream, cuda_device.upload_stream)
        }
    assert flags == {get_driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value}
