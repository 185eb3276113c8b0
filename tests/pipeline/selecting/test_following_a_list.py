"""A list and a holdout in Dagster's hands, and on the hub."""

import json

import dagster as dg

from tests.pipeline.exporting.test_hub_upload import target  # noqa: F401
from tests.pipeline.selecting.test_holdout import holding_out
from tests.pipeline.selecting.test_lists import listing
from tests.support.ticks import Daemon
from tests.support.town import exported
from tests.support.village import QUICK

HUB, REFRESH = "mugs_hub_sensor", "mugs_refresh"


def test_the_sensors_follow_an_edit_of_the_list(village, project):
    holdout, (held_out,) = holding_out(1)
    kept = (held_out + 1) % 6
    village(train=[[kept], [held_out]])
    with dg.instance_for_test() as instance:
        recipe = project.recipe(select=listing(project, (kept, 0)) | {"holdout": holdout}, **QUICK)
        daemon = Daemon(recipe, project.home, instance)
        assert [daemon.turn(name) for name in (HUB, HUB, REFRESH)] == [["mugs_selection"], [0], ["mugs_publish"]]
        assert (exported(project), exported(project, split="heldout"), daemon.stale()) == ([(kept, 0)], [], set())
        listing(project, (kept, 0), (held_out, 1))
        assert {"selection", "cosmos"} <= daemon.stale()
        assert [daemon.turn(name) for name in (HUB, HUB, REFRESH)] == [["mugs_selection"], [1], ["mugs_publish"]]
        assert (exported(project), exported(project, split="heldout")) == ([(kept, 0)], [(held_out, 1)])
        assert [daemon.check(name, "holdout") for name in ("catalog", "cosmos")] == ["", ""]


def test_heldout_has_a_repo_of_its_own_which_is_emptied_with_it(village, target, project, executor):  # noqa: F811
    holdout, (held_out,) = holding_out(1)
    village(train=[[held_out, (held_out + 1) % 6]])
    keys = {"exports": [{"format": "lerobot", "video": "copy", "to": "hf://datasets/me/mugs"}], **QUICK}

    def episodes_in(repo):
        return json.loads(target.repos[repo].files().get("meta/info.json", "{}")).get("total_episodes")

    project.bare(executor, select={"holdout": holdout}, **keys)
    assert (episodes_in("me/mugs"), episodes_in("me/mugs-heldout")) == (3, 3)
    project.bare(executor, **keys)
    assert (episodes_in("me/mugs"), episodes_in("me/mugs-heldout")) == (6, None)
