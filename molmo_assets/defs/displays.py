"""The tables and pictures of a materialization. They are small, since the event log keeps every one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import dagster as dg
import pyarrow.compute as pc
import pyarrow.parquet as pq
from rich.filesize import decimal

from molmo_assets.catalog.tables import catalog_files
from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.shards import Shard
from molmo_assets.engine.stage import Stage
from molmo_assets.formats.card import with_data
from molmo_assets.formats.description import EPISODES_FILE, read_frames
from molmo_assets.formats.registry import load_format
from molmo_assets.io.export_file import read_description
from molmo_assets.pipeline.catalog_reader import catalog_tables
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.inspecting.status_cache import split_statuses, totals_of
from molmo_assets.pipeline.table import CATALOG, VALIDATION, export_of
from molmo_assets.pipeline.validating import judged_episodes, ref_of
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.verdicts import EPISODE_TIMEOUT_S
from molmo_assets.viewer.contact_sheet import sheet_of_episodes
from molmo_assets.viewer.markdown import action_ranges, as_text, length_histogram, table

_EPISODES_PICTURED = 4
_ROWS_PREVIEWED = 8
_PREVIEWED = ["episode_id", "split", "house", "robot", "instruction", "success", "steps", "valid", "reason"]
_REJECTION = ["episode_id", "reason", "detail"]
_REJECTIONS_LISTED = 50
_NAMES_LISTED = 8
_md = dg.MetadataValue.md


def of_stage(stage: Stage, context: Context, shard: Shard | None, receipt: Receipt) -> dict[str, Any]:
    job = context.job
    if shard:
        return of_verdicts(job, shard, context.executor) if stage.name == VALIDATION.name else {}
    if stage.export:
        return of_export(job, export_of(job.recipe, stage), receipt)
    return of_catalog(job, receipt) if stage.name == CATALOG.name else {}


def of_verdicts(job: Job, shard: Shard, executor: Executor) -> dict[str, Any]:
    rows = judged_episodes(job, shard)
    shown = _rejections(job, [row for row in rows if not row["valid"]])
    if not (used := [row for row in rows if row["used"]]):
        return shown
    pictured = used[:: max(1, len(used) // _EPISODES_PICTURED)][:_EPISODES_PICTURED]
    task = job.source, [ref_of(job, row) for row in pictured], job.recipe.cameras
    (sheet,) = executor.map(sheet_of_episodes, [task], timeout_s=EPISODE_TIMEOUT_S)
    shown["lengths"] = _md(length_histogram(row["steps"] for row in used))
    return shown if not sheet or isinstance(sheet, TaskFailure) else shown | {"contact_sheet": _md(sheet)}


def of_catalog(job: Job, receipt: Receipt) -> dict[str, Any]:
    """Of the recipe's own rows."""
    with catalog_tables(job.home, job.recipe if len(receipt.notes["shares"]) > 1 else None) as tables:
        with pq.ParquetFile(tables["episodes"]) as file:
            first = next(file.iter_batches(_ROWS_PREVIEWED, columns=_PREVIEWED), None)
            columns, fields = file.read(["steps", "valid", "reason"]), file.schema_arrow
            batches = file.iter_batches(columns=_REJECTION)
            rows = (row for batch in batches for row in batch.filter(pc.field("reason").is_valid()).to_pylist())
            rejected = list(islice(rows, _REJECTIONS_LISTED + 1))
        packages = pq.read_metadata(tables["packages"]).num_rows
    schema = [dg.TableColumn(each.name, str(each.type), each.metadata[b"description"].decode()) for each in fields]
    return _rejections(job, rejected) | {
        "episodes": len(columns),
        "valid": pc.sum(columns["valid"]).as_py() or 0,
        "packages": packages,
        "path": dg.MetadataValue.path(str(catalog_files(job.home.catalog)["episodes"])),
        "dagster/row_count": len(columns),
        "dagster/column_schema": dg.TableSchema(schema),
        "preview": _md(table(_PREVIEWED, [list(row.values()) for row in first.to_pylist()] if first else [])),
        "lengths": _md(length_histogram(columns["steps"].drop_null().to_numpy())),
        "reasons": _md(table(["reason", "episodes"], Counter(columns["reason"].drop_null().to_pylist()).most_common())),
    }


def _rejections(job: Job, rejected: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    splits = split_statuses(job)
    counts, reasons = totals_of(splits)
    judged = [bool(states[VALIDATION.name][1]) for split in splits for states in split.states]
    totals = [
        ("shards judged", f"{sum(judged):,} of {len(judged):,}"),
        ("valid", counts["valid"]),
        *reasons.most_common(),
    ]
    shown = {"recipe_totals": _md(table(["so far", ""], totals))}
    if rejected:
        rows = ([row[name] for name in _REJECTION] for row in rejected[:_REJECTIONS_LISTED])
        more = '\n\n`molmo-assets query "SELECT * FROM episodes WHERE NOT valid"` lists the rest.'
        shown["rejected"] = _md(table(_REJECTION, rows) + more * (len(rejected) > _REJECTIONS_LISTED))
    return shown


def of_export(job: Job, export: Export, receipt: Receipt) -> dict[str, Any]:
    ready, missing = receipt.counts["shards"], receipt.counts["shards_missing"]
    contents, openings, commands, ranges, lengths = [], [], [], [], list[int]()
    for split in receipt.notes["splits"]:
        folder = job.paths.export_folder(export, split)
        lengths += (len(range(0, frames, export.frame_stride)) for frames in read_frames(folder / EPISODES_FILE))
        for group in (read_description(folder) or {}).get("groups", ()):
            title, counts = f"{split}/{group['folder']}".removesuffix("/."), group["counts"]
            amounts = counts["episodes"], counts["frames"], decimal(counts["bytes"])
            contents.append([title, *amounts, _commonest(group["tasks"]), _commonest(group["objects"])])
            openings.append(f"    {load_format(export).opening_code(folder / group['folder'])}")
            if group["train_with"]:
                commands.append(f"    {with_data(group['train_with'], folder / group['folder'])}")
            if group["action_names"]:
                ranges.append(
                    f"**{as_text(title)}**\n\n{action_ranges(group['action_names'], group['stats']['action'])}"
                )
    return {
        "path": dg.MetadataValue.path(str(job.home.export(job.recipe.name, export.name))),
        "complete": not missing,
        "share_of_shards": ready / (ready + missing),
        "steps": None,  # The source's. Beside `frames` they would mislead.
        "contents": _md(table(["folder", "episodes", "frames", "size", "tasks", "objects"], contents)),
        "train_with": _md("\n".join(commands)) if commands else None,
        "open_with": _md("\n".join(openings)) if openings else None,
        "lengths": _md(length_histogram(lengths, "frames")),
        "action_ranges": _md("\n\n".join(ranges)) if ranges else None,
    }


def _commonest(episodes_by_name: Mapping[str, int]) -> str:
    named = [f"{name} ({count:,})" for name, count in Counter(episodes_by_name).most_common(_NAMES_LISTED)]
    others = len(episodes_by_name) - len(named)
    return ", ".join([*named, f"and {others:,} more"] if others else named)
