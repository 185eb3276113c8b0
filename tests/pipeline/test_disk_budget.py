"""`keep_raw: false` and `disk_budget`."""

import json

import pytest

from molmo_assets.core.errors import MolmoAssetsError
from tests.support.commands import cli
from tests.support.disk import bytes_in, peak_of
from tests.support.town import HOUSES, VALID, exported, house_of, houses_on_disk
from tests.support.truth import SHOULDER, WRIST

STREAMING = {"keep_raw": False, "validate": {"video": "structure"}}
ONE_SHARD = {"max_shards": 1}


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


def cameras_on_disk(project):
    return {path.name[17:].split("_batch")[0].removesuffix("_depth") for path in project.home.glob("raw/**/*.mp4")}


def test_another_recipes_hold_spares_only_its_own_cameras(town, project, executor):
    project.bare(executor, "wrist", source=ONE_SHARD, cameras={"franka": [WRIST]}, exports=[])
    assert cameras_on_disk(project) == {WRIST}
    project.bare(executor, source=ONE_SHARD, exports=[], **STREAMING)
    assert (cameras_on_disk(project), houses_on_disk(project)) == ({WRIST}, [0, 1])


def test_raw_is_not_deleted_from_while_it_is_a_recipes_source_folder(town, project, executor):
    cli("download", project.home / "raw", "--all", "--max_part_shards", 1, "-y")
    project.bare(executor, "mine", source={"folder": str(project.home / "raw")}, exports=[])
    project.bare(executor, source=ONE_SHARD, exports=[], **STREAMING)
    assert houses_on_disk(project) == [0, 1]


def test_a_recipe_that_turns_to_keeping_raw_files_holds_them(town, project):
    for name, keep_raw in (("first", True), ("second", False), ("second", True), ("first", False)):
        project.run(name, source=ONE_SHARD, exports=[], **STREAMING | {"keep_raw": keep_raw})
    assert houses_on_disk(project) == [0, 1]
    project.run("second", source=ONE_SHARD, exports=[], **STREAMING)
    assert houses_on_disk(project) == []
    assert [json.loads(path.read_text()) for path in project.home.glob("raw/*/*/*/valid_trajectory_index.json")] == [{}]


def test_a_quota_of_one_camera_fits_a_budget_near_its_true_size(town, project, executor, tmp_path):
    keys = {"select": {"episodes": 24}, "cameras": [WRIST], "exports": [], "validate": {"video": "structure"}}
    project.bare(executor, **keys)
    needed, project.home = bytes_in(project.home / "raw"), tmp_path / "tight"
    project.bare(executor, disk_budget=int(1.1 * needed), **keys)
    assert len(houses_on_disk(project)) == HOUSES


def test_the_files_of_earlier_settings_still_count(town, project, budget, executor):
    keys = {"source": {"max_shards": 2}, "disk_budget": budget, "exports": [], "validate": {"video": "structure"}}
    project.bare(executor, select={"where": "house < 'house_2'"}, **keys)
    keys |= {"select": {"where": "true"}, "cameras": [WRIST]}
    assert "more than disk_budget" in project.plan(**keys)["warnings"][0]
    with pytest.raises(MolmoAssetsError, match="disk_budget"):
        project.bare(executor, **keys)
    assert bytes_in(project.home / "raw") <= budget
