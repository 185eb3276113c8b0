"""`<export>_shards`: one shard's valid episodes, as files of an export."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.digests import Checksum, fingerprint
from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, Reason, UsageError
from molmo_assets.core.keys import EXPORT_FILE, EpisodeRef
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Stamp, Step, by_content
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.base import Sample
from molmo_assets.formats.grouping import refuse_mixture
from molmo_assets.formats.registry import load_format
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.exporting.owned_files import file_stem, files_lock, note_owned, place_of, scratch_folder
from molmo_assets.pipeline.exporting.results import ShardResult, result_file
from molmo_assets.pipeline.exporting.tasks import Conversion, Converted, Packing, convert_episode, pack_samples
from molmo_assets.pipeline.fetching.listing import chosen_runs
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.running import fits_some_shard, run_stage
from molmo_assets.pipeline.table import upstream_of
from molmo_assets.pipeline.validating import judged_episodes, ref_of
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.verdicts import lost_episode, require_a_sound_worker

CONVERSION_TIMEOUT_S = 1800.0
_WARNINGS_SHOWN = 5


@dataclass
class EarlyResults:
    """A shard's episodes, as far as they were converted during its validation."""

    folder: Path
    """In the scratch folder, under a name of its own: it is gone if another process has worked there since."""
    by_episode: dict[str, Converted | BadEpisode] = field(default_factory=dict)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()


@dataclass
class SharedDecode:
    """Other exports that will be asked for the same shard next. Those that decode share this one's pass."""

    exports: Sequence[Export] = ()
    converted: dict[Step, "_ShardExport"] = field(default_factory=dict)
    """Keep it between the calls: it holds their episodes, converted but not yet packed."""
    early: dict[Step, EarlyResults] = field(default_factory=dict)


def export_shard(
    job: Job,
    shard: Shard,
    export: Export,
    executor: Executor,
    progress: Progress,
    shared_decode: SharedDecode | None = None,
) -> Receipt:
    shared_decode = shared_decode or SharedDecode()

    def work(step: Step) -> Outcome:
        ahead = shared_decode.converted.pop(step, None)
        own = ahead if ahead and ahead.scratch.exists() else _ShardExport(job, shard, export, step)
        try:
            if own is not ahead:
                others = _sharing_a_decode(job, shard, export, shared_decode)
                _convert([own, *others], shared_decode, executor, progress)
                shared_decode.converted |= {other.step: other for other in others}
            own.pack(executor, progress)
            until_recorded.enter_context(files_lock(job, export))
            return own.place()
        finally:
            own.clean_up()

    with ExitStack() as until_recorded:
        return run_stage(job, shard, export.shards_asset, work, needs=upstream_of(job.recipe, "trajectory_index"))


def _sharing_a_decode(job: Job, shard: Shard, export: Export, shared_decode: SharedDecode) -> list["_ShardExport"]:
    steps = shard_steps(job, shard)
    others = [other for other in shared_decode.exports if other != export and load_format(other).decodes]
    due = [(other, steps[other.shards_asset]) for other in others if load_format(export).decodes]
    return [
        _ShardExport(job, shard, *each)
        for each in due
        if each[1] not in shared_decode.converted and not each[1].is_done()
    ]


def conversion_of(job: Job, row: dict[str, Any], targets: Sequence[tuple[Export, Path]]) -> Conversion:
    return conversion_for(job, ref_of(job, row), targets)


def conversion_for(job: Job, ref: EpisodeRef, targets: Sequence[tuple[Export, Path]]) -> Conversion:
    shared = job.recipe.cameras, job.home.state / "cache", job.recipe.compute.decoder, job.recipe.source.robot
    return Conversion(job.source, ref, targets, *shared, job.fingerprints.transform_code)


def _convert(
    exports: Sequence["_ShardExport"], shared_decode: SharedDecode, executor: Executor, progress: Progress
) -> None:
    """An error of the first export ends the pass. The others keep theirs, for their own turn."""
    first = exports[0]
    job, targets = first.job, [(each.export, each.scratch) for each in exports]
    early = [each.begin(shared_decode.early.pop(each.step, None)) for each in exports]
    rows = [row for row in judged_episodes(job, first.shard) if row["used"]]
    rows.sort(key=lambda row: first.places.get(row["episode_id"], 0))
    known = {key: [own[key] for own in early] for key in set.intersection(*map(set, early))}
    tasks = [conversion_of(job, row, targets) for row in rows if row["episode_id"] not in known]
    progress.begin(f"convert {', '.join(each.export.name for each in exports)}", len(rows), "episodes")
    converted = executor.map(convert_episode, tasks, timeout_s=CONVERSION_TIMEOUT_S)
    for row in rows:
        results = known.get(row["episode_id"]) or next(converted)
        if isinstance(results, TaskFailure):
            require_a_sound_worker(job.source, executor)
        for index, each in enumerate(exports):
            try:
                each.add(row, lost_episode(results) if isinstance(results, TaskFailure) else results[index])
            except MolmoAssetsError as error:
                if each is first:
                    raise
                each.error = each.error or error
        progress.advance()


