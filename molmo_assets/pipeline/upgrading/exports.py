"""Whether this release would write other files for a shard of an export than an earlier one did."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from molmo_assets.compute.executor import TaskFailure
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import without_sign_jumps
from molmo_assets.core.stats import Summaries, Summary
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Step, by_content
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.grouping import EpisodeSchema
from molmo_assets.io.documents import is_outdated, read_document, write_document
from molmo_assets.io.files import link
from molmo_assets.io.tars import read_tar
from molmo_assets.pipeline.exporting.export import CONVERSION_TIMEOUT_S, conversion_of
from molmo_assets.pipeline.exporting.owned_files import place_of
from molmo_assets.pipeline.exporting.sweeping import remove_with_empty_folders
from molmo_assets.pipeline.exporting.tasks import Conversion, Converted, converted
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.pipeline.validating import judged_episodes
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.molmobot.intrinsics import StoredIntrinsics
from molmo_assets.transforms.views import FrameCache
from molmo_assets.video.depth import check_depth_video
from molmo_assets.video.types import Clip

_Result = dict[str, Any]
"""A shard's result.json."""
_VECTORS = ("action", "state")


UNCHECKED = "unchecked"
"""Notes a shard whose raw files were gone. It is compared when they come back."""


def unchecked_warnings(job: Job, shards: Sequence[ShardPlan]) -> Iterator[str]:
    for export in job.recipe.exports:
        receipts = (each.done[export.shards_asset] for each in shards if export.shards_asset in each.done)
        if count := sum(UNCHECKED in receipt.notes for receipt in receipts):
            yield (
                f"Export '{export.name}' has {count:,} of {len(shards):,} shards from release 0.2 that were not "
                "checked again, since their raw files are gone. They may hold episodes with empty states, "
                "stretched intrinsics or coarse quantiles. To convert them anew, give the export another `name`."
            )


def upgrade_export(context: Context, export: Export, shard: Shard, step: Step, downloaded: Step) -> None:
    receipt, has_raw_files = step.receipt(), downloaded.is_done()
    if not (receipt and (is_outdated(receipt.notes) or (UNCHECKED in receipt.notes and has_raw_files))):
        return
    result, outputs = read_document(step.file("result.json")), step.outputs()
    if not (result and step.is_intact()) or _shows_a_fault(
        export, result, context.job.paths.export_folder(export, shard.split)
    ):
        return step.forget()
    has_coarse_quantiles = any(each.narrow_columns().any() for each in _summaries(result))
    if has_coarse_quantiles and export.format == "lerobot":  # Its episodes' own stats are in its files.
        return step.forget()
    notes = {name: note for name, note in receipt.notes.items() if name != UNCHECKED}
    if not has_raw_files:
        if _may_have_other_numbers(export, result):
            return step.forget()
        notes[UNCHECKED] = True
    elif (stats := _stats_if_unchanged(context, export, result)) is None:
        return step.forget()
    elif has_coarse_quantiles:
        for name, group in result["groups"].items():
            group["stats"] |= stats[name].stored()
    for row in judged_episodes(context.job, shard):
        result["episodes"].get(row["episode_id"], {})["object"] = row["object"]
    write_document(step.file("result.json"), result)
    outputs |= by_content(step.file("result.json"))
    folder = context.job.paths.export_folder(export, shard.split)
    places = {name: place_of(context.job, export, shard.split, name) for name in result["files"]}
    moved = [name for name, place in places.items() if place != folder / name and folder / name in outputs]
    for name in moved:
        link(folder / name, places[name], or_else="copy")
        outputs[places[name]] = outputs.pop(folder / name)
    step.record(Outcome(receipt.counts, outputs, notes, receipt.warnings), receipt.seconds)
    for name in moved:
        remove_with_empty_folders(folder, name)


def _summaries(result: _Result) -> Iterator[Summary]:
    for group in result["groups"].values():
        by_name = Summaries.from_stored(group["stats"]).by_name
        yield from (by_name[name] for name in _VECTORS if name in by_name)


def _shows_a_fault(export: Export, result: _Result, folder: Path) -> bool:
    """By the export itself: a trimmed video that was left out, or a camera whose quaternion jumps."""
    if any(each["reason"] == Reason.VIDEO_UNREADABLE for each in result["skipped"]):
        return True
    names = result["files"] if export.format == "cosmos" else ()
    for path in (folder / name for name in names if PurePosixPath(name).parent.name == "camera"):
        for _, lines in read_tar(path) if path.suffix == ".tar" else [(path.name, path.read_bytes())]:
            quaternions = np.loadtxt(io.BytesIO(lines), usecols=range(4, 8), ndmin=2)
            if not np.array_equal(quaternions, without_sign_jumps(quaternions)):
                return True
    return False


def _may_have_other_numbers(export: Export, result: _Result) -> bool:
    """Without the raw files, the settings must tell."""
    is_franka = all(row["robot"] == "franka" and not row["filled_rows"] for row in result["episodes"].values())
    is_same_action = export.action == "joint_pos" or (
        export.action in ("joint_pos_rel", "commanded_action") and is_franka
    )
    return bool(result["episodes"]) and not (is_same_action and export.state == "joints")


def _stats_if_unchanged(context: Context, export: Export, result: _Result) -> dict[str, Summaries] | None:
    """Works out the actions and states again. Equal names, sums and ranges show that they are the same."""
    tasks = [conversion_of(context.job, row, [(export, Path())]) for row in result["episodes"].values()]
    context.progress.begin(f"compare {export.name} with the earlier release", len(tasks), "episodes")
    stats: dict[str, Summaries] = defaultdict(Summaries)
    for now in context.executor.map(_without_pictures, tasks, timeout_s=CONVERSION_TIMEOUT_S):
        if now is None or isinstance(now, TaskFailure):
            return None
        if now.kind not in map(EpisodeSchema.from_stored, result["groups"].get(now.group, {}).get("kinds", ())):
            return None
        stats[now.group].merge(now.stats)
        context.progress.advance()
    for name, group in result["groups"].items():
        for vector, summary in stats[name].stored().items():
            if not np.allclose(summary["columns"], group["stats"][vector]["columns"], rtol=1e-9, atol=1e-12):
                return None
    return stats


def _without_pictures(task: Conversion) -> Converted | None:
    """None if the episode is now left out, or gets other videos or intrinsics."""
    ((export, _),) = task.exports
    try:
        exported = task.read()(export, FrameCache())
        for view in exported.views:
            if export.depth and view.camera.depth_video:
                check_depth_video(Clip(view.camera.depth_video))
            was_copied = export.format != "webdataset" and export.video == "copy" and view.keeps_every_pixel
            stored = view.camera.intrinsics
            is_stretched = isinstance(stored, StoredIntrinsics) and stored.stretch(*view.framing.source) != 1
            if (is_stretched and export.format != "lerobot") or (was_copied and view.is_trimmed):
                return None
    except BadEpisode:
        return None
    return converted(exported, export, [])
