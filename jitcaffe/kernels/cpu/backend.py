"""The CPU's implementation of the backend interface."""

import inspect
from collections.abc import Iterable, Sequence

import numpy as np

from jitcaffe.kernels.backend import DepthwiseFusion, HostBackend
from jitcaffe.kernels.cpu import (
    channel_windows,
    classification,
    copy,
    distances,
    elementwise,
    indexing,
    noise,
    pooling,
    ranking,
    sampling,
    softmax,
)
from jitcaffe.kernels.cpu.convolution import col2im, depthwise, dispatch, fused_blocks, winograd_transforms
from jitcaffe.kernels.cpu.forks import decoding, regions, suppression, unpooling
from jitcaffe.kernels.cpu.gemm import matrices
from jitcaffe.kernels.cpu.runtime.executable import CpuExecutable, iterate_kernel_calls
from jitcaffe.kernels.cpu.runtime.machine import get_register_lanes
from jitcaffe.kernels.runtime.steps import Executable, Step
from jitcaffe.kernels.runtime.workspace import Workspace


class _RowTileFusion(DepthwiseFusion):
    supports_windows = staticmethod(depthwise.supports_windows)
    choose_tile_height = staticmethod(fused_blocks.choose_tile_height)
    convolve = staticmethod(fused_blocks.lower_fused_block)


class CpuBackend(HostBackend):
    depthwise_fusion = _RowTileFusion()

    copy_strided = staticmethod(copy.copy_strided)
    map_elementwise = staticmethod(elementwise.map_elementwise)
    sum_rows = staticmethod(elementwise.sum_rows)
    sum_channel_windows = staticmethod(channel_windows.sum_channel_windows)
    generate_random_mask = staticmethod(noise.generate_random_mask)
    multiply_matrices = staticmethod(matrices.multiply_matrices)
    multiply_by_weights = staticmethod(matrices.multiply_by_weights)
    convolution_forward = staticmethod(dispatch.convolution_forward)
    convolution_backward_data = staticmethod(dispatch.convolution_backward_data)
    convolution_backward_weights = staticmethod(dispatch.convolution_backward_weights)
    col2im = staticmethod(col2im.col2im)
    max_pool_forward = staticmethod(pooling.max_pool_forward)
    max_pool_backward = staticmethod(pooling.max_pool_backward)
    sum_weighted_windows = staticmethod(pooling.sum_weighted_windows)
    sample_windows = staticmethod(sampling.sample_windows)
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
    find_column_maxima = staticmethod(ranking.find_column_maxima)
    find_row_top_k = staticmethod(ranking.find_row_top_k)
    decode_priors = staticmethod(decoding.decode_priors)
    decode_anchors = staticmethod(decoding.decode_anchors)
    decode_cells = staticmethod(decoding.decode_cells)
    roi_pool_forward = staticmethod(regions.max_pool_forward)
    roi_pool_backward = staticmethod(regions.max_pool_backward)
    psroi_pool_forward = staticmethod(regions.sensitive_pool_forward)
    psroi_pool_backward = staticmethod(regions.sensitive_pool_backward)
    unpool_forward = staticmethod(unpooling.unpool_forward)
    unpool_backward = staticmethod(unpooling.unpool_backward)
    group_rows = staticmethod(indexing.group_rows)
    suppress_non_maxima = staticmethod(suppression.suppress_non_maxima)

    @property
    def device(self) -> None:
        return None

    @property
    def host(self) -> HostBackend:
        return self

    def build_executable(self, steps: Iterable[Step], workspace: Workspace | None = None) -> Executable:
        return CpuExecutable(steps, workspace)

    def get_convolution_algorithm(self, steps: Sequence[Step]) -> str:
        modules = {inspect.getmodule(call.kernel.function) for call in iterate_kernel_calls(steps)}
        if winograd_transforms in modules:
            return "winograd"
        return "depthwise" if depthwise in modules else "direct"

    def get_vector_lanes(self, dtype: np.dtype) -> int:
        return get_register_lanes(dtype)

    def has_kernel_steps(self, steps: Iterable[Step]) -> bool:
        return any(iterate_kernel_calls(steps))
