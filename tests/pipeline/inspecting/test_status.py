import time

import pytest

from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.inspecting import status_cache as survey
from tests.support.commands import cli

TWO_SPLITS = {"source": {"max_shards": 1, "splits": ["train", "val"]}, "validate": {"video": "structure"}}


@pytest.fixture
def look(project, monkeypatch):
    """Gives the recipe's status, and the splits whose receipts were read for it."""
    read, plan_shard = [], survey.plan_shard
    monkeypatch.setattr(
        survey, "plan_shard", lambda job, shard, **keys: read.append(shard.split) or plan_shard(job, shard, **keys)
    )

    def status():
        time.sleep(0.06)
        read.clear()
        return cli("status", "--home", project.home, "--json").json["recipes"][0], list(read)

    return status


def test_status_reads_only_the_splits_that_changed_and_follows_every_change(hub, project, executor, look):
    def stages():
        status, read = look()
        return list(status["stages"].values()), read

    project.bare(executor, **TWO_SPLITS)
    assert [stages(), stages()] == [([2, 2, 2, 2, 2], ["train", "val"]), ([2, 2, 2, 2, 2], [])]
    assert look()[0]["state"] == "up to date"
    next(project.home.glob("state/sources/*/verdicts/*/val/*/*.receipt.json")).unlink()
    assert stages() == ([2, 2, 1, 2, 2], ["val"])

    shards = project.home / "state/recipes/mugs/cosmos_shards" / FRANKA
    (shards / "train/00000.receipt.json").unlink()
    assert stages() == ([2, 2, 1, 2, 1], ["train"])
    write_document(shards / "train/00000.failure.json", {"error": "it broke"})
    assert [each["error"] for each in look()[0]["failures"]] == ["it broke"]

    project.recipe(**TWO_SPLITS, exports=[{"format": "cosmos", "frame_stride": 2}]).rename(
        project.home / "recipes/mugs.yaml"
    )
    assert stages() == ([2, 2, 1, 2, 0], ["train", "val"])


def test_status_of_an_empty_home_says_how_to_start(tmp_path):
    assert "molmo-assets demo" in cli("status", "--home", tmp_path).out
