"""200 episodes chosen from 100 shards, against the bare stages on the same packages in one shard."""

import json
import math
from pathlib import Path

import h5py

from benchmarks import data
from benchmarks.flow import link_of
from benchmarks.hub import serving
from benchmarks.measure import Figures, call, command
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import pack_repo
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.layout import RELEASE

_SHARDS, _PER_HOUSE, _BYTES_PER_S = 100, 2, 100e6


def quota(house: Path, work: Path, _: Path) -> Figures:
    (model,) = data.copies(house, work / "model", 1).glob(f"{data.SPLIT}/*")
    with h5py.File(next(model.glob("*.h5")), "r+") as file:
        for number in range(_PER_HOUSE, data.EPISODES_PER_HOUSE):
            del file[f"traj_{number}"]
            for video in model.glob(f"episode_{number:08d}_*"):
                video.unlink()
        file.pop("valid_traj_mask", None)
    houses = data.copies(model, work / "houses", _SHARDS)
    pack_repo(houses, work / "apart", packages_per_shard=1)
    pack_repo(houses, work / "together", packages_per_shard=_SHARDS)
    recipe = data.write_recipe(work, select={"episodes": _SHARDS * _PER_HOUSE}, exports=["cosmos"])
    with serving(work / "together", link_of(_BYTES_PER_S)):
        bare = call(f"{__name__}:without_dagster", recipe, work / "bare")
    with serving(work / "apart", link_of(_BYTES_PER_S)):
        ours = command("run", recipe, "--home", work / "home")
    document = json.loads((work / "home/exports/bench/cosmos/train/export.json").read_bytes())
    assert document["counts"]["episodes"] == _SHARDS * _PER_HOUSE
    implied = math.ceil(document["counts"]["samples"] / document["settings"]["samples_per_file"])
    tars = sum("/video/" in name for name in document["files"])
    yield "a quota from 100 shards: seconds", "", ours.wall_s
    yield "a quota: share of the time that is orchestration", "< 0.15", 1 - bare.wall_s / ours.wall_s
    yield "a quota: share of the CPU time that is orchestration", "", 1 - bare.cpu_s / ours.cpu_s
    yield "a quota: files, against those that samples_per_file implies", "<= 2", tars / implied
    yield "a quota: Dagster runs", "", len(list((work / "home/dagster/history/runs").glob("*-*.db")))


def without_dagster(recipe: Path, home: Path) -> None:
    with LocalExecutor() as executor:
        report = DirectRunner(Home(home), read_recipe(recipe), Hub(RELEASE, token=None), executor, Progress()).all()
    assert not report.failures, report.failures
