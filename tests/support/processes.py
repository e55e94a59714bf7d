"""Runs Python and `jitcaffe train` in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data_samples import generate_pixels, write_values

import jitcaffe
from jitcaffe.io import array_to_datum

TIMEOUT_SECONDS = 600  # includes compilation
NO_GPU_VARIABLES = {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
TRAIN_COMMAND = [sys.executable, "-m", "jitcaffe", "train", "-solver", "solver.prototxt"]
# For a test that uses h5py only in a subprocess, where conftest's stub cannot skip it.
needs_h5py = pytest.mark.skipif(sys.version_info >= (3, 15), reason="h5py has no wheel for Python 3.15")


def create_environment(**overrides):
    tests = Path(__file__).parents[1]
    directories = tests, tests / "support", tests / "cases", Path(jitcaffe.__file__).parents[1]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, directories))} | overrides


def run_process(command, **variables):
    return subprocess.run(
        command, env=create_environment(**variables), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def run_python(script, **variables):
    """Run `script`, assert that it succeeds, and return its stdout."""
    result = run_process([sys.executable, "-c", script], **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def write_project(batch, settings, hidden=12):
    """Write a database, `net.prototxt` and `solver.prototxt` to the working directory."""
    if not os.path.exists("db"):
        datums = (array_to_datum(image, index % 4) for index, image in enumerate(generate_pixels(50, 3, 6, 6)))
        write_values("db", (datum.SerializeToString() for datum in datums))
    filler = 'weight_filler { type: "xavier" }'
    Path("net.prototxt").write_text(f"""
    layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ scale: 0.004 }}
             data_param {{ source: "db" backend: LMDB batch_size: {batch} }} }}
    layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
             convolution_param {{ num_output: 8 kernel_size: 3 {filler} }} }}
    layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
    layer {{ name: "a" type: "InnerProduct" bottom: "conv" top: "a" param {{}} param {{ lr_mult: 0 }}
             inner_product_param {{ num_output: {hidden} {filler} }} }}
    layer {{ name: "b" type: "InnerProduct" bottom: "a" top: "b" param {{ name: "tied" }}
             inner_product_param {{ num_output: {hidden} {filler} }} }}
    layer {{ name: "c" type: "InnerProduct" bottom: "b" top: "c" param {{ name: "tied" }}
             inner_product_param {{ num_output: {hidden} }} }}
    layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "c" bottom: "label" top: "loss" }}
    """)
    Path("solver.prototxt").write_text(f"""net: "net.prototxt" snapshot_prefix: "run" solver_mode: CPU random_seed: 3
    base_lr: 0.02 lr_policy: "inv" gamma: 0.1 power: 1 momentum: 0.9 weight_decay: 0.001 {settings}""")


def read_flat_weights(path):
    return np.concatenate([blob.data.ravel() for _, blobs in jitcaffe.formats.read_weights(path) for blob in blobs])
