"""`select.from` with 100,000 episodes, spread over a source of the release's size. No shard is read."""

from pathlib import Path
from unittest.mock import Mock, patch

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, call, command
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.progress import Progress
from molmo_assets.demo.source import connect
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.layout import RELEASE

_LISTED, _EPISODES_PER_HOUSE = 100_000, 5


def lists(_: Path, work: Path, __: Path) -> Figures:
    repo, home = data.write_full_size_manifests(work / "repo"), work / "home"
    episodes = _every_episode(repo)
    listed = episodes.take(list(range(0, len(episodes), len(episodes) // _LISTED))[:_LISTED])
    (home / "catalog").mkdir(parents=True)
    pq.write_table(episodes, home / "catalog/episodes.parquet")
    (work / "ids.txt").write_text("\n".join(listed["episode_id"].to_pylist()))
    numbered = listed.drop_columns("package").append_column("episode_index", pa.array(range(_LISTED)))
    pq.write_table(numbered, work / "episodes.parquet")
    reading = call("molmo_assets.recipe.episode_list:read_episode_list", work / "ids.txt")
    yield "100,000 ids, reading their text: CPU-seconds", "", reading.cpu_s
    with serving(repo):
        for what, name in {"100,000 ids of the catalog": "ids.txt", "an export of 100,000": "episodes.parquet"}.items():
            recipe = data.write_recipe(work, select={"from": name}, exports=["lerobot"])
            costs = {"selection": call(f"{__name__}:select", recipe, home)}
            costs |= {"plan": command("plan", recipe, "--home", home), "status": command("status", "--home", home)}
            for step, cost in costs.items():
                yield f"{what}, {step}: CPU-seconds", "", cost.cpu_s
                yield f"{what}, {step}: peak MB", "", cost.peak_mb


def select(recipe: Path, home: Path) -> None:
    settings, located = read_recipe(recipe), Home(home)
    # These episodes' packages take 2.7 TB, which a run would refuse to begin on a smaller disk.
    large_disk = patch("shutil.disk_usage", return_value=Mock(free=10**14))
    with large_disk, connect(located, RELEASE) as hub, LocalExecutor(1) as executor:
        DirectRunner(located, settings, hub, executor, Progress()).begin()
    assert sum(len(own["episodes"]) for own in (Job.load(located, settings).picks or {}).values()) == _LISTED


def _every_episode(repo: Path) -> pa.Table:
    """The columns of a catalog that say where an episode is."""

    def of_config(manifest: Path) -> pa.Table:
        common = {"source": RELEASE, "config": manifest.parent.name, "split": "train"}
        rows = []
        for package in pq.read_table(manifest).to_pylist():
            house = package["path"].removesuffix(".tar.zst")
            place = {
                "part": package["part"],
                "shard_id": package["shard_id"],
                "house": house,
                "package": package["path"],
            }
            for traj in range(_EPISODES_PER_HOUSE):
                ref = EpisodeRef(manifest.parent.name, "train", package["part"], house, "1_of_1", traj)
                rows.append({"episode_id": ref.id, **common, **place})
        return pa.Table.from_pylist(rows)

    return pa.concat_tables(map(of_config, sorted(repo.glob("*/train_pkgs-*.parquet"))))
