"""The tables and pictures of a materialization. They are small, since the event log keeps every one."""

from collections import Counter
from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from molmo_assets.catalog.tables import catalog_files
from molmo_assets.compute.executor import Executor, TaskFailure
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Receipt
from molmo_assets.engine.shards import Shard
from molmo_assets.engine.stage import Stage
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.documents import read_document
from molmo_assets.io.home import Home
from molmo_assets.io.parquet import read_table
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.table import CATALOG, VALIDATION, export_of
from molmo_assets.pipeline.validating import judged_episodes, ref_of
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.verdicts import EPISODE_TIMEOUT_S
from molmo_assets.viewer.contact_sheet import sheet_of_episodes
from molmo_assets.viewer.markdown import action_ranges, as_text, length_histogram, table

_EPISODES_PICTURED = 4
_ROWS_PREVIEWED = 8
_PREVIEWED = ["episode_id", "split", "house", "robot", "instruction", "success", "steps", "valid", "reason"]
_md = dg.MetadataValue.md


def of_stage(stage: Stage, context: Context, shard: Shard | None, receipt: Receipt) -> dict[str, Any]:
    job = context.job
    if shard:
        return of_verdicts(job, shard, context.executor) if stage.name == VALIDATION.name else {}
    if stage.export:
        return of_export(job, export_of(job.recipe, stage), receipt)
    return of_catalog(job.home) if stage.name == CATALOG.name else {}


def of_verdicts(job: Job, shard: Shard, executor: Executor) -> dict[str, Any]:
    if not (used := [row for row in judged_episodes(job, shard) if row["used"]]):
        return {}
    pictured = used[:: max(1, len(used) // _EPISODES_PICTURED)][:_EPISODES_PICTURED]
    task = job.source, [ref_of(job, row) for row in pictured], job.recipe.cameras
    (sheet,) = executor.map(sheet_of_episodes, [task], timeout_s=EPISODE_TIMEOUT_S)
    shown = {"lengths": _md(length_histogram(row["steps"] for row in used))}
    return shown if not sheet or isinstance(sheet, TaskFailure) else shown | {"contact_sheet": _md(sheet)}


def of_catalog(home: Home) -> dict[str, Any]:
    path = catalog_files(home.catalog)["episodes"]
    with pq.ParquetFile(path) as file:
        first = next(file.iter_batches(_ROWS_PREVIEWED, columns=_PREVIEWED), None)
        columns = file.read(["steps", "reason"])
    reasons = Counter(columns["reason"].drop_null().to_pylist())
    schema = [
        dg.TableColumn(each.name, str(each.type), each.metadata[b"description"].decode())
        for each in pq.read_schema(path)
    ]
    return {
        "path": dg.MetadataValue.path(str(path)),
        "dagster/row_count": len(columns),
        "dagster/column_schema": dg.TableSchema(schema),
        "preview": _md(table(_PREVIEWED, [list(row.values()) for row in first.to_pylist()] if first else [])),
        "lengths": _md(length_histogram(columns["steps"].drop_null().to_numpy())),
        "reasons": _md(table(["reason", "episodes"], reasons.most_common())),
    }


def of_export(job: Job, export: Export, receipt: Receipt) -> dict[str, Any]:
    ready, missing = receipt.counts["shards"], receipt.counts["shards_missing"]
    ranges, steps = [], []
    for split in receipt.notes["splits"]:
        folder = job.paths.export_folder(export, split)
        steps += read_table(folder / EPISODES_FILE, ["steps"])["steps"].to_pylist()
        for group in (read_document(folder / EXPORT_FILE) or {}).get("groups", ()):
            if group["action_names"]:
                title = as_text(f"{split}/{group['folder']}".removesuffix("/."))
                ranges.append(f"**{title}**\n\n{action_ranges(group['action_names'], group['stats']['action'])}")
    return {
        "path": dg.MetadataValue.path(str(job.home.export(job.recipe.name, export.name))),
        "complete": not missing,
        "share_of_shards": ready / (ready + missing),
        "lengths": _md(length_histogram(steps)),
    } | ({"action_ranges": _md("\n\n".join(ranges))} if ranges else {})
