"""`trajectory_index`: puts a shard's verdicts where the source's own trainer reads them.

Masks and stats go into the recordings. The shard's share of each folder's index and
aggregated stats is kept for `catalog`, which merges the shares.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.errors import MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.core.progress import Progress
from molmo_assets.core.stats import Summaries
from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Stamp, Step, by_content, by_size_and_time
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.fetching.listing import chosen_episodes, chosen_packages
from molmo_assets.pipeline.indexing.pruning import note_dropped
from molmo_assets.pipeline.planning import shard_steps
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.running import require_usable_verdicts, run_stage
from molmo_assets.pipeline.validating import judged_episodes, rules_of
from molmo_assets.sources.packages import HELDOUT
from molmo_assets.sources.trainers import Preparation


def index_shard(job: Job, shard: Shard, executor: Executor, progress: Progress) -> Receipt:
    verdicts = shard_steps(job, shard)["validation_mask"].receipt()
    if verdicts and job.prepares_trainer and job.owns_raw and job.store.owner() is None:
        # Settings that are refused below must not come to own `raw`.
        with suppress(UsageError), explaining_os_errors(job.home.root):
            require_usable_verdicts(job, shard, verdicts)
            job.store.claim(job.fingerprints.validation)
    job = replace(job)  # It forgets who owns `raw`: another recipe may just have claimed it.

    def rejections() -> dict[str, Any]:
        return Rejections.among(row for row in judged_episodes(job, shard) if row["chosen"]).note()

    def held_out() -> dict[str, int]:
        rows = judged_episodes(job, shard) if job.holds_out_of(shard) else []
        return {"held_out": sum(row["used"] and row["export_split"] == HELDOUT for row in rows)} if rows else {}

    def work(step: Step) -> Outcome:
        assert job.trainer
        if not job.is_folder:  # `downloaded` has not run again, if only `keep_raw` has changed.
            raw_cache.hold(job, {shard: chosen_packages(job, shard)})
        tasks = preparations(job, shard)
        progress.begin("index", len(tasks), "files")
        indexes: dict[str, dict[str, Any]] = defaultdict(dict)
        stats: dict[str, Summaries] = defaultdict(Summaries)
        outputs: dict[Path, Stamp] = {}
        episodes = steps = 0
        for task, prepared in zip(tasks, executor.map(job.trainer.prepare, tasks), strict=True):
            file = task.file
            if isinstance(prepared, TaskFailure):
                raise MolmoAssetsError(f"{file.path}: writing its mask crashed twice ({prepared.cause}). Run again.")
            folder = task.target.parents[1].relative_to(job.trainer_folder).as_posix()
            path = PurePosixPath(file.house, file.path.name)
            index = indexes[folder]
            if prepared.lengths:
                index.setdefault(task.target.parent.name, {})[str(path)] = prepared.lengths
            stats[folder].merge(prepared.stats)
            outputs |= by_size_and_time(task.target, *prepared.links)
            episodes, steps = episodes + len(prepared.lengths), steps + sum(prepared.lengths.values())
            progress.advance()
        size = sum(task.target.stat().st_size for task in tasks)
        shares = {folder: {"index": index, "stats": stats[folder].stored()} for folder, index in indexes.items()}
        write_document(step.file("shares.json"), {"folders": shares})
        note_dropped(job, step, outputs)
        counts = {"files": len(tasks), "episodes": episodes, "steps": steps, "bytes": size, **held_out()}
        return Outcome(
            counts,
            outputs | by_content(step.file("shares.json")),
            {"folders": sorted(shares), **rejections()},
            _listed_in_vain(job, shard),
        )

    def count(step: Step) -> Outcome:
        note_dropped(job, step, ())
        lengths = [row["steps"] for row in judged_episodes(job, shard) if row["used"]]
        return Outcome(
            {"files": 0, "episodes": len(lengths), "steps": sum(lengths), "bytes": 0, **held_out()},
            {},
            {"folders": [], **rejections()},
            _listed_in_vain(job, shard),
        )

    if not job.prepares_trainer:
        return run_stage(job, shard, "trajectory_index", count, needs=("validation_mask",))
    return run_stage(job, shard, "trajectory_index", work)


def _listed_in_vain(job: Job, shard: Shard) -> list[str]:
    if not job.recipe.select.from_:
        return []
    faults = {row["episode_id"]: row["detail"] for row in judged_episodes(job, shard) if not row["valid"]}
    used = {row["episode_id"] for row in judged_episodes(job, shard) if row["used"]}
    lost = sorted((chosen_episodes(job, shard) or set()) - used)
    return [
        f"{shard.key}: {len(lost):,} listed episodes cannot be used, such as {first}: "
        f"{faults.get(first, 'its package does not hold it.')}"
        for first in lost[:1]
    ]


def preparations(job: Job, shard: Shard) -> list[Preparation]:
    """A recording with episodes of two splits is in both of their folders, each with its own mask."""
    tasks = []
    for _, of_file in groupby(judged_episodes(job, shard), lambda row: row["h5"]):
        file = job.source.recording((rows := list(of_file))[0])
        for split in job.export_splits(shard):
            mask = tuple(row["used"] and row["export_split"] == split for row in rows)
            if any(mask) or not job.recipe.select.is_used:
                tasks.append(Preparation(file, mask, rules_of(job), job.trainer_file(replace(file, split=split))))
    return tasks
