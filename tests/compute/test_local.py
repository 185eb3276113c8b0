import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from molmo_assets.compute.executor import TaskFailure
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.errors import BadEpisode, Reason
from tests.support import tasks, workers
from tests.support.tasks import act
from tests.support.workers import eventually, is_running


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
    assert crashed == TaskFailure(False, signal.strsignal(signal.SIGSEGV))
    assert hung == TaskFailure(True, "no result in 2 s")


def test_an_error_leaves_nothing_of_what_other_workers_were_writing(tmp_path):
    with LocalExecutor(2) as executor, pytest.raises(BadEpisode):
        list(executor.map(tasks.write_slowly, [tmp_path, tmp_path / "file"]))
    assert list(tmp_path.iterdir()) == []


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
    eventually(lambda: not is_running(worker), 20)


def test_ctrl_c_between_two_results_ends_a_worker_that_cannot_notice(tmp_path):
    with pytest.raises(KeyboardInterrupt), LocalExecutor(2) as executor:
        results = executor.map(tasks.note_pid_and_spin, [None, tmp_path])
        next(results)
        (noted,) = eventually(lambda: list(tmp_path.iterdir()))
        raise KeyboardInterrupt
    assert not is_running(noted.name)


def test_nested_maps_share_the_workers(executor):
    spans = []
    for span in executor.map(tasks.span_of_nap, [0.05, 0.3, 0.3, 0.05]):
        spans += [span, *executor.map(tasks.span_of_nap, [0.05, 0.05])]
    assert (len(spans), workers.most_at_once(spans) <= executor.workers) == (12, True)
    assert list(executor.map(act, executor.map(act, range(200)))) == list(range(200))


def test_threads_share_the_workers_and_one_that_leaves_a_map_open_holds_none(executor):
    left_open = executor.map(tasks.span_of_nap, [0, 0.1, 0.1, 0.1])
    next(left_open)

    def work(start):
        spans = list(executor.map(tasks.span_of_nap, [0.03] * 3))
        return spans, list(executor.map(act, range(start, start + 50)))

    with ThreadPoolExecutor(5) as threads:
        spans, numbers = zip(*threads.map(work, range(0, 250, 50)), strict=True)
    assert [number for own in numbers for number in own] == list(range(250))
    assert workers.most_at_once([span for own in spans for span in own]) <= executor.workers
    assert len(list(left_open)) == 3


def test_time_spent_waiting_for_a_worker_is_not_a_hang():
    with LocalExecutor(1) as executor:
        slow = executor.map(tasks.span_of_nap, [0, 1.2])
        next(slow)
        assert list(executor.map(act, [1], timeout_s=1)) == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_decodes_and_multiplies_on_one_thread(house):
    with LocalExecutor(1) as executor:
        assert list(executor.map(tasks.threads_added_by_decoding, [min(house.rglob("*mini_batch*.mp4"))])) == [0]


def test_an_error_that_cannot_be_sent_is_not_taken_for_a_crash(executor):
    with pytest.raises(RuntimeError, match="it holds a lock"):
        list(executor.map(tasks.raise_what_cannot_be_pickled, [None]))


def test_a_map_that_is_collected_as_garbage_costs_no_other_its_turn(monkeypatch):
    """The collector closes it on whichever thread happens to run."""

    def collect():
        abandoned.close()
        assert executor._queueing or executor._busy, "It would wait for ever."
        usual()

    with LocalExecutor(1) as executor:
        abandoned = executor.map(tasks.span_of_nap, [0, 30])
        next(abandoned)
        usual = executor._collect
        monkeypatch.setattr(executor, "_collect", collect)
        assert list(executor.map(act, [1, 2])) == [1, 2]
