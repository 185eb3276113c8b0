"""The files that describe a whole LeRobot data set: info, tasks, stats, the card, and GR00T's modality."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa
import yaml

from molmo_assets.formats.base import Group
from molmo_assets.formats.lerobot import groot, schema
from molmo_assets.io.documents import write_json
from molmo_assets.io.files import write_bytes
from molmo_assets.io.parquet import write_tables

_CARD = """\
---
{licence_field}task_categories: [robotics]
tags: [LeRobot, MolmoBot]
configs:
- config_name: default
  data_files: data/*/*.parquet
---

# {title} ({split})

{episodes:,} simulated {robot} episodes with {rows:,} frames, in LeRobot format v{version}, made by molmo-assets.

- `action` at a frame is the action taken from that frame. `meta/info.json` names every dimension.
- A step is {step_ms:g} ms. LeRobot wants a whole frame rate, so {fps} fps is declared.
- Episodes that failed their task are included: each episode's `success` is in its metadata.

## Licence and credit

{credit}
"""


@dataclass(frozen=True)
class Totals:
    episodes: int
    rows: int
    tasks: Sequence[str]


def write(group: Group, version: str, videos: Mapping[str, Any], totals: Totals, *, with_modality: bool) -> list[str]:
    """Returns the files written. info.json comes last, since readers start from it."""
    kind, true_fps = group.kind, group.kind["fps"][0]
    fps = schema.declared_fps(true_fps)
    renamed = {schema.STATE if name == "state" else name: summary for name, summary in group.stats.by_name.items()}
    documents: dict[str, Any] = {
        "meta/stats.json": {name: schema.stats_of(name, summary, totals.rows) for name, summary in renamed.items()}
    }
    if with_modality:
        documents["meta/modality.json"] = groot.modality(kind["state_names"], kind["action_names"], list(videos))
    sizes = {"total_videos": totals.episodes * len(videos), "total_chunks": math.ceil(totals.episodes / schema.CHUNK)}
    documents["meta/info.json"] = {
        "codebase_version": f"v{version}",
        "robot_type": kind["robot"],
        "total_episodes": totals.episodes,
        "total_frames": totals.rows,
        "total_tasks": len(totals.tasks),
        **(sizes if version == "2.1" else {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}),
        "chunks_size": schema.CHUNK,
        "fps": fps,
        "splits": {"train": f"0:{totals.episodes}"},
        **schema.PATHS[version],
        "features": schema.features(kind, videos),
    }
    facts = {"robot": kind["robot"], "version": version, "step_ms": 1000 / true_fps, "fps": fps}
    facts |= _card_terms(group.attribution)
    card = _CARD.format(title=group.title, split=group.split, episodes=totals.episodes, rows=totals.rows, **facts)
    write_bytes(group.folder / "README.md", card.encode())
    tasks = _write_tasks(group, version, totals.tasks)
    for name, document in documents.items():
        write_json(group.folder / name, document)
    return ["README.md", tasks, *documents]


def _card_terms(attribution: Mapping[str, str | None]) -> dict[str, str]:
    licence, credit = attribution["licence"], attribution["credit"]
    hub_name = licence and ("odc-by" if licence.upper().startswith("ODC-BY") else licence.lower())
    return {
        "licence_field": yaml.safe_dump({"license": hub_name}) if hub_name else "",
        "credit": credit or licence or "The source states neither.",
    }


def _write_tasks(group: Group, version: str, tasks: Sequence[str]) -> str:
    if version == "2.1":
        lines = (orjson.dumps({"task_index": index, "task": task}) + b"\n" for index, task in enumerate(tasks))
        write_bytes(group.folder / "meta/tasks.jsonl", b"".join(lines))
        return "meta/tasks.jsonl"
    import pandas

    # LeRobot reads this with pandas, and takes the text from the index.
    table = pa.Table.from_pandas(pandas.DataFrame({"task_index": range(len(tasks))}, pandas.Index(tasks, name="task")))
    write_tables(group.folder / "meta/tasks.parquet", [table], table.schema)
    return "meta/tasks.parquet"
