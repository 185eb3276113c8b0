import os

import pytest

from molmo_assets.compute.limits import usable_workers


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000", "memory.max": str(1300 << 20)}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000", "memory.max": "max"}, 4),
        ({"slurm/job_7/cpu.max": "200000 100000", "slurm/job_7/step_0/cpu.max": "max 100000"}, 2),
        ({"slurm/job_7/step_0/memory.max": str(700 << 20), "slurm/job_8/cpu.max": "200000 100000"}, 1),
        ({"slurm/job_8/cpu.max": "100000 100000", "memory/batch/memory.limit_in_bytes": str(1900 << 20)}, 3),
    ],
)
def test_the_pool_is_sized_to_the_containers_limits(tmp_path, monkeypatch, limits, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "groups").write_text("4:memory:/batch\n3:pids:/slurm/job_8\n0::/slurm/job_7/step_0\n")
    assert usable_workers(tmp_path, tmp_path / "groups") == count
