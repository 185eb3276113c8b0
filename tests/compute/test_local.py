import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from molmo_assets.compute.executor import Lost
from molmo_assets.compute.local import LocalExecutor, usable_workers
from molmo_assets.errors import BadEpisode, Reason
from tests.support.tasks import act


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_results_come_in_order_and_tasks_are_taken_lazily(executor):
    taken = []
    results = executor.map(act, (taken.append(n) or n for n in range(10_000)))
    assert [next(results) for _ in range(200)] == list(range(200))
    assert len(taken) < 300
    results.close()
    assert list(executor.map(act, [1, 2])) == [1, 2]


def test_a_crash_or_a_hang_costs_one_task():
    with LocalExecutor(2) as executor:
        first, crashed, hung, last = executor.map(act, [1, "crash", "hang", 2], timeout_s=2)
    assert (first, last) == (1, 2)
    assert crashed == Lost(False, signal.strsignal(signal.SIGSEGV))
    assert hung == Lost(True, "no result in 2 s")


def test_a_worker_killed_once_costs_nothing(executor, tmp_path):
    assert list(executor.map(act, [tmp_path / "killed"])) == ["survived"]


def test_an_error_in_a_task_is_raised_whole(executor):
    with pytest.raises(BadEpisode, match="it is short") as raised:
        list(executor.map(act, ["raise"]))
    assert raised.value.reason == Reason.TOO_SHORT


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_its_parent(ending):
    code = (
        "from molmo_assets.compute.local import LocalExecutor; from tests.support.tasks import act\n"
        "for pid in LocalExecutor(1).map(act, ['pid', 'hang']): print(pid, flush=True)"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=root
    ) as parent:
        worker = int(parent.stdout.readline())
        assert is_running(worker)
        os.kill(parent.pid, signal.SIGKILL if signal.getsignal(ending) == signal.SIG_IGN else ending)
    deadline = time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker)


@pytest.mark.parametrize(
    ("limits", "workers"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000", "memory.max": str(1300 << 20)}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000", "memory.max": "max"}, 4),
    ],
)
def test_the_pool_is_sized_to_the_containers_limits(tmp_path, monkeypatch, limits, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_workers(tmp_path) == workers
