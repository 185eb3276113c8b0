"""`convert`: one export from a folder, by the same stages as a recipe, with no home and no Dagster."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from filelock import Timeout

from molmo_assets.compute.executor import Executor
from molmo_assets.documents import read_document
from molmo_assets.episode import Episode
from molmo_assets.errors import (
    MISFITS,
    BadEpisode,
    MolmoAssetsError,
    UsageError,
    explaining_os_errors,
    require_utf8_folder,
)
from molmo_assets.formats.base import PRIVATE_FOLDER
from molmo_assets.formats.description import EXPORT_FILE
from molmo_assets.formats.grouping import Kind, group_folder, refuse_mixture
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.take import Footage
from molmo_assets.home import Home
from molmo_assets.keys import VideoCheck
from molmo_assets.progress import Progress
from molmo_assets.quality.self_test import require_working_readers
from molmo_assets.recipe.settings import Export, Recipe
from molmo_assets.source.h5 import open_batch
from molmo_assets.source.layout import BatchFile, find_batch_files
from molmo_assets.stages.exporting.export import export_shard
from molmo_assets.stages.exporting.placed import note_placed
from molmo_assets.stages.exporting.publish import publish_export
from molmo_assets.stages.exporting.tasks import take_for
from molmo_assets.stages.fetching.fetch import Supply
from molmo_assets.stages.fetching.listing import list_packages
from molmo_assets.stages.fetching.snapshot import take_snapshot
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import plan_shard
from molmo_assets.stages.rejections import Rejections, rejections_of
from molmo_assets.stages.selecting.scouted import download_chosen
from molmo_assets.stages.validating.validate import judged_episodes, validate_shard
from molmo_assets.video.choice import choose_decoder

_WORK_FOLDER = ".molmo-assets-convert"
_EPISODES_TRIED = 20


@dataclass(frozen=True)
class ConvertReport:
    folders: list[Path]
    counts: dict[str, int]
    rejections: list[dict[str, str]]
    warnings: list[str]


def convert_folder(
    source: Path,
    out: Path,
    export: Export,
    video_check: VideoCheck | None,
    executor: Executor,
    progress: Progress,
    decoder: str = "auto",
) -> ConvertReport:
    """Receipts live inside `out` until the work is done, so a killed conversion resumes."""
    load_format(export)
    require_utf8_folder(out)
    choice = choose_decoder(decoder)
    require_working_readers()
    earlier = _earlier_exports(source, out)
    by_place = _first_files(source)
    _refuse_misfits(source, export, by_place)
    splits = sorted({split for _, split in by_place})
    for folder in set(earlier) - ({out / split for split in splits} if len(splits) > 1 else {out}):
        raise UsageError(f"{folder} holds an export of other splits. Delete it, or give a new or empty folder.")
    recipe = Recipe.model_validate(
        {
            "name": "molmobot",
            "source": {"folder": source, "splits": splits},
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
                report = _run(job, export, earlier, executor, progress)
        except Timeout:
            raise UsageError(f"Another conversion into {out} is running. Wait for it to end.") from None
        for folder in report.folders:
            for private in (*folder.glob(PRIVATE_FOLDER), *folder.glob(f"*/{PRIVATE_FOLDER}")):
                shutil.rmtree(private)
        shutil.rmtree(home.root)
    return report


def _run(job: Job, export: Export, earlier: Sequence[Path], executor: Executor, progress: Progress) -> ConvertReport:
    folders = {job.export_folder(export, split): split for split in job.recipe.source.splits}
    for folder in earlier:
        note_placed(job, export, folders[folder], (read_document(folder / EXPORT_FILE) or {}).get("files", ()))
    rejections, warnings, misfits = [], [], []
    rejected = Rejections()
    progress.begin_shards(len(job.shards))
    for shard in job.shards:
        if rejected.calls_for_a_stop(job):
            break
        list_packages(job, shard)
        download_chosen(Supply(job, None, executor, progress), shard)
        warnings += validate_shard(job, shard, executor, progress).warnings
        rejected.merge(rejections_of(job, plan_shard(job, shard, check_files=False)))
        rows = judged_episodes(job, shard)
        rejections += [
            {name: row[name] for name in ("episode_id", "reason", "detail")} for row in rows if not row["valid"]
        ]
        if any(row["valid"] for row in rows):
            try:
                warnings += export_shard(job, shard, export, executor, progress).warnings
            except UsageError:
                misfits.append(shard)  # It may only lack a camera that later shards have.
        else:
            misfits.append(shard)
        progress.end_shard(shard.key, succeeded=True)
    if not rejected.kept:
        kind = UsageError if rejected.counts.keys() & set(MISFITS) else MolmoAssetsError
        extent = "" if len(misfits) == len(job.shards) else " so far, so it stopped early"
        raise kind(f"{job.recipe.label}: no episode is valid{extent}. Any earlier export stays.\n{rejected}")
    for shard in misfits:
        warnings += export_shard(job, shard, export, executor, progress).warnings
    published = publish_export(job, export, progress)
    return ConvertReport(list(folders), published.counts, rejections, warnings + published.warnings)


def _earlier_exports(source: Path, out: Path) -> list[Path]:
    """The folders in `out` that this conversion replaces. Anything else in there is not ours to touch."""
    if out.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"{out} is inside {source}, which convert never changes. Give another folder.")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a new or empty folder.")
    marks = (*out.glob(EXPORT_FILE), *out.glob(f"*/{EXPORT_FILE}"))
    ours = [mark.parent for mark in marks if "layout_version" in (read_document(mark) or {})]
    foreign = [path for path in out.glob("*") if path not in ours and path.name != ".DS_Store"]
    if foreign and out not in ours and not (out / _WORK_FOLDER).exists():
        raise UsageError(
            f"{out} is not empty, and is no export of ours: it holds {foreign[0].name}. Give a new or empty folder."
        )
    return ours


def _first_files(source: Path) -> dict[tuple[str, str], list[BatchFile]]:
    by_place: dict[tuple[str, str], list[BatchFile]] = defaultdict(list)
    for file in find_batch_files(source):
        if len(by_place[file.config, file.split]) < _EPISODES_TRIED:
            by_place[file.config, file.split].append(file)
    if not by_place:
        raise UsageError(f"{source} holds no traj*.h5 files. Give a folder that holds houses.")
    return by_place


def _refuse_misfits(source: Path, export: Export, by_place: dict[tuple[str, str], list[BatchFile]]) -> None:
    """Tries the settings on the first episodes of each config and split, until one of them fits."""
    kinds: dict[tuple[str, str], list[Kind]] = defaultdict(list)
    for (_, split), files in by_place.items():
        misfit = None
        for file, episode in islice(_readable_episodes(files), _EPISODES_TRIED):
            try:
                take = take_for(episode, export, None, Footage())
            except BadEpisode as why:
                misfit = misfit or (file.about(episode.key.traj, why.sentence) if why.reason in MISFITS else None)
                continue
            kinds[split, group_folder(take, export.group_by)].append(Kind.of(take))
            break
        else:
            if misfit:
                raise UsageError(f"{source}: the export does not fit {files[0].config}. {misfit}")
    for found in kinds.values():
        refuse_mixture(found, export.name, export.group_by, one_fps=load_format(export).one_fps)


def _readable_episodes(files: Sequence[BatchFile]) -> Iterator[tuple[BatchFile, Episode]]:
    for file in files:
        with suppress(BadEpisode), open_batch(file) as batch:
            mask = batch.mask()
            for traj in batch.trajectories():
                with suppress(BadEpisode):
                    if mask is None or mask[traj : traj + 1].all():
                        yield file, batch.trajectory(traj).episode()
