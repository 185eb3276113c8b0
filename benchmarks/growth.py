"""Ten times the files, shards or steps: time and memory."""

import shutil
from pathlib import Path

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Cost, Figures, call, command
from molmo_assets.demo.packing import pack_repo


def growth(house: Path, work: Path, _: Path) -> Figures:
    few, many = (command("validate", data.write_tiny_files(work / f"{n}", n), "--no-video") for n in (1000, 10_000))
    yield from _compared("validate, 10,000 files against 1,000", few, many)

    flags = ["--format", "webdataset", "--buffer", "40s20", "--video-check", "structure"]
    sources = (data.write_long_episode(house, work / f"long-{times}", times) for times in (1, 10))
    few, many = (command("convert", source, work / f"out-{source.name}", *flags) for source in sources)
    yield from _compared("40s20 windows, 2,200 steps against 220", few, many)
    yield "40s20 windows of 2,200 steps: peak MB", "< 600", many.peak_mb

    small, costs = data.write_small_house(work / "small"), []
    for shards in (10, 100):
        pack_repo(data.copies(small, work / "houses", shards), work / f"repo-{shards}", packages_per_shard=1)
        with serving(work / f"repo-{shards}"):
            recipe = data.write_recipe(work, exports=["cosmos", {"format": "lerobot", "video": "copy"}])
            costs.append(call("benchmarks.exports:without_dagster", recipe, work / "home"))
        shutil.rmtree(work / "home")
    yield from _compared("the bare stages, 100 shards against 10", *costs)


def _compared(what: str, few: Cost, many: Cost) -> Figures:
    yield f"{what}: CPU time", "<= 10", many.cpu_s / few.cpu_s
    yield f"{what}: peak memory", "flat", many.peak_mb / few.peak_mb
