import shutil

from molmo_assets.demo.sample import FRANKA
from tests.support.commands import cli
from tests.support.village import QUICK


def test_a_split_that_a_folder_has_and_the_recipe_leaves_out_is_mentioned(house, project, executor):
    folder = shutil.copytree(house, project.folder / "houses")
    keys = {"source": {"folder": str(folder)}, "exports": [], **QUICK}
    (train,) = folder.glob(f"{FRANKA}/*/train")
    shutil.copytree(train, folder / "AnotherConfig/part0/test")
    project.bare(executor, **keys)
    assert project.status()["remarks"] == []

    shutil.copytree(train, train.with_name("val"))
    remark = f"{folder} also has val, which is left out. To read all, write `source.splits: [train, val]`."
    assert project.plan(**keys)["warnings"] == [remark]
    assert project.bare(executor, **keys) == {}
    assert f"note      {remark}" in cli("status", "--home", project.home).out
    project.bare(executor, **keys | {"source": {"folder": str(folder), "splits": ["train", "val"]}})
    assert project.status()["remarks"] == []
