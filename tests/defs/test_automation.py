import os
import shutil
import time
from types import SimpleNamespace

import dagster as dg
import pytest

from molmo_assets import ShardDataset, build_definitions
from molmo_assets.defs import automation, ticks
from molmo_assets.demo.packing import house_package
from molmo_assets.io.home import Home
from tests.support import truth
from tests.support.commands import cli
from tests.support.ticks import Daemon
from tests.support.town import VALID, exported, house_of, pack_town
from tests.support.truth import WRIST

HUB, REFRESH, PUBLISH = "mugs_hub_sensor", "mugs_refresh", "mugs_publish"
QUICK = {"validate": {"video": "structure"}}


@pytest.fixture
def start(project):
    with dg.instance_for_test() as instance:
        yield lambda **keys: Daemon(project.recipe(**QUICK | keys), project.home, instance)


def houses_in(project, *arguments):
    return sorted({house for house, _ in exported(project, *arguments)})


def test_nothing_downloads_until_the_user_turns_it_on(town, start):
    daemon = start(schedule="0 2 * * *")
    on = [
        each.name
        for each in (*daemon.repository.sensor_defs, *daemon.repository.schedule_defs)
        if each.default_status.value == "RUNNING"
    ]
    assert (on, daemon.tick(REFRESH)[0], town.requests) == ([REFRESH], [], [])
    assert daemon.repository.get_schedule_def("mugs_schedule").cron_schedule == "0 2 * * *"


def test_a_wrong_cron_line_is_refused(project):
    assert "schedule: 'nightly' is not a cron line" in project.run(schedule="nightly", status=2)["error"]


def test_requests_are_capped_failures_are_bounded_and_the_export_says_what_is_missing(
    town, project, start, monkeypatch
):
    monkeypatch.setattr(ticks, "MOST_RUNS_WAITING", 2)
    daemon = start(source={"max_shards": 3})
    town.fail((418, {}), where="00000.tar", times=99)
    assert daemon.turn(HUB) == [0, 1]
    assert (daemon.turn(REFRESH), houses_in(project)) == ([PUBLISH], [2, 3])
    shown = daemon.instance.get_latest_materialization_event(
        dg.AssetKey(["mugs", "cosmos"])
    ).asset_materialization.metadata
    assert [shown[name].value for name in ("complete", "shards_missing", "share_of_shards")] == [False, 2, 1 / 3]
    assert [daemon.turn(HUB) for _ in range(2)] == [[0, 2], [0]]
    assert "failed 3 times" in daemon.failure_of(HUB)
    assert [daemon.turn(REFRESH) for _ in range(2)] == [[PUBLISH], []]
    assert (houses_in(project), len(project.document()["missing_shards"])) == ([2, 3, 4, 5], 1)


def test_a_shard_that_is_being_worked_on_is_not_requested_again(town, start):
    daemon = start(source={"max_shards": 2})
    first = daemon.tick(HUB)[0][0]
    daemon.instance.create_run_for_job(daemon.repository.get_job("mugs_shard"), tags=first.tags)
    assert [request.partition_key[-1] for request in daemon.tick(HUB)[0]] == ["1"]


def test_lost_files_and_removed_shards_are_followed_without_pulling_files_from_under_a_job(
    town, town_root, project, start, tmp_path
):
    windows = {"format": "webdataset", "cameras": [WRIST]}
    daemon = start(source={"max_shards": 2}, exports=[windows, {"format": "lerobot", "cameras": [WRIST]}])
    assert daemon.turn(HUB) + daemon.turn(REFRESH) + daemon.turn(HUB) == [0, 1, PUBLISH]
    max(project.export("webdataset").glob("*.tar")).unlink()
    assert daemon.turn(HUB) == [1]

    running_job = ShardDataset(project.export("webdataset"))
    videos = truth.checksums(project.export("lerobot") / "videos")
    town.publish(pack_town(tmp_path / "second", [house_package(house_of(town_root, n)) for n in (4, 5)]))
    assert daemon.turn(HUB) + daemon.turn(REFRESH) == [0, PUBLISH]
    assert houses_in(project, "webdataset") == houses_in(project, "lerobot") == [4, 5]
    assert (
        len(daemon.instance.get_dynamic_partitions("mugs_shards"))
        == len(list(project.export("webdataset").glob("*.tar")))
        == 1
    )
    assert len(list(running_job)) == 4 * len(VALID)
    assert videos.items() < truth.checksums(project.export("lerobot") / "videos").items()
    assert len(list(project.export("lerobot").glob("data/*/*.parquet"))) == 1
    assert cli("verify", project.export().parents[1], "--json", "--num-workers", 1).json["ok"]

    project.run(source={"max_shards": 2}, exports=[windows], **QUICK)
    assert len(list(project.export("webdataset").rglob("*.tar"))) == 1


