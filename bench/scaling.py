"""Measure the scaling efficiency of two single-threaded MPI ranks on cifar10_quick: python bench/scaling.py

It needs two idle cores. Each rank reads batches of 100 from an LMDB, so two do twice the work of one in an iteration.
The efficiency is the iteration time with one rank, divided by that with two.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from nets import conv, dense, max_pool, relu

import jitcaffe
from jitcaffe import layers as L
from jitcaffe import params as P
from jitcaffe.data.database import create_database
from jitcaffe.proto.caffe_pb2 import SolverParameter

ROUND_COUNT = 3
ITERATION_COUNT = 25


def create_cifar10_quick(database):
    spec = jitcaffe.NetSpec()
    spec.data, spec.label = L.Data(
        source=database,
        backend=P.Data.LMDB,
        batch_size=100,
        transform_param={"scale": 1 / 128, "mean_value": 128},
        ntop=2,
    )
    x = relu(max_pool(conv(spec.data, 32, 5)))
    for channels in 32, 64:
        x = L.Pooling(relu(conv(x, channels, 5)), pool=P.Pooling.AVE, kernel_size=3, stride=2)
    spec.loss = L.SoftmaxWithLoss(dense(dense(x, 64), 10), spec.label)
    return spec.to_proto()


def measure_mean_seconds(function):
    start = time.perf_counter()
    for _ in range(ITERATION_COUNT):
        function()
    return (time.perf_counter() - start) / ITERATION_COUNT


def train_rank(database):
    """Train as one MPI rank. Rank 0 prints its measurements as JSON."""
    group = jitcaffe.cluster.join()
    jitcaffe.init_log(1)
    settings = {"base_lr": 0.001, "momentum": 0.9, "weight_decay": 0.004, "lr_policy": "fixed", "random_seed": 1}
    solver = jitcaffe.SGDSolver(SolverParameter(net_param=create_cifar10_quick(database), **settings))
    solver.step(3)
    iteration_seconds = measure_mean_seconds(lambda: solver.step(1))
    gradients = np.zeros(sum(blob.count for blobs in solver.net.params.values() for blob in blobs), np.float32)
    all_reduce_seconds = measure_mean_seconds(lambda: group.start_sum(gradients).result())
    if group.rank == 0:
        print(json.dumps({"iteration": iteration_seconds, "all_reduce": all_reduce_seconds, "bytes": gradients.nbytes}))


def measure_ranks(rank_count, database):
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    command = [mpiexec or "mpiexec", "-n", str(rank_count), sys.executable, __file__, database]
    return json.loads(subprocess.check_output(command, env=os.environ | {"NUMBA_NUM_THREADS": "1"}))


def main():
    with tempfile.TemporaryDirectory() as directory:
        database = os.path.join(directory, "db")
        images = np.random.default_rng(0).integers(256, size=(2000, 3, 32, 32))
        with create_database(database, "lmdb") as put:
            for index, image in enumerate(images.astype(np.uint8)):
                put(b"%05d" % index, jitcaffe.io.array_to_datum(image, index % 10).SerializeToString())
        rounds = [(measure_ranks(1, database), measure_ranks(2, database)) for _ in range(ROUND_COUNT)]
    for one_rank, two_ranks in rounds:
        times = f"one rank {one_rank['iteration'] * 1e3:.1f} ms, two ranks {two_ranks['iteration'] * 1e3:.1f} ms"
        print(
            f"{times} per iteration; all-reduce of {two_ranks['bytes']:,} bytes {two_ranks['all_reduce'] * 1e3:.2f} ms"
        )
    efficiencies = [one_rank["iteration"] / two_ranks["iteration"] for one_rank, two_ranks in rounds]
    print(f"median efficiency: {statistics.median(efficiencies):.0%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        train_rank(sys.argv[1])
    else:
        main()
