"""The update alone, the training loop's overhead, and a complete LeNet step."""

import numpy as np
import pytest

import jitcaffe
from jitcaffe import layers
from jitcaffe.proto.caffe_pb2 import SolverParameter
from jitcaffe.solvers.update_rules import SOLVERS

XAVIER = {"weight_filler": {"type": "xavier"}}


def create_solver(build_net, shape, **settings):
    """Return a solver after two steps. `build_net` maps the input to ten scores."""
    spec = jitcaffe.NetSpec()
    spec.data, spec.label = layers.Input(shape=[{"dim": shape}, {"dim": shape[:1]}], ntop=2)
    spec.loss = layers.SoftmaxWithLoss(build_net(spec.data), spec.label)
    param = SolverParameter(net_param=spec.to_proto(), base_lr=1e-4, lr_policy="inv", gamma=1e-4, power=0.75)
    param.MergeFrom(SolverParameter(weight_decay=5e-4, random_seed=0, **settings))
    solver = jitcaffe.get_solver(param)
    rng = np.random.default_rng(0)
    solver.net.blobs["data"].write(rng.random(shape))
    solver.net.blobs["label"].write(rng.integers(10, size=shape[0]))
    solver.step(2)
    return solver


def build_linear_net(x):
    return layers.InnerProduct(x, num_output=10, **XAVIER)


def build_lenet(x):
    for channels in 20, 50:
        x = layers.Pooling(layers.Convolution(x, num_output=channels, kernel_size=5, **XAVIER), kernel_size=2, stride=2)
    return build_linear_net(layers.ReLU(layers.InnerProduct(x, num_output=500, **XAVIER), in_place=True))


@pytest.mark.parametrize("solver_type, clip_gradients", [*((solver_type, -1) for solver_type in SOLVERS), ("SGD", 1e9)])
def test_update_of_ten_million_parameters(benchmark, solver_type, clip_gradients):
    benchmark(
        create_solver(build_linear_net, [1, 1_000_000], type=solver_type, clip_gradients=clip_gradients).apply_update
    )


def test_step_of_a_tiny_net(benchmark):
    benchmark(create_solver(build_linear_net, [1, 4], momentum=0.9).step, 1)


def test_step_of_lenet(benchmark):
    benchmark(create_solver(build_lenet, [64, 1, 28, 28], momentum=0.9).step, 1)
