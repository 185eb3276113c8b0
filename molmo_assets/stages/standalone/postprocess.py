"""`validate`, `repair` and `stats`: any folder made ready for the MolmoBot trainer, in place."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from molmo_assets.compute.executor import Executor, Lost
from molmo_assets.errors import MolmoAssetsError, UsageError, suggest
from molmo_assets.files import write_json
from molmo_assets.progress import Progress
from molmo_assets.quality import file_tasks
from molmo_assets.quality.checks import Rules
from molmo_assets.quality.file_tasks import FileResult
from molmo_assets.quality.index import IndexWriter
from molmo_assets.quality.summary import Summaries
from molmo_assets.quality.verdicts import FileVerdicts
from molmo_assets.recipe.settings import cameras_for
from molmo_assets.source.layout import INDEX_FILE, STATS_FILE, BatchFile, find_batch_files, placed
from molmo_assets.stages.validating.judging import EPISODE_TIMEOUT_S, Tally, describe_files, judge_described

_T = TypeVar("_T")
_FILES_AT_ONCE = 256


@dataclass
class Validated:
    tally: Tally = field(default_factory=Tally)
    rejections: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    files_without_mask: int = 0
    index: Path | None = None


def validate_folder(
    root: Path,
    rules: Rules,
    executor: Executor,
    progress: Progress,
    *,
    overwrite: bool = True,
    dry_run: bool = False,
    index_only: bool = False,
) -> Validated:
    files, report = _files_in(root, "validate", progress), Validated()
    _require_cameras(root, cameras_for(rules.cameras, None), executor)
    writes_index = not dry_run and (overwrite or not (root / INDEX_FILE).exists())
    with IndexWriter(root / INDEX_FILE) if writes_index else nullcontext() as index:
        while some := list(islice(files, _FILES_AT_ONCE)):
            kept = {} if overwrite and not index_only else _existing_verdicts(some, executor)
            to_judge = [] if index_only else [file for file in some if file not in kept]
            report.files_without_mask += index_only * (len(some) - len(kept))
            progress.advance(len(some) - len(to_judge))
            judged = []
            for verdicts in judge_described(describe_files(to_judge, rules, executor), rules, executor, Progress()):
                judged.append(verdicts)
                progress.advance()
            unwritten = set() if dry_run else _write_masks(judged, rules, executor, report)
            found = kept | {verdicts.file: verdicts for verdicts in judged}
            for verdicts in (found[file] for file in some if file in found):
                path = verdicts.file.path.relative_to(root.absolute()).as_posix()
                _count(verdicts, path, report)
                if index and verdicts.file not in unwritten:
                    lengths = {f"traj_{each.key.traj}": each.steps or 0 for each in verdicts.episodes if each.valid}
                    index.add(verdicts.file.house, path, lengths)
    report.index = root / INDEX_FILE if writes_index else None
    return report


def _existing_verdicts(files: Sequence[BatchFile], executor: Executor) -> dict[BatchFile, FileVerdicts]:
    results = zip(files, executor.map(file_tasks.verdicts_of_mask, files, timeout_s=EPISODE_TIMEOUT_S), strict=True)
    return {
        file: FileVerdicts(file, error=_lost(file, result)) if isinstance(result, Lost) else result
        for file, result in results
        if result is not None
    }


def _write_masks(judged: Sequence[FileVerdicts], rules: Rules, executor: Executor, report: Validated) -> set[BatchFile]:
    """Returns the files that could not be written."""
    tasks = [(verdicts.file, verdicts.mask) for verdicts in judged if not verdicts.error]
    write = partial(file_tasks.write_mask, decoded=rules.decoded_cameras)
    problems = {file: result.problems for file, result in _each(write, tasks, executor, Progress())}
    report.failures += chain.from_iterable(problems.values())
    return {file for file, found in problems.items() if found}


def _count(verdicts: FileVerdicts, path: str, report: Validated) -> None:
    report.tally.add(verdicts)
    if verdicts.error:
        report.rejections.append({"file": path, "traj": None, "reason": "h5_unreadable", "detail": verdicts.error})
        report.failures += [verdicts.error] * verdicts.is_machine_fault
    for each in (each for each in verdicts.episodes if not each.valid):
        place = {"file": path, "traj": each.key.traj, "episode_id": each.key.id}
        report.rejections.append(place | {"reason": each.reason, "detail": each.detail})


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
    _require_cameras(root, cameras, executor)
    report = Edited()
    tasks = ((file, cameras) for file in _files_in(root, "repair", progress))
    for _, result in _each(partial(file_tasks.repair, overwrite=overwrite, dry_run=dry_run), tasks, executor, progress):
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
    for _, result in _each(partial(file_tasks.add_stats, keys=keys, dry_run=not write_h5), tasks, executor, progress):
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


def _require_cameras(root: Path, cameras: Sequence[str] | None, executor: Executor) -> None:
    """A misspelt camera would reject every episode, and empty the index."""
    files, seen = find_batch_files(root), set[str]()
    while not seen.issuperset(cameras or ()) and (some := list(islice(files, _FILES_AT_ONCE))):
        described = describe_files(some, Rules(), executor)
        seen.update(name for each in described for verdict in each.episodes for name in verdict.cameras)
    for name in (name for name in cameras or () if name not in seen):
        raise UsageError(f"--cameras: no episode in {root} has a camera '{name}'. {suggest(name, seen)}")


def _files_in(root: Path, activity: str, progress: Progress) -> Iterator[BatchFile]:
    """Walks twice, to count and to work, so that the list is never held."""
    if not (count := sum(1 for _ in find_batch_files(root))):
        raise UsageError(f"{root} holds no traj*.h5 files. Give a folder that holds houses.")
    progress.begin(activity, count, "files")
    return find_batch_files(root)


def _each(
    task: Callable[[tuple[BatchFile, _T]], FileResult],
    tasks: Iterable[tuple[BatchFile, _T]],
    executor: Executor,
    progress: Progress,
) -> Iterator[tuple[BatchFile, FileResult]]:
    remaining = iter(tasks)
    while some := list(islice(remaining, _FILES_AT_ONCE)):
        for (file, _), result in zip(some, executor.map(task, some, timeout_s=10 * EPISODE_TIMEOUT_S), strict=True):
            progress.advance()
            yield file, FileResult(problems=[_lost(file, result)]) if isinstance(result, Lost) else result


def _lost(file: BatchFile, lost: Lost) -> str:
    return f"{file.label} cannot be read ({lost.cause})."
