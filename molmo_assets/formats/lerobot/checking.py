"""Reads a LeRobot data set as LeRobot does: from info.json to each episode's rows and video times."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from molmo_assets.formats.base import Check, Mismatch, expect
from molmo_assets.io.parquet import read_table
from molmo_assets.video.container import open_video
from molmo_assets.video.types import Clip

TOLERANCE_S = 1e-4
_Row = dict[str, Any]


def checks(folder: Path, exported: Sequence[Mapping[str, Any]], stride: int) -> Iterator[Check]:
    info = json.loads((folder / "meta/info.json").read_bytes())
    episodes, tasks = _episodes_and_tasks(folder, info)
    lengths = {row["episode_index"]: (row["episode_id"], len(range(0, row["frames"], stride))) for row in exported}
    expect("total_episodes", info["total_episodes"], len(lengths))
    expect("total_frames", info["total_frames"], sum(length for _, length in lengths.values()))
    expect("the list of episodes", [row["episode_index"] for row in episodes], list(range(len(lengths))))

    data: dict[Path, list[_Row]] = defaultdict(list)
    spans: dict[tuple[Path, str], list[tuple[float, int]]] = defaultdict(list)
    first_row = 0
    for row in episodes:
        index, length = row["episode_index"], row["length"]
        expect(f"episode {index}", (row["episode_id"], length), lengths[index])
        expect(f"the first row of episode {index}", row.get("dataset_from_index", first_row), first_row)
        facts = {"episode_index": index, "length": length, "first_row": first_row, "task_index": tasks[row["tasks"][0]]}
        data[folder / _path(info, "data_path", row, "data")].append(facts)
        first_row += length
        for key in (key for key, feature in info["features"].items() if feature["dtype"] == "video"):
            video = folder / _path(info, "video_path", row, f"videos/{key}", video_key=key)
            spans[video, key].append((row.get(f"videos/{key}/from_timestamp", 0.0), length))
    # LeRobot loads every parquet file that it finds there, listed or not.
    for stray in set(folder.glob("data/*/*.parquet")) - data.keys():
        raise Mismatch(f"{stray.relative_to(folder)} belongs to no episode, yet LeRobot would load it")
    for path, held in data.items():
        yield Check([path], partial(_check_rows, path, held, info))
    for (path, key), own in spans.items():
        shape = info["features"][key]["shape"]
        size = shape[:2] if shape[2] in (1, 3) else shape[1:]  # Under `like`, channels may come first.
        yield Check([path], partial(_check_video, path, own, info["fps"], size))


def _episodes_and_tasks(folder: Path, info: _Row) -> tuple[list[_Row], dict[str, int]]:
    if info["codebase_version"] == "v2.1":
        episodes, tasks = (
            list(map(json.loads, (folder / f"meta/{name}.jsonl").read_bytes().splitlines()))
            for name in ("episodes", "tasks")
        )
    else:
        episodes, tasks = [], read_table(folder / "meta/tasks.parquet").to_pylist()
        for path in sorted(folder.glob("meta/episodes/*/*.parquet")):
            episodes += read_table(
                path, [n for n in pq.read_schema(path).names if not n.startswith("stats/")]
            ).to_pylist()
    return episodes, {row["task"]: row["task_index"] for row in tasks}


def _path(info: _Row, template: str, episode: _Row, owner: str, **more: str) -> str:
    place = {name: episode.get(f"{owner}/{name}") for name in ("chunk_index", "file_index")}
    index = episode["episode_index"]
    return str(info[template].format(episode_index=index, episode_chunk=index // info["chunks_size"], **place, **more))


def _check_rows(path: Path, episodes: Sequence[_Row], info: _Row) -> None:
    table, lengths = read_table(path), [episode["length"] for episode in episodes]
    frames = np.concatenate([np.arange(length) for length in lengths])
    wanted = {
        name: np.repeat([episode[name] for episode in episodes], lengths) for name in ("episode_index", "task_index")
    }
    wanted |= {
        "frame_index": frames,
        "index": episodes[0]["first_row"] + np.arange(len(frames)),
        "timestamp": frames / info["fps"],
    }
    expect("the number of rows", len(table), len(frames))
    for name, values in wanted.items():
        if not np.allclose(table[name].to_numpy(), values, rtol=0, atol=TOLERANCE_S):
            raise Mismatch(f"its {name} column does not match the episodes that it should hold")
    for name, feature in info["features"].items():
        if feature["dtype"] != "video":
            expect(f"the width of {name}", [np.size(table[name][0].as_py())], feature["shape"])


def _check_video(path: Path, spans: Sequence[tuple[float, int]], fps: int, size: list[int]) -> None:
    with open_video(Clip(path), to_decode=False) as (container, stream):
        expect("the picture size", [stream.codec_context.height, stream.codec_context.width], size)
        packets = [(packet.pts or 0, packet.is_keyframe) for packet in container.demux(stream) if packet.size]
        tick = float(stream.time_base or 0)
    times, is_keyframe = (np.array(column) for column in zip(*sorted(packets), strict=True))
    for start, length in spans:
        first = round(start * fps)
        found = times[first : first + length] * tick
        if len(found) != length or np.abs(found - start - np.arange(length) / fps).max() > TOLERANCE_S:
            raise Mismatch(f"it lacks frames at the times of the episode that starts at {start:.3f} s")
        if not is_keyframe[first]:
            raise Mismatch(f"no clip begins at {start:.3f} s, where an episode is said to")
