"""EpisodeDataset's memory over ten epochs, and the time to open a recipe of a million episodes."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.lerobot_export import CAMERAS
from benchmarks.measure import Figures, call
from molmo_assets import EpisodeDataset
from molmo_assets.catalog.tables import EPISODES
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import house_package, write_split
from molmo_assets.io.documents import document_bytes, read_document
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.parquet import read_table, write_tables
from molmo_assets.pipeline.fetching.fetch import Context, download_shard
from molmo_assets.pipeline.fetching.listing import list_packages
from molmo_assets.pipeline.fetching.snapshot import take_snapshot
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.validating import validate_shard
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.layout import RELEASE

SHARDS, EPISODES_PER_SHARD = 2400, 420
"""The release has that many episodes in a shard."""
MEMORY_MB, STEPS_PER_EPOCH = 1000, 2000


def episode_growth(house: Path, work: Path, _: Path) -> Figures:
    folder = data.copies(house, work / "houses", 64)
    peak_mb = call(f"{__name__}:ten_epochs", folder).peak_mb
    yield f"ten epochs with memory={MEMORY_MB}MB: the process's peak, MB", f"<= {MEMORY_MB + 300}", peak_mb
    peak_mb = call(f"{__name__}:ten_epochs", folder, memory="300MB", history=4, depth=True).peak_mb
    yield "the same with memory=300MB, history and depth", "<= 600", peak_mb
    opening = call(f"{__name__}:open_recipe", _home_of_a_million(work), work / "bench.yaml")
    yield "opening a recipe of a million episodes: seconds", "< 5", opening.wall_s
    yield "opening a recipe of a million episodes: MB", "", opening.peak_mb


def ten_epochs(folder: Path, memory: str = f"{MEMORY_MB}MB", **options: object) -> Iterator[object]:
    """Each is cut short, after all of its lanes have opened."""
    return iter(EpisodeDataset(folder, cameras=CAMERAS, memory=memory, epochs=10, even=STEPS_PER_EPOCH, **options))


def open_recipe(home: Path, recipe: Path) -> None:
    assert len(EpisodeDataset(home, recipe=recipe, cameras=CAMERAS)) >= 10**7


def _home_of_a_million(work: Path) -> Path:
    """One shard is really validated. The others get its verdicts, many times over and under other ids."""
    repo, home = data.write_full_size_manifests(work / "repo", SHARDS * 80, SHARDS, 1), Home(work / "home")
    write_split(
        repo, "AFirst", "train", [[(0, "house_0.tar.zst", house_package(data.write_small_house(work / "small")))]]
    )
    with serving(repo), LocalExecutor(1) as executor:
        job, _ = take_snapshot(home, read_recipe(data.write_recipe(work)), hub := Hub(RELEASE))
        first, *others = job.shards
        list_packages(job, first)
        download_shard(context := Context(job, hub, executor, Progress()), first)
        validate_shard(context, first)
    model = shard_steps(job, first)["validation_mask"]
    receipt, rows = (
        read_document(model.file("receipt.json")),
        read_table(model.file("parquet")).take([0] * EPISODES_PER_SHARD),
    )
    for number, shard in enumerate(others):
        step = shard_steps(job, shard)["validation_mask"]
        ids = pa.array([f"{number:08x}{row:08x}" for row in range(EPISODES_PER_SHARD)])
        write_tables(step.file("parquet"), [rows.set_column(0, EPISODES.field(0), ids)], EPISODES)
        step.file("receipt.json").write_bytes(document_bytes(receipt | {"fingerprint": step.fingerprint}))
    return home.root