def test_the_folder_sensor_waits_for_a_house_to_settle(town_root, project, start, tmp_path):
    def arrive(number):
        return shutil.copytree(
            house_of(town_root, number), tmp_path / "growing" / f"house_{number}", copy_function=shutil.copy
        )

    def settle(house):
        for path in (house, *house.iterdir()):
            os.utime(path, (time.time() - 61,) * 2)

    first = arrive(0)
    os.utime(first)
    daemon = start(source={"folder": str(tmp_path / "growing"), "configs": None})
    assert "Wait for it to settle" in daemon.tick("mugs_folder_sensor")[1]
    settle(first)
    second = arrive(1)
    assert (daemon.turn("mugs_folder_sensor") + daemon.turn(REFRESH), houses_in(project)) == ([0, PUBLISH], [0])
    assert daemon.turn("mugs_folder_sensor") == []
    settle(second)
    assert (daemon.turn("mugs_folder_sensor") + daemon.turn(REFRESH), houses_in(project)) == ([0, PUBLISH], [0, 1])
    (second / "episode_00000009_still_being_written.mp4").write_bytes(b"half")
    assert (daemon.turn("mugs_folder_sensor") + daemon.turn(REFRESH), houses_in(project)) == ([], [0, 1])


@pytest.mark.parametrize(
    ("select", "first", "episodes"), [({}, "mugs_shard", 12), ({"episodes": 2}, "mugs_selection", 2)]
)
def test_a_scheduled_round_is_carried_to_its_end_only_while_the_schedule_is_on(
    town, project, start, monkeypatch, select, first, episodes
):
    monkeypatch.setattr(ticks, "MOST_RUNS_WAITING", 1)
    daemon = start(source={"max_shards": 2}, schedule="0 2 * * *", select=select)
    monkeypatch.setattr(automation, "REFRESH_INTERVAL_S", 0)
    daemon.launch(requests := daemon.schedule("mugs_schedule"))
    assert [request.job_name for request in requests] == [first]
    assert set(daemon.turn(REFRESH)) <= {PUBLISH}
    daemon.turn_on("mugs_schedule")
    while daemon.turn(REFRESH):
        pass
    assert (len(exported(project)), project.document()["complete"]) == (episodes, True)
    assert not (project.home / "state/recipes/mugs/scheduled.json").exists()


def test_an_export_waits_for_changed_shards_and_says_so_when_one_fails(
    town, town_root, project, start, tmp_path, executor, monkeypatch
):
    def publish(*houses):
        packages = [house_package(house_of(town_root, number)) for number in houses]
        town.publish(pack_town(tmp_path / str(houses), packages, per_shard=1))

    monkeypatch.setattr(ticks, "TRIES", 1)
    publish(0, 1, 2)
    daemon = start(cameras=[WRIST])
    project.bare(executor, cameras=[WRIST], **QUICK)
    publish(3, 4)
    first, second = daemon.tick(HUB)[0]
    daemon.launch([first])
    assert (daemon.turn(REFRESH), houses_in(project)) == ([], [0, 1, 2])
    town.fail((418, {}), where="00001.tar", times=99)
    daemon.launch([second])
    assert (daemon.turn(REFRESH), houses_in(project), project.document()["complete"]) == ([PUBLISH], [0, 1, 2], True)
    assert "would drop episodes" in daemon.tick(REFRESH)[1]


def test_an_error_that_every_shard_would_meet_pauses_the_sensor(town, start):
    town.fail((402, {}), where=".tar", times=99)
    daemon = start()
    daemon.launch(daemon.tick(HUB)[0][:1])
    assert daemon.failure_of(HUB).startswith("Paused")


def test_a_lost_listing_is_published_again_but_not_while_run_is_at_work(town, project, start, executor):
    daemon = start(source={"max_shards": 1})
    project.bare(executor, source={"max_shards": 1}, **QUICK)
    (project.export() / "export.json").unlink()
    with Home(project.home).run_lock("mugs"):
        assert daemon.turn(REFRESH) == []
    assert (daemon.turn(REFRESH), project.document()["complete"]) == ([PUBLISH], True)


def test_mounted_recipes_merge_and_the_home_comes_to_know_them(town, project, start):
    start(source={"max_shards": 1}).tick(HUB)
    assert [each["recipe"] for each in cli("status", "--home", project.home, "--json").json["recipes"]] == ["mugs"]
    merged = dg.Definitions.merge(*(build_definitions(project.recipe(name), home=project.home) for name in "ab"))
    assert len(merged.resolve_all_asset_keys()) == 16


def test_a_hub_that_cannot_be_reached_fails_the_tick_with_the_reason(start):
    assert "cannot be reached" in start().failure_of(HUB)


def test_with_a_snapshot_the_tick_goes_on_and_logs_that_the_hub_is_lost(town, start, monkeypatch):
    (daemon := start(source={"max_shards": 1})).tick(HUB)
    logged = []
    monkeypatch.setattr(dg.SensorEvaluationContext, "log", SimpleNamespace(warning=logged.append))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    daemon.tick(HUB)
    assert [each.partition(",")[0] for each in logged] == ["HF_HUB_OFFLINE is set"]
