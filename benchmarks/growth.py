"""Ten times the files, shards or steps: time and memory."""

import shutil
from pathlib import Path

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Cost, Figures, call, command
from molmo_assets.core.digests import checksum_of_bytes, fingerprint
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import pack_repo
from molmo_assets.io.export_file import encoded_files, write_export_file
from molmo_assets.pipeline.exporting.upload import upload_export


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

    few, many = (
        call(f"{__name__}:upload_twice", write_listed_files(work / f"export-{n}", n)) for n in (10_000, 100_000)
    )
    yield from _compared("an upload to a folder, 100,000 files against 10,000", few, many)


def write_listed_files(folder: Path, count: int) -> Path:
    (folder / "rgb").mkdir(parents=True)
    files = {f"rgb/{fingerprint(number)}.bin": checksum_of_bytes(b"frame") for number in range(count)}
    for name in files:
        (folder / name).write_bytes(b"frame")
    description = {"format": "radym", "name": "radym", "split": "train", "source": {"folder": "."}, "counts": {}}
    write_export_file(folder, description, [encoded_files(files)])
    return folder


def upload_twice(folder: Path) -> None:
    first, again = (upload_export(folder, f"{folder}-copy", Progress()) for _ in range(2))
    assert (again["files_uploaded"], again["files_kept"]) == (0, first["files_uploaded"]), (first, again)


def _compared(what: str, few: Cost, many: Cost) -> Figures:
    yield f"{what}: CPU time", "<= 10", many.cpu_s / few.cpu_s
    yield f"{what}: peak memory", "flat", many.peak_mb / few.peak_mb
