"""What the solvers of a cluster exchange: rank 0's state once, and then gradients, through NCCL or through the host."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cache

import numpy as np

from jitcaffe.blob import Blob
from jitcaffe.cluster import Cluster
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.runtime.device_context import GpuDevice
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_executor, get_graph
from jitcaffe.net.graph import Learnable
from jitcaffe.solvers.communicator import Communicator, create_unique_id, get_device_uuid, has_nccl

# Large enough to hide a network's latency and to cut the net in few places, small enough to start early.
BUCKET_BYTES = 4 << 20


class _Bucket:
    """Gradients that are final once the backward pass has reached layer `first_layer`."""

    def __init__(self, first_layer: int, blobs: list[Blob]) -> None:
        self.first_layer = first_layer
        self._blobs = blobs
        self.values = np.zeros(sum(blob.count for blob in blobs), blobs[0].dtype)
        self._slices = np.split(self.values, np.cumsum([blob.count for blob in blobs[:-1]], dtype=np.int64))

    def pack_diffs(self) -> np.ndarray:
        for blob, part in zip(self._blobs, self._slices, strict=True):
            part[:] = blob.read_diff().ravel()
        return self.values

    def unpack_diffs(self, factor: float) -> None:
        for blob, part in zip(self._blobs, self._slices, strict=True):
            np.multiply(part, factor, out=blob.diff_storage.write()[: blob.count])


def _create_buckets(net: Net, learnables: Sequence[Learnable]) -> Iterator[_Bucket]:
    """In the order of the backward pass. A shared parameter belongs to its first layer, which that reaches last."""
    blobs_by_node: dict[object, list[Blob]] = {}
    for learnable in learnables:
        blobs_by_node.setdefault(learnable.node, []).append(learnable.blob)
    blobs: list[Blob] = []
    byte_count = 0
    for index, node in reversed(list(enumerate(get_graph(net).nodes))):
        node_blobs = blobs_by_node.get(node, [])
        blobs += node_blobs
        byte_count += sum(blob.count * blob.dtype.itemsize for blob in node_blobs)
        # Layers with a weight matrix start the chains that the plan fuses, so a cut before one breaks none.
        if blobs and (index == 0 or (byte_count >= BUCKET_BYTES and any(len(blob.shape) > 1 for blob in node_blobs))):
            yield _Bucket(index, blobs)
            blobs = []
            byte_count = 0


def select_exchanged_learnables(net: Net, with_frozen: bool) -> list[Learnable]:
    """Frozen parameters' gradients matter only to clipping."""
    return [learnable for learnable in get_graph(net).learnables if learnable.spec.lr_mult or with_frozen]


def _select_communicator(cluster: Cluster, device: GpuDevice | None) -> Communicator | None:
    """A collective call. All ranks get a communicator if each has NCCL and a GPU of its own; otherwise none does."""
    uuids = tuple(cluster.gather(get_device_uuid(device) if device and has_nccl() else None))
    if None in uuids:
        if device:
            logger.info("Exchanging gradients through the host: rank %d has no NCCL or no GPU", uuids.index(None))
        return None
    if len(set(uuids)) < len(uuids):
        logger.info("Exchanging gradients through the host: NCCL does not support ranks that share a GPU")
        return None
    logger.info("Exchanging gradients through NCCL")
    assert device
    return _connect_ranks(cluster, device, uuids)


@cache
def _connect_ranks(cluster: Cluster, device: GpuDevice, device_uuids: tuple[object, ...]) -> Communicator:
    """Solvers with the same `device_uuids` share a communicator, as each one holds GPU memory until exit."""
    unique_id = cluster.gather(None if cluster.rank else create_unique_id())[0]
    assert isinstance(unique_id, bytes)
    return Communicator(device, unique_id, cluster.rank, cluster.count)


class GradientExchange:
    def __init__(self, cluster: Cluster, net: Net, with_frozen: bool) -> None:
        self._cluster = cluster
        self._net = net
        self._communicator: Communicator | None = None
        learnables = select_exchanged_learnables(net, with_frozen)
        self._parameters = [learnable.blob for learnable in learnables]
        self.buckets = list(_create_buckets(net, learnables))
        get_executor(net).split_before(bucket.first_layer for bucket in self.buckets)

    def broadcast(self, backend: Backend, history: Sequence[Blob], counters: Sequence[int]) -> list[int]:
        """Take over rank 0's parameters and history, and select the transport for gradients. Returns its `counters`."""
        blobs = [*(learnable.blob for learnable in get_graph(self._net).learnables), *history]
        layout = [(blob.shape, blob.dtype) for blob in blobs], [bucket.values.size for bucket in self.buckets]
        layouts = self._cluster.gather(layout)
        if mismatched_ranks := [rank for rank, other in enumerate(layouts) if other != layouts[0]]:
            raise DefinitionError(
                f"rank {mismatched_ranks[0]} has other parameters than rank 0: all must use the same net and solver"
            )
        self._communicator = _select_communicator(self._cluster, backend.device)
        numbers = np.array([*counters, *(blob.data_storage.is_zero for blob in blobs)], np.int64)
        self._cluster.broadcast(numbers)
        for blob, is_zero in zip(blobs, numbers[len(counters) :], strict=True):
            if is_zero:
                blob.data_storage.clear()
            else:
                storage = blob.data_storage
                self._cluster.broadcast((storage.write() if self._cluster.rank else storage.read())[: blob.count])
        return numbers[: len(counters)].tolist()

    def backward(self, backend: Backend) -> None:
        """A step's backward pass, after which each parameter's diff is the mean over the ranks."""
        if self._communicator:
            get_executor(self._net).backward(backend, len(self._net.layers) - 1, 0, is_step=True)
            self._communicator.average_diffs(self._parameters)
        else:
            self._backward_through_host(backend)

    def _backward_through_host(self, backend: Backend) -> None:
        """MPI sums each bucket while the backward pass continues."""
        sums: list[Future[None]] = []

        def send_finished_buckets(layer_index: int) -> None:
            while len(sums) < len(self.buckets) and self.buckets[len(sums)].first_layer >= layer_index:
                sums.append(self._cluster.start_sum(self.buckets[len(sums)].pack_diffs()))

        get_executor(self._net).backward(
            backend, len(self._net.layers) - 1, 0, is_step=True, on_progress=send_finished_buckets
        )
        for bucket, future in zip(self.buckets, sums, strict=True):
            future.result()
            bucket.unpack_diffs(1 / self._cluster.count)
