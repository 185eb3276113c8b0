"""`to: hf://datasets/…`, through the real huggingface_hub, to a hub on loopback."""

import json
import sys

import pytest
import yaml

from molmo_assets import MolmoAssetsError
from molmo_assets.pipeline.exporting import hub_upload
from tests.support.commands import cli
from tests.support.town import house_of
from tests.support.village import QUICK
from tests.support.writable_hub import TOKEN, Repo, WritableHub


@pytest.fixture
def target(village, monkeypatch):
    """The source stays on the town's hub."""
    with WritableHub() as hub:
        monkeypatch.setattr(hub_upload, "usual_endpoint", lambda: hub.endpoint)
        monkeypatch.setattr(hub_upload, "find_token", lambda: TOKEN)
        yield hub


@pytest.fixture
def publish(project, executor):
    def published(splits="train", name="mugs", **export):
        export = {"format": "lerobot", "to": "hf://datasets/me/mugs"} | export
        return project.bare(executor, name, source={"splits": splits}, exports=[export], **QUICK)

    return published


def assert_whole(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    assert files.keys() == {".gitattributes", "export.json", *json.loads(files["export.json"])["files"]}
    assert cli("verify", folder, "--json", "--num-workers", 1).json["ok"]


def test_each_split_is_a_private_tagged_repo_that_follows_the_recipe(village, target, publish, project, tmp_path):
    village(train=[[0]], val=[[6]])
    publish(["train", "val"])
    train, val = target.repos["me/mugs"], target.repos["me/mugs-val"]
    assert [(repo.private, repo.tags, len(repo.history)) for repo in (train, val)] == [(True, {"v3.0": 1}, 2)] * 2
    assert_whole(train.files("v3.0"), tmp_path / "first")
    _, head, card = train.files()["README.md"].decode().split("---", 2)
    assert (yaml.safe_load(head)["license"], "Allen Institute for AI" in card) == ("odc-by", True)
    at_home = {str(path.relative_to(project.export("lerobot"))) for path in project.export("lerobot").rglob("*.*")}
    assert at_home - {"videos/observation.images.wrist_camera_zed_mini"} == train.files().keys() - {".gitattributes"}
    assert (publish(["train", "val"]), len(train.history)) == ({}, 2)

    village(train=[[0], [1]], val=[[6]])
    target.received.clear()
    publish(private=False)
    assert (train.private, len(target.received), len(set(target.received))) == (False, 3, 3)
    assert (json.loads(train.files("v3.0")["meta/info.json"])["total_episodes"], val.tags) == (6, {})
    assert list(val.files()) == [".gitattributes"]
    publish(private=False, version="2.1")
    assert list(train.tags) == ["v2.1"]
    assert_whole(train.files("v2.1"), tmp_path / "last")


def test_a_broken_upload_resumes_and_the_tag_never_shows_a_part(village, target, publish, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_upload, "FILES_IN_A_COMMIT", 2)
    village(train=[[0]])
    publish(samples_per_file=1)
    before = (repo := target.repos["me/mugs"]).files("v3.0")
    village(train=[[1, 2]])
    target.commits_left = 3
    with pytest.raises(MolmoAssetsError, match=r"answers 400\. Run the recipe again"):
        publish(samples_per_file=1)
    assert (repo.files("v3.0"), "export.json" in repo.files()) == (before, False)
    target.commits_left = None
    publish(samples_per_file=1)
    assert len(target.received) == len(set(target.received))
    assert_whole(repo.files("v3.0"), tmp_path / "copy")
    assert json.loads(repo.files()["export.json"])["counts"]["episodes"] == 6


def test_what_is_not_ours_or_not_private_is_refused(village, target, publish, town, monkeypatch):
    village(train=[[0]])
    target.repos["me/mugs"] = repo = Repo(private=False)
    with pytest.raises(MolmoAssetsError, match="is public. Make it private, or"):  # noqa: RUF043
        publish()
    assert town.shard_bytes_since_last_asked() == 0
    repo.history[0]["README.md"] = b"Mine."
    with pytest.raises(MolmoAssetsError, match="README.md is not from an upload"):  # noqa: RUF043
        publish(private=False)
    with pytest.raises(MolmoAssetsError, match="holds for a whole repo"):
        publish(to="hf://datasets/me/mugs/folder", private=True)
    publish(to="hf://datasets/me/other")
    with pytest.raises(MolmoAssetsError, match="holds another export: its recipe is mugs"):
        publish(name="cups", to="hf://datasets/me/other")
    for token, words in {None: "needs a token", "hf_reader": "refuses"}.items():
        monkeypatch.setattr(hub_upload, "find_token", lambda token=token: token)
        with pytest.raises(MolmoAssetsError, match=words):
            publish(private=False)
    assert len(repo.history) == 1


def test_any_format_has_a_card_with_the_sources_own_terms(target, project, executor, town_root):
    source = {
        "folder": str(house_of(town_root, 0)),
        "configs": None,
        "licence": "For our lab only",
        "credit": "Our lab",
    }
    project.bare(executor, source=source, exports=[{"format": "cosmos", "to": "hf://datasets/me/clips"}], **QUICK)
    (repo,) = target.repos.values()
    card = repo.files()["README.md"].decode()
    assert (repo.tags, "license: other" in card, "For our lab only" in card, "Our lab" in card) == ({}, *[True] * 3)


def test_the_card_takes_added_text_and_never_loses_the_credit(village, target, publish, project):
    village(train=[[0]])
    publish()
    card = (readme := project.export("lerobot") / "README.md").read_bytes() + b"Please cite us.\n"
    readme.write_bytes(card)
    publish()
    assert target.repos["me/mugs"].history[-1]["README.md"] == readme.read_bytes() == card
    readme.write_text("Mine.")
    with pytest.raises(MolmoAssetsError, match="must state the source's licence"):
        publish()
    assert (target.repos["me/mugs"].history[-1]["README.md"], readme.read_text()) == (card, "Mine.")


def test_offline_or_without_socks_support_it_says_so_before_any_work(target, publish, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTP_PROXY", "socks5h://127.0.0.1:9")
    with pytest.raises(MolmoAssetsError, match=r"molmo-assets\[socks\]"):
        publish()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(MolmoAssetsError, match=r"me/mugs: HF_HUB_OFFLINE is set.*remove `to`"):
        publish()
