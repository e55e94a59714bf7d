"""Whole nets: a forward pass from an array to an array, and a solver's step."""

from contextlib import contextmanager

import nets
import numpy as np
import pytest

import jitcaffe
from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.proto.caffe_pb2 import SolverParameter

TRAINING_WORKLOADS = [
    ("lenet", 64),
    ("alexnet", 16),
    ("googlenet", 4),
    ("resnet50", 4),
    ("squeezenet", 8),
    ("mobilenet_v1", 4),
]


@contextmanager
def skip_if_unsupported(kernels):
    """Skip the test if the user's `kernels` do not support the net."""
    try:
        yield
    except (KernelError, DefinitionError) as error:
        if not kernels:
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("name, batch_size", nets.INFERENCE_WORKLOADS)
def test_inference(benchmark, name, batch_size, kernels):
    with skip_if_unsupported(kernels):
        net = nets.create_test_net(name, batch_size, kernels=kernels)
        net.forward()
    images = net.blobs["data"].read().copy()
    benchmark.group = f"{name}, batch of {batch_size}"
    assert np.allclose(benchmark(net.forward, data=images)["prob"].sum(1), 1, atol=1e-4)


@pytest.mark.parametrize("name, batch_size", TRAINING_WORKLOADS)
def test_training_step(benchmark, name, batch_size, kernels):
    param = SolverParameter(
        net_param=nets.create_definition(name, batch_size, with_loss=True), lr_policy="fixed", random_seed=0
    )
    param.base_lr = 1e-7  # so low that every step does the same work
    param.momentum = 0.9
    param.weight_decay = 5e-4
    with skip_if_unsupported(kernels):
        solver = jitcaffe.get_solver(param, kernels=kernels)
        nets.write_random_inputs(solver.net)
        solver.step(2)
    benchmark.group = "training step"
    benchmark(solver.step, 1)
