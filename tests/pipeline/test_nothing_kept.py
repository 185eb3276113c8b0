"""A run that keeps nothing fails, says why, and does not fetch the whole source to find that out."""

import shutil

import h5py
import pytest

from molmo_assets.defs.instance import open_instance
from molmo_assets.demo.packing import house_package
from molmo_assets.io.home import Home
from tests.support.commands import cli, convert
from tests.support.editing import set_row
from tests.support.ticks import Daemon
from tests.support.town import HOUSES, house_of, houses_on_disk, pack_town
from tests.support.truth import WRIST


def spoil_videos(house):
    for video in house.glob(f"*_{WRIST}_batch*.mp4"):
        video.write_bytes(b"cut")


def spoil_rows(house):
    with h5py.File(next(house.glob("*.h5")), "r+") as h5:
        for name in h5:
            set_row(h5[name], "obs/agent/qpos", 5, b"{")


@pytest.fixture
def spoiled(town, town_root, tmp_path):
    def publish(spoil, first=HOUSES):
        shutil.copytree(town_root / "houses", tmp_path / "houses", ignore=shutil.ignore_patterns("*filler*"))
        for number in range(first):
            spoil(house_of(tmp_path, number))
        town.publish(pack_town(tmp_path / "repo", [house_package(house_of(tmp_path, n)) for n in range(HOUSES)]))

    return publish


def state_of(project):
    (standing,) = cli("status", "--home", project.home, "--json").json["recipes"]
    return standing["state"]


def test_it_stops_early_when_all_fail_for_one_reason_and_can_be_told_to_go_on(spoiled, project):
    spoiled(spoil_videos, first=8)
    for _ in range(2):
        (failure,) = project.run(cameras=[WRIST], status=1)["failures"]
        assert "stopped early" in failure["error"]
        assert "24 video_unreadable, such as house_0/trajectories_batch_1_of_1.h5 traj_0: " in failure["error"]
        assert (houses_on_disk(project), state_of(project)) == (list(range(6)), "failed")
    with open_instance(Home(project.home)) as instance:
        daemon = Daemon(project.recipe(cameras=[WRIST]), project.home, instance)
        assert "stopped early" in daemon.failure_of("mugs_hub_sensor")
    report = project.run(cameras=[WRIST], validate={"max_invalid": 1})
    assert (report["state"], report["exports"][0]["episodes"]) == ("up to date", 16)


def test_each_reason_is_counted_and_has_an_example(spoiled, project):
    spoiled(lambda house: (spoil_rows if house.name == "house_1" else spoil_videos)(house), first=4)
    for _ in range(2):
        report = project.run(source={"max_shards": 2}, cameras=[WRIST], status=1)
        head, *lines = report["failures"][0]["error"].splitlines()
        assert (report["state"], state_of(project), "keeps no episode" in head) == ("failed", "failed", True)
        assert [line.split(" traj_")[0] for line in lines] == [
            "  12 video_unreadable, such as house_0/trajectories_batch_1_of_1.h5",
            "  4 row_unreadable, such as house_1/trajectories_batch_1_of_1.h5",
        ]


@pytest.mark.parametrize(("spoil", "reason"), [(spoil_videos, "video_unreadable"), (spoil_rows, "row_unreadable")])
@pytest.mark.parametrize("select", [{"where": "traj < 9"}, {"episodes": 2}], ids=["filter", "quota"])
def test_a_selection_stops_early_too(spoiled, project, spoil, reason, select):
    spoiled(spoil)
    report = project.run(cameras=[WRIST], select=select, status=1)
    error = report.get("error") or report["failures"][0]["error"]
    assert ("stopped early" in error, f" {reason}, such as house_" in error) == (True, True)
    assert (len(houses_on_disk(project)) <= 6, state_of(project)) == (True, "failed")


@pytest.mark.parametrize("quota", [{}, {"episodes": 2}], ids=["filter", "quota"])
def test_a_filter_that_matches_nothing_fails_and_shows_a_value_that_exists(town, project, quota):
    report = project.run(source={"max_shards": 1}, select={"where": "object = 'mugs'"} | quota, status=1)
    assert "8 select.where, such as " in report["failures"][0]["error"]
    assert ("with object = 'mug'" in report["failures"][0]["error"], state_of(project)) == (True, "failed")


def test_convert_fails_likewise(town_root, tmp_path):
    spoil_videos(house := shutil.copytree(house_of(town_root, 0), tmp_path / "house_0"))
    assert (
        "4 video_unreadable, such as"
        in convert(house, tmp_path / "out", "cosmos", "--cameras", WRIST, status=1)["error"]
    )
    assert not (tmp_path / "out/export.json").exists()


def test_a_rare_filter_gets_past_scattered_damage(spoiled, project):
    spoiled(lambda house: int(house.name[6:]) % 2 or next(house.glob("*.h5")).write_bytes(b"not HDF5"), first=6)
    report = project.run(source={"max_shards": 4}, cameras=[WRIST], select={"where": "object = 'kettle'"})
    assert (report["state"], report["exports"][0]["episodes"]) == ("up to date", 1)
