"""The catalog merges every recipe's files, but a run mends only its own recipe's."""

import os

import pytest

from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.indexing.catalog import build_catalog
from molmo_assets.recipe.reading import read_recipe
from tests.support.disk import decay
from tests.support.village import QUICK

OTHER = QUICK | {"source": {"splits": ["val"]}, "select": {"where": "steps > 0"}, "exports": []}
HARMS = {"deleted": os.remove, "cut": lambda path: os.truncate(path, 40), "decayed": decay}


def splits_validated(project):
    return [row["split"] for row in project.query("SELECT DISTINCT split FROM packages WHERE state = 'validated'")]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "pattern",
    [
        "sources/*/verdicts/**/*.parquet",
        "recipes/other/trajectory_index/**/*.shares.json",
        "recipes/other/manifest/**/*.packages.json",
        "recipes/other/scouted/**/*.choice.json",
        "manifests/*.parquet",
    ],
)
def test_damage_in_another_recipes_state_stops_no_run(project, village, executor, pattern, harm):
    village(train=[[0]], val=[[6]])
    project.bare(executor, "other", **OTHER)
    files = list((project.home / "state").glob(pattern))
    assert files
    for path in files:
        HARMS[harm](path)
    project.bare(executor, **QUICK, exports=[])
    assert project.status()["state"] == "up to date"
    assert "train" in splits_validated(project)

    project.bare(executor, "other", **OTHER)
    assert project.status("other")["state"] == "up to date"
    assert sorted(splits_validated(project)) == ["train", "val"]


def test_decayed_verdicts_are_written_again_before_they_are_exported(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **QUICK, exports=[])
    decay(next(project.home.glob("state/sources/*/verdicts/**/[0-9a-f]*.parquet")))
    assert project.bare(executor, **QUICK)["validation_mask"] == 1
    assert project.status()["state"] == "up to date"


def test_recipes_agree_on_the_catalog_while_one_is_damaged_and_it_says_which(project, village, executor):
    village(train=[[0]], val=[[6]])
    project.bare(executor, "other", **OTHER | {"select": {}})
    project.bare(executor, **QUICK, exports=[])
    next(project.home.glob("state/recipes/other/manifest/**/*.packages.json")).unlink()
    home = Home(project.home)
    mugs, other = (Job.load(home, read_recipe(project.folder / f"{name}.yaml")) for name in ("mugs", "other"))
    (warning,) = build_catalog(mugs).warnings
    assert "lack work of recipe other" in warning
    assert build_catalog(other).reused
