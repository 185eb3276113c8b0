"""`<export>_shards`: one shard's valid episodes, as files of an export."""

import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from molmo_assets.compute.executor import Executor, Lost
from molmo_assets.errors import BadEpisode, MolmoAssetsError
from molmo_assets.files import read_document, write_document
from molmo_assets.formats.base import Sample
from molmo_assets.formats.grouping import Kind, refuse_mixture
from molmo_assets.formats.registry import load_format
from molmo_assets.progress import Progress
from molmo_assets.quality.summary import Summaries
from molmo_assets.recipe.settings import Export
from molmo_assets.stages.converting import Conversion, Converted, Packing, convert_episode, pack_samples
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.judging import lost_episode
from molmo_assets.stages.receipts import Outcome, Receipt, Step, by_size
from molmo_assets.stages.running import run_stage
from molmo_assets.stages.validate import batch_file_of, judged_episodes

CONVERSION_TIMEOUT_S = 1800.0
_WARNINGS_SHOWN = 5


@dataclass
class _Group:
    kinds: dict[Kind, None] = field(default_factory=dict)
    stats: Summaries = field(default_factory=Summaries)
    buckets: dict[str, list[tuple[str, Sample]]] = field(default_factory=lambda: defaultdict(list))
    """Each sample with its episode's id."""
    packs: list[dict[str, Any]] = field(default_factory=list)


def export_shard(job: Job, shard: Shard, export: Export, executor: Executor, progress: Progress) -> Receipt:
    def work(step: Step) -> Outcome:
        shard_export = _ShardExport(job, shard, export, step)
        try:
            shard_export.convert(executor, progress)
            return shard_export.pack(executor, progress)
        finally:
            shard_export.clean_up()

    return run_stage(job, shard, export.shards_asset, work, needs=("manifest", "downloaded", "validation_mask"))


def placed_files_record(job: Job, export: Export, split: str) -> Path:
    """A folder of lists of the files that we put into the export. No other file is ever removed from it."""
    return job.state / "placed" / export.name / split


class _ShardExport:
    def __init__(self, job: Job, shard: Shard, export: Export, step: Step) -> None:
        self.job, self.shard, self.export, self.step = job, shard, export, step
        self.name = f"{shard.config}-{shard.id:05d}".replace(".", "_")
        self.folder = job.export_folder(export, shard.split)
        # Inside the export, so that files can be renamed into place even if it is on another disk.
        self.scratch = self.folder / f".converting-{self.name}"
        self.groups: dict[str, _Group] = defaultdict(_Group)
        self.episodes: dict[str, dict[str, Any]] = {}
        self.skipped: list[dict[str, str]] = []

    def clean_up(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def convert(self, executor: Executor, progress: Progress) -> None:
        self.clean_up()
        self.scratch.mkdir(parents=True)
        rows = [row for row in judged_episodes(self.job, self.shard) if row["valid"]]
        cameras = self.job.recipe.cameras
        tasks = [
            Conversion(batch_file_of(self.job, row), row["traj"], self.export, cameras, self.scratch) for row in rows
        ]
        progress.begin(f"convert {self.export.name}", len(tasks), "episodes")
        for row, result in zip(rows, executor.map(convert_episode, tasks, timeout_s=CONVERSION_TIMEOUT_S), strict=True):
            self.add(row, lost_episode(result) if isinstance(result, Lost) else result)
            progress.advance()
        if self.skipped and not self.episodes:
            raise MolmoAssetsError(
                f"Export '{self.export.name}' can take none of the {len(rows)} valid episodes of {self.shard.key}. "
                f"{self.skipped[0]['detail']} Check the export's keys in {self.job.recipe.label}."
            )

    def add(self, row: dict[str, Any], result: Converted | BadEpisode) -> None:
        episode_id = row["episode_id"]
        if isinstance(result, BadEpisode):
            detail = batch_file_of(self.job, row).about(row["traj"], result.sentence)
            self.skipped.append({"episode_id": episode_id, "reason": result.reason.value, "detail": detail})
            return
        group = self.groups[result.group]
        if result.kind not in group.kinds:
            group.kinds[result.kind] = None
            one_fps = load_format(self.export).one_fps
            refuse_mixture(group.kinds, self.export.name, self.export.group_by, one_fps=one_fps)
        group.stats.merge(result.stats)
        for sample in result.samples:
            group.buckets[sample.bucket].append((episode_id, sample))
        self.episodes[episode_id] = row | {"fps": result.kind.fps, "filled_rows": result.filled_rows}

    def pack(self, executor: Executor, progress: Progress) -> Outcome:
        size = self.export.samples_per_file
        batches = [
            (name, samples[start : start + size])
            for name, group in self.groups.items()
            for samples in group.buckets.values()
            for start in range(0, len(samples), size)
        ]
        tasks = [
            Packing(
                self.export,
                [sample for _, sample in batch],
                f"{self.name}-{n:04d}",
                self.scratch / f"pack-{n}",
            )
            for n, (_, batch) in enumerate(batches)
        ]
        progress.begin(f"pack {self.export.name}", len(tasks), "files")
        staged: dict[str, tuple[Path, int, str]] = {}
        for (name, batch), result in zip(batches, executor.map(pack_samples, tasks), strict=True):
            if isinstance(result, Lost):
                raise MolmoAssetsError(f"{self.folder}: packing crashed twice ({result.cause}). Run again.")
            staged |= {str(PurePosixPath(name, path)): file for path, file in result.files.items()}
            samples = [
                sample.facts | {"key": sample.key, "episode_id": episode_id, "camera": sample.camera, "file": home}
                for (episode_id, sample), home in zip(batch, result.pack.homes, strict=True)
            ]
            self.groups[name].packs.append(
                {"bucket": batch[0][1].bucket, "facts": result.pack.facts, "samples": samples}
            )
            progress.advance()
        return self.place(staged)

    def place(self, staged: dict[str, tuple[Path, int, str]]) -> Outcome:
        record = placed_files_record(self.job, self.export, self.shard.split) / f"{self.name}.json"
        earlier = (read_document(record) or {}).get("files", [])
        write_document(record, {"shard": self.shard.key, "files": sorted({*earlier, *staged})})
        for name, (path, _, _) in staged.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.folder / name)
        groups = {
            name: {"kinds": list(group.kinds), "stats": group.stats.stored(), "packs": group.packs}
            for name, group in self.groups.items()
        }
        files = {name: {"bytes": size, "sha256": checksum} for name, (_, size, checksum) in staged.items()}
        result = self.step.file("result.json")
        write_document(result, {"groups": groups, "episodes": self.episodes, "skipped": self.skipped, "files": files})
        counts = {
            "episodes": len(self.episodes),
            "samples": sum(len(pack["samples"]) for group in self.groups.values() for pack in group.packs),
            "skipped": len(self.skipped),
            "files": len(files),
            "bytes": sum(size for _, size, _ in staged.values()),
        }
        warnings = [f"Export '{self.export.name}' left out {each['detail']}" for each in self.skipped[:_WARNINGS_SHOWN]]
        return Outcome(counts, by_size(result, *map(self.folder.joinpath, files)), warnings=warnings)
