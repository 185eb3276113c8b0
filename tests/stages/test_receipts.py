import json
import shutil
import signal
import time

import dagster as dg
import h5py
import pytest

from molmo_assets.demo.packing import house_package, pack_repo, write_split
from molmo_assets.demo.sample import FRANKA, RBY1
from tests.support import tasks, truth
from tests.support.commands import cli, start_cli
from tests.support.editing import edit, edit_scene
from tests.support.truth import SHOULDER, STORED, WRIST

ONE_SHARD = {"max_shards": 1}


def publish(hub, houses, name, branch="main"):
    pack_repo(houses, houses.with_name(name))
    return hub.publish(houses.with_name(name), branch)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_second_run_does_no_work_even_after_a_readme_edit(hub, project, sample_repo, tmp_path):
    assert project.run()["bytes_fetched"] == hub.shard_bytes_since_last_asked() > 0
    before = [stamps(project.home / name) for name in ("raw", "exports", "catalog")]
    assert project.run()["work"] == {}
    edited = shutil.copytree(sample_repo, tmp_path / "edited")
    (edited / "README.md").write_text("New words.")
    commit = hub.publish(edited)
    report = project.run()
    assert (report["work"], report["commit"], report["state"]) == ({}, commit, "up to date")
    assert hub.shard_bytes_since_last_asked() == 0
    assert [stamps(project.home / name) for name in ("raw", "exports", "catalog")] == before


def test_a_changed_export_setting_redoes_that_export_alone(hub, project):
    kept, changed = {"name": "kept", "format": "cosmos"}, {"name": "changed", "format": "cosmos"}
    project.run(exports=[kept, changed])
    hub.shard_bytes_since_last_asked()
    before = stamps(project.export("kept"))
    (project.export("changed") / "notes.txt").write_text("mine")
    report = project.run(exports=[kept, changed | {"cameras": [WRIST], "samples_per_file": 3}])
    assert report["work"] == {"changed_shards": 2, "changed": 1}
    assert (hub.shard_bytes_since_last_asked(), stamps(project.export("kept"))) == (0, before)
    assert len(truth.read_cosmos(project.export("changed"))) == 5
    left = truth.checksums(project.export("changed"), leave_out=["export.json"])
    assert left.keys() == {*project.document("changed")["files"], "notes.txt"}


def test_a_shard_that_changes_upstream_is_the_only_one_redone(hub, project, houses):
    project.run()
    hub.shard_bytes_since_last_asked()
    edit(STORED[6], houses, lambda group: edit_scene(group, task_description="A new instruction"))
    publish(hub, houses, "second")
    report = project.run()
    assert set(report["work"].values()) == {1}
    assert hub.shard_bytes_since_last_asked() == project.catalog("packages")[2]["size"]
    assert sum(b"A new instruction" in sample["metas"] for sample in truth.read_cosmos(project.export())) == 5


def test_houses_that_move_between_shards_or_vanish_are_followed(hub, project, houses, tmp_path):
    project.run()
    packages = {serial: house_package(STORED[serial].h5(houses).parent) for serial in (5, 6)}
    write_split(
        tmp_path / "second",
        FRANKA,
        "train",
        [[(1, "house_7.tar.zst", packages[6])], [(0, "house_7.tar.zst", packages[5])]],
    )
    hub.publish(tmp_path / "second")
    assert project.run()["state"] == "up to date"
    assert truth.serials_in_cosmos(project.export()) == {5, 6}
    assert not STORED[1].h5(project.home / "raw").exists()
    assert project.run()["work"] == {}


def test_a_narrower_recipe_drops_shards_from_the_export_and_the_index(hub, project):
    project.run()
    assert project.run(source={"parts": [1]})["work"] == {"catalog": 1, "cosmos": 1}
    assert truth.serials_in_cosmos(project.export()) == {6}
    assert len(list(project.export().rglob("*.tar"))) == 4


def test_deleted_files_come_back_and_only_their_package_is_fetched(hub, project):
    project.run(source=ONE_SHARD)
    clean = truth.checksums(project.export())
    hub.shard_bytes_since_last_asked()
    shutil.rmtree(STORED[5].h5(project.home / "raw").parent)
    next(project.export().rglob("*.tar")).write_bytes(b"cut")
    report = project.run(source=ONE_SHARD)
    assert "validation_mask" not in report["work"]
    assert hub.shard_bytes_since_last_asked() == project.catalog("packages")[1]["size"]
    assert truth.checksums(project.export()) == clean
    with h5py.File(STORED[5].h5(project.home / "raw")) as file:
        assert file["valid_traj_mask"][()].tolist() == [False, True]


def test_losing_the_dagster_instance_or_moving_the_home_loses_no_work(hub, project):
    project.stores_runs = True
    project.run(source=ONE_SHARD)
    shutil.rmtree(project.home / "dagster")
    project.home = project.home.rename(project.home.with_name("moved"))
    assert project.run(source=ONE_SHARD)["work"] == {"cosmos": 1}
    assert truth.serials_in_cosmos(project.export()) == {1, 2, 3, 5}
    with dg.DagsterInstance.from_config(str(project.home / "dagster")) as instance:
        assert len(instance.all_asset_keys()) == 8


