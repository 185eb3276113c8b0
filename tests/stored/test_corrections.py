"""Homes in which 0.2 left wrong results. Those are redone, and nothing else."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest

from tests.stored.write_uncorrected import RECIPES
from tests.support import truth
from tests.support.commands import Project, cli
from tests.support.town import exported

COPIED = [
    {"format": "lerobot", "video": "copy"} if each == "lerobot" else each for each in RECIPES["kept"]["all"]["exports"]
]


@pytest.fixture
def stored(hub, project):
    with tarfile.open(Path(__file__).with_name("uncorrected-1.tar.xz")) as archive:
        archive.extractall(project.folder, filter="data")
    hub.publish(project.folder / "repo")

    def open_home(name):
        project.home = project.folder / name
        return project

    return open_home


def converted(report):
    return {stage: count for stage, count in report["work"].items() if stage.endswith("_shards")}


def contents(name, content):
    """Numbers are numbers here: another processor wrote the stored home, and its last bits differ."""
    if name.endswith(".tar"):
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            return {each.name: contents(each.name, tar.extractfile(each).read()) for each in tar}
    if name.endswith(".npz"):
        return {key: values.tolist() for key, values in np.load(io.BytesIO(content)).items()}
    if name.endswith(".json"):
        return json.loads(content)
    return np.loadtxt(io.BytesIO(content)).tolist() if name.endswith(".camera") else content


def nearly(value):
    if isinstance(value, dict):
        return {key: nearly(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, rel=2e-7, abs=1e-12) if isinstance(value, float) else value


def assert_as_in_a_new_home(project, executor, name, keys, exports):
    (project.folder / "new").mkdir(exist_ok=True)
    (new := Project(project.folder / "new")).bare(executor, name, **keys)
    for export in exports:
        ours, fresh = (
            {file: contents(file, (folder / file).read_bytes()) for file in truth.checksums(folder)}
            for folder in (project.export(export, name), new.export(export, name))
        )
        assert ours == nearly(fresh)
        ours, fresh = (each.document(export, name)["groups"] for each in (project, new))
        for group in (*ours, *fresh):
            del group["counts"]["bytes"]  # A listing holds its own path.
        assert ours == nearly(fresh)


def test_only_the_shards_that_a_correction_changes_are_converted_again(stored, hub, executor):
    project, keys = stored("kept"), RECIPES["kept"]["all"] | {"exports": COPIED}
    assert exported(project, recipe="all") == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (3, 0), (3, 1)]
    assert {each["state"] for each in cli("status", "--home", project.home, "--json").json["recipes"]} == {"incomplete"}
    assert "earlier release" in cli("query", "SELECT 1", "--home", project.home).err
    assert project.plan("all", **keys)["bytes_to_fetch"] == 0

    report = project.run("all", **keys)
    # LeRobot holds no intrinsics, so the stretched house stays there.
    assert converted(report) == {"cosmos_shards": 3, "lerobot_shards": 2, "poses_shards": 4}
    assert (report["state"], report["reasons"], hub.shard_bytes_since_last_asked()) == (
        "up to date",
        {"state_missing": 1},
        0,
    )
    assert exported(project, "lerobot", "all") == [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (3, 0), (3, 1)]
    assert project.query(
        "SELECT DISTINCT object, object_phrases[2] AS phrase, frames FROM episodes WHERE robot = 'franka'"
    ) == [{"object": "mug", "phrase": "mug", "frames": 6}]
    assert project.run("all", **keys)["work"] == {}
    assert_as_in_a_new_home(project, executor, "all", keys, ["cosmos", "poses"])


def test_coarse_quantiles_are_made_finer_without_converting(stored, executor):
    project, keys = stored("kept"), RECIPES["kept"]["open"]
    before = project.document("radym", "open")["groups"][0]["stats"]["state"]
    assert converted(project.run("open", **keys)) == {"relative_shards": 1}
    assert project.document("radym", "open")["groups"][0]["stats"]["state"]["q01"] != before["q01"]
    assert len(project.document("relative", "open")["groups"][0]["action_names"]) == 20
    assert_as_in_a_new_home(project, executor, "open", keys, ["radym", "relative"])
    ours, fresh = (
        home.rglob("RBY1*/part0/train/aggregated_stats.json") for home in (project.home, project.folder / "new")
    )
    assert json.loads(next(ours).read_text()) == nearly(json.loads(next(fresh).read_text()))


def test_a_filter_on_the_object_scouts_again_where_the_name_told_nothing(stored):
    project, keys = stored("filtered"), RECIPES["filtered"]["mugs"]
    assert exported(project) == [(0, 0)]
    assert project.run("mugs", **keys)["state"] == "up to date"
    assert exported(project) == [(0, 0), (0, 1), (3, 0), (3, 1)]


def test_raw_files_that_were_removed_are_fetched_again_only_for_a_wrong_export(stored, hub):
    project, keys = stored("lean"), RECIPES["lean"]["sound"]
    before = truth.checksums(project.home / "exports")
    report = project.run("sound", **keys)
    assert (report["state"], converted(report), hub.shard_bytes_since_last_asked()) == ("up to date", {}, 0)
    assert truth.checksums(project.home / "exports") == before | {"sound/cosmos/train/README.md": ANY}
    assert "1 of 1 shards from release 0.2 that were not checked" in project.run("sound", **keys)["warnings"][0]
    known = "SELECT object, object_id IS NOT NULL AS has_id, frames FROM episodes ORDER BY traj"
    assert [list(row.values()) for row in project.query(known)] == [["mug", False, 6], [None, False, 6]]
    assert converted(project.run("sound", **keys | {"exports": ["cosmos", "radym"]})) == {"radym_shards": 1}
    assert not any("0.2" in warning for warning in project.run("sound", **keys)["warnings"])
    assert [list(row.values()) for row in project.query(known)] == [["mug", True, 6]] * 2

    project = stored("lean-poses")
    assert converted(project.run("poses", **RECIPES["lean-poses"]["poses"])) == {"poses_shards": 1}
    assert project.document("poses", "poses")["groups"][0]["action_names"][-2:] == ["arm_qz", "gripper_0"]


def test_an_export_is_compared_when_another_one_brings_its_raw_files_back(stored, executor):
    project, keys = stored("kept"), RECIPES["kept"]["all"] | {"exports": COPIED, "keep_raw": False}
    shutil.rmtree(project.home / "raw")
    assert converted(project.run("all", **keys)) == {"cosmos_shards": 3, "lerobot_shards": 2, "poses_shards": 4}
    assert_as_in_a_new_home(project, executor, "all", keys, ["cosmos", "poses"])