class _ShardExport:
    def __init__(self, job: Job, shard: Shard, export: Export, step: Step) -> None:
        self.job, self.shard, self.export, self.step = job, shard, export, step
        self.name, self.scratch = file_stem(shard), scratch_folder(job, export, shard)
        self.folder = job.paths.export_folder(export, shard.split)
        self.results = defaultdict(ShardResult, {shard.split: ShardResult()})
        self.error: MolmoAssetsError | None = None
        in_order = (each for run in chosen_runs(job, shard) for each in (*run, None))
        self.places = {episode_id: place for place, episode_id in enumerate(in_order) if episode_id}
        """Where `select.from` gives an order. The numbers have a gap between two runs."""

    @property
    def skipped(self) -> list[dict[str, str]]:
        return [each for result in self.results.values() for each in result.skipped]

    @property
    def unfit(self) -> list[dict[str, str]]:
        """Those that were skipped against the user's wish."""
        return [each for each in self.skipped if each["reason"] != Reason.TRANSFORM]

    def begin(self, early: EarlyResults | None) -> dict[str, Converted | BadEpisode]:
        """Returns the results that it can take over."""
        if early and early.folder.exists():
            return early.by_episode
        self.clean_up()
        self.scratch.mkdir(parents=True)
        return {}

    def clean_up(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def add(self, row: dict[str, Any], result: Converted | MolmoAssetsError) -> None:
        episode_id, split = row["episode_id"], self.results[row["export_split"]]
        if self.export.depth and row["depth_fault"]:
            result = BadEpisode(Reason.DEPTH_INVALID, row["depth_fault"])
        if isinstance(result, BadEpisode):
            detail = self.job.source.recording(row).about(row["traj"], result.sentence)
            if result.reason == Reason.WORKER_KILLED:
                raise MolmoAssetsError(detail)
            split.skipped.append({"episode_id": episode_id, "reason": result.reason.value, "detail": detail})
            return
        if isinstance(result, MolmoAssetsError):
            raise result
        group = split.groups[result.group]
        if result.kind not in group.kinds:
            group.kinds[result.kind] = None
            refuse_mixture(
                group.kinds, self.export.name, self.export.group_by, one_fps=load_format(self.export).one_fps
            )
        group.stats.merge(result.stats)
        split.dropped_fields |= result.dropped_fields
        for sample in result.samples:
            group.buckets[sample.bucket].append((episode_id, sample))
        split.episodes[episode_id] = (
            row
            | result.as_exported
            | {
                "robot": result.kind.robot,
                "fps": result.kind.fps,
                "filled_rows": result.filled_rows,
            }
        )

    def pack(self, executor: Executor, progress: Progress) -> None:
        self._raise_any_error()
        size = self.export.samples_per_file
        batches = [
            (split, name, samples[start : start + size])
            for split in self.results.values()
            for name, group in split.groups.items()
            for bucket in group.buckets.values()
            for samples in self._runs_in(bucket)
            for start in range(0, len(samples), size)
        ]
        tasks = [
            Packing(self.export, [sample for _, sample in batch], f"{self.name}-{n:04d}", self.scratch / f"pack-{n}")
            for n, (*_, batch) in enumerate(batches)
        ]
        progress.begin(f"pack {self.export.name}", len(tasks), "files")
        for (split, name, batch), task, result in zip(batches, tasks, executor.map(pack_samples, tasks), strict=True):
            if isinstance(result, TaskFailure):
                raise MolmoAssetsError(f"{self.folder}: packing crashed twice ({result.cause}). Run again.")
            split.staged |= {str(PurePosixPath(name, path)): file for path, file in result.files.items()}
            samples = [
                sample.facts | {"key": sample.key, "episode_id": episode_id, "file": home}
                for (episode_id, sample), home in zip(batch, result.pack.sample_files, strict=True)
            ]
            pack: dict[str, Any] = {"bucket": batch[0][1].bucket, "facts": result.pack.facts, "samples": samples}
            if len(batch) < size and load_format(self.export).shares_files:  # See gathering.py.
                files = {path: checksum for path, (_, checksum) in result.files.items()}
                pack["piece"] = {"stem": task.stem, "files": files, "first": 0, "of": len(batch)}
            split.groups[name].packs.append(pack)
            progress.advance()

    def _runs_in(self, samples: list[tuple[str, Sample]]) -> Iterator[list[tuple[str, Sample]]]:
        """A pack's episodes are numbered in a row, so none may span a gap in the order."""
        places = [self.places.get(episode_id, 0) for episode_id, _ in samples]
        cuts = [number for number in range(1, len(samples)) if places[number] - places[number - 1] > 1]
        return (samples[start:end] for start, end in pairwise([0, *cuts, len(samples)]))

    def _raise_any_error(self) -> None:
        if self.error:
            raise self.error
        has_episodes = any(result.episodes for result in self.results.values())
        if self.unfit and not has_episodes and not fits_some_shard(self.job, self.export.shards_asset, "episodes"):
            is_wrong = any(each["reason"] == Reason.ACTIONS_WRONG for each in self.skipped)
            earlier = (
                f"\nIf {self.folder} was exported with this `action`, it holds those wrong numbers: do not train on it."
            )
            raise UsageError(
                f"{self.job.recipe.label}: export '{self.export.name}' fits no episode of {self.shard.key}. "
                f"Check its keys.\n{Rejections.among(self.skipped)}"
                f"{earlier * (is_wrong and (self.folder / EXPORT_FILE).exists())}"
            )

    def place(self) -> Outcome:
        counts, outputs, files = Counter[str](), dict[Path, Stamp](), dict[str, Checksum]()
        for split, result in self.results.items():
            note_owned(self.job, self.export, split, result.staged, self.shard)
            for name, (path, checksum) in result.staged.items():
                (place := place_of(self.job, self.export, split, name)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, place)
                outputs[place] = Stamp(checksum["bytes"], place.stat().st_mtime_ns, checksum["sha256"])
                files[name] = checksum
            write_document(file := result_file(self.step, self.shard, split), result.stored())
            outputs |= by_content(file)
            counts.update(result.counts())
        warnings = [f"Export '{self.export.name}' left out {each['detail']}" for each in self.unfit[:_WARNINGS_SHOWN]]
        splits = {"splits": list(self.results)} if len(self.results) > 1 else {}
        return Outcome(dict(counts), outputs, {"content": fingerprint(files), **splits}, warnings)
