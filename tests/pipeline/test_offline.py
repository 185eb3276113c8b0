"""With the hub out of reach, work goes on from the disk, and what is missing is named."""

import socket

import pytest

from molmo_assets import EpisodeDataset
from molmo_assets.core.errors import FatalError
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.hub.client import Hub
from tests.support import hubs
from tests.support.commands import cli
from tests.support.hubs import REPO
from tests.support.reports import report_of
from tests.support.town import VALID, exported
from tests.support.truth import WRIST
from tests.support.village import QUICK


@pytest.fixture(params=["HF_HUB_OFFLINE is set", "127.0.0.1:9 cannot be reached"])
def cut_off(request, town, monkeypatch):
    """Returns the cause that users are told."""

    def cut():
        monkeypatch.setenv(
            *(("HF_HUB_OFFLINE", "true") if "OFF" in request.param else ("HF_ENDPOINT", "http://127.0.0.1:9"))
        )
        town.requests.clear()
        return request.param

    return cut


def test_a_recipe_gains_an_export_from_its_snapshot_and_raw_files(village, town, project, executor, cut_off):
    commit = village(train=[[0]])
    project.bare(executor, exports=[], **QUICK)
    cause = cut_off()
    assert cause in project.plan(**QUICK)["warnings"][0]
    report = report_of(project, executor, **QUICK)
    assert (report.failures, project.document()["complete"], exported(project)) == ([], True, [(0, n) for n in VALID])
    assert [each for each in report.warnings if cause in each and commit[:10] in each]
    assert town.requests == []


def test_shards_that_are_not_on_disk_are_named_and_hold_up_no_others(village, town, project, executor, monkeypatch):
    commit = village(train=[[0], [1], [2]])
    town.fail((404, {"X-Error-Code": "EntryNotFound"}), "00000.tar")
    project.bare(executor, exports=[], goes_on=True, **QUICK)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    report = project.run(status=1, **QUICK)
    (failure,) = report["failures"]
    assert failure["error"].startswith(f"1 of 3 shards must wait, since {REPO}/{FRANKA}/train_shards/00000.tar is not")
    assert (
        f"hf download {REPO} {FRANKA}/train_shards/00000.tar --repo-type=dataset --revision {commit}"
        in failure["error"]
    )
    assert ({house for house, _ in exported(project)}, project.document()["complete"]) == ({1, 2}, False)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    project.bare(executor, **QUICK)
    assert ({house for house, _ in exported(project)}, project.document()["complete"]) == ({0, 1, 2}, True)


def test_a_new_filter_needs_no_shard_that_scouting_rules_out(village, project, executor, monkeypatch):
    village(train=[[0], [2]])
    project.bare(executor, select={"where": "object = 'kettle'"}, **QUICK)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.bare(executor, select={"where": "house = 'house_2' AND success"}, **QUICK)
    assert project.document()["complete"]
    assert exported(project) == [(2, 0), (2, 3)]


def test_with_nothing_on_disk_it_says_how_to_get_it(project, cut_off):
    cause = cut_off()
    said = cli("plan", project.recipe(), "--home", project.home, status=1).err
    assert (cause in said, "hf download" in said) == (True, True)


def test_an_outage_is_done_without_but_a_refusal_is_not(hub):
    hub.fail((503, {}), "/revision/", times=8)
    assert (client := hub.client()).commit("main", "earlier") == "earlier"
    assert "answered 503" in client.offline_remark("earlier")
    hub.fail((403, {"X-Error-Code": "GatedRepo"}), "/revision/")
    with pytest.raises(FatalError, match="is gated"):
        hub.client().commit("main", "earlier")


def test_a_silent_hub_is_asked_once_if_there_is_a_snapshot():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Hub(REPO, f"http://127.0.0.1:{silent.getsockname()[1]}", None, hubs.QUICK)
        assert client.commit("main", "earlier") == "earlier"
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_the_loader_goes_on_from_its_cache_or_says_at_once_what_that_lacks(village, town, tmp_path, cut_off, caplog):
    def dataset(split):
        return EpisodeDataset(REPO, split=split, cameras=WRIST, on_error="skip", cache_dir=tmp_path / "cache")

    def steps():
        return [(each["episode_id"], each["step"], each["images"][WRIST].tobytes()) for each in dataset("train")]

    village(train=[[0]], val=[[1]])
    online, _ = steps(), dataset("val")
    cause = cut_off()
    assert (steps() == online, len(online) >= 3 * 18, cause in caplog.text) == (True, True, True)
    with pytest.raises(FatalError, match=rf"val_shards/00000\.tar is not on this machine. {cause}"):
        dataset("val")
    assert town.requests == []
