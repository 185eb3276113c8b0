"""`select.holdout`."""

import hashlib
import json
import shutil

import h5py
import pyarrow.parquet as pq
import pytest
from dagster import AssetCheckKey, AssetKey

from molmo_assets.core.errors import UsageError
from molmo_assets.demo.sample import FRANKA
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.inspecting import leaks
from molmo_assets.pipeline.selecting.holdout import is_held_out
from molmo_assets.pipeline.support import require_support
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.settings import Select
from tests.support.commands import Project, cli
from tests.support.lerobot import Reader
from tests.support.town import VALID, exported
from tests.support.truth import WRIST, WRIST_PLACE
from tests.support.village import QUICK, as_a_trainer_sees

SHARDS = [[0, 1], [2, 3], [4, 5]]


def draw(value, seed=0):
    """Between 0 and 1, with none of our code. It must never change: a held-out value would come into training."""
    return int(hashlib.sha256(f'["holdout",{seed},"{value}"]'.encode()).hexdigest()[:8], 16) / 16**8


def holding_out(count):
    """A holdout that takes so many of the six houses, and those houses."""
    houses = sorted(range(6), key=lambda house: draw(f"house_{house}"))
    return {"by": "house", "share": draw(f"house_{houses[count - 1]}") + 1e-6}, sorted(houses[:count])


def in_trainers_folder(project, split):
    """By the index, which the files' masks must agree with."""
    folder = project.home / "trainer/mugs" / FRANKA / "part0" / split
    index = json.loads((folder / "valid_trajectory_index.json").read_text())
    listed = [(path, int(traj[5:])) for files in index.values() for path, own in files.items() for traj in own]
    masked = []
    for path in folder.glob("*/*.h5"):
        with h5py.File(path) as file:
            masked += [(f"{path.parent.name}/{path.name}", traj) for traj in file["valid_traj_mask"][:].nonzero()[0]]
    assert sorted(listed) == sorted(masked)
    return sorted((int(path.split("/")[0][6:]), traj) for path, traj in listed)


def test_the_share_is_met_by_values_that_follow_the_seed_alone():
    values = [f"house_{number}" for number in range(4000)]
    for seed, share in ((0, 0.1), (7, 0.5)):
        select = Select(seed=seed, holdout={"by": "house", "share": share})
        held_out = [value for value in values if is_held_out(select, value)]
        assert held_out == [value for value in values if draw(value, seed) < share]
        assert len(held_out) / len(values) == pytest.approx(share, abs=0.02)
    assert not is_held_out(Select(holdout={"by": "object", "share": 0.999999}), None)


def test_whole_houses_go_to_heldout_everywhere_and_edits_end_as_a_fresh_home_would(village, town, project, executor):
    village(train=SHARDS, val=[[holding_out(1)[1][0]]])
    mirror, (holdout, held_out) = project.folder / "mirror", holding_out(2)
    exports = [{"format": "cosmos", "to": str(mirror)}, {"format": "lerobot", "video": "copy"}]
    keys = {"source": {"splits": ["train", "val"]}, "exports": exports, **QUICK}
    project.bare(executor, select={"holdout": holdout}, **keys)
    for split, houses in {"train": sorted(set(range(6)) - set(held_out)), "heldout": held_out}.items():
        wanted = [(house, traj) for house in houses for traj in VALID]
        assert exported(project, split=split) == exported(project, "lerobot", split=split) == wanted
        assert in_trainers_folder(project, split) == wanted
        rows = (row for row in project.catalog() if row["export_split"] == split and row["valid"])
        assert sorted((int(row["house"][6:]), row["traj"]) for row in rows) == wanted
    assert Reader(project.export("lerobot", split="heldout")).trace({WRIST: WRIST_PLACE}) == [1, 2, 4] * 2
    assert (len(exported(project, split="val")), project.document(split="heldout")["split"]) == (3, "heldout")
    shown = cli("status", "--home", project.home).out
    assert ("held out  6 episodes" in shown, str(project.export(split="heldout")) in shown) == (True, True)
    first = pq.read_table(project.export(split="heldout") / "episodes.parquet")["episode_id"][0].as_py()
    traced = cli("show", first, "--home", project.home, "--json", "--out", project.folder / "page.html").out
    assert str(project.export(split="heldout")) in traced
    assert as_a_trainer_sees(mirror).keys() == as_a_trainer_sees(project.export().parent).keys()

    town.shard_bytes_since_last_asked()
    holdout, held_out = holding_out(3)
    outlook = project.plan(select={"holdout": holdout}, **keys)
    assert (outlook["work"]["cosmos_shards"], outlook["held_out"]) == (1, 9)
    assert project.bare(executor, select={"holdout": holdout}, **keys)["lerobot_shards"] == 1
    assert town.shard_bytes_since_last_asked() == 0
    (project.folder / "fresh").mkdir()
    fresh = Project(project.folder / "fresh")
    fresh.bare(executor, select={"holdout": holdout}, **keys | {"exports": ["cosmos", exports[1]]})
    for name in ("cosmos", "lerobot"):
        assert as_a_trainer_sees(project.export(name).parent) == as_a_trainer_sees(fresh.export(name).parent)
    assert [in_trainers_folder(each, "train") for each in (project, fresh)] == [exported(fresh)] * 2

    project.bare(executor, select={"where": "true"}, **keys)
    for folder in (mirror, project.export().parent, project.export("lerobot").parent):
        assert {name.split("/")[0].split()[0] for name in as_a_trainer_sees(folder)} == {"train", "val"}
    assert (len(exported(project)), in_trainers_folder(project, "heldout")) == (18, [])


