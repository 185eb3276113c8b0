import pytest

from molmo_assets.demo.packing import pack_repo
from tests.support.commands import cli
from tests.support.editing import edit, set_row
from tests.support.truth import STORED


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("objekt = 'mug'", "Table episodes has: episode_id, config, split"),
        ('object = "mug"', "Table episodes has"),
        ("object = 'mug", "Correct the SQL"),
        ("steps", "must be true or false"),
        ("count(*) > 1", "select.where"),
        ("true; SELECT 1", "select.where"),
        ("true) OR (true", "select.where"),
        ("random() < 0.1", "use select.episodes"),
        ("steps > (SELECT avg(steps) FROM episodes)", "one episode at a time"),
        ("house IN (SELECT content FROM read_text('{here}/mugs.yaml'))", "no table, file or URL"),
        ("house IN (FROM '{hub}/houses.csv')", "no table, file or URL"),
        ("(" * 5000 + "true" + ")" * 5000, "select.where"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_filter_is_refused_before_any_request(hub, project, where, message):
    recipe = project.recipe(select={"where": where.format(here=project.folder, hub=hub.endpoint)})
    for command in ("plan", "run"):
        assert message in (said := cli(command, recipe, "--home", project.home, status=2).err)
        assert "mugs.yaml" in said
    assert (hub.requests, project.home.exists()) == ([], False)


def test_the_plan_reads_no_shard_writes_nothing_and_comes_true(hub, project, houses, executor):
    outlook = project.plan()
    assert (hub.traffic["shard_resolves"], project.home.exists()) == (0, False)
    assert [each["why"] for each in outlook["shards"]] == ["it is new"] * 2
    assert "3 packages" in cli("plan", project.recipe(), "--home", project.home).out
    assert project.bare(executor) == outlook["work"] | {"catalog": 1, "cosmos": 1}
    assert hub.traffic["shard_resolves"] == outlook["hub_requests"] - 1
    assert hub.shard_bytes_since_last_asked() == pytest.approx(outlook["bytes_to_fetch"], rel=0.002)

    edit(STORED[6], houses, lambda group: set_row(group, "obs/extra/task_info", 0, {"changed": True}))
    pack_repo(houses, houses.with_name("second"))
    hub.publish(houses.with_name("second"))
    outlook = project.plan()
    assert [each["why"] for each in outlook["shards"]] == ["it is up to date", "it has changed at the source"]
    assert (outlook["shards_skipped"], outlook["failed_share"], outlook["left_out"]) == (1, 0.25, {"frame_count": 1})
    assert cli("status", "--home", project.home, "--json").json["recipes"][0]["state"] == "up to date"


def test_the_plan_of_a_quota_counts_only_the_packages_that_it_would_reach(town, project):
    outlook = project.plan(select={"episodes": 5})
    assert (outlook["packages_to_scout"], outlook["is_exact"], town.traffic["shard_resolves"]) == (3, False, 0)
    assert "at least 3 packages" in cli("plan", project.recipe(select={"episodes": 5}), "--home", project.home).out
