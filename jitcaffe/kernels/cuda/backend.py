"""The CUDA implementation of the backend interface, for one GPU."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from numba import cuda

from jitcaffe.kernels.backend import GpuBackend, HostBackend, ScalarDownload
from jitcaffe.kernels.cuda import (
    channel_windows,
    classification,
    col2im,
    convolution,
    copy,
    depthwise,
    distances,
    elementwise,
    indexing,
    matrices,
    pooling,
    random_mask,
    softmax,
    stochastic_pooling,
    top_k,
)
from jitcaffe.kernels.cuda.forks import decoding, regions, unpooling
from jitcaffe.kernels.cuda.runtime import linking
from jitcaffe.kernels.cuda.runtime.device import CudaDevice
from jitcaffe.kernels.cuda.runtime.device_buffer import AsyncDownload, export_array, get_device_buffer
from jitcaffe.kernels.cuda.runtime.jit import Launch
from jitcaffe.kernels.runtime.memory import Buffer, Pointer
from jitcaffe.kernels.runtime.steps import Executable, PythonStep, Step
from jitcaffe.kernels.runtime.workspace import Workspace


class CudaBackend(GpuBackend):
    """The methods that create kernel steps size them for the thread's GPU, which must be `device`."""

    depthwise_fusion = None

    copy_strided = staticmethod(copy.copy_strided)
    map_elementwise = staticmethod(elementwise.map_elementwise)
    sum_rows = staticmethod(elementwise.sum_rows)
    sum_channel_windows = staticmethod(channel_windows.sum_channel_windows)
    generate_random_mask = staticmethod(random_mask.generate_random_mask)
    multiply_matrices = staticmethod(matrices.multiply_matrices)
    multiply_by_weights = staticmethod(matrices.multiply_by_weights)
    convolution_forward = staticmethod(convolution.convolution_forward)
    convolution_backward_data = staticmethod(convolution.convolution_backward_data)
    convolution_backward_weights = staticmethod(convolution.convolution_backward_weights)
    col2im = staticmethod(col2im.col2im)
    max_pool_forward = staticmethod(pooling.max_pool_forward)
    max_pool_backward = staticmethod(pooling.max_pool_backward)
    sum_weighted_windows = staticmethod(pooling.sum_weighted_windows)
    sample_windows = staticmethod(stochastic_pooling.sample_windows)
    softmax_forward = staticmethod(softmax.softmax_forward)
    softmax_backward = staticmethod(classification.softmax_backward)
    softmax_loss_backward = staticmethod(classification.softmax_loss_backward)
    read_labels = staticmethod(classification.read_labels)
    gather_class_scores = staticmethod(classification.gather_class_scores)
    scatter_class_scores = staticmethod(classification.scatter_class_scores)
    gather_class_rows = staticmethod(classification.gather_class_rows)
    find_top_k_hits = staticmethod(classification.find_top_k_hits)
    compute_class_means = staticmethod(classification.compute_class_means)
    compute_squared_distances = staticmethod(distances.compute_squared_distances)
    gather_rows = staticmethod(indexing.gather_rows)
    sum_row_groups = staticmethod(indexing.sum_row_groups)
    find_column_maxima = staticmethod(top_k.find_column_maxima)
    find_row_top_k = staticmethod(top_k.find_row_top_k)
    decode_priors = staticmethod(decoding.decode_priors)
    decode_anchors = staticmethod(decoding.decode_anchors)
    decode_cells = staticmethod(decoding.decode_cells)
    roi_pool_forward = staticmethod(regions.max_pool_forward)
    roi_pool_backward = staticmethod(regions.max_pool_backward)
    psroi_pool_forward = staticmethod(regions.sensitive_pool_forward)
    psroi_pool_backward = staticmethod(regions.sensitive_pool_backward)
    unpool_forward = staticmethod(unpooling.unpool_forward)
    unpool_backward = staticmethod(unpooling.unpool_backward)

    def __init__(self, device: CudaDevice, host: HostBackend) -> None:
        self._device = device
        self._host = host

    @property
    def device(self) -> CudaDevice:
        return self._device

    @property
    def host(self) -> HostBackend:
        return self._host

    @property
    def stream(self) -> Any:
        return self._device.stream

    def build_executable(self, steps: Iterable[Step], workspace: Workspace | None = None) -> Executable:
        return linking.CudaExecutable(self._device, steps, workspace or Workspace(), self._host.build_executable)

    def get_convolution_algorithm(self, steps: Sequence[Step]) -> str:
        modules = {inspect.getmodule(step.kernel.function) for step in steps if isinstance(step, Launch)}
        return "depthwise" if depthwise in modules else "direct"

    def get_device_uuid(self) -> str:
        with self._device:
            return cuda.current_context().device.uuid

    def defer_launches(self) -> AbstractContextManager[list[PythonStep]]:
        return self._device.queue.defer()

    def make_conditional(self, step: Step, condition: Pointer) -> Step:
        assert isinstance(step, Launch)
        return elementwise.make_conditional(step, condition)

    def create_download(self, src: Pointer) -> ScalarDownload:
        return AsyncDownload(self._device, src)

    def acquire_buffer(self, buffer: Buffer) -> None:
        device_buffer = get_device_buffer(buffer, self._device)
        if not device_buffer.is_current:
            device_buffer.refresh(buffer)
        buffer.mark_device_write(device_buffer)

    def get_array_view(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        return self._device.create_array_view(get_device_buffer(buffer, self._device).array, 0, buffer.dtype, shape)

    def export_array(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        return export_array(buffer, self._device, shape)