def test_a_failed_shard_does_not_stop_the_others(hub, project):
    hub.fail((418, {}), where="train_shards/00000.tar", times=50)
    report = project.run(status=1)
    ((shard, stage),) = [(failure["shard"], failure["stage"]) for failure in report["failures"]]
    assert (shard, stage, report["state"]) == (f"{FRANKA}/train/00000", "downloaded", "failed")
    assert truth.serials_in_cosmos(project.export()) == {6}
    assert (project.document()["complete"], project.document()["missing_shards"]) == (False, [shard])
    assert "the server answered 418" in cli("status", "--home", project.home).out
    hub.faults.clear()
    assert project.run()["work"]["downloaded"] == 1
    assert truth.serials_in_cosmos(project.export()) == truth.FRANKA_TRAIN


def test_a_final_refusal_stops_the_run_at_once(hub, project):
    hub.fail((402, {"X-Error-Code": "EgressLimitReached"}), where=".tar", times=50)
    (failure,) = project.run(status=1)["failures"]
    assert "allowance is used up" in failure["error"]
    assert not any("00001.tar" in request.path for request in hub.requests)


def test_ctrl_c_ends_the_run_without_a_traceback(hub, project):
    hub.fail("stall", times=20)
    with start_cli("run", project.recipe(), "--home", project.home) as run:
        while run.poll() is None and not any(request.is_for_shard_bytes for request in hub.requests):
            time.sleep(0.01)
        run.send_signal(signal.SIGINT)
        _, errors = run.communicate()
    assert (run.returncode, "Traceback" in errors) == (130, False)
    assert not any("00001.tar" in request.path for request in hub.requests)


def test_the_worker_count_does_not_change_the_bytes(hub, project):
    project.run("one", source=ONE_SHARD, compute={"workers": 1})
    project.run("three", source=ONE_SHARD, compute={"workers": 3})
    assert truth.checksums(project.export(recipe="one")) == truth.checksums(project.export(recipe="three"))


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


def test_a_revision_shares_raw_only_while_its_shards_agree(hub, project, houses):
    source = {"parts": [1]}
    project.run(source=source)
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


def test_max_invalid_blocks_a_shard_and_raising_it_judges_nothing_again(hub, project):
    (failure,) = project.run(validate={"max_invalid": 0.3}, status=1)["failures"]
    assert "00001 is blocked: 50% of its episodes are invalid (1 row_unreadable)" in failure["error"]
    assert truth.serials_in_cosmos(project.export()) == {1, 2, 3, 5}
    assert "validation_mask" not in project.run(validate={"max_invalid": 0.5})["work"]
    assert truth.serials_in_cosmos(project.export()) == truth.FRANKA_TRAIN


def test_odd_packages_and_broken_files_are_named_and_sink_nothing(hub, project, houses, tmp_path):
    import zstandard

    from molmo_assets.demo.packing import tar_bytes

    STORED[3].h5(houses).write_bytes(b"not HDF5")
    edit(STORED[2], houses, lambda group: group.pop(f"obs/sensor_param/{WRIST}/cam2world_gl"))
    edit(STORED[1], houses, lambda group: group.pop("obs_scene"))
    logs = zstandard.compress(tar_bytes([("logs/run.txt", b"x"), ("valid_trajectory_index.json", b"stale")]))
    packages = [("house_1", house_package(STORED[1].h5(houses).parent)), ("logs", logs), ("none", b"")]
    write_split(tmp_path / "odd", FRANKA, "train", [[(0, f"{name}.tar.zst", content) for name, content in packages]])
    hub.publish(tmp_path / "odd")
    report = project.run()
    assert report["unreadable_files"] == 1
    assert (
        "house_1/trajectories_batch_2_of_2.h5 cannot be read" in project.catalog("packages")[0]["unreadable_files"][0]
    )
    assert [skipped["reason"] for skipped in project.document()["skipped"]] == ["camera_invalid"]
    assert truth.serials_in_cosmos(project.export()) == {1}
    assert json.loads(truth.read_cosmos(project.export())[0]["metas"])["framerate"] == 15.15
    assert project.run()["work"] == {}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"source": {"configs": ["FrankaPickAndPlaceOmniCam"]}},
            f"source.configs: allenai/molmobot-data has no config 'FrankaPickAndPlaceOmniCam'. Did you mean '{FRANKA}'?",
        ),
        ({"source": {"splits": ["vall"]}}, "has no split 'vall'. Did you mean 'val'?"),
        ({"source": {"parts": [4]}}, "source.parts: there is no part 4 in what was chosen. Choose from: 0, 1."),
        (
            {"source": {"revision": "v9"}},
            "source.revision: allenai/molmobot-data at v9: the repo has no such revision.",
        ),
        ({"source": {"folder": "nowhere"}}, "nowhere is not a folder."),
        (
            {"exports": [{"format": "cosmos", "buffer": "40s20"}]},
            "exports[0].buffer: the cosmos format does not take this key.",
        ),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_before_any_shard_is_read(hub, project, keys, message):
    error = project.run(status=2, **keys)["error"]
    assert error.startswith(str(project.folder / "mugs.yaml"))
    assert message in error
    assert hub.traffic["shard_bytes"] == 0


