"""A pass of each data layer, which measures its throughput, and of some less common nets."""

import pytest
from workloads import datasets
from workloads.layer_cases import LAYER_CASES, run_pass
from workloads.net_cases import DATA_CASES, NET_CASES

import jitcaffe


@pytest.fixture(scope="module")
def data_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("data"))
        datasets.write_data_layer_files()
        yield


@pytest.mark.parametrize("case", DATA_CASES, ids=lambda case: case.name)
def test_data_layer(benchmark, data_files, case):
    net = case.create_net(jitcaffe, "forward")
    # Each round consumes more batches than the prefetch queue holds.
    benchmark.pedantic(
        run_pass, (net, "forward"), rounds=1 if case.layer_type == "HDF5Output" else 10, iterations=8, warmup_rounds=1
    )
    assert net.blobs["data"].data.any()


@pytest.mark.parametrize("case", NET_CASES, ids=lambda case: case.name)
def test_net(benchmark, data_files, case):
    net = case.create_net(jitcaffe, case.directions[-1])
    benchmark(lambda: [run_pass(net, direction) for direction in case.directions])
    assert net.blobs["loss"].data > 0


def test_every_layer_type_has_a_case():
    layer_types = {case.layer_type for case in LAYER_CASES + DATA_CASES}
    assert layer_types == set(jitcaffe.layer_type_list())
