"""Several shards at once."""

import threading

import pytest

from molmo_assets.core.stopping import Stop, Stopped, sleep, stop_waiting_on
from molmo_assets.pipeline.exporting.tasks import convert_episode
from molmo_assets.pipeline.flight import Flight
from molmo_assets.pipeline.selecting import selection
from tests.support.commands import Project
from tests.support.disk import bytes_in, peak_of
from tests.support.town import exported, house_of, houses_on_disk
from tests.support.village import QUICK, as_a_trainer_sees
from tests.support.workers import eventually


class Held:
    """An executor whose first conversion waits for something."""

    def __init__(self, executor, wait):
        self.executor, self.waits = executor, [wait]

    def map(self, function, tasks, **options):
        if function is convert_episode and self.waits:
            self.waits.pop()()
        return self.executor.map(function, tasks, **options)


def test_the_next_shard_arrives_while_this_one_converts_and_the_budget_holds(town, town_root, project, executor):
    budget = int(4.5 * bytes_in(house_of(town_root, 0)))  # For two shards, and not three.
    keys = {"source": {"max_shards": 4}, "keep_raw": False, "validate": {"video": "structure"}}
    held = Held(executor, lambda: eventually(lambda: houses_on_disk(project) == [0, 1, 2, 3]))
    with peak_of(project.home / "raw") as peak:
        project.bare(held, disk_budget=budget, **keys)
    assert (len(exported(project)), bytes_in(project.home / "raw"), peak[0] <= budget) == (24, 0, True)
    shards = sum(path.stat().st_size for path in sorted((town_root / "repo").rglob("*.tar"))[:4])
    assert town.shard_bytes_since_last_asked() == pytest.approx(shards, rel=0.01)


def test_a_quota_fetches_the_next_batch_while_it_judges_this_one(village, project, executor, monkeypatch):
    def judge_packages(context, wanted, judge=selection.judge_packages):
        judged.append(wanted)
        if len(judged) == 2:
            eventually(lambda: len(houses_on_disk(project)) == 3)
        return judge(context, wanted)

    judged = []
    monkeypatch.setattr(selection, "PACKAGES_AT_ONCE", 1)
    monkeypatch.setattr(selection, "judge_packages", judge_packages)
    village(train=[[0], [1], [2]])
    project.bare(executor, select={"episodes": 3, "per_house": 1}, **QUICK)
    assert [house for house, _ in exported(project)] == [0, 1, 2]


def test_shards_in_flight_give_the_files_of_one_at_a_time(village, project, executor):
    village(train=[[0], [1], [2], [3]])
    project.stores_runs = True
    assert project.run(**QUICK)["work"]["cosmos_shards"] == 4
    (serial := Project(project.folder / "serial")).folder.mkdir()
    serial.bare(executor, compute={"shards": 1}, **QUICK)
    assert as_a_trainer_sees(project.export().parent) == as_a_trainer_sees(serial.export().parent)


def test_an_error_in_one_thread_stops_the_others_and_the_threads_that_they_started():
    stopped, is_waiting = [], threading.Event()

    def wait_for_ever(stop):
        stop_waiting_on(stop)
        is_waiting.set()
        with pytest.raises(Stopped):
            sleep(600)
        stopped.append("inner")

    def outer():
        (inner := threading.Thread(target=wait_for_ever, args=[Stop()], daemon=True)).start()
        inner.join()

    with pytest.raises(ZeroDivisionError), Flight(1, is_threaded=True) as flight:
        flight.start("waits", outer, downloads=False)
        flight.start("fails", lambda: is_waiting.wait() / 0, downloads=False)
        flight.wait()
    assert stopped == ["inner"]
