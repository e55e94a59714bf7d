"""The speedups and agreement checks that `bench/on_gpu.py` computes from the engines' results."""

import importlib
from pathlib import Path

import numpy as np
import pytest

WORKLOADS = [
    {"name": "a", "is_training": True},
    {"name": "b", "is_training": True},
    {"name": "c", "is_training": False},
]
REFERENCE_OUTPUTS = {"scores": np.arange(4.0), "gradient of x": np.ones(3), "gradient of y": np.full(3, 1e-9)}
PYTORCH = {"float32 NCHW": 8, "float32 channels-last": 4, "TF32 NCHW": 2, "TF32 channels-last": 3}  # milliseconds


@pytest.fixture
def table(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    module = importlib.import_module("gpu_comparison_tables")
    for workload, fma_time in zip(WORKLOADS, (4, 1, 2), strict=True):
        for variant, time in (PYTORCH | {"fma": fma_time, "tf32": 1}).items():
            np.savez(module.get_result_path(tmp_path, workload, variant), seconds=time / 1000, **REFERENCE_OUTPUTS)
    return module


def test_speedup_uses_fastest_pytorch_layout_at_same_precision(table, tmp_path):
    rows = [line.split() for line in table.format_time_table(tmp_path, WORKLOADS, ["fma", "tf32"]).splitlines()[2:]]
    assert rows[0] == ["a", "4.00", "2.00", "4.00", "1.00", "1.00x", "2.00x"]
    assert rows[2] == ["geometric", "mean", "2.00x", "2.00x"]
    assert table.check_agreement(tmp_path, WORKLOADS, ["fma", "tf32"])[1]


@pytest.mark.parametrize(
    "change",
    [{"scores": np.arange(4) * 1.01}, {"gradient of y": np.zeros(3)}, {"gradient of x": np.array([1, np.nan, 1])}],
)
def test_mismatching_result_fails_comparison(table, tmp_path, change):
    np.savez(table.get_result_path(tmp_path, WORKLOADS[1], "fma"), seconds=1, **REFERENCE_OUTPUTS | change)
    text, agrees = table.check_agreement(tmp_path, WORKLOADS, ["fma", "tf32"])
    assert not agrees and text.count("DIFFERS") == 1


@pytest.mark.parametrize("variant", ["fma", "float32 channels-last"])
def test_missing_result_fails_comparison_and_omits_mean(table, tmp_path, variant):
    table.get_result_path(tmp_path, WORKLOADS[0], variant).unlink()
    text, agrees = table.check_agreement(tmp_path, WORKLOADS, ["fma"])
    assert not agrees and text.count("MISSING") == 1
    assert table.format_time_table(tmp_path, WORKLOADS, ["fma"]).splitlines()[4].split() == ["geometric", "mean", "-"]
