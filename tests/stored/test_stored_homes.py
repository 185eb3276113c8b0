"""Homes that earlier versions wrote. Never write one of these anew to make this pass: migrate it."""

import tarfile
from pathlib import Path

import pytest

from molmo_assets import RadymDataset, ShardDataset
from tests.support import truth
from tests.support.commands import cli
from tests.support.lerobot import Reader
from tests.support.shortcuts import recorded_in


@pytest.fixture(params=sorted(Path(__file__).parent.glob("home-*.tar.xz")), ids=lambda path: path.name)
def home(request, hub, project):
    with tarfile.open(request.param) as stored:
        stored.extractall(project.folder, filter="data")
    hub.publish(project.folder / "repo")
    return project.home


def data_in(home):
    """Every export has a README now, and LeRobot's private files lie beside its folder."""
    found = truth.checksums(home / "exports")
    return {
        name.replace("/train/.shards/", "/.train/.shards/"): each
        for name, each in found.items()
        if "README" not in name
    }


def test_a_stored_home_opens_whole_and_nothing_is_fetched_judged_or_converted_again(home, hub, project):
    before = data_in(home)
    standing = cli("status", "--home", home, "--json").json["recipes"]
    assert [(each["recipe"], each["valid"], each["reasons"]) for each in standing] == [
        (name, 2, {"row_unreadable": 1}) for name in ("all", "chosen")
    ]
    assert project.query("SELECT list(valid ORDER BY traj) AS valid FROM episodes") == [{"valid": [True, True, False]}]
    assert project.query("SELECT DISTINCT export_split FROM episodes") == [{"export_split": "train"}]
    assert cli("verify", home / "exports", "--json").json["episodes"] == 9
    windows = ShardDataset(project.export("webdataset", "all"))
    assert [truth.read_mark(window["rgb"][0, 3]) for window in windows] == [(n, truth.WRIST_PLACE, 3) for n in (1, 2)]
    assert len(RadymDataset(project.export("radym", "all"))) == 2

    recipe = home / "recipes/all.yaml"
    recipe.write_text(recipe.read_text().replace("name: lerobot", "name: lerobot\n  video: copy"))
    for name in ("all", "chosen"):
        with recorded_in(project.instance):
            report = cli("run", home / f"recipes/{name}.yaml", "--home", home, "--json").json
        redone = [stage for stage in report["work"] if stage.endswith(("downloaded", "_mask", "_shards"))]
        assert (report["state"], redone, hub.shard_bytes_since_last_asked()) == ("up to date", [], 0)
    assert data_in(home) == before
    assert not list(home.glob("exports/*/*/train/.shards"))


def test_a_stored_lerobot_export_without_the_key_video_is_redone_and_nothing_else(home, hub, project):
    with recorded_in(project.instance):
        report = cli("run", home / "recipes/all.yaml", "--home", home, "--json").json
    redone = [stage for stage in report["work"] if stage.endswith(("downloaded", "_mask", "_shards"))]
    assert (report["state"], redone, hub.shard_bytes_since_last_asked()) == ("up to date", ["lerobot_shards"], 0)
    folder = project.export("lerobot", "all")
    reader = Reader(folder)
    assert reader.trace({truth.WRIST: truth.WRIST_PLACE}) == [1, 2]
    assert sum(len(truth.decode(video)) for video in folder.rglob("*.mp4")) == len(reader.rows)
    assert ("lerobot-train" in (folder / "README.md").read_text(), (folder / ".shards").exists()) == (True, False)
