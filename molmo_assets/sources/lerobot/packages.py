"""An episode from the hub is kept apart from its data set, so that it can be fetched and removed alone.

Its rows are a parquet file, whose metadata holds all that `meta/` says about it.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.io.documents import document_bytes, parse_document
from molmo_assets.io.lerobot_info import Description
from molmo_assets.io.parquet import read_table
from molmo_assets.sources.lerobot.download_log import ROWS_FILE, video_file
from molmo_assets.sources.lerobot.episodes import StoredEpisode, task_indexes
from molmo_assets.sources.lerobot.metadata import Placement

_KEY = b"molmo_assets.episode"


class _Facts(BaseModel):
    description: Description
    placement: Placement
    tasks: dict[int, str]
    fault: str | None
    """Why the repo's file gave no rows."""


def write_package_rows(
    folder: Path, description: Description, placement: Placement, rows: pa.Table | BadEpisode, tasks: Mapping[int, str]
) -> None:
    fault, own_tasks = rows.sentence if isinstance(rows, BadEpisode) else None, {}
    table: pa.Table = pa.table({"episode_index": pa.array([], pa.int64())}) if fault else rows
    with suppress(BadEpisode):  # Reading it will name the fault.
        own_tasks = {int(index): tasks[int(index)] for index in task_indexes(table) if index in tasks}
    videos = {name: replace(video, path=video_file(name)) for name, video in placement.videos.items()}
    facts = _Facts(description=description, placement=replace(placement, videos=videos), tasks=own_tasks, fault=fault)
    folder.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({_KEY: document_bytes(facts.model_dump(mode="json"))})
    pq.write_table(table, folder / ROWS_FILE, compression="zstd", write_page_checksum=True)


def read_package(file: Path) -> StoredEpisode:
    try:
        rows = read_table(file)
        facts = _Facts.model_validate(parse_document(rows.schema.metadata[_KEY], file))
    except (FileNotFoundError, pa.ArrowException, KeyError, TypeError, ValueError):
        raise BadEpisode(Reason.SOURCE_UNREADABLE, f"{file} is missing or damaged.") from None
    if facts.fault:
        raise BadEpisode(Reason.SOURCE_UNREADABLE, facts.fault)
    return StoredEpisode(file.parent, facts.description, facts.placement, rows, facts.tasks)
