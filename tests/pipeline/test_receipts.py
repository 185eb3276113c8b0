import shutil

import dagster as dg
import h5py

from molmo_assets.demo.packing import house_package, write_split
from molmo_assets.demo.sample import FRANKA
from tests.support import truth
from tests.support.commands import cli
from tests.support.disk import stamps
from tests.support.editing import edit, edit_scene
from tests.support.hubs import publish
from tests.support.truth import STORED, WRIST

ONE_SHARD = {"max_shards": 1}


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


def test_a_changed_export_setting_redoes_that_export_alone(hub, project, executor):
    kept, changed = {"name": "kept", "format": "cosmos"}, {"name": "changed", "format": "cosmos"}
    project.bare(executor, exports=[kept, changed])
    hub.shard_bytes_since_last_asked()
    before = stamps(project.export("kept"))
    (project.export("changed") / "notes.txt").write_text("mine")
    report = project.run(exports=[kept, changed | {"cameras": [WRIST], "samples_per_file": 3}])
    assert report["work"] == {"changed_shards": 2, "changed": 1}
    assert (hub.shard_bytes_since_last_asked(), stamps(project.export("kept"))) == (0, before)
    assert len(truth.read_cosmos(project.export("changed"))) == 5
    left = truth.checksums(project.export("changed"), leave_out=["export.json"])
    assert left.keys() == {*project.document("changed")["files"], "notes.txt"}


def test_a_shard_that_changes_upstream_is_the_only_one_redone(hub, project, houses, executor):
    project.bare(executor)
    hub.shard_bytes_since_last_asked()
    edit(STORED[6], houses, lambda group: edit_scene(group, task_description="A new instruction"))
    publish(hub, houses, "second")
    report = project.run()
    assert set(report["work"].values()) == {1}
    assert hub.shard_bytes_since_last_asked() == project.catalog("packages")[2]["size"]
    assert sum(b"A new instruction" in sample["metas"] for sample in truth.read_cosmos(project.export())) == 5


def test_houses_that_move_between_shards_or_vanish_are_followed(hub, project, houses, tmp_path, executor):
    project.bare(executor)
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


def test_a_narrower_recipe_drops_shards_from_the_export_and_the_index(hub, project, executor):
    project.bare(executor)
    assert project.run(source={"parts": [1]})["work"] == {"catalog": 1, "cosmos": 1}
    assert truth.serials_in_cosmos(project.export()) == {6}
    assert len(list(project.export().rglob("*.tar"))) == 4


def test_deleted_files_come_back_and_only_their_package_is_fetched(hub, project, executor):
    project.bare(executor, source=ONE_SHARD)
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


def test_the_worker_count_does_not_change_the_bytes(hub, project):
    project.run("one", source=ONE_SHARD, compute={"workers": 1})
    project.run("three", source=ONE_SHARD, compute={"workers": 3})
    assert truth.checksums(project.export(recipe="one")) == truth.checksums(project.export(recipe="three"))


def test_a_dropped_split_does_not_stay_published_and_status_notices_deletions(hub, project, executor):
    project.bare(executor, source=ONE_SHARD | {"splits": ["train", "val"]})
    project.run(source=ONE_SHARD)
    assert truth.checksums(project.export(split="val"), leave_out=()) == {}
    shutil.rmtree(project.home / "catalog")
    assert cli("status", "--home", project.home, "--json").json["recipes"][0]["state"] == "incomplete"


def test_a_cut_h5_file_is_fetched_again(hub, project, executor):
    project.bare(executor, source={"parts": [1]}, exports=[])
    h5 = STORED[6].h5(project.home / "raw")
    content = h5.read_bytes()
    h5.write_bytes(content[:1000])
    assert project.bare(executor, source={"parts": [1]}, exports=[])["downloaded"] == 1
    assert h5.read_bytes() == content
