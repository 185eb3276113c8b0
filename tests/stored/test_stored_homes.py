"""Homes that earlier versions wrote. Never write one of these anew to make this pass: migrate it."""

import tarfile
from pathlib import Path

import pytest

from molmo_assets import RadymDataset, ShardDataset
from tests.support import truth
from tests.support.commands import cli
from tests.support.shortcuts import recorded_in


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("home-*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_home_opens_whole_and_nothing_is_fetched_judged_or_converted_again(archive, hub, project):
    with tarfile.open(archive) as stored:
        stored.extractall(project.folder, filter="data")
    hub.publish(project.folder / "repo")
    home, before = project.home, truth.checksums(project.home / "exports")
    standing = cli("status", "--home", home, "--json").json["recipes"]
    assert [(each["recipe"], each["valid"], each["reasons"]) for each in standing] == [
        (name, 2, {"row_unreadable": 1}) for name in ("all", "chosen")
    ]
    assert project.query("SELECT list(valid ORDER BY traj) AS valid FROM episodes") == [{"valid": [True, True, False]}]
    assert cli("verify", home / "exports", "--json").json["episodes"] == 9
    windows = ShardDataset(project.export("webdataset", "all"))
    assert [truth.read_mark(window["rgb"][0, 3]) for window in windows] == [(n, truth.WRIST_PLACE, 3) for n in (1, 2)]
    assert len(RadymDataset(project.export("radym", "all"))) == 2

    for name in ("all", "chosen"):
        with recorded_in(project.instance):
            report = cli("run", home / f"recipes/{name}.yaml", "--home", home, "--json").json
        redone = [stage for stage in report["work"] if stage.endswith(("downloaded", "_mask", "_shards"))]
        assert (report["state"], redone, hub.shard_bytes_since_last_asked()) == ("up to date", [], 0)
    assert truth.checksums(home / "exports") == before
