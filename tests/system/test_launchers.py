"""Rank detection from launcher variables, and CPU quotas from cgroups."""

import os
from pathlib import Path

import pytest
from solver_samples import make_solver

from jitcaffe import cluster, ranks
from jitcaffe.errors import ResourceError
from jitcaffe.kernels.cpu.runtime import machine

SRUN_TASK = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0"}


@pytest.fixture
def set_environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, (0, 1)),
        (SRUN_TASK, (0, 4)),
        (SRUN_TASK | {"SLURM_STEP_NUM_TASKS": "1"}, (0, 1)),
        (SRUN_TASK | {"SLURM_STEP_ID": "4294967290"}, (0, 1)),  # salloc's shell
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1)),  # a batch script
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "4"}, (2, 4)),
        (SRUN_TASK | {"PMIX_RANK": "0"}, (0, 4)),
        (SRUN_TASK | {"PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8)),
        ({"PMIX_RANK": "0"}, (0, None)),
        ({"PMIX_RANK": "0", "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, (0, 1)),
    ],
)
def test_rank_and_count_are_read_from_environment(variables, expected, set_environment):
    set_environment(variables)
    assert ranks.detect_launch()[:2] == expected


def test_script_under_srun_trains_alone_only_on_request(monkeypatch):
    monkeypatch.setattr(ranks, "_is_count_explicit", False)
    for name, value in SRUN_TASK.items():
        monkeypatch.setenv(name, value)
    solver = make_solver()
    with pytest.raises(ResourceError, match=r"rank 0 of 4 \(SLURM_PROCID\).*cluster.join"):
        solver.step(1)
    ranks.set_solver_count(1)
    solver.step(1)
    assert solver.iter == 1


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/job/step", {"cpu.max": "800000 100000", "job/step/cpu.max": "300000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "400000 100000"}, 2),
        ("0::/job", {"job/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, None),
        ("0::/container/worker", {"worker/cpu.max": "300000 100000"}, 3),
        ("0::/../outside", {"cpu.max": "300000 100000"}, 3),
        (
            "5:memory:/other\n4:cpu,cpuacct:/job/step",
            {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000", "cpu/job/step/tasks": ""},
            2,
        ),
    ],
)
def test_cpu_quota_is_the_minimum_along_the_cgroup_path(tmp_path, membership, files, expected):
    for name, text in files.items():
        path = tmp_path / "cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (tmp_path / "membership").write_text(membership + "\n")
    assert machine.read_cpu_quota(tmp_path / "cgroup", tmp_path / "membership") == expected


@pytest.mark.parametrize("is_quota_shared, expected", [(True, 4), (False, 8)])
def test_ranks_divide_a_quota_only_if_they_share_its_cgroup(is_quota_shared, expected, set_environment, monkeypatch):
    def gather_from_two_ranks(value):
        is_private_quota = isinstance(value, dict) and not is_quota_shared
        return [value, {-1: 8} if is_private_quota else value]

    set_environment({})
    monkeypatch.setattr(machine, "count_usable_cores", lambda: 64)
    monkeypatch.setattr(machine, "read_cpu_quotas", lambda *paths: {Path(): 8})
    monkeypatch.setattr(machine, "_thread_count", None)
    cluster._divide_cores(gather_from_two_ranks)
    assert machine.get_thread_count() == expected
    assert "OMP_NUM_THREADS" not in os.environ
