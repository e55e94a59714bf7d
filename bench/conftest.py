"""The options that add users' kernels and other engines to the benchmarks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from jitcaffe.lab.loading import load_kernels

PEER_SCRIPT = Path(__file__).with_name("peer.py")


def pytest_addoption(parser):
    entries = "[LAYER=]NAME, [LAYER=]FILE.py:NAME or FILE.py"
    parser.addoption("--kernel", action="append", default=[], help=f"a kernel to time alone and in nets: {entries}")
    parser.addoption("--peer", action="append", default=[], help="another Python, whose engines are timed too")
    parser.addoption("--only", action="append", default=[], help="of the selected tests, run this node ID")


def pytest_configure(config):
    config.addinivalue_line("markers", "peer: times another engine")


def pytest_collection_modifyitems(config, items):
    if names := config.getoption("only"):
        items[:] = [item for item in items if item.nodeid in names]


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        engines = {}
        for python in sys.executable, *metafunc.config.getoption("peer"):
            listing = subprocess.run([python, PEER_SCRIPT], stdout=subprocess.PIPE, check=True).stdout
            for name, version in json.loads(listing).items():
                engines[f"{name}-{version.partition('-')[0]}"] = python, name
        metafunc.parametrize("engine", engines.values(), ids=engines)
    if "kernels" in metafunc.fixturenames:
        entries = metafunc.config.getoption("kernel")
        user_kernels = [pytest.param(load_kernels([entry]), id=Path(entry).name) for entry in entries]
        metafunc.parametrize("kernels", [pytest.param([], id="default"), *user_kernels])


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")
