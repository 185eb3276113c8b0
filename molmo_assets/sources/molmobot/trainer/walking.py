"""Goes through a folder's h5 files a few hundred at a time, so that their list is never held."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.batches import batched
from molmo_assets.core.errors import UsageError, suggest
from molmo_assets.core.progress import Progress
from molmo_assets.sources.molmobot.layout import BatchFile, find_batch_files
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.sources.molmobot.trainer.file_tasks import FileResult
from molmo_assets.sources.verdicts import EPISODE_TIMEOUT_S, describe_files, lost_file
from molmo_assets.validation.checks import Rules

_T = TypeVar("_T")
FILES_AT_ONCE = 256


def require_known_cameras(root: Path, cameras: Sequence[str] | None, executor: Executor) -> None:
    """A misspelt camera would reject every episode, and empty the index."""
    files, seen = find_batch_files(root), set[str]()
    while not seen.issuperset(cameras or ()) and (some := list(islice(files, FILES_AT_ONCE))):
        described = describe_files(MolmoBot.at(root), some, Rules(), executor)
        seen.update(name for each in described for verdict in each.episodes for name in verdict.cameras)
    for name in (name for name in cameras or () if name not in seen):
        raise UsageError(f"--cameras: no episode in {root} has a camera '{name}'. {suggest(name, seen)}")


def files_in(root: Path, activity: str, progress: Progress) -> Iterator[BatchFile]:
    """Walks twice: to count, and to work."""
    if not (count := sum(1 for _ in find_batch_files(root))):
        raise UsageError(f"{root} holds no traj*.h5 files. Give a folder that holds houses.")
    progress.begin(activity, count, "files")
    return find_batch_files(root)


def on_each_file(
    task: Callable[[tuple[BatchFile, _T]], FileResult],
    tasks: Iterable[tuple[BatchFile, _T]],
    executor: Executor,
    progress: Progress,
) -> Iterator[tuple[BatchFile, FileResult]]:
    for some in batched(tasks, FILES_AT_ONCE):
        for (file, _), result in zip(some, executor.map(task, some, timeout_s=10 * EPISODE_TIMEOUT_S), strict=True):
            progress.advance()
            yield (
                file,
                FileResult(problems=[str(lost_file(file, result).error)])
                if isinstance(result, TaskFailure)
                else result,
            )
