"""`repair` and `stats`: video names and stats for the MolmoBot trainer, added to any folder in place."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.core.stats import Summaries
from molmo_assets.io.documents import write_json
from molmo_assets.sources.molmobot.layout import INDEX_FILE, STATS_FILE, BatchFile, placed
from molmo_assets.sources.molmobot.trainer import file_tasks
from molmo_assets.sources.molmobot.trainer.file_tasks import FileResult
from molmo_assets.sources.molmobot.trainer.walking import files_in, on_each_file, require_known_cameras


@dataclass
class Edited:
    files: int = 0
    episodes: int = 0
    """How many were repaired, or summed up."""
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, result: FileResult) -> None:
        self.files += 1
        self.episodes += result.episodes
        self.notes += result.notes
        self.failures += result.problems


def repair_folder(
    root: Path, cameras: Sequence[str] | None, executor: Executor, progress: Progress, *, overwrite: bool, dry_run: bool
) -> Edited:
    require_known_cameras(root, cameras, executor)
    report = Edited()
    tasks = ((file, cameras) for file in files_in(root, "repair", progress))
    for _, result in on_each_file(
        partial(file_tasks.repair, overwrite=overwrite, dry_run=dry_run), tasks, executor, progress
    ):
        report.add(result)
    return report


def stats_of_folder(
    root: Path, keys: Sequence[str], executor: Executor, progress: Progress, *, write_h5: bool, write_total: bool
) -> tuple[Edited, dict[str, Any]]:
    """Covers the episodes in the folder's index."""
    if not (tasks := _indexed(root)):
        raise UsageError(f"{root / INDEX_FILE} lists no episode. `molmo-assets validate --dry-run` says why.")
    progress.begin("stats", len(tasks), "files")
    report, total = Edited(), Summaries()
    for _, result in on_each_file(
        partial(file_tasks.add_stats, keys=keys, dry_run=not write_h5), tasks, executor, progress
    ):
        report.add(result)
        total.merge(result.stats)
    if report.failures and not report.episodes:
        raise MolmoAssetsError(f"No episode of {root} gave stats, so nothing was written. {report.failures[0]}")
    report.notes += [f"{name} is left out: its width differs between episodes." for name in sorted(total.ragged)]
    aggregated = total.report()
    if write_total:
        write_json(root / STATS_FILE, aggregated)
    return report, aggregated


def _indexed(root: Path) -> list[tuple[BatchFile, list[int]]]:
    path = root / INDEX_FILE
    try:
        return [
            (placed(root.absolute() / name, root.absolute()), [int(traj.removeprefix("traj_")) for traj in lengths])
            for files in json.loads(path.read_bytes()).values()
            for name, lengths in files.items()
        ]
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{path} does not exist. Run `molmo-assets validate` on that folder first.") from None
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise UsageError(f"{path} is not an index. Run `molmo-assets validate` on that folder again.") from None
