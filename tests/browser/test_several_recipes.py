"""A home whose recipes read different configs of one repo, and two data sets whose episodes have the same ids."""

import shutil

import pytest
import yaml

from tests.support import recorded
from tests.support.browser import chromium, open_tab
from tests.support.browsing import browsing
from tests.support.commands import Project
from tests.support.hubs import REPO, FaultyHub

OPENING = "RBY1OpenDataGenConfig"
HOLDOUT = {"seed": 3, "holdout": {"by": "object", "share": 0.5}}


@pytest.fixture(scope="module")
def several(tmp_path_factory, made_once, sample_repo, executor):
    project, quickly = Project(tmp_path_factory.mktemp("several")), {"validate": {"video": "structure"}}
    with FaultyHub(REPO, sample_repo) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.endpoint)
        project.bare(executor, "mugs", select=HOLDOUT, exports=[], **quickly)
        project.bare(executor, "doors", {"configs": [OPENING]}, exports=[], **quickly)
    for name in ("first", "second"):
        folder = shutil.copytree(made_once("recorded", recorded.unpack) / "3.0-h264", project.folder / name / "cubes")
        source = {"format": "lerobot", "configs": None, "folder": str(folder)}
        project.bare(executor, name, source, exports=["lerobot"] if name == "second" else [], **quickly)
    with browsing(project.home) as site:
        yield site, str(folder)


def drafted(site, parameters):
    draft = site.ask("recipe", parameters)
    return yaml.safe_load(draft["text"]), " ".join(draft["notes"])


def ticked(site, name, *filters):
    ids = [site.ask("episodes", each)["cards"][0]["episode_id"] for each in filters]
    site.ask("list", {"name": name}, method="POST", data="\n".join(f"+{each}" for each in ids))
    return {"list": name}


def test_a_recipe_reads_the_configs_that_hold_the_matches_and_counts_the_rest(several):
    site, _ = several
    keys, notes = drafted(site, {"is.robot": "rby1"})
    assert (keys["source"]["configs"], "outside" in notes) == ([OPENING], False)
    assert "1 of the matching episodes are outside" in drafted(site, {"is.source": REPO})[1]


def test_a_list_is_read_from_the_source_of_its_ticks(several):
    site, second = several
    drawer, cube = {"is.robot": "rby1"}, {"is.source": second}
    assert drafted(site, ticked(site, "drawer", drawer))[0]["source"]["configs"] == [OPENING]
    mixed = ticked(site, "mixed", drawer, {"is.object": "apple"}, {"is.object": "tomato"})
    assert "1 of the listed episodes are outside" in drafted(site, mixed)[1]
    keys, notes = drafted(site, ticked(site, "cube", cube) | cube)
    assert (keys["source"]["folder"], "same ids" in notes, "outside" in notes) == (second, True, False)


def test_a_recipe_holds_out_what_its_base_does(several):
    site, _ = several
    keys, notes = drafted(site, {"is.export_split": "heldout"})
    assert (keys["select"], "takes both sides" in notes, "verdict" in notes) == (HOLDOUT, True, False)


def test_a_sample_leads_to_the_episode_of_its_own_source(several):
    site, second = several
    sample = site.ask("sample", export := {"export": "second/lerobot", "index": 1})
    assert site.ask("export", export)["origin"] == sample["origin"]
    assert site.ask("episode", {"episode": sample["episode"]} | sample["origin"])["row"]["source"] == second
    assert "has no episode" in site.refusal("episode", {"episode": sample["episode"], "is.source": REPO})
    with chromium() as browser, open_tab(browser, f"{site.url}/?export=second/lerobot&index=1") as tab:
        tab.page.get_by_role("link", name="Source episode").click(timeout=60_000)
        assert second in tab.page.locator(".numbers").inner_text(timeout=60_000)


def test_a_cost_before_scouting_does_not_say_that_nothing_matches(several):
    with chromium() as browser, open_tab(browser, f"{several[0].url}/?is.robot=rby1") as tab:
        tab.page.get_by_role("button", name="Copy as recipe").click(timeout=60_000)
        said = tab.page.locator("#cost:has(.figures)").text_content(timeout=60_000)
    assert (said.startswith("?episodes"), "scouts 1 package on disk" in said) == (True, True), said


def test_a_shard_needs_its_recipe(several):
    assert "Add recipe=NAME" in several[0].refusal("episodes", {"shard": f"{OPENING}/train/00000"})
