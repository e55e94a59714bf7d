"""The time from model files to a first result, with kernels already in the disk cache."""

import subprocess
import sys

import nets
import pytest

import jitcaffe

FIRST_RESULT_SCRIPT = "import sys, jitcaffe; jitcaffe.Net(sys.argv[1], jitcaffe.TEST, weights=sys.argv[2]).forward()"


@pytest.mark.parametrize("name", ["lenet", "resnet50", "alexnet"])
def test_loading(benchmark, model_directory, name):
    prototxt, caffemodel = nets.write_model_files(name, model_directory)
    benchmark.group = "loading"
    benchmark(jitcaffe.Net, prototxt, jitcaffe.TEST, weights=caffemodel)


def test_import(benchmark):
    benchmark.group = "a new process"
    benchmark(subprocess.run, [sys.executable, "-c", "import jitcaffe"], check=True)


@pytest.mark.parametrize("name", ["lenet", "resnet50"])
def test_first_result(benchmark, model_directory, name):
    command = [sys.executable, "-c", FIRST_RESULT_SCRIPT, *nets.write_model_files(name, model_directory)]
    subprocess.run(command, check=True)
    benchmark.group = "a new process"
    benchmark(subprocess.run, command, check=True)
