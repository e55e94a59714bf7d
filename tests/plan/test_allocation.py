"""A net's memory use over changing sizes, and its recovery from a failed allocation."""

import gc
import weakref

import numpy as np
import pytest
from google.protobuf import text_format

import jitcaffe
from jitcaffe.errors import OutOfMemoryError
from jitcaffe.kernels.runtime import memory, workspace
from jitcaffe.net import get_executor
from jitcaffe.plan.executable import Program
from jitcaffe.proto.caffe_pb2 import NetParameter

ITEM_SHAPE = 4, 16, 16
CONVOLUTION = 'convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "xavier" } }'
DEFINITION = f"""
force_backward: true
layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ dim: 16 dim: 4 dim: 16 dim: 16 }} }} }}
layer {{ name: "conv1" type: "Convolution" bottom: "data" top: "conv1" {CONVOLUTION} }}
layer {{ name: "drop" type: "Dropout" bottom: "conv1" top: "conv1" }}
layer {{ name: "conv2" type: "Convolution" bottom: "conv1" top: "conv2" {CONVOLUTION} }}
layer {{ name: "pool" type: "Pooling" bottom: "conv2" top: "output" pooling_param {{ global_pooling: true }} }}
"""


class AllocationQuota:
    """Tracks the host's live allocations, and fails any that would take them past `limit_bytes`."""

    def __init__(self, monkeypatch):
        self.limit_bytes = float("inf")
        self._sizes = {}
        self._allocate = memory.allocate
        for module in memory, workspace:
            monkeypatch.setattr(module, "allocate", self.allocate)

    def get_used_bytes(self):
        gc.collect()  # tracebacks and numba's compiler leave cycles
        return sum(self._sizes.values())

    def allocate(self, count, dtype):
        if sum(self._sizes.values()) + count * np.dtype(dtype).itemsize > self.limit_bytes:
            raise OutOfMemoryError("out of memory")
        array = self._allocate(count, dtype)
        self._sizes[id(array.base)] = array.nbytes
        weakref.finalize(array.base, self._sizes.pop, id(array.base))
        return array


@pytest.fixture
def quota(monkeypatch):
    return AllocationQuota(monkeypatch)


def build_net(phase=jitcaffe.TEST):
    jitcaffe.set_random_seed(0)
    return jitcaffe.Net(text_format.Parse(DEFINITION, NetParameter()), phase)


def run_batch(net, batch_size, runs_backward=False):
    jitcaffe.set_random_seed(1)
    net.blobs["data"].reshape(batch_size, *ITEM_SHAPE)
    output = net.forward(data=np.ones((batch_size, *ITEM_SHAPE)))["output"].copy()
    if runs_backward:
        net.backward()
    return output


@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST])
def test_ascending_sizes_keep_no_more_memory_than_largest(phase, quota):
    def measure_bytes(batch_sizes):
        initial_bytes = quota.get_used_bytes()
        net = build_net(phase)
        for batch_size in batch_sizes:
            run_batch(net, batch_size, runs_backward=phase == jitcaffe.TRAIN)
        return quota.get_used_bytes() - initial_bytes

    assert measure_bytes(range(1, 17)) <= 1.1 * measure_bytes([16])


def test_packed_weights_keep_no_superseded_workspace():
    """A depthwise convolution packs its weights in a closure that refers to its output."""
    definition = text_format.Parse(DEFINITION, NetParameter())
    definition.layer[1].convolution_param.num_output = 32
    text_format.Merge("num_output: 32 group: 32 pad: 1", depthwise := definition.layer[3].convolution_param)
    depthwise.kernel_size[:] = [3]
    net = jitcaffe.Net(definition, jitcaffe.TEST)
    run_batch(net, 1)
    get_block = weakref.ref(get_executor(net)._plan_cache.resources.workspace._bytes.base)
    run_batch(net, 16)
    gc.collect()
    assert get_block() is None


def test_cycling_sizes_stop_building_programs(monkeypatch):
    net = build_net(jitcaffe.TRAIN)
    for batch_size in 3 * [1, 4, 16]:
        run_batch(net, batch_size, runs_backward=True)
    monkeypatch.setattr(Program, "__init__", lambda *arguments: pytest.fail("a program was built"))
    for batch_size in 1, 4, 16:
        run_batch(net, batch_size, runs_backward=True)


@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST])
@pytest.mark.parametrize("limit_megabytes", [1, 6, 10, 14])
def test_smaller_batch_runs_and_releases_memory_after_failure(limit_megabytes, phase, quota):
    net = build_net(phase)
    expected = run_batch(net, 2)
    initial_bytes = quota.get_used_bytes()
    quota.limit_bytes = limit_megabytes << 20
    with pytest.raises(OutOfMemoryError):
        run_batch(net, 1024)
    np.testing.assert_array_equal(run_batch(net, 2), expected)
    assert quota.get_used_bytes() <= initial_bytes


def test_failed_blob_access_lets_blob_shrink(quota):
    blob = build_net().blobs["data"]
    quota.limit_bytes = 1 << 20
    blob.reshape(1024, *ITEM_SHAPE)
    with pytest.raises(OutOfMemoryError):
        blob.write(1)
    blob.reshape(2, *ITEM_SHAPE)
    blob.write(1)
    assert blob.data.all()


@pytest.mark.parametrize("fails_in_same_net", [False, True])
def test_held_view_stays_live_after_failure(fails_in_same_net, quota):
    net = build_net()
    view = net.blobs["data"].data
    inner_storage = net.blobs["conv2"].data_storage
    quota.limit_bytes = 0
    with pytest.raises(OutOfMemoryError):
        (net if fails_in_same_net else build_net()).forward()
    quota.limit_bytes = float("inf")

    net.blobs["data"].reshape(1, *ITEM_SHAPE)
    view[0] = 1
    np.testing.assert_array_equal(net.forward()["output"], run_batch(build_net(), 1))
    assert (net.blobs["conv2"].data_storage is not inner_storage) == fails_in_same_net
