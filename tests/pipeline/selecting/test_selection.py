"""`select.episodes`."""

from collections import Counter

from tests.support.commands import Project
from tests.support.town import HOUSES, VALID, WITH_A_KETTLE, exported, houses_on_disk
from tests.support.truth import SHOULDER

ONE_CAMERA = {"cameras": [SHOULDER]}  # The one whose video is a frame short in traj_2.


def test_exactly_n_valid_episodes_are_taken_and_raising_n_keeps_them(town, project, executor):
    report = project.run(select={"episodes": 3}, **ONE_CAMERA)
    three = exported(project)
    assert (len(three), report["state"], report["exports"][0]["complete"]) == (3, "up to date", True)
    assert {traj for _, traj in three} <= set(VALID)
    assert houses_on_disk(project) == sorted({house for house, _ in three})
    assert len(houses_on_disk(project)) == 2
    assert (
        report["bytes_fetched"]
        == town.shard_bytes_since_last_asked()
        == sum(row["size"] for row in project.catalog("packages") if row["state"] != "pending")
    )
    assert project.run(select={"episodes": 3}, **ONE_CAMERA)["work"] == {}

    project.bare(executor, select={"episodes": 9}, **ONE_CAMERA)
    assert len(nine := exported(project)) == 9
    assert set(three) < set(nine)
    assert max(Counter(house for house, _ in nine).values()) == 2
    town.shard_bytes_since_last_asked()
    project.bare(executor, select={"episodes": 3}, **ONE_CAMERA)
    assert (exported(project), town.shard_bytes_since_last_asked()) == (three, 0)


def test_the_choice_follows_the_seed_and_not_what_the_home_holds(town, project, tmp_path, executor):
    select = {"episodes": 5, "where": "success", "per_house": 1}
    project.bare(executor, select=select, **ONE_CAMERA)
    (tmp_path / "other").mkdir()
    other = Project(tmp_path / "other")
    other.bare(executor, select=select | {"seed": 1}, **ONE_CAMERA)
    assert exported(other) != exported(project)
    other.bare(executor, select=select, **ONE_CAMERA)
    assert exported(other) == exported(project)
    assert len({house for house, traj in exported(project) if traj in (0, 3)}) == 5


def test_a_quota_that_cannot_be_filled_takes_all_there_are_and_says_so(town, project):
    for _ in range(2):
        report = project.run(select={"episodes": 5, "where": "object = 'kettle'"}, **ONE_CAMERA)
        assert any("train has only 2 valid episodes that fit `select`, not 5" in each for each in report["warnings"])
    assert exported(project) == [(house, 3) for house in WITH_A_KETTLE]
    assert len(project.catalog()) == 4 * HOUSES


def test_nothing_is_substituted_for_a_failed_shard(town, project, tmp_path, executor):
    (tmp_path / "clean").mkdir()
    clean, select = Project(tmp_path / "clean"), {"episodes": 6}
    clean.bare(executor, select=select, **ONE_CAMERA)
    shard = exported(clean)[0][0] // 2
    town.fail((418, {}), where=f"{shard:05d}.tar?", times=50)
    report = project.run(select=select, status=1, **ONE_CAMERA)
    assert "nothing was substituted" in report["failures"][0]["error"]
    assert exported(project) == [(house, traj) for house, traj in exported(clean) if house // 2 != shard] != []
    assert [key[-5:] for key in project.document()["missing_shards"]] == [f"{shard:05d}"]
    town.faults.clear()
    project.bare(executor, select=select, **ONE_CAMERA)
    assert (exported(project), project.document()["complete"]) == (exported(clean), True)


def test_the_invalid_limit_is_on_the_selection_as_a_whole(town, project):
    report = project.run(select={"episodes": 4}, validate={"max_invalid": 0.2}, status=1, **ONE_CAMERA)
    assert "2 of the 8 episodes that it fetched are invalid" in report["error"]
    assert not project.export().exists()
