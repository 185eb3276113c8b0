"""Reads a LeRobot data set as LeRobot does: from info.json to each episode's rows and video times."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, groupby, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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
    tasks, ours = _tasks(folder, info), _ours(exported, stride)
    expect("total_episodes", info["total_episodes"], len(ours))
    expect("total_frames", info["total_frames"], pc.sum(ours["length"]).as_py())
    passed, split = ours["file"].filter(pc.invert(ours["is_due"])).unique().to_pylist(), exported.path.parent
    claimed = {hash(f"{split}/{name}") for name in passed}  # Hashes, since version 2.1 has a file for each episode.
    # In our data sets, episodes that share a video share their file of rows too.
    episodes = _episodes(_listed(folder, info, ours if exported.changed else None), ours.filter(ours["is_due"]))
    for name, rows in groupby(episodes, lambda row: _path(info, "data_path", row, "data")):
        held, spans = [], defaultdict(list)
        for row in rows:
            index, length, first_row = row["episode_index"], row["length"], row["first_row"]
            expect(f"the first row of episode {index}", row.get("dataset_from_index", first_row), first_row)
            task = tasks[row["tasks"][0]]
            held.append({"episode_index": index, "length": length, "first_row": first_row, "task_index": task})
            for key in cameras:
                video = _path(info, "video_path", row, f"videos/{key}", video_key=key)
                spans[video, key].append((row.get(f"videos/{key}/from_timestamp", 0.0), length))
        claimed.add(hash(str(folder / name)))
        yield Check([folder / name], partial(_check_rows, folder / name, held, info))
        for (video, key), own in spans.items():
            shape = cameras[key]
            size = shape[:2] if shape[2] in (1, 3) else shape[1:]  # Under `like`, channels may come first.
            yield Check([folder / video], partial(_check_video, folder / video, own, info["fps"], size))
    # LeRobot loads every parquet file that it finds there, listed or not.
    for stray in (path for path in folder.glob("data/*/*.parquet") if hash(str(path)) not in claimed):
        raise Mismatch(f"{stray.relative_to(folder)} belongs to no episode, yet LeRobot would load it")


def _ours(exported: ListedEpisodes, stride: int) -> pa.Table:
    """What LeRobot's list must say, in its order."""
    batches = (
        batch.drop_columns("files")
        .append_column("is_due", exported.are_due(batch))
        .append_column("file", pc.list_element(batch["files"], 0).dictionary_encode())
        for batch in exported.columns("episode_index", "episode_id", "frames", "files")
    )
    ours = pa.Table.from_batches(batches).sort_by("episode_index")
    if len(misnumbered := np.flatnonzero(ours["episode_index"].to_numpy() != np.arange(len(ours)))):
        expect(f"the number of episode {misnumbered[0]}", ours["episode_index"][misnumbered[0]].as_py(), misnumbered[0])
    lengths = -(-ours["frames"].to_numpy() // stride)
    return ours.append_column("length", [lengths]).append_column("first_row", [lengths.cumsum() - lengths])


def _episodes(listed: Iterable[_Row], ours: pa.Table) -> Iterator[_Row]:
    """LeRobot's own rows, each of which must agree with ours."""
    wanted = (row for batch in ours.drop_columns("file").to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
    for row, our in zip_longest(listed, wanted):
        index = (our or row)["episode_index"]
        expect(f"the number of episode {index}", [each and each["episode_index"] for each in (row, our)], [index] * 2)
        expect(f"episode {index}", (row["episode_id"], row["length"]), (our["episode_id"], our["length"]))
        yield row | {"first_row": our["first_row"]}


def _listed(folder: Path, info: _Row, ours: pa.Table | None) -> Iterator[_Row]:
    """With `ours`, only the episodes that are due."""
    is_due = None if ours is None else ours["is_due"].to_numpy()
    if info["codebase_version"] == "v2.1":
        with (folder / "meta/episodes.jsonl").open("rb") as lines:
            yield from map(json.loads, lines if is_due is None else compress(lines, is_due))
        return
    paths = sorted(folder.glob("meta/episodes/*/*.parquet"))
    if ours is not None and len(paths) > 1:  # Then each file of rows has a list of the same name.
        files = ours["file"].filter(ours["is_due"]).unique().to_pylist()
        names = {Path(file).parts[-2:] for file in files}
        paths = [path for path in paths if path.parts[-2:] in names]
    for path in paths:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                own = batch if is_due is None else batch.filter(is_due[batch["episode_index"].to_numpy()])
                yield from own.to_pylist()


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
