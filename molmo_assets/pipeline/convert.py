"""`convert`: one export from a folder, by the same stages as a recipe, with no home and no Dagster."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from filelock import Timeout
from pydantic import ValidationError

from molmo_assets.compute.executor import Executor
from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import (
    MISFITS,
    BadEpisode,
    MolmoAssetsError,
    UsageError,
    explaining_os_errors,
    require_utf8_folder,
)
from molmo_assets.core.keys import EXPORT_FILE, Recording, VideoCheck
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.formats.base import PRIVATE_FOLDER
from molmo_assets.formats.grouping import EpisodeSchema, group_folder, refuse_mixture
from molmo_assets.formats.registry import load_format
from molmo_assets.io.export_file import read_description
from molmo_assets.io.home import Home
from molmo_assets.pipeline.exporting.owned_files import adopt_listed_files
from molmo_assets.pipeline.exporting.publish import publish_export
from molmo_assets.pipeline.fetching.snapshot import take_snapshot
from molmo_assets.pipeline.planning import plan
from molmo_assets.pipeline.rejections import rejections_so_far
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.pipeline.support import require_a_fitting_export
from molmo_assets.pipeline.table import VALIDATION
from molmo_assets.pipeline.validating import judged_episodes
from molmo_assets.recipe.settings import Export, Recipe, SourceSettings
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.base import Source, load_source
from molmo_assets.sources.folders import list_folder
from molmo_assets.sources.packages import Package
from molmo_assets.transforms.views import FrameCache
from molmo_assets.validation.checks import Rules
from molmo_assets.video.choice import choose_decoder

_WORK_FOLDER = ".molmo-assets-convert"
_EPISODES_TRIED = 20


@dataclass(frozen=True)
class ConvertReport:
    folders: list[Path]
    counts: dict[str, int]
    rejections: list[dict[str, str]]
    warnings: list[str]
    train_with: list[str]


def convert_folder(
    source: Path,
    out: Path,
    export: Export,
    video_check: VideoCheck | None,
    executor: Executor,
    progress: Progress,
    decoder: str = "auto",
    source_format: str = "molmobot",
) -> ConvertReport:
    """Receipts live inside `out` until the work is done, so a killed conversion resumes."""
    try:
        settings = SourceSettings(folder=source, format=source_format)
    except ValidationError as error:
        raise UsageError(f"--source-format: {error.errors()[0]['ctx']['error']}") from None
    require_a_fitting_export(settings, export)
    require_utf8_folder(out)
    choice, reader = choose_decoder(decoder), load_source(source, settings, export.cameras)
    reader.self_test()
    earlier = _earlier_exports(source, out)
    by_place = list_folder(reader).packages
    _refuse_misfits(reader, export, by_place)
    splits = sorted({split for _, split in by_place})
    for folder in set(earlier) - ({out / split for split in splits} if len(splits) > 1 else {out}):
        raise UsageError(f"{folder} holds an export of other splits. Give a new or empty folder.")
    recipe = Recipe.model_validate(
        {
            "name": settings.format,
            "source": {"folder": source, "splits": splits} | settings.changed(leave_out=("folder",)),
            "keep_raw": False,  # So that nothing is made ready for the MolmoBot trainer.
            "cameras": export.cameras,
            "validate": {"video": video_check or "full"},
            "file": source,
        }
    )
    compute = recipe.compute.model_copy(update={"decoder": choice.name})
    recipe = recipe.model_copy(update={"exports": (export,), "compute": compute})
    progress.say(choice.why)
    home = Home(out / _WORK_FOLDER)
    with explaining_os_errors(out):
        try:
            with home.lock("convert").acquire(blocking=False):
                job, _ = take_snapshot(home, recipe, None)
                job = replace(job, out=out, trusted_masks="rejections" if video_check else "all")
                report = _Conversion(job, executor, progress).run(earlier)
        except Timeout:
            raise UsageError(f"Another conversion into {out} is running. Wait for it to end.") from None
        for folder in report.folders:
            for private in (*folder.glob(PRIVATE_FOLDER), *folder.glob(f"*/{PRIVATE_FOLDER}")):
                shutil.rmtree(private)
        shutil.rmtree(home.root)
    return report


class _Conversion(DirectRunner):
    def __init__(self, job: Job, executor: Executor, progress: Progress) -> None:
        super().__init__(job.home, job.recipe, None, executor, progress)
        self._job = job

    def job(self) -> Job:
        return self._job

    def run(self, earlier: Sequence[Path]) -> ConvertReport:
        """It publishes all or nothing."""
        job, (export,) = self._job, self.recipe.exports
        folders = {job.paths.export_folder(export, split): split for split in job.recipe.source.splits}
        for folder in earlier:
            adopt_listed_files(job, export, folders[folder])
        self.shards(job)
        planned, errors = plan(job, check_files=False), [failure.error for failure in self.report.failures]
        if (
            not (rejected := rejections_so_far(job, planned)).kept
            and all(isinstance(each, UsageError) for each in errors)
            and rejected.counts
        ):
            kind = UsageError if rejected.counts.keys() & set(MISFITS) else MolmoAssetsError
            extent = "" if all(VALIDATION.name in each.done for each in planned) else " so far, so it stopped early"
            raise kind(f"{job.recipe.label}: no episode is valid{extent}. Any earlier export stays.\n{rejected}")
        if errors:
            raise errors[0]
        rows = (row for shard in job.shards for row in judged_episodes(job, shard) if not row["valid"])
        rejections = [{name: row[name] for name in ("episode_id", "reason", "detail")} for row in rows]
        receipts = [
            *(receipt for each in planned for receipt in each.done.values()),
            publish_export(job, export, self.executor, self.progress),
        ]
        warnings = [warning for receipt in receipts for warning in receipt.warnings]
        return ConvertReport(list(folders), receipts[-1].counts, rejections, warnings, receipts[-1].notes["train_with"])


def _earlier_exports(source: Path, out: Path) -> list[Path]:
    """The folders in `out` that this conversion replaces. Anything else in there is not ours to touch."""
    if out.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"{out} is inside {source}, which convert never changes. Give another folder.")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a new or empty folder.")
    marks = (*out.glob(EXPORT_FILE), *out.glob(f"*/{EXPORT_FILE}"))
    ours = [mark.parent for mark in marks if "layout_version" in (read_description(mark.parent) or {})]
    foreign = [path for path in out.glob("*") if path not in ours and path.name != ".DS_Store"]
    if foreign and out not in ours and not (out / _WORK_FOLDER).exists():
        raise UsageError(
            f"{out} is not empty, and is no export of ours: it holds {foreign[0].name}. Give a new or empty folder."
        )
    return ours


def _refuse_misfits(source: Source, export: Export, by_place: Mapping[tuple[str, str], list[Package]]) -> None:
    """Tries the settings on the first episodes of each config and split, until one of them fits."""
    kinds: dict[tuple[str, str], list[EpisodeSchema]] = defaultdict(list)
    for (config, split), packages in by_place.items():
        misfit = None
        for file, episode in islice(_readable_episodes(source, packages[:_EPISODES_TRIED]), _EPISODES_TRIED):
            try:
                exported = load_format(export).prepare(
                    episode, cameras_for(export.cameras, episode.robot), FrameCache()
                )
            except BadEpisode as why:
                misfit = misfit or (file.about(episode.ref.traj, why.sentence) if why.reason in MISFITS else None)
                continue
            kinds[split, group_folder(exported, export.group_by)].append(EpisodeSchema.of(exported))
            break
        else:
            if misfit:
                raise UsageError(f"{source.folder}: the export does not fit {config}. {misfit}")
    for found in kinds.values():
        refuse_mixture(found, export.name, export.group_by, one_fps=load_format(export).one_fps)


def _readable_episodes(source: Source, packages: Sequence[Package]) -> Iterator[tuple[Recording, Episode]]:
    for file in (file for package in packages for file in source.recordings(package)):
        for verdict in source.describe(file, Rules(trusted_masks="rejections")).episodes:
            with suppress(BadEpisode):
                if verdict.valid:
                    yield file, source.episode(verdict.key)
