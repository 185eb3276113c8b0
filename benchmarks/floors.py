"""Each stage against the least that its work can cost, in one process and without start-up."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data, least
from benchmarks.exports import THREE_FORMATS
from benchmarks.hub import serving
from benchmarks.measure import Figures, call
from molmo_assets import stream_steps
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import pack_repo
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline import validating as validate
from molmo_assets.pipeline.exporting import export
from molmo_assets.pipeline.fetching import fetch, listing, snapshot
from molmo_assets.pipeline.indexing import index
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.layout import find_batch_files
from molmo_assets.sources.molmobot.source import MolmoBot

_HOUSES = 1


class _Inline:
    def map(self, function: Callable[[Any], Any], tasks: Iterable[Any], **_: object) -> Iterator[Any]:
        return map(function, tasks)


def floors(house: Path, work: Path, _: Path) -> Figures:
    pack_repo(data.copies(house, work / "houses", _HOUSES), work / "repo")
    with serving(work / "repo"):
        call(f"{__name__}:measure", work)
    seconds = json.loads((work / "seconds.json").read_text())
    for name, spent in seconds.items():
        yield f"{name}: CPU-seconds an episode", "", spent / (_HOUSES * data.EPISODES_PER_HOUSE)
    pairs = [
        ("validation", "bare decode"),
        ("webdataset", "bare decode and JPEG"),
        ("stream_steps", "bare decode to RGB"),
    ]
    for stage, floor in pairs + [(name, "bare copy") for name in ("download", "cosmos", "radym", "lerobot")]:
        yield f"{stage}: against {floor}", "<= 1.3", seconds[stage] / seconds[floor]


def measure(work: Path) -> None:
    recipe = read_recipe(data.write_recipe(work, exports=[*THREE_FORMATS, {"format": "lerobot", "video": "copy"}]))
    hub, inline, quiet, seconds = Hub(recipe.source.repo), _Inline(), Progress(), {}
    for home in ("warm", "home"):  # The first turn pays for imports.
        job, _ = snapshot.take_snapshot(Home(work / home), recipe, hub)
        (shard,), videos = job.shards, sorted((work / "houses").rglob("*.mp4"))
        listing.list_packages(job, shard)
        context = fetch.Context(job, hub, inline, quiet)
        steps = {
            "download": partial(fetch.download_shard, context, shard),
            "validation": partial(validate.validate_shard, context, shard),
            "index": partial(index.index_shard, job, shard, inline, quiet),
        }
        for each in recipe.exports if home == "home" else recipe.exports[1:]:
            steps[each.name] = partial(export.export_shard, job, shard, each, inline, quiet)
        if home == "home":
            steps["bare copy"] = partial(shutil.copytree, work / "houses", work / "copy")
            steps["bare SHA-256"] = lambda videos=videos: [hashlib.sha256(each.read_bytes()) for each in videos]
            steps["bare decode"] = partial(least.decode, work / "houses", loop_filter=False)
            steps["bare decode and JPEG"] = partial(least.decode_to_jpeg, work / "houses")
            steps["bare decode to RGB"] = partial(least.decode_to_rgb, work / "houses")
            steps["stream_steps"] = lambda: sum(1 for _ in stream_steps(alignment="raw"))
            steps["reading the h5 file"] = partial(_read_episodes, work / "houses")
        for name, step in steps.items():
            began = time.process_time()
            step()
            seconds[name] = time.process_time() - began
    (work / "seconds.json").write_text(json.dumps(seconds))


def _read_episodes(folder: Path) -> None:
    for file in find_batch_files(folder):
        for traj in range(data.EPISODES_PER_HOUSE):
            MolmoBot.at(folder).read(file.key(traj))
