"""Fusion, elision and memory reuse change no value that a user can read."""

import gc

import numpy as np
import pytest
from fresh_process import capture_output_lines
from google.protobuf import text_format
from layer_harness import assert_close
from random_nets import create_random_net
from user_actions import ActionRunner, assert_optimised_matches_unoptimised, generate_actions

import jitcaffe
from jitcaffe.kernels.cpu.runtime import jit
from jitcaffe.proto.caffe_pb2 import NetParameter
from jitcaffe.storage import Storage

FILLERS = 'weight_filler { type: "xavier" }'
BLOCK = f"""
force_backward: true
layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ dim: 2 dim: 8 dim: 12 dim: 12 }} }} }}
layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
         convolution_param {{ num_output: 8 kernel_size: 1 {FILLERS} }} }}
layer {{ name: "scale" type: "Scale" bottom: "conv" top: "scaled" scale_param {{ filler {{ value: 2 }} }} }}
layer {{ name: "relu" type: "ReLU" bottom: "scaled" top: "rectified" }}
layer {{ name: "pool" type: "Pooling" bottom: "rectified" top: "pool" pooling_param {{ kernel_size: 2 stride: 2 }} }}
layer {{ name: "drop" type: "Dropout" bottom: "pool" top: "out" }}
"""


def build_block_net(phase=jitcaffe.TEST, **options):
    jitcaffe.set_random_seed(0)
    return jitcaffe.Net(text_format.Parse(BLOCK, NetParameter()), phase, dtype=np.float64, **options)


def run_forward(net, *shape):
    net.blobs["data"].reshape(shape)
    values = np.random.default_rng(shape).normal(size=shape)
    return net.forward(data=values).get("out")


@pytest.mark.parametrize("seed", range(200))
def test_optimised_net_matches_unoptimised_net(seed):
    assert_optimised_matches_unoptimised(seed, generate_actions(seed, 3 + seed % 20))


@pytest.mark.parametrize("optimise", [True, False])
def test_blob_is_elided_until_read(optimise):
    net = build_block_net(optimise=optimise)
    storage = net.blobs["conv"].data_storage
    net.forward()
    assert bool(storage.deferred_compute) == optimise
    net.blobs["conv"].read()
    net.forward()
    assert not storage.deferred_compute


def test_elided_blob_is_recomputed_from_original_input_and_weights():
    net = build_block_net()
    run_forward(net, 2, 8, 12, 12)
    x, w = net.blobs["data"].data, net.params["conv"][0].data
    expected = np.einsum("nihw,oi->nohw", x, w[:, :, 0, 0])
    x[...], w[...] = 0, 0
    np.testing.assert_allclose(net.blobs["conv"].data, expected, atol=1e-12)


def test_elided_blob_does_not_use_stale_layout_after_reshape():
    gradients = []
    for net in build_block_net(), build_block_net(optimise=False):
        for shape in (2, 8, 12, 12), (1, 8, 4, 6), (2, 8, 10, 12):
            gradients.append(net.backward(out=run_forward(net, *shape))["data"].copy())
    for actual, expected in zip(gradients[:3], gradients[3:], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_dropout_mask_is_independent_of_input_layout():
    net = build_block_net(jitcaffe.TRAIN)
    masks = []
    net.blobs["data"].data[...] = net.params["conv"][0].data[...] = 1
    net.forward()
    for is_input_written in False, True:
        jitcaffe.set_random_seed(1)
        if is_input_written:
            net.blobs["pool"].write(1)
        masks.append(net.forward(start="drop" if is_input_written else None)["out"] != 0)
    assert 0.4 < masks[0].mean() < 0.6
    np.testing.assert_array_equal(*masks)


def test_new_input_size_compiles_nothing():
    """Kernels are specialised by tile shape, so only the second range of sizes must compile nothing."""
    net = build_block_net(jitcaffe.TRAIN)

    def count_kernels_after(sides):
        for side in sides:
            net.backward(out=run_forward(net, 1 + side % 3, 8, side, side + 1))
        return len(jit._engines)

    assert count_kernels_after(range(2, 40, 2)) == count_kernels_after(range(21, 60, 2))


@pytest.mark.parametrize("seed", range(10))
def test_deleted_nets_free_memory_without_garbage_collector(seed):
    def count_live_storages():
        return sum(type(instance) is Storage for instance in gc.get_objects())

    def create_used_runner():
        runner = ActionRunner(seed, optimise=True)
        for action in generate_actions(seed, 12)[:-2]:  # the last two would recompute every elided blob
            runner.run_action(*action)
        return runner

    create_used_runner()  # numba leaves cycles that hold its callers' frames, so it must compile nothing below
    gc.collect()
    gc.disable()
    try:
        before = count_live_storages()
        runner = create_used_runner()
        assert count_live_storages() > before
        del runner
        assert count_live_storages() == before
    finally:
        gc.enable()


def test_seeded_gradients_are_bitwise_reproducible():
    script = """
import hashlib, jitcaffe
from plan import test_plan
for _ in range(3):
    net = test_plan.build_block_net(jitcaffe.TRAIN)
    net.backward(out=test_plan.run_forward(net, 8, 8, 60, 60))
    print(hashlib.sha256(net.params["conv"][0].diff.tobytes() + net.params["scale"][0].diff.tobytes()).hexdigest())
"""
    lines = [line for _ in range(2) for line in capture_output_lines(script, NUMBA_NUM_THREADS="4")]
    assert len(lines) == 6 and len(set(lines)) == 1


@pytest.mark.parametrize("seed", range(20))
def test_repeatedly_reshaped_net_matches_new_nets(seed):
    random = np.random.default_rng(seed)
    definition = create_random_net(random)
    for layer in definition.layer:
        layer.ClearField("loss_weight")
    net = jitcaffe.Net(definition, jitcaffe.TEST, dtype=np.float64)
    for batch, side in random.choice([(1, 5), (3, 5), (1, 15), (2, 12)], 8):
        new_net = jitcaffe.Net(definition, jitcaffe.TEST, dtype=np.float64, optimise=False)
        new_net.share_with(net)
        for current_net in net, new_net:
            run_forward(current_net, batch, current_net.blobs["data"].channels, side, 7)
        assert [blob.shape for blob in net.blobs.values()] == [blob.shape for blob in new_net.blobs.values()]
        for name in [*net.outputs, random.choice(list(net.blobs))]:
            assert_close(net.blobs[name].read(), new_net.blobs[name].read(), 1e-9, name)
