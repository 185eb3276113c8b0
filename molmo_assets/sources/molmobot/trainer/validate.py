"""`validate`: masks and an index for the MolmoBot trainer, added to any folder in place."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.batches import batched
from molmo_assets.core.keys import Recording
from molmo_assets.core.progress import Progress
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.molmobot.layout import INDEX_FILE, BatchFile, batch_file
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.sources.molmobot.trainer import file_tasks
from molmo_assets.sources.molmobot.trainer.index import IndexWriter
from molmo_assets.sources.molmobot.trainer.walking import FILES_AT_ONCE, files_in, on_each_file, require_known_cameras
from molmo_assets.sources.verdicts import EPISODE_TIMEOUT_S, describe_files, judge_described, lost_file
from molmo_assets.validation.checks import Rules
from molmo_assets.validation.tally import Tally
from molmo_assets.validation.verdicts import FileVerdicts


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
    files, report = files_in(root, "validate", progress), Validated()
    require_known_cameras(root, cameras_for(rules.cameras, None), executor)
    source = MolmoBot.at(root)
    writes_index = not dry_run and (overwrite or not (root / INDEX_FILE).exists())
    with IndexWriter(root / INDEX_FILE) if writes_index else nullcontext() as index:
        for some in batched(files, FILES_AT_ONCE):
            kept = {} if overwrite and not index_only else _existing_verdicts(some, executor)
            to_judge = [] if index_only else [file for file in some if file not in kept]
            report.files_without_mask += index_only * (len(some) - len(kept))
            progress.advance(len(some) - len(to_judge))
            judged = []
            described = describe_files(source, to_judge, rules, executor)
            for verdicts in judge_described(source, described, rules, executor, Progress()):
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


def _existing_verdicts(files: Sequence[BatchFile], executor: Executor) -> dict[Recording, FileVerdicts]:
    results = zip(files, executor.map(file_tasks.verdicts_of_mask, files, timeout_s=EPISODE_TIMEOUT_S), strict=True)
    return {
        file: lost_file(file, result) if isinstance(result, TaskFailure) else result
        for file, result in results
        if result is not None
    }


def _write_masks(judged: Sequence[FileVerdicts], rules: Rules, executor: Executor, report: Validated) -> set[Recording]:
    """Returns the files that could not be written."""
    tasks = [(batch_file(verdicts.file), verdicts.mask) for verdicts in judged if not verdicts.error]
    write = partial(file_tasks.write_mask, decoded=rules.decoded_cameras)
    problems = {file: result.problems for file, result in on_each_file(write, tasks, executor, Progress())}
    report.failures += chain.from_iterable(problems.values())
    return {file for file, found in problems.items() if found}


def _count(verdicts: FileVerdicts, path: str, report: Validated) -> None:
    report.tally.add(verdicts)
    if verdicts.error:
        report.rejections.append({"file": path, "traj": None, "reason": "h5_unreadable", "detail": verdicts.error})
        if verdicts.is_machine_fault:
            report.failures.append(verdicts.error)
    for each in (each for each in verdicts.episodes if not each.valid):
        place = {"file": path, "traj": each.key.traj, "episode_id": each.key.id}
        report.rejections.append(place | {"reason": each.reason, "detail": each.detail})
