"""`select.from`."""

import shutil

import pytest

from molmo_assets.core.errors import UsageError
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.demo.sample import FRANKA
from tests.support.commands import Project
from tests.support.lerobot import Reader
from tests.support.town import exported, houses_on_disk
from tests.support.truth import WRIST, WRIST_PLACE
from tests.support.village import QUICK, as_a_trainer_sees

LEROBOT = {"exports": [{"format": "lerobot", "video": "copy", "samples_per_file": 2}], **QUICK}


def id_of(house, traj, split="train"):
    return EpisodeRef(FRANKA, split, 0, f"house_{house}", "1_of_1", traj).id


def listing(project, *episodes):
    (path := project.folder / "ids.txt").write_text("".join(f"{id_of(*each)}\n" for each in episodes))
    return {"from": str(path)}


def another(project, name="other"):
    (project.folder / name).mkdir()
    return Project(project.folder / name)


def scouted_shards(project):
    return sorted(int(path.parent.name) for path in project.home.glob("state/sources/*/scouted/*/*/*/*.parquet"))


def in_order(project):
    """As LeRobot would number them, once each frame is known to be its row's own."""
    reader = Reader(project.export("lerobot"))
    assert reader.trace({WRIST: WRIST_PLACE}) == [
        next(traj + 1 for traj in range(4) for house in range(8) if id_of(house, traj) == each["episode_id"])
        for each in reader.episodes
    ]
    return [each["episode_id"] for each in reader.episodes]


def test_a_list_is_scouted_for_until_all_are_found_and_an_edit_redoes_only_its_shards(village, town, project, executor):
    village(train=[[0, 1], [2, 3], [4, 5]])
    select = listing(project, (0, 1), (3, 0), (3, 3))
    outlook = project.plan(select=select, **QUICK)
    assert (outlook["packages_to_scout"], outlook["is_exact"]) == (6, False)
    report = project.run(select={"from": "ids.txt"}, **QUICK)
    assert (report["state"], report["chosen"], report["remarks"]) == ("up to date", 3, [])
    assert (exported(project), houses_on_disk(project)) == ([(0, 1), (3, 0), (3, 3)], [0, 3])
    assert (scouted_shards(project), project.document()["select"]) == ([0, 1], select)
    assert project.bare(executor, select=select, **QUICK) == {}

    listing(project, (0, 1), (3, 0))
    assert (project.status()["state"], project.status()["exports"][0]["up_to_date"]) == ("incomplete", False)
    due = {each["shard"][-1]: each["stages"] for each in project.plan(select=select, **QUICK)["shards"]}
    assert due == {"0": ["scouted"], "1": ["scouted", "trajectory_index", "cosmos_shards"]}
    town.shard_bytes_since_last_asked()
    assert project.bare(executor, select=select, **QUICK)["cosmos_shards"] == 1
    assert town.shard_bytes_since_last_asked() == 0
    (fresh := another(project)).bare(executor, select=select, **QUICK)
    assert as_a_trainer_sees(project.export().parent) == as_a_trainer_sees(fresh.export().parent)


def test_listed_episodes_that_are_absent_or_invalid_are_named(village, project, executor):
    village(train=[[0], [1]])
    select = listing(project, (0, 0), (0, 2), (7, 0))
    warnings = "\n".join(project.run(select=select, **QUICK)["warnings"])
    assert f"1 of the 3 episodes in {select['from']} are not in the recipe's source, such as {id_of(7, 0)}" in warnings
    assert f"1 listed episodes cannot be used, such as {id_of(0, 2)}" in warnings
    assert [remark.split(" in ")[0] for remark in project.status()["remarks"]] == [
        "1 of the 3 episodes",
        "1 of the episodes",
    ]
    with pytest.raises(UsageError, match="1 of the 1 episodes"):
        project.bare(executor, select=listing(project, (7, 0)), **QUICK)
    assert (exported(project), project.status()["state"]) == ([(0, 0)], "failed")

    (project.folder / "ids.txt").unlink()
    assert project.status()["remarks"] == [f"{select['from']} is gone."]
    project.bare(executor, "unrelated", **QUICK)
    assert "`where` would not be followed" in project.run(select=select | {"where": "success"}, status=2)["error"]


def test_a_list_from_the_homes_catalog_needs_no_scouting(village, town, project, executor):
    village(train=[[0], [1]], val=[[2]])
    project.bare(executor, "all", source={"splits": ["train", "val"]}, exports=[], **QUICK)
    project.bare(executor, select=listing(project, (1, 3), (2, 0, "val")), **QUICK)
    assert (exported(project), scouted_shards(project)) == ([(1, 3)], [])
    assert f"(of {FRANKA}/val)" in project.status()["remarks"][0]


def test_an_export_is_rebuilt_with_its_commit_and_its_indexes_however_it_grew(village, town, project, executor):
    commit = village(train=[[0, 1], [2, 3]])
    for where in ("house IN ('house_2', 'house_0') AND traj < 2", "traj < 2 OR house = 'house_3'"):
        project.bare(executor, select={"where": where}, **LEROBOT)
    theirs = in_order(project)
    shards = [int(id_ in {id_of(house, traj) for house in (2, 3) for traj in range(4)}) for id_ in theirs]
    assert shards == [0, 0, 1, 1, 0, 0, 1, 1, 1]
    village(train=[[0, 1], [2]])

    mine = another(project)
    sent = shutil.copy(project.export("lerobot") / "episodes.parquet", mine.folder)
    assert "no export.json beside it" in mine.plan(select={"from": sent}, **LEROBOT)["warnings"][-1]
    shutil.copy(project.export("lerobot") / "export.json", mine.folder)
    larger_files = LEROBOT | {"exports": [{"format": "lerobot", "video": "copy"}]}
    outlook = mine.plan(select={"from": str(sent)}, **larger_files)
    assert [outlook[key] for key in ("commit", "packages_to_scout", "packages_to_fetch")] == [commit, 0, 4]
    # What was published under this name before must not keep its numbers.
    mine.bare(executor, source={"revision": commit}, select=listing(mine, (2, 0), (2, 1)), **larger_files)
    shutil.rmtree(next(mine.home.glob("state/sources/*/scouted")))
    mine.bare(executor, select={"from": str(sent)}, **larger_files)
    assert (in_order(mine), scouted_shards(mine)) == (theirs, [])
    assert (mine.document("lerobot")["source"]["commit"], mine.status()["remarks"]) == (commit, [])

    mine.bare(executor, source={"max_shards": 1}, select={"from": str(sent)}, **larger_files)
    assert any(each.startswith("2 episodes have another index") for each in mine.document("lerobot")["warnings"])


def test_an_export_of_another_split_is_rebuilt_from_that_split(village, project, executor):
    commit = village(train=[[0]], val=[[1], [2]])
    project.bare(executor, source={"splits": ["val"]}, select={"where": "house = 'house_2'"}, **QUICK)
    village(train=[[0]], val=[[3]])
    (mine := another(project)).bare(executor, select={"from": str(project.export(split="val"))}, **QUICK)
    assert (exported(mine, split="val"), scouted_shards(mine)) == ([(2, 0), (2, 1), (2, 3)], [])
    assert mine.status()["commit"] == commit
