import shutil

from molmo_assets.io.home import Home
from tests.support.commands import cli
from tests.support.town import houses_on_disk
from tests.support.village import QUICK


def forget(project, *arguments, **keys):
    return cli("forget", *arguments, "--home", project.home, **keys)


def test_it_asks_and_frees_only_what_no_other_recipe_holds(project, town, village, executor):
    village(train=[[0], [1]])
    project.bare(executor, "small", source={"max_shards": 1}, **QUICK)
    project.bare(executor, **QUICK)
    for answer in ("", "\n", "n\n"):
        asked = forget(project, "mugs", answer=answer, status=2).err
    assert ("9 raw files" in asked, "Its exports stay" in asked, houses_on_disk(project)) == (True, True, [0, 1])
    with Home(project.home).run_lock("mugs"):
        assert "is being run" in forget(project, "mugs", "-y", status=2).err
    forget(project, project.folder / "mugs.yaml", answer="y\n")
    assert (houses_on_disk(project), {row["house"] for row in project.catalog()}) == ([0], {"house_0"})
    (index,) = project.home.glob("raw/*/*/*/valid_trajectory_index.json")
    assert ("house_0" in index.read_text(), "house_1" in index.read_text()) == (True, False)
    assert (project.status("small")["state"], project.document()["complete"]) == ("up to date", True)
    assert "has no recipe 'mugs'" in forget(project, "mugs", "-y", status=2).err
    forget(project, "mugs", "--exports", "-y")
    assert not project.export().exists()


def test_status_suggests_it_for_a_recipe_whose_file_is_gone(project, village):
    village(train=[[0]])
    project.stores_runs = True
    project.run(**QUICK)
    (project.home / "recipes/mugs.yaml").unlink()
    assert "`molmo-assets forget mugs`" in cli("status", "--home", project.home).err
    assert forget(project, "mugs", "-y", "--json").json["raw_files"] == 9
    assert (houses_on_disk(project), cli("status", "--home", project.home).err) == ([], "")
    assert project.run(**QUICK)["work"].keys() >= {"downloaded", "validation_mask", "cosmos_shards"}


def test_a_users_own_folder_is_never_touched(project, houses, executor):
    before = sorted(houses.rglob("*"))
    project.bare(executor, source={"folder": str(houses), "parts": [1]}, **QUICK)
    forget(project, "mugs", "-y")
    assert (sorted(houses.rglob("*")), (project.home / "trainer/mugs").exists()) == (before, False)


def test_another_recipes_source_is_never_removed(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **QUICK | {"exports": ["radym"]})
    clips = {"folder": str(project.export("radym")), "format": "radym", "configs": ["radym"]}
    project.bare(executor, "clips", source=clips, exports=[])
    assert "Recipe clips reads" in forget(project, "mugs", "--exports", "-y", status=2).err
    shutil.rmtree(project.home / "state")
    assert "mugs has no records" in forget(project, "mugs", "-y").err
    assert project.document("radym")["complete"]
