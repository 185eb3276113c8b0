"""Reads a LeRobot data set as LeRobot does: from info.json to each episode's rows and video times."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from molmo_assets.formats.base import Check, Mismatch, expect
from molmo_assets.formats.description import ListedEpisodes
from molmo_assets.io.parquet import read_table
from molmo_assets.video.container import open_video
from molmo_assets.video.types import Clip

TOLERANCE_S = 1e-4
_ROWS_AT_ONCE = 4096
_Row = dict[str, Any]


def checks(folder: Path, exported: ListedEpisodes, stride: int) -> Iterator[Check]:
    info = json.loads((folder / "meta/info.json").read_bytes())
    cameras = {key: feature["shape"] for key, feature in info["features"].items() if feature["dtype"] == "video"}
    tasks, first_row = _tasks(folder, info), 0
    claimed = set[int]()  # Hashes, since version 2.1 has a file for each episode.
    # In our data sets, episodes that share a video share their file of rows too.
    for name, rows in groupby(
        _episodes(folder, info, exported, stride), lambda row: _path(info, "data_path", row, "data")
    ):
        held, spans = [], defaultdict(list)
        for row in rows:
            index, length = row["episode_index"], row["length"]
            expect(f"the first row of episode {index}", row.get("dataset_from_index", first_row), first_row)
            task = tasks[row["tasks"][0]]
            held.append({"episode_index": index, "length": length, "first_row": first_row, "task_index": task})
            first_row += length
            for key in cameras:
                video = _path(info, "video_path", row, f"videos/{key}", video_key=key)
                spans[video, key].append((row.get(f"videos/{key}/from_timestamp", 0.0), length))
        claimed.add(hash(str(folder / name)))
        yield Check([folder / name], partial(_check_rows, folder / name, held, info))
        for (video, key), own in spans.items():
            shape = cameras[key]
            size = shape[:2] if shape[2] in (1, 3) else shape[1:]  # Under `like`, channels may come first.
            yield Check([folder / video], partial(_check_video, folder / video, own, info["fps"], size))
    expect("total_frames", info["total_frames"], first_row)
    # LeRobot loads every parquet file that it finds there, listed or not.
    for stray in (path for path in folder.glob("data/*/*.parquet") if hash(str(path)) not in claimed):
        raise Mismatch(f"{stray.relative_to(folder)} belongs to no episode, yet LeRobot would load it")


def _episodes(folder: Path, info: _Row, exported: ListedEpisodes, stride: int) -> Iterator[_Row]:
    """LeRobot's own list, each row of which must agree with ours."""
    ours = pa.Table.from_batches(exported.columns("episode_index", "episode_id", "frames")).sort_by("episode_index")
    expect("total_episodes", info["total_episodes"], len(ours))
    wanted = (row for batch in ours.to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
    for index, (row, our) in enumerate(zip_longest(_listed(folder, info), wanted)):
        expect(f"the number of episode {index}", [each and each["episode_index"] for each in (row, our)], [index] * 2)
        length = len(range(0, our["frames"], stride))
        expect(f"episode {index}", (row["episode_id"], row["length"]), (our["episode_id"], length))
        yield row


def _listed(folder: Path, info: _Row) -> Iterator[_Row]:
    if info["codebase_version"] == "v2.1":
        with (folder / "meta/episodes.jsonl").open("rb") as lines:
            yield from map(json.loads, lines)
        return
    for path in sorted(folder.glob("meta/episodes/*/*.parquet")):
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                yield from batch.to_pylist()


def _tasks(folder: Path, info: _Row) -> dict[str, int]:
    if info["codebase_version"] == "v2.1":
        with (folder / "meta/tasks.jsonl").open("rb") as lines:
            return {row["task"]: row["task_index"] for row in map(json.loads, lines)}
    table = read_table(folder / "meta/tasks.parquet")
    return dict(zip(table["task"].to_pylist(), table["task_index"].to_pylist(), strict=True))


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
