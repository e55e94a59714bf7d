"""What the ranks in test_gpu_nccl.py run. Each saves its results to `rank<N>.npz` in the working directory."""

import multiprocessing
import sys

import nccl_mock
import numpy as np
from solver_samples import BATCH, flatten_weights, format_regression_net, make_solver

import jitcaffe as caffe
from jitcaffe.solvers import data_parallel

ITERATION_COUNT = 4  # enough to replay the CUDA graphs
INPUT_COUNT = 5


def create_solver(settings, ranks, input_count=INPUT_COUNT, dtype=np.float32):
    """A solver whose batch is the concatenation of the batches of `ranks`."""
    solver = make_solver(settings, format_regression_net(inputs=input_count), dtype=dtype)
    for name in solver.net.inputs:
        blob = solver.net.blobs[name]
        batches = [np.random.default_rng(rank).normal(size=(BATCH, blob.shape[1])) for rank in ranks]
        blob.reshape(len(ranks) * BATCH, blob.shape[1])
        blob.write(np.concatenate(batches))
    return solver


def save_results(solver):
    diff_buffers = [blob.diff_storage.pointer(None).buffer for blob in solver.net.params["fit"]]
    np.savez(
        f"rank{caffe.solver_rank()}",
        has_host_gradients=any(buffer.address for buffer in diff_buffers),
        weights=flatten_weights(solver.net),
        groups=[" ".join(names) for names in nccl_mock.groups],
    )


def train_pycaffe_rank(uid, rank, rank_count, settings, input_count, dtype, uses_mock):
    if uses_mock:
        sys.modules.update(nccl_mock.get_modules())
    caffe.set_mode_gpu()
    caffe.set_device(0 if uses_mock else rank)
    caffe.set_solver_count(rank_count)
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)
    solver = create_solver(settings, [rank], input_count, dtype)
    nccl = caffe.NCCL(solver, uid)
    nccl.bcast()
    solver.add_callback(nccl)
    if solver.param.layer_wise_reduce:
        solver.net.after_backward(nccl)
    solver.step(ITERATION_COUNT)
    save_results(solver)


def train_with_pycaffe(input_counts, settings="", dtype="float32", uses_mock=True):
    """Create the uid, then fork one rank for each of the `input_counts`, as scripts written for pycaffe do."""
    if uses_mock:
        sys.modules.update(nccl_mock.get_modules())
    assert caffe.has_nccl()
    uid = caffe.NCCL.new_uid()
    processes = [
        multiprocessing.get_context("fork").Process(
            target=train_pycaffe_rank, args=(uid, rank, len(input_counts), settings, input_count, dtype, uses_mock)
        )
        for rank, input_count in enumerate(input_counts)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


def train_with_mpi(device_uuids, ranks_with_nccl, settings):
    """Every rank uses GPU 0, and reports `device_uuids[rank]` for it unless that is None."""
    cluster = caffe.cluster.join()
    sys.modules.update(nccl_mock.get_modules() if cluster.rank in ranks_with_nccl else {"nccl.core": None})
    if device_uuids:
        data_parallel.get_device_uuid = lambda device: device_uuids[cluster.rank]
    caffe.set_mode_gpu()
    solver = create_solver(settings, [cluster.rank])
    solver.step(ITERATION_COUNT)
    save_results(solver)
