"""Recipes and sources that share a home."""

import json

import h5py
import pytest

from molmo_assets.demo.sample import FRANKA
from tests.support import truth
from tests.support.commands import start_cli
from tests.support.disk import stamps
from tests.support.editing import edit, edit_scene
from tests.support.hubs import publish
from tests.support.truth import SHOULDER, STORED, WRIST

ONE_SHARD = {"max_shards": 1}


def test_a_wider_recipe_fetches_only_what_is_missing_and_leaves_raw_to_its_owner(hub, project):
    project.run("narrow", source=ONE_SHARD, cameras=[WRIST])
    raw = project.home / "raw"
    assert {path.name.split("_", 2)[2].split("_batch")[0] for path in raw.rglob("*.mp4")} == {WRIST, f"{WRIST}_depth"}
    assert truth.serials_in_cosmos(project.export(recipe="narrow")) == {1, 2, 3, 4, 5}  # Its short video is not used.
    before = stamps(raw)

    report = project.run("wide", source=ONE_SHARD)
    assert stamps(raw).items() > before.items()
    folder = project.home / "trainer/wide" / FRANKA / "part0/train"
    assert report["trainer_folders"] == [str(folder)]
    assert truth.serials_in_cosmos(project.export(recipe="wide")) == {1, 2, 3, 5}
    for root, mask in ((raw, [True, True]), (project.home / "trainer/wide", [False, True])):
        with h5py.File(STORED[5].h5(root)) as file:
            assert file["valid_traj_mask"][()].tolist() == mask
    assert STORED[5].video(project.home / "trainer/wide", SHOULDER).samefile(STORED[5].video(raw, SHOULDER))
    assert list(json.loads((folder / "valid_trajectory_index.json").read_text())["house_7"].values()) == [
        {"traj_1": 58}
    ]
    assert len(project.catalog()) == 5
    assert project.run("narrow", source=ONE_SHARD, cameras=[WRIST])["work"] == {}


def test_recipes_that_run_at_once_share_downloads_and_verdicts(hub, project):
    runs = [start_cli("run", project.recipe(name), "--home", project.home, "--json") for name in ("a", "b")]
    reports = [json.loads(run.communicate()[0]) for run in runs]
    assert [report["state"] for report in reports] == ["up to date"] * 2
    assert sum(report["work"].get("validation_mask", 0) for report in reports) == 2
    assert hub.traffic["shard_resolves"] == 2
    assert truth.checksums(project.export(recipe="a")) == truth.checksums(project.export(recipe="b"))
    stats = json.loads((project.home / "raw" / FRANKA / "part1/train/aggregated_stats.json").read_text())
    assert stats["obs/agent/qpos/arm"]["count"] == 52


def test_a_revision_shares_raw_only_while_its_shards_agree(hub, project, houses, executor):
    source = {"parts": [1]}
    project.bare(executor, source=source)
    assert project.run("pinned", source=source | {"revision": hub.branches["main"]})["bytes_fetched"] == 0
    before = stamps(project.home / "raw")
    edit(STORED[6], houses, lambda group: edit_scene(group, task_description="Other"))
    publish(hub, houses, "second", branch="other")
    (folder,) = project.run("other", source=source | {"revision": "other"})["trainer_folders"]
    assert folder.startswith(str(project.home / "sources"))
    assert {
        path: stamp for path, stamp in stamps(project.home / "raw").items() if path.suffix != ".json"
    }.items() <= before.items()


def test_a_folder_is_read_in_place_and_never_written_to(project, houses):
    before = stamps(houses)
    assert project.run(source={"folder": "houses"})["trainer_folders"][0].startswith(str(project.home / "trainer"))
    assert truth.serials_in_cosmos(project.export()) == truth.FRANKA_TRAIN
    assert project.run(source={"folder": "houses"})["work"] == {}
    assert stamps(houses) == before
    STORED[1].video(houses, WRIST).unlink()
    project.run(source={"folder": "houses"})
    assert truth.serials_in_cosmos(project.export()) == truth.FRANKA_TRAIN - {1}


@pytest.mark.parametrize(
    "keys", [{"cameras": ["wrist_camera_zed"]}, {"validate": {"visibility": [["wrist_camera_zed", "pickup_obj"]]}}]
)
def test_a_misspelt_camera_is_an_error_and_does_not_come_to_own_raw(hub, project, keys):
    (failure,) = project.run(source=ONE_SHARD, status=2, **keys)["failures"]
    assert f"Did you mean '{WRIST}'?" in failure["error"]
    assert project.run(source=ONE_SHARD, cameras=[WRIST])["trainer_folders"][0].startswith(str(project.home / "raw"))


def test_a_recipe_that_was_not_run_again_does_not_speak_for_a_replaced_shard(hub, project, houses):
    for name in ("a", "b"):
        project.run(name, source=ONE_SHARD, exports=[])
    STORED[3].h5(houses).unlink()
    publish(hub, houses, "second")
    (folder,) = project.run("b", source=ONE_SHARD, exports=[])["trainer_folders"]
    assert {truth.serial_of(row) for row in project.catalog()} == {1, 2, 4, 5}
    assert "2_of_2" not in (project.home / folder / "valid_trajectory_index.json").read_text()


def test_a_narrower_recipes_trainer_folder_names_only_the_videos_that_it_has(hub, project, executor):
    project.bare(executor, "all", source={"parts": [1]}, exports=[])
    project.bare(executor, "one", source={"parts": [1]}, exports=[], cameras=[SHOULDER])
    with h5py.File(STORED[6].h5(project.home / "trainer/one")) as file:
        assert list(file["traj_0/obs/sensor_data"]) == [SHOULDER]