@pytest.mark.parametrize(
    "keys", [{"cameras": ["wrist_camera_zed"]}, {"validate": {"visibility": [["wrist_camera_zed", "pickup_obj"]]}}]
)
def test_a_misspelt_camera_is_an_error_and_does_not_come_to_own_raw(hub, project, keys):
    (failure,) = project.run(source=ONE_SHARD, status=2, **keys)["failures"]
    assert f"Did you mean '{WRIST}'?" in failure["error"]
    assert project.run(source=ONE_SHARD, cameras=[WRIST])["trainer_folders"][0].startswith(str(project.home / "raw"))


def test_a_first_shard_that_lacks_a_camera_is_no_error_if_another_has_it(hub, project):
    report = project.run(source={"configs": [FRANKA, RBY1], "max_shards": 1}, cameras=["head_camera"])
    assert (report["state"], report["reasons"]["camera_missing"]) == ("up to date", 5)
    assert truth.serials_in_cosmos(project.export()) == truth.RBY1_TRAIN


def test_a_recipe_that_was_not_run_again_does_not_speak_for_a_replaced_shard(hub, project, houses):
    for name in ("a", "b"):
        project.run(name, source=ONE_SHARD, exports=[])
    STORED[3].h5(houses).unlink()
    publish(hub, houses, "second")
    (folder,) = project.run("b", source=ONE_SHARD, exports=[])["trainer_folders"]
    assert {truth.serial_of(row) for row in project.catalog()} == {1, 2, 4, 5}
    assert "2_of_2" not in (project.home / folder / "valid_trajectory_index.json").read_text()


@pytest.mark.parametrize("task", ["validating.judging._judge", "exporting.export.convert_episode"])
def test_workers_killed_for_want_of_memory_cost_no_episode(hub, project, task):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"molmo_assets.stages.{task}", tasks.be_killed)
        assert "use fewer workers" in project.run(source={"parts": [1]}, status=1)["failures"][0]["error"]
    project.run(source={"parts": [1]})
    assert truth.serials_in_cosmos(project.export()) == {6}


def test_a_dropped_split_does_not_stay_published_and_status_notices_deletions(hub, project):
    project.run(source=ONE_SHARD | {"splits": ["train", "val"]})
    project.run(source=ONE_SHARD)
    assert truth.checksums(project.export(split="val"), leave_out=()) == {}
    shutil.rmtree(project.home / "catalog")
    assert cli("status", "--home", project.home, "--json").json["recipes"][0]["state"] == "incomplete"


def test_status_follows_every_change_though_it_remembers(hub, project, executor):
    def stages():
        time.sleep(0.06)
        return list(cli("status", "--home", project.home, "--json").json["recipes"][0]["stages"].values())

    project.bare(executor, source={"parts": [1]})
    assert stages() == stages() == [1, 1, 1, 1, 1]
    assert (project.home / "state/status/mugs.json").exists()
    next(project.home.glob("state/sources/*/verdicts/**/*.receipt.json")).unlink()
    assert stages() == [1, 1, 0, 1, 1]
    next(project.home.glob("state/recipes/mugs/cosmos_shards/**/*.receipt.json")).unlink()
    assert stages() == [1, 1, 0, 1, 0]


def test_a_narrower_recipes_trainer_folder_names_only_the_videos_that_it_has(hub, project):
    project.run("all", source={"parts": [1]}, exports=[])
    project.run("one", source={"parts": [1]}, exports=[], cameras=[SHOULDER])
    with h5py.File(STORED[6].h5(project.home / "trainer/one")) as file:
        assert list(file["traj_0/obs/sensor_data"]) == [SHOULDER]


def test_robots_are_never_mixed_in_silence(hub, project):
    (failure,) = project.run(source={"configs": [FRANKA, RBY1], "max_shards": 1}, status=2)["failures"]
    assert "would mix robots: franka" in failure["error"]
    assert "group_by: [robot" in failure["error"]
    assert not list(project.export().rglob("*.json"))


def test_a_cut_h5_file_is_fetched_again(hub, project):
    project.run(source={"parts": [1]}, exports=[])
    h5 = STORED[6].h5(project.home / "raw")
    content = h5.read_bytes()
    h5.write_bytes(content[:1000])
    assert project.run(source={"parts": [1]}, exports=[])["work"]["downloaded"] == 1
    assert h5.read_bytes() == content
