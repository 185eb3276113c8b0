"""The files that describe a whole LeRobot data set: info, tasks, stats, and those of its preset."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa

from molmo_assets.formats.base import Group
from molmo_assets.formats.lerobot import groot, openpi, schema
from molmo_assets.io.documents import write_json
from molmo_assets.io.files import replacing, write_bytes
from molmo_assets.io.parquet import write_tables
from molmo_assets.recipe.settings import Export


@dataclass(frozen=True)
class Totals:
    episodes: int
    rows: int
    tasks: Sequence[str]


def write(group: Group, version: str, features: Mapping[str, Any], totals: Totals, settings: Export) -> list[str]:
    """Returns the files written. info.json comes last, since readers start from it."""
    kind, texts = group.kind, {}
    videos = [key for key, feature in features.items() if feature["dtype"] == "video"]
    renamed = {schema.STATE if name == "state" else name: summary for name, summary in group.stats.by_name.items()}
    renamed |= group.stats.by_name  # Under `like`, a feature may be named `state`.
    stats = {
        key: schema.stats_of(summary, totals.rows, is_video=key in videos)
        for key, summary in renamed.items()
        if key in features
    }
    documents: dict[str, Any] = {"meta/stats.json": stats}
    if settings.preset == "groot":
        documents |= groot.documents(features, stats)
    if settings.preset == "openpi":
        documents[openpi.NORM_STATS_FILE] = openpi.norm_stats(group.stats)
        texts[openpi.CONFIG_FILE] = openpi.config(settings.horizon)
    sizes = {"total_videos": totals.episodes * len(videos), "total_chunks": math.ceil(totals.episodes / schema.CHUNK)}
    documents["meta/info.json"] = {
        "codebase_version": f"v{version}",
        "robot_type": kind["robot"],
        "total_episodes": totals.episodes,
        "total_frames": totals.rows,
        "total_tasks": len(totals.tasks),
        **(sizes if version == "2.1" else {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}),
        "chunks_size": schema.CHUNK,
        "fps": schema.declared_fps(kind["fps"][0]),
        "splits": {"train": f"0:{totals.episodes}"},
        **schema.PATHS[version],
        "features": features,
    }
    for name, text in texts.items():
        write_bytes(group.folder / name, text)
    tasks = _write_tasks(group, version, totals.tasks)
    for name, document in documents.items():
        write_json(group.folder / name, document)
    return [*texts, tasks, *documents]


def _write_tasks(group: Group, version: str, tasks: Sequence[str]) -> str:
    if version == "2.1":
        lines = (orjson.dumps({"task_index": index, "task": task}) + b"\n" for index, task in enumerate(tasks))
        with replacing(group.folder / "meta/tasks.jsonl") as partial, partial.open("wb") as file:
            file.writelines(lines)
        return "meta/tasks.jsonl"
    import pandas

    # LeRobot reads this with pandas, and takes the text from the index.
    table = pa.Table.from_pandas(pandas.DataFrame({"task_index": range(len(tasks))}, pandas.Index(tasks, name="task")))
    write_tables(group.folder / "meta/tasks.parquet", [table], table.schema)
    return "meta/tasks.parquet"
