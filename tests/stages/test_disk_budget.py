"""`keep_raw: false` and `disk_budget`."""

import os
import threading
from contextlib import contextmanager, suppress

import pytest

from molmo_assets.errors import MolmoAssetsError
from tests.support.town import HOUSES, VALID, exported, house_of, houses_on_disk
from tests.support.truth import SHOULDER, WRIST

STREAMING = {"keep_raw": False, "validate": {"video": "structure"}}
ONE_SHARD = {"max_shards": 1}


def bytes_in(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size  # noqa: PTH116
    return total


@contextmanager
def peak_of(folder):
    seen, stop = [0], threading.Event()

    def watch():
        while not stop.wait(0.01):
            seen[0] = max(seen[0], bytes_in(folder))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        stop.set()
        watcher.join()


@pytest.fixture
def budget(town_root):
    """Room for one shard of the six, and not for one house more."""
    return int(2.3 * bytes_in(house_of(town_root, 0)))


def test_a_source_streams_through_a_small_disk_and_eviction_makes_nothing_stale(town, project, budget, executor):
    keys = STREAMING | {"disk_budget": budget}
    outlook = project.plan(**keys)
    with peak_of(project.home / "raw") as peak:
        project.bare(executor, **keys)
    assert budget / 2 < peak[0] <= outlook["peak_disk_bytes"] <= budget
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (HOUSES * len(VALID), 0)
    assert town.shard_bytes_since_last_asked() == pytest.approx(outlook["bytes_to_fetch"], rel=0.001)
    assert (project.bare(executor, **keys), project.plan(**keys)["work"]) == ({}, {})

    # Dagster has seen none of this, so every asset is materialized.
    report = project.run(source={"max_shards": 2}, **keys)
    assert (report["state"], report["trainer_folders"], town.shard_bytes_since_last_asked()) == ("up to date", [], 0)

    changed = keys | {"source": ONE_SHARD, "exports": [{"format": "cosmos", "cameras": [WRIST]}]}
    assert (
        project.plan(**changed)["shards"][0]["why"] == "its raw files were removed, and cosmos_shards needs them again"
    )
    assert "validation_mask" not in project.run(**changed)["work"]
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (2 * len(VALID), 0)


def test_a_quota_keeps_within_the_budget_too(town, project, budget, executor):
    with peak_of(project.home / "raw") as peak:
        project.bare(executor, select={"episodes": 10}, disk_budget=budget, **STREAMING)
    assert 0 < peak[0] <= budget
    assert (len(exported(project)), bytes_in(project.home / "raw")) == (10, 0)


def test_files_that_another_recipe_holds_stay(town, project, executor):
    project.bare(executor, "keeper", source={"max_shards": 2}, select={"where": "object = 'kettle'"}, exports=[])
    (project.home / "recipes/keeper.yaml").write_text("broken for now")
    project.bare(executor, source={"max_shards": 2}, **STREAMING)
    assert houses_on_disk(project) == [2]
    town.shard_bytes_since_last_asked()
    project.bare(
        executor, "keeper", source={"max_shards": 2}, select={"where": "object = 'kettle'"}, exports=[], keep_raw=False
    )
    assert (houses_on_disk(project), town.shard_bytes_since_last_asked()) == ([], 0)


def test_raw_files_stay_until_every_export_is_safe_but_give_way_to_the_next_shard(town, project, budget):
    exports = ["cosmos", {"format": "webdataset", "check_resolution": "2x2"}]
    with peak_of(project.home / "raw") as peak:
        project.run(source={"max_shards": 2}, disk_budget=budget, exports=exports, status=2, **STREAMING)
    assert peak[0] <= budget
    assert (len(exported(project)), houses_on_disk(project)) == (4 * len(VALID), [2, 3])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keep_raw": False}, "Raise it to the size of the largest shard"),
        ({"keep_raw": False, "cameras": [SHOULDER, "filler"]}, "unpacks to more than"),
        ({}, "set `keep_raw: false`"),
    ],
)
def test_a_budget_that_is_too_small_is_refused_and_never_passed(town, project, budget, executor, keys, message):
    assert "more than disk_budget" in project.plan(disk_budget=budget // 2, **keys)["warnings"][0]
    with pytest.raises(MolmoAssetsError, match=message):
        project.bare(executor, disk_budget=budget // 2, **keys)
    assert bytes_in(project.home / "raw") <= budget // 2


def test_leaving_cameras_out_lets_a_shard_fit_a_smaller_budget(town, project, budget, executor):
    project.bare(executor, source={"max_shards": 2}, cameras=[SHOULDER], disk_budget=budget // 2, **STREAMING)
    assert len(exported(project)) == 4 * len(VALID)
