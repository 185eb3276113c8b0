"""`select.balance`."""

from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.catalog.quota import in_equal_shares
from tests.support.commands import Project
from tests.support.town import exported, houses_on_disk
from tests.support.village import QUICK

KETTLES = {(2, 3), (7, 3)}
SHARDS = [[0, 1, 2], [3, 7]]


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 40))
def test_shares_are_equal_as_far_as_each_lasts_and_a_larger_count_only_adds(sizes, count):
    queues = [[(number, place) for place in range(size)] for number, size in enumerate(sizes)]
    taken = in_equal_shares(queues, count)
    shares = [[each for each in taken if each[0] == number] for number in range(len(sizes))]
    assert len(taken) == min(count, sum(sizes))
    for share, queue in zip(shares, queues, strict=True):
        assert share == queue[: len(share)]
        assert share == queue or len(share) >= max(map(len, shares)) - 1
    assert in_equal_shares(queues, count + 1)[:count] == taken


def test_a_rare_value_gets_its_share_whatever_the_home_holds_and_growth_keeps_the_choice(village, project, executor):
    village(train=SHARDS)
    select = {"episodes": 4, "balance": "object"}
    assert project.plan(select=select, **QUICK)["packages_to_scout"] == 5
    project.bare(executor, select=select, **QUICK)
    four = set(exported(project))
    assert (len(four), four > KETTLES, houses_on_disk(project)) == (4, True, sorted({house for house, _ in four}))
    project.bare(executor, select=select | {"episodes": 9}, **QUICK)
    assert (len(nine := set(exported(project))), nine > four) == (9, True)
    assert {traj for _, traj in nine} <= {0, 1, 3}

    (project.folder / "other").mkdir()
    other = Project(project.folder / "other")
    other.bare(executor, "all", exports=[], **QUICK)
    other.bare(executor, select=select, **QUICK)
    assert set(exported(other)) == four


def test_nothing_is_chosen_while_a_shard_cannot_be_scouted(village, town, project, executor):
    village(train=SHARDS)
    town.fail((418, {}), where="00001.tar?", times=50)
    project.bare(executor, select={"episodes": 4, "balance": "object"}, goes_on=True, **QUICK)
    assert (project.status()["state"], project.export().exists(), houses_on_disk(project)) == ("failed", False, [])
