"""What a worker does to one h5 file for `validate`, `repair` and `stats`. A bad file is named, not raised."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from molmo_assets.core.errors import BadEpisode, FatalError, MolmoAssetsError, Reason
from molmo_assets.core.stats import Summaries
from molmo_assets.sources.molmobot.h5 import open_batch
from molmo_assets.sources.molmobot.layout import BatchFile
from molmo_assets.sources.molmobot.trainer.editing import editing
from molmo_assets.sources.molmobot.trainer.stats import trajectory_stats
from molmo_assets.validation.verdicts import FileVerdicts, Verdict, unreadable


@dataclass
class FileResult:
    episodes: int = 0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    stats: Summaries = field(default_factory=Summaries)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except FatalError:
            raise
        except MolmoAssetsError as error:
            self.episodes = 0
            self.problems.append(str(error))


def verdicts_of_mask(file: BatchFile) -> FileVerdicts | None:
    """What the file's present mask says; None if it has none."""
    try:
        with open_batch(file) as batch:
            if (mask := batch.mask()) is None:
                return None
            verdicts = []
            for traj, is_valid in enumerate(mask):
                try:
                    if not is_valid:
                        raise BadEpisode(Reason.EXISTING_MASK, "the file's existing mask rejects it.")
                    verdicts.append(Verdict(file.key(traj), steps=batch.trajectory(traj).steps))
                except BadEpisode as why:
                    verdicts.append(Verdict(file.key(traj)).rejected(file, why))
            return FileVerdicts(file, tuple(verdicts))
    except (BadEpisode, OSError) as error:
        return unreadable(file, error)


def write_mask(task: tuple[BatchFile, Sequence[bool]], decoded: str = "") -> FileResult:
    file, mask = task
    result = FileResult(len(mask))
    with result.noting_failure(), editing(file) as editor:
        editor.set_mask(mask, decoded)
    return result


def repair(task: tuple[BatchFile, Sequence[str] | None], *, overwrite: bool, dry_run: bool) -> FileResult:
    (file, cameras), result = task, FileResult()
    with result.noting_failure(), editing(file, dry_run=dry_run) as editor:
        for traj in editor.batch.trajectories():
            try:
                named = editor.fill_video_names(traj, cameras, only_if_empty=not overwrite)
            except BadEpisode as why:
                result.notes.append(file.about(traj, why.sentence))
                continue
            result.episodes += bool(named)
            result.notes += [file.about(traj, f"{path.name} does not exist.") for path in named if not path.is_file()]
    return result


def add_stats(task: tuple[BatchFile, Sequence[int]], *, keys: Sequence[str], dry_run: bool) -> FileResult:
    (file, trajectories), result, stats = task, FileResult(), {}
    with result.noting_failure():
        with editing(file, dry_run=dry_run) as editor:
            for traj in trajectories:
                try:
                    stats[traj] = trajectory_stats(editor.batch.trajectory(traj), keys)
                except BadEpisode as why:
                    result.problems.append(file.about(traj, why.sentence))
            if stats and not dry_run:
                editor.set_stats(stats)
        result.episodes = len(stats)
        for each in stats.values():
            each.add_to(result.stats)
    return result
