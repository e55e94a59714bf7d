"""The graph rewrites, one in each module, and the order in which they run."""

import numpy as np

from jitcaffe.kernels.backend import Backend
from jitcaffe.plan.ir import Graph
from jitcaffe.plan.passes.activation_fusion import fuse_bounded_relu, fuse_relu
from jitcaffe.plan.passes.affine_folding import fold_affine_into_weights
from jitcaffe.plan.passes.affine_fusion import fuse_affine_pair
from jitcaffe.plan.passes.batch_norm_backward_fusion import fuse_batch_norm_backward
from jitcaffe.plan.passes.concat_elimination import assign_concat_slices
from jitcaffe.plan.passes.depthwise_fusion import fuse_depthwise_blocks
from jitcaffe.plan.passes.elementwise_fusion import fuse_elementwise_nodes
from jitcaffe.plan.passes.residual_fusion import fuse_residual
from jitcaffe.plan.passes.rewriting import apply_rule
from jitcaffe.plan.passes.stride_propagation import propagate_stride


def run_create_passes(graph: Graph, follows_whole_forward: bool) -> None:
    """The passes that use no cost model and no backend. Post-ops are fused in the order in which they are applied."""
    apply_rule(graph, fuse_affine_pair)
    apply_rule(graph, fold_affine_into_weights)
    apply_rule(graph, fuse_residual)
    apply_rule(graph, fuse_relu)
    if follows_whole_forward:
        apply_rule(graph, fuse_batch_norm_backward)
    apply_rule(graph, propagate_stride, reverse=True)
    apply_rule(graph, fuse_bounded_relu)
    fuse_elementwise_nodes(graph)


def run_reshape_passes(graph: Graph, backend: Backend, dtype: np.dtype) -> None:
    """The passes whose decisions depend on the spatial sizes or on `backend`."""
    assign_concat_slices(graph)
    if backend.depthwise_fusion:
        fuse_depthwise_blocks(graph, backend.depthwise_fusion, dtype)
