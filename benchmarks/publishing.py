"""Publishing and verifying a large export: `python -m benchmarks.publishing --episodes 1000000 --only cosmos`.

One tiny episode is really converted. Its result is multiplied into shards of 400, whose files are hard links.
So the workers' part, which reads a few files at a time, is counted and not done.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import orjson
import pyarrow as pa

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, call
from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.digests import checksum_of, fingerprint
from molmo_assets.core.progress import Progress
from molmo_assets.demo.packing import house_package, pack_repo, write_split
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Stamp, by_size_and_time
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.base import Check
from molmo_assets.io.documents import document_bytes, read_document
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.parquet import read_table, write_tables
from molmo_assets.pipeline.exporting.owned_files import file_stem, note_owned, place_of
from molmo_assets.pipeline.exporting.publish import publish_export
from molmo_assets.pipeline.exporting.verify import verify_all
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.sources.molmobot.layout import RELEASE

EXPORTS: dict[str, dict[str, str]] = {
    "radym": {"format": "radym"},
    "cosmos": {"format": "cosmos"},
    "webdataset": {"format": "webdataset", "buffer": "0"},  # Ten samples an episode, as 40s20 has at the released size.
    "lerobot": {"format": "lerobot"},
    "lerobot-2.1": {"format": "lerobot", "version": "2.1"},
}
_AT_FULL_SIZE = {"webdataset": {"buffer": "40s20"}}
_EPISODES_IN_A_SHARD = 400


def publishing(house: Path, work: Path, _: Path) -> Figures:
    for name in EXPORTS:
        yield from _measured(name, 10_000, house, work / name)


def _cpu_s_of_a_shard(name: str, house: Path, work: Path) -> float:
    """To download, validate and convert it, at the released size. A difference of two runs leaves start-up out."""
    seconds = {}
    for houses in (1, 4):
        own = work / str(houses)
        pack_repo(data.copies(house, own / "houses", houses), own / "repo", packages_per_shard=80)
        with serving(own / "repo"):
            recipe = data.write_recipe(own, exports=[EXPORTS[name] | _AT_FULL_SIZE.get(name, {})])
            seconds[houses] = call("benchmarks.exports:without_dagster", recipe, own / "home").cpu_s
    shutil.rmtree(work)
    return (seconds[4] - seconds[1]) / (3 * data.EPISODES_PER_HOUSE) * _EPISODES_IN_A_SHARD


def _measured(name: str, episodes: int, house: Path, work: Path) -> Figures:
    yield f"{name}, one shard's own work: CPU-seconds", "", (shard_s := _cpu_s_of_a_shard(name, house, work))
    shards, title = episodes // _EPISODES_IN_A_SHARD, f"{name}, {episodes:,} episodes"
    repo = data.write_full_size_manifests(work / "repo", rows=shards, shards=shards, configs=1)
    write_split(repo, "A", "train", [[(0, "house_0.tar.zst", house_package(data.write_small_house(work / "small")))]])
    recipe = read_recipe(data.write_recipe(work, exports=[EXPORTS[name]]))
    # Hard links take none of the room that the run would ask for.
    with serving(repo), LocalExecutor(1) as executor, mock.patch("molmo_assets.pipeline.work.require_room"):
        runner = DirectRunner(Home(work / "home"), recipe, Hub(RELEASE, token=None), executor, Progress())
        runner.begin()
        runner.shards(job := runner.job(), only=[job.shards[0].key])
    model = _Model(job, work)
    for shard in job.shards[1:-1]:
        model.multiply(shard, "first")
    costs = {"publishing": call("benchmarks.publishing:publish", work)}
    of_a_shard = costs["publishing"].count / (shards - 1)
    costs["publishing with nothing changed"] = call("benchmarks.publishing:publish", work)
    for change, shard in {"added": job.shards[-1], "redone": job.shards[len(job.shards) // 2]}.items():
        model.multiply(shard, change)
        costs[what := f"publishing after one shard is {change}"] = call("benchmarks.publishing:publish", work)
        yield f"{title}, {what}: files read by workers, in shards", "about 1", costs[what].count / of_a_shard
        yield f"{title}, {what}: against one shard's own work", "<= 1", costs[what].cpu_s / shard_s
    costs["verify"] = call("benchmarks.publishing:verify", work)
    for what, cost in costs.items():
        yield f"{title}, {what}: peak MB", "< 1000", cost.peak_mb
        yield f"{title}, {what}: CPU-seconds", "", cost.cpu_s
    shutil.rmtree(work)


class _Counting:
    def __init__(self) -> None:
        self.files = 0

    def map(self, _: Callable[[Any], Any], tasks: Iterable[Any], **__: object) -> Iterator[Any]:
        for task in tasks:
            self.files += len(task.files if isinstance(task, Check) else task[1])
            yield {}


def publish(work: Path) -> Iterator[int]:
    job, executor = Job.load(Home(work / "home"), read_recipe(work / "bench.yaml")), _Counting()
    receipt = publish_export(job, job.recipe.exports[0], executor, Progress())
    assert receipt.counts["episodes"] == 1 + _EPISODES_IN_A_SHARD * (receipt.counts["shards"] - 1), receipt
    return iter(range(executor.files))


def verify(work: Path) -> None:
    _, report = verify_all(work / "home/exports", _Counting(), Progress())
    assert report.episodes and not report.problems, report.sentences()[:3]


class _Model:
    """The first shard, with its one episode."""

    def __init__(self, job: Job, work: Path) -> None:
        self.job, self.work, self.export = job, work, job.recipe.exports[0]
        steps = shard_steps(job, job.shards[0])
        self.receipts = {stage: vars(step.receipt()) for stage, step in steps.items()}
        self.result = read_document(steps[self.export.shards_asset].file("result.json")) or {}
        ((self.id, self.row),) = self.result["episodes"].items()
        self.stem = f"{file_stem(job.shards[0])}-0000"

    def multiply(self, shard: Shard, turn: str) -> None:
        steps = shard_steps(self.job, shard)
        for stage, step in steps.items():
            receipt = {name: value for name, value in self.receipts[stage].items() if name != "reused"}
            step.file("receipt.json").parent.mkdir(parents=True, exist_ok=True)
            step.file("receipt.json").write_bytes(document_bytes(receipt | {"fingerprint": step.fingerprint}))
            step.file("outputs.json").write_bytes(document_bytes({"files": {}}))
        ids = [fingerprint(shard.key, turn, number)[: len(self.id)] for number in range(_EPISODES_IN_A_SHARD)]
        ((name, group),), files, packs = self.result["groups"].items(), dict[str, Any](), []
        (pack,), stamps = group["packs"], dict[Any, Stamp]()
        (stand_ins := self.work / f"{shard.id}-{turn}").mkdir()
        pack.pop("piece", None)  # These packs are full.
        in_a_pack = self.export.samples_per_file // len(pack["samples"])
        for start in range(0, len(ids), in_a_pack):
            own, stem = ids[start : start + in_a_pack], f"{file_stem(shard)}-{turn}{start}"
            model, listed = (_renamed(each, self.stem, [stem])[0] for each in (pack, self.result["files"]))
            packs.append(model | {"samples": [s for each in _renamed(model["samples"], self.id, own) for s in each]})
            files |= self._write_files(listed, own, stand_ins, stamps)
        episodes = {each: self.row | {"episode_id": each, "instruction": _task(each)} for each in ids}
        result = self.result | {"groups": {name: group | {"packs": packs}}, "episodes": episodes, "files": files}
        (step := steps[self.export.shards_asset]).file("result.json").write_bytes(document_bytes(result))
        note_owned(self.job, self.export, "train", files, shard)
        step.record(Outcome({"episodes": len(ids), "files": len(files)}, stamps), 0)

    def _write_files(
        self, listed: dict[str, Any], ids: list[str], stand_ins: Path, stamps: dict[Any, Stamp]
    ) -> dict[str, Any]:
        files = {}
        for (name, checksum), original in zip(listed.items(), map(self._place, self.result["files"]), strict=True):
            (path := self._place(name)).parent.mkdir(parents=True, exist_ok=True)
            if path.name == "rows.parquet":
                table = pa.concat_tables([read_table(original)] * len(ids))
                # Else a renumbered file would have the bytes of the one that it replaces, and cost nothing.
                table = table.append_column("pack", pa.repeat(ids[0], len(table)))
                write_tables(path, [table], table.schema)
            elif path.name == "episodes.json":
                (facts,) = (read_document(original) or {})["episodes"]
                episodes = [facts | {"episode_id": each, "task": _task(each)} for each in ids]
                path.write_bytes(document_bytes({"episodes": episodes}))
            if path.name in ("rows.parquet", "episodes.json"):
                files[name] = checksum_of(path)
                stamps |= by_size_and_time(path)
                continue
            names = [name.replace(self.id, each) for each in ids] if self.id in name else [name]
            if self.export.version == "2.1":
                names = [name.replace("-0000.mp4", f"-{number:04d}.mp4") for number in range(len(ids))]
            # A copy for each shard, since a file can have only so many links.
            if not (stand_in := stand_ins / fingerprint(str(original))).exists():
                shutil.copyfile(original, stand_in)
            folder, stamp = str(path.parent), by_size_and_time(stand_in)[stand_in]
            for place in (f"{folder}/{each.rpartition('/')[2]}" for each in names):  # A Path costs more than a link.
                os.link(stand_in, place)
                stamps[place] = stamp
            files |= dict.fromkeys(names, checksum)
        return files

    def _place(self, name: str) -> Path:
        return place_of(self.job, self.export, "train", name)


def _renamed(value: Any, old: str, names: Iterable[str]) -> list[Any]:
    text = orjson.dumps(value)
    return [orjson.loads(text.replace(old.encode(), name.encode())) for name in names]


def _task(episode_id: str) -> str:
    return f"Pick up the mug {episode_id} and place it in the bowl."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=50_000)
    parser.add_argument("--only", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        one_house = data.write_house(Path(scratch) / "house")
        for chosen in options.only:
            for what, _, figure in _measured(chosen, options.episodes, one_house, Path(scratch) / "work"):
                print(f"{what}: {figure:.4g}", flush=True)
