"""A filter that matches nothing."""

import pyarrow.parquet as pq
import pytest

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.planning import plan
from molmo_assets.pipeline.rejections import why_nothing_is_kept
from molmo_assets.recipe.reading import read_recipe
from tests.support.reports import report_of
from tests.support.town import exported
from tests.support.village import QUICK


@pytest.fixture(autouse=True)
def small_sample(monkeypatch, village):
    monkeypatch.setattr("molmo_assets.pipeline.selecting.fair_sample.FAIR_SAMPLE", 5)
    village(train=[[0, 1, 2, 3], [4, 5, 6, 7]])


def houses_scouted(project):
    files = project.home.glob("state/sources/*/scouted/*/*/*/*.parquet")
    return {house for file in files for house in pq.read_table(file)["house"].to_pylist()}


@pytest.mark.parametrize("quota", [{}, {"episodes": 50}])
def test_it_stops_after_the_sample_and_names_values_that_exist(project, executor, quota):
    with pytest.raises(MolmoAssetsError) as stop:
        project.bare(executor, select={"where": "object = 'Mugs' AND success = true AND steps > 5"} | quota, **QUICK)
    first, *hints, remedy = str(stop.value).splitlines()
    assert "none of the 20 episodes in a fair sample of 5 packages" in first
    assert hints[0].startswith("  For 'Mugs', did you mean object = 'mug'")
    assert hints[2:] == ["  success has true (15), false (5).", "  steps is from 20 to 20."]
    assert ("select.rare: true" in remedy, len(houses_scouted(project))) == (True, 5)


def test_a_rare_match_is_found_on_request_and_is_then_known(project, executor):
    (project.folder / "mine.py").write_text("def place(episode) -> str:\n    return episode.ref.house\n")
    keys = {"columns": {"place": "mine:place"}, **QUICK}
    with pytest.raises(MolmoAssetsError, match="stopped early") as stop:
        project.bare(executor, select={"where": "place = 'none'"}, **keys)
    unseen = next(number for number in range(8) if f"'house_{number}'" not in str(stop.value))
    select = {"where": f"place = 'house_{unseen}' AND traj = 0"}
    with pytest.raises(MolmoAssetsError, match="stopped early"):
        project.bare(executor, select=select, **keys)
    project.bare(executor, select=select | {"rare": True}, **keys)
    assert exported(project) == [(unseen, 0)]
    assert not project.bare(executor, select=select, **keys)
    assert project.bare(executor, "other", select=select, exports=[], **keys)["scouted"] == 2


def test_a_filter_that_names_a_house_searches_all_of_the_source(project, executor):
    project.bare(executor, select={"where": "house = 'none'"}, exports=[], **QUICK)
    assert len(houses_scouted(project)) == 8


def test_a_source_smaller_than_the_sample_ends_with_the_same_hints(project, executor):
    keys = {"source": {"max_shards": 1}, "select": {"where": "object = 'ketle'"}, **QUICK}
    project.bare(executor, **keys)
    job = Job.load(Home.locate(project.home), read_recipe(project.recipe(**keys)))
    assert "did you mean object = 'kettle'" in (said := why_nothing_is_kept(job, plan(job)))
    assert "object has 'mug' (15), 'kettle' (1)." in said


def test_offline_the_shards_on_disk_do_not_wait_for_a_sample_of_the_others(
    village, town, project, executor, monkeypatch
):
    village(train=[[0, 1, 3, 4, 5, 6, 7], [2]])
    town.fail((404, {"X-Error-Code": "EntryNotFound"}), "00000.tar", times=99)
    project.bare(executor, exports=[], goes_on=True, **QUICK)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (failure,) = report_of(project, executor, select={"where": "object = 'kettle'"}, **QUICK).failures
    assert (str(failure.error).startswith("1 of 2 shards must wait"), exported(project)) == (True, [(2, 3)])
