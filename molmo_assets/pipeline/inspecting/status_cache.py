"""Sums up a recipe's receipts, and remembers the sums. The release has over 20,000 receipts."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from molmo_assets import __version__
from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.pipeline.planning import States, plan_shard, states_of
from molmo_assets.pipeline.running import last_failure
from molmo_assets.pipeline.table import names_of

COUNTED = ("episodes", "valid", "invalid", "unreadable_files")
_SETTLED_NS = 50_000_000
"""A folder that changes again within one tick of the file system's clock keeps its time."""


@dataclass(frozen=True)
class SplitStatus:
    """Of the shards of one config and split."""

    states: list[States]
    counts: dict[str, int]
    reasons: dict[str, int]
    failures: list[dict[str, str]]
    trainer_folders: list[str]
    is_done: bool


def split_statuses(job: Job) -> list[SplitStatus]:
    """Writing or removing a receipt changes its folder's time, so only splits with such a change are read again."""
    began, file = time.time_ns(), job.home.state / "surveys" / f"{job.recipe.name}.json"
    remembered = (read_document(file) or {}).get("surveys", {})
    settings = __version__, str(job.home.root), job.recipe.changed(), job.store.id, job.owns_raw, job.fetched_cameras
    code = job.fingerprints.validation, job.fingerprints.catalog, job.fingerprints.exports
    splits, settled = [], {}
    for place, own in groupby(job.shards, lambda shard: f"{shard.config}/{shard.split}"):
        shards, times = list(own), _folder_times(job, place)
        name = fingerprint(settings, code, job.commercial, job.picks, shards, times)
        splits.append(SplitStatus(**remembered[name]) if name in remembered else _status_of(job, shards))
        if began - max(times) > _SETTLED_NS:
            settled[name] = splits[-1]
    if settled.keys() != remembered.keys():
        with suppress(OSError):  # The home may be read-only.
            write_document(file, {"surveys": settled})
    return splits


def totals_of(splits: Sequence[SplitStatus]) -> tuple[Counter[str], Counter[str]]:
    """The counts, and the rejections by reason."""
    counts = sum((Counter(split.counts) for split in splits), Counter[str]())
    return counts, sum((Counter(split.reasons) for split in splits), Counter[str]())


def _folder_times(job: Job, place: str) -> list[int]:
    times = [0]
    for folder in (job.state / stage / place for stage in names_of(job.recipe, "shard")):
        with suppress(FileNotFoundError):
            times.append(folder.stat().st_mtime_ns)
    for name in ("verdicts", "scouted"):
        times += _times_in(job.store.state / name / place)
    return times


def _times_in(folder: Path) -> list[int]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        return sorted(entry.stat().st_mtime_ns for entry in entries)
    return []


def _status_of(job: Job, shards: Sequence[Shard]) -> SplitStatus:
    planned = [plan_shard(job, shard, check_files=False) for shard in shards]
    counts, reasons, folders = Counter[str](), Counter[str](), set()
    for each in planned:
        if choice := each.done.get("scouted"):
            counts["chosen"] += choice.counts["chosen"]
        if verdicts := each.done.get("validation_mask"):
            counts.update({name: verdicts.counts[name] for name in COUNTED})
            reasons.update(verdicts.notes["reasons"])
        if index := each.done.get("trajectory_index"):
            folders.update(index.notes["folders"])
            counts["kept"] += index.counts["episodes"]
            counts["held_out"] += index.counts.get("held_out", 0)
    failures = [
        {"shard": each.shard.key, "stage": stage, "error": error}
        for each in planned
        for stage in each.pending
        if (error := last_failure(job, each, stage))
    ]
    is_done = not any(each.pending for each in planned)
    return SplitStatus(states_of(planned), dict(counts), dict(reasons), failures, sorted(folders), is_done)