def test_a_file_is_divided_by_a_column_of_the_users_and_the_checks_find_a_leak(village, project):
    village(train=[[2]])
    (project.folder / "own.py").write_text("def noun(episode) -> str:\n    return episode.scene.object\n")
    seed = next(seed for seed in range(99) if draw("kettle", seed) < 0.5 < draw("mug", seed))
    select = {"episodes": 3, "seed": seed, "holdout": {"by": "noun", "share": 0.5}}
    assert project.run(select=select, columns={"noun": "own:noun"}, **QUICK)["held_out"] == 1
    for split, wanted in {"train": [(2, 0), (2, 1)], "heldout": [(2, 3)]}.items():
        assert exported(project, split=split) == in_trainers_folder(project, split) == wanted
    checks = project.instance.event_log_storage.get_latest_asset_check_execution_by_key
    latest = checks([AssetCheckKey(AssetKey(["mugs", name]), "holdout") for name in ("catalog", "cosmos")])
    assert [record.status.value for record in latest.values()] == ["SUCCEEDED"] * 2

    job = Job.load(Home.locate(project.home), read_recipe(project.folder / "mugs.yaml"))
    part = project.home / "trainer/mugs" / FRANKA / "part0"
    shutil.copy(part / "heldout/valid_trajectory_index.json", part / "train")
    shutil.copy(project.export(split="heldout") / "episodes.parquet", project.export())
    leak = "noun 'kettle' is held out, but {} has 1 of its episodes."
    assert leaks.held_out_in_training(job) == [leak.format("the recipe's split train")]
    assert leaks.held_out_in_export(job, job.recipe.exports[0]) == [leak.format(project.export())]


def test_a_holdout_that_takes_nothing_or_all_is_pointed_out_and_a_list_has_one_too(village, project, executor):
    village(train=[[0]])
    project.bare(executor, "theirs", **QUICK)
    ids = pq.read_table(project.export(recipe="theirs") / "episodes.parquet")["episode_id"]
    for share, word, sizes in ((0.999999, "Every", [0, len(ids)]), (1e-6, "No", [len(ids), 0])):
        select = {"from": str(project.export(recipe="theirs")), "holdout": {"by": "house", "share": share}}
        project.bare(executor, select=select, **QUICK)
        assert [len(exported(project, split=split)) for split in ("train", "heldout")] == sizes
        assert project.status()["remarks"][0].startswith(f"{word} episode is held out")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"select": {"holdout": {"by": "hose"}}}, "select.holdout.by: .* Did you mean 'house'"),
        ({"select": {"holdout": {"by": "house", "share": 10}}}, "select.holdout.share: .* less than 1"),
        ({"select": {"holdout": {"by": "house", "shar": 0.1}}}, "Did you mean 'share'"),
        ({"select": {"holdout": {"by": "object_phrases"}}}, "holds lists"),
        ({"select": {"holdout": {"by": "house"}}, "source": {"splits": ["val"]}}, "from train to heldout"),
        ({"select": {"balance": "idle_share", "episodes": 5}}, "select.balance: idle_share holds fractions"),
        ({"select": {"balance": "object"}}, "`episodes`, which is not given"),
    ],
)
def test_a_grouping_that_cannot_be_followed_is_refused(project, keys, complaint):
    with pytest.raises(UsageError, match=complaint):
        require_support(read_recipe(project.recipe(**keys)))
