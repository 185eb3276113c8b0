"""Files that the real `hf download` has fetched are not fetched again, and need no hub."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from molmo_assets import EpisodeDataset
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.hub.files import HubFile
from molmo_assets.pipeline.fetching.snapshot import take_snapshot
from molmo_assets.recipe.reading import read_recipe
from tests.support import recorded
from tests.support.commands import cli
from tests.support.hubs import REPO, FaultyHub
from tests.support.lerobot import Reader
from tests.support.manual import blocks
from tests.support.reports import report_of
from tests.support.town import VALID, exported
from tests.support.village import QUICK

SHARDS = [f"{FRANKA}/train_shards/0000{number}.tar" for number in range(3)]


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Returns the keys that `source` then needs."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))

    def downloaded(place, *arguments, repo=REPO):
        flags, keys = ([], {}) if place == "cache" else ([place, tmp_path / "my data"], {"local_dir": "my data"})
        hf("download", repo, *arguments, "--repo-type=dataset", *flags)
        return keys

    return downloaded


def hf(*arguments):
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    subprocess.run([Path(sys.executable).with_name("hf"), *arguments], env=online, check=True, capture_output=True)


def as_an_old_hf_leaves_it(folder):
    (listing,) = folder.rglob("trees/*.json")
    listing.unlink()


def episodes_of(*houses):
    return [(house, traj) for house in houses for traj in VALID]


def shards_fetched(hub):
    return sorted({each.path.split("/", 3)[3].partition("?")[0] for each in hub.requests if each.is_for_shard_bytes})


@pytest.mark.parametrize("place", ["cache", "--local-dir"])
def test_only_what_a_download_lacks_is_fetched(village, town, project, executor, download, place, monkeypatch):
    village(train=[[0], [1]])
    source = download(place, SHARDS[1])
    town.requests.clear()
    outlook, hashed = project.plan(source=source, **QUICK), []
    assert [each["packages_to_fetch"] for each in outlook["shards"]] == [1, 0]
    town.shard_bytes_since_last_asked()
    monkeypatch.setattr(HubFile, "has_the_bytes_of", lambda file, copy: hashed.append(copy))
    project.bare(executor, source=source, **QUICK)
    assert (exported(project), shards_fetched(town), hashed) == (episodes_of(0, 1), [SHARDS[0]], [])
    assert outlook["ranges"]["bytes"] == [town.shard_bytes_since_last_asked()] * 2
    assert not project.bare(executor, **QUICK)  # Where the bytes came from changes no result.


@pytest.mark.parametrize(("place", "is_old"), [("cache", True), ("--cache-dir", False), ("--local-dir", True)])
def test_a_machine_that_never_saw_the_hub_uses_a_part_and_asks_for_the_rest(
    village, town, project, executor, download, monkeypatch, place, is_old
):
    commit = village(train=[[0], [1]])
    source = download(place, "--exclude", "*0.tar")
    if is_old:
        as_an_old_hf_leaves_it(project.folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (failure,) = report_of(project, executor, source=source, **QUICK).failures
    assert exported(project) == episodes_of(1)
    hf(*shlex.split(str(failure.error).splitlines()[-1])[1:])
    town.requests.clear()
    assert report_of(project, executor, source=source, **QUICK).failures == []
    assert (exported(project), project.document()["source"]["commit"], town.requests) == (episodes_of(0, 1), commit, [])


def test_a_snapshot_of_a_few_files_gives_way_to_the_hubs_list(hub, project, download, monkeypatch):
    def snapshot(**keys):
        recipe = read_recipe(project.recipe(source=source | keys))
        job, receipt = take_snapshot(Home.locate(project.home), recipe, Hub(REPO))
        return len({shard.config for shard in job.listed}), "only those that were fetched" in " ".join(receipt.warnings)

    source = download("--local-dir", "--include", f"{FRANKA}/train_*") | {"configs": None}
    as_an_old_hf_leaves_it(project.folder)
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(UsageError, match=r"no split 'val'.*has not fetched may be unknown"):
            snapshot(splits="val")
        assert snapshot() == (1, True)
    assert snapshot() == (4, False)


@pytest.mark.parametrize("place", ["cache", "--local-dir"])
def test_a_shard_that_the_hub_has_since_replaced_is_passed_over(village, town, project, executor, download, place):
    village(train=[[0], [1]])
    source = download(place)
    before, town_commit = town.commits[town.branches["main"]][SHARDS[1]].size, village(train=[[0], [3]])
    assert town.commits[town_commit][SHARDS[1]].size == before
    town.requests.clear()
    project.bare(executor, source=source, **QUICK)
    assert (exported(project), shards_fetched(town)) == (episodes_of(0, 3), [SHARDS[1]])


@pytest.mark.parametrize("select", [{}, {"where": "steps > 0"}])
def test_a_copy_that_has_rotted_blames_no_episode(village, town, project, executor, download, caplog, select):
    village(train=[[0]])
    source = download("--local-dir")
    found = (copy := project.folder / "my data" / SHARDS[0]).stat()
    with copy.open("r+b") as file:
        file.seek(4000)
        file.write(bytes(3000))
    os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
    project.bare(executor, source=source, select=select, **QUICK)
    assert (exported(project), f"{copy} is not the hub's" in caplog.text) == (episodes_of(0), True)


def test_files_without_hfs_notes_are_hashed_once(village, town, project, executor, download, monkeypatch):
    village(train=[[0]])
    source = download("--local-dir")
    shutil.rmtree(project.folder / "my data/.cache")
    town.requests.clear()
    hashed, compare = [], HubFile.has_the_bytes_of
    monkeypatch.setattr(HubFile, "has_the_bytes_of", lambda file, copy: hashed.append(file.path) or compare(file, copy))
    project.bare(executor, source=source, select={"where": "success"}, **QUICK)
    assert (shards_fetched(town), hashed.count(SHARDS[0])) == ([], 1)


def test_mistakes_are_named(village, project, executor, download, monkeypatch):
    commit = village(train=[[0]])
    source = download("--local-dir")
    with pytest.raises(UsageError, match=r"holds packed shards.*`local_dir`"):
        project.bare(executor, source={"folder": "my data"})
    with pytest.raises(UsageError, match=r"holds packed shards.*`local_dir`"):
        EpisodeDataset(project.folder / "my data")
    with pytest.raises(UsageError, match=r"source\.local_dir: .*my date is not a folder"):
        project.bare(executor, source={"local_dir": "my date"})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(MolmoAssetsError, match=f"no record of {REPO} at v2. It holds {commit}"):
        project.bare(executor, source=source | {"revision": "v2"})


@pytest.mark.parametrize(("kind", "place"), [("3.0-av1", "cache"), ("2.1-h264", "--local-dir")])
def test_a_lerobot_repo_needs_only_the_files_of_its_cameras(
    made_once, project, executor, download, monkeypatch, kind, place
):
    def facts(source, **keys):
        samples = EpisodeDataset(source, cache_dir=project.folder / "packages", **keys)
        return sorted((each["state"].tobytes(), each["images"]["wrist"].tobytes()) for each in samples)

    with FaultyHub("me/cubes", folder := made_once("recorded", recorded.unpack) / kind) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        keys = download(place, "--exclude", "*.wrist/*", repo="me/cubes")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        source = keys | {"repo": "me/cubes", "format": "lerobot", "configs": None}
        project.bare(executor, source=source, cameras=["front"], exports=["lerobot"])
        assert Reader(project.export("lerobot")).trace({"front": 0}) == list(range(6))
        (failure,) = report_of(project, executor, "both", source=source, exports=["lerobot"]).failures
        assert ("images.wrist/" in str(failure.error), "images.front/" in str(failure.error)) == (True, False)
        download(place, repo="me/cubes")
    assert facts("me/cubes", local_dir=project.folder / "my data" if keys else None) == facts(folder)


def test_the_manuals_example_runs(hub, tmp_path, download, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mugs.yaml").write_text(blocks("docs/offline.md", "yaml")[0])
    fetching, (setting, _, *running) = map(shlex.split, blocks("docs/offline.md", "sh")[0].splitlines())
    hf(*fetching[1:])
    monkeypatch.setenv(*setting.split("="))
    hub.requests.clear()
    result = cli(*running, "--json")
    assert (result.json["state"], result.json["bytes_fetched"], hub.requests) == ("up to date", 0, [])
    assert "warning: HF_HUB_OFFLINE is set" in result.err
