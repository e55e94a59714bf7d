"""A mock of the part of nccl4py that jitcaffe uses. Ranks exchange arrays through files in the working directory.

Unlike NCCL, it accepts ranks that share a GPU, and the simulator's arrays.
"""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from jitcaffe.kernels.runtime.device_context import current_device

TIMEOUT_SECONDS = 300
AVG, MAX = np.mean, np.max
groups = []  # for each `group()`, the names of its collectives


class NCCLError(Exception):
    pass


class UniqueId(bytes):
    @classmethod
    def from_bytes(cls, content):
        return cls(content)


def get_unique_id():
    return UniqueId(os.urandom(128))


def get_version():
    return SimpleNamespace(libnccl="mock")


@contextmanager
def group():
    groups.append([])
    yield


def wait_until_exists(path):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise NCCLError(f"timed out waiting for {path}")
        time.sleep(0.005)


class Communicator:
    @classmethod
    def init(cls, nranks, rank, unique_id):
        assert isinstance(unique_id, UniqueId)
        return cls(nranks, rank, unique_id[:8].hex())

    def __init__(self, rank_count, rank, name):
        self._rank_count, self._rank, self._name = rank_count, rank, name
        self._call_count = 0

    def allreduce(self, sendbuf, recvbuf, op, *, stream):
        self._run_collective("allreduce", sendbuf, recvbuf, stream, lambda arrays: op(arrays, axis=0))

    def broadcast(self, sendbuf, recvbuf, root, *, stream):
        self._run_collective("broadcast", sendbuf, recvbuf, stream, lambda arrays: arrays[root])

    def _run_collective(self, name, sendbuf, recvbuf, stream, combine):
        assert stream is current_device.gpu.stream
        groups[-1].append(name)
        values = np.empty(sendbuf.shape, sendbuf.dtype)
        sendbuf.copy_to_host(values, stream=stream)  # which only device arrays have
        stream.synchronize()
        recvbuf.copy_to_device(combine(self._gather(values)), stream=stream)
        stream.synchronize()

    def _gather(self, values):
        self._call_count += 1
        paths = [Path(f"{self._name}-{self._call_count}-{rank}.npy") for rank in range(self._rank_count)]
        incomplete_path = paths[self._rank].with_suffix(".incomplete.npy")
        np.save(incomplete_path, values)
        incomplete_path.rename(paths[self._rank])
        for path in paths:
            wait_until_exists(path)
        return np.stack([np.load(path) for path in paths])


def get_modules():
    """The entries of `sys.modules` that install the mock."""
    return dict.fromkeys(["nccl.core", "nccl.bindings.nccl"], sys.modules[__name__])
