"""What a shard writes alone: joined videos, and rows and episode facts that have no numbers yet."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import orjson
import pyarrow as pa

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.stats import Summary
from molmo_assets.core.vectors import Vectors
from molmo_assets.formats.archives import npz_bytes
from molmo_assets.formats.base import PRIVATE_FOLDER, Pack, Part, Sample
from molmo_assets.formats.lerobot import schema
from molmo_assets.formats.lerobot.features import Column
from molmo_assets.formats.lerobot.like.template import Template
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.parquet import read_table, versioned, write_tables
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.views import CameraView, ExportedEpisode
from molmo_assets.video import remux
from molmo_assets.video.container import open_video
from molmo_assets.video.depth import FARTHEST_M
from molmo_assets.video.encode import LOSSLESS_12_BIT, RANDOM_READS, write_video
from molmo_assets.video.types import Clip

_DEPTH_LEVELS = 4095
_DEPTH_INFO = {
    "depth_unit": "m",
    "video.depth_min": 0.0,
    "video.depth_max": FARTHEST_M,
    "video.shift": 0.0,
    "video.use_log": False,
}
_SAMPLED_KEYFRAMES, _SAMPLED_PIXELS = 32, 2048


def convert(
    exported: ExportedEpisode,
    views: Mapping[str, CameraView],
    columns: Mapping[str, Column],
    settings: Export,
    scratch: Scratch,
    template: Template | None = None,
) -> Sample:
    fps, length = schema.declared_fps(exported.fps), exported.frames
    written: dict[int, Path] = {}
    videos: dict[str, tuple[Path, CameraView, bool]] = {}
    for key, view in views.items():
        if id(view) not in written:  # A preset may give one view two keys.
            codec, transcode = template.streams[key].codec if template else RANDOM_READS, settings.video == "transcode"
            written[id(view)] = view.exact_video(scratch.new_path(), fps, transcode=transcode, codec=codec)
        videos[key] = written[id(view)], view, False
        if settings.depth and view.camera.depth_video:
            videos[f"{key}_depth"] = _depth_video(view, scratch.new_path(), fps), view, True

    arrays: dict[str, Any] = {
        name: column.values.astype(template.features[name]["dtype"] if template else np.float32)
        if isinstance(column, Vectors)
        else np.array(column)
        for name, column in columns.items()
    }
    places = np.arange(length)[:, None]
    summaries = {name: Summary.of(values) for name, values in arrays.items() if values.ndim == 2}
    summaries |= {"timestamp": Summary.of(places / fps), "frame_index": Summary.of(places)}
    summaries |= {key: _picture_summary(video, is_depth) for key, (video, _, is_depth) in videos.items()}
    episode = {
        "episode_id": exported.episode.ref.id,
        "task": exported.instruction,
        "success": exported.episode.success,
        "step_ms": round(1000 / exported.fps, 6),
        "length": length,
        "video_frames": length,
        "stats": {name: schema.stats_of(each, length, is_video=name in videos) for name, each in summaries.items()},
    }
    summed_anyway = () if template else (schema.STATE, schema.ACTION)
    exported.more_stats.by_name |= {name: each for name, each in summaries.items() if name not in summed_anyway}

    codings = {key: remux.coding_of(Clip(video)) for key, (video, _, _) in videos.items()}
    features = {key: _feature(view, codings[key], fps, is_depth) for key, (_, view, is_depth) in videos.items()}
    described = {
        name: schema.vector_feature(column.names) if isinstance(column, Vectors) else schema.TEXT_FEATURE
        for name, column in columns.items()
    }
    members = {
        "rows": scratch.put(npz_bytes(**arrays)),
        "columns": scratch.put(orjson.dumps(described)),
        "episode": scratch.put(orjson.dumps(episode)),
        "videos": scratch.put(orjson.dumps({key: [features[key], codings[key].delay] for key in videos})),
        **{key: Blob.of_file(video) for key, (video, _, _) in videos.items()},
    }
    bucket = fingerprint([(key, coding.setup) for key, coding in codings.items()], list(columns))
    return Sample(exported.episode.ref.id, scratch.put_members(members), bucket)


def pack(samples: Sequence[Sample], folder: Path, stem: str, *, joined: bool, template: Template | None = None) -> Pack:
    members = [sample.members.members() for sample in samples]
    videos = [orjson.loads(held["videos"].read()) for held in members]
    features = {key: feature for key, (feature, _) in videos[0].items()}
    home = f"{PRIVATE_FOLDER}/{stem}"
    files = [f"{home}/rows.parquet", f"{home}/episodes.json"]

    tables = []
    for held in members:
        with np.load(io.BytesIO(held["rows"].read())) as rows:
            tables.append(pa.table({name: schema.column_of(values) for name, values in rows.items()}))
    write_tables(folder / files[0], tables, versioned(tables[0].schema))
    write_document(folder / files[1], {"episodes": [orjson.loads(held["episode"].read()) for held in members]})

    runs = [range(len(samples))] if joined else [range(index, index + 1) for index in range(len(samples))]
    for key, feature in features.items():
        for run in runs:
            files.append(f"{home}/{video_name(key, run.start)}")
            clips = [Clip(Path(members[index][key].path)) for index in run]
            if stream := template and template.streams[key]:
                remux.join(
                    folder / files[-1], clips, feature["info"]["video.fps"], stream.delay, stream.ticks_per_frame
                )
            else:
                remux.join(folder / files[-1], clips, feature["info"]["video.fps"], max(videos[i][key][1] for i in run))
    facts = {"home": home, "videos": features, "columns": orjson.loads(members[0]["columns"].read())}
    return Pack(files, [files[0]] * len(samples), facts)


def repack(parts: Sequence[Part], folder: Path, stem: str, template: Template | None = None) -> Pack:
    def file_of(part: Part, name: str) -> Path:
        return part.files[f"{part.facts['home']}/{name}"]

    home, episodes, frames = f"{PRIVATE_FOLDER}/{stem}", [], []
    files = [f"{home}/rows.parquet", f"{home}/episodes.json"]
    for part in parts:
        if (stored := read_document(file_of(part, "episodes.json"))) is None:
            raise damage_in(file_of(part, "episodes.json"))
        lengths = [episode["length"] for episode in stored["episodes"]]
        frames.append(range(sum(lengths[: part.samples.start]), sum(lengths[: part.samples.stop])))
        episodes += stored["episodes"][part.samples.start : part.samples.stop]
    tables = [
        read_table(file_of(part, "rows.parquet")).slice(own.start, len(own))
        for part, own in zip(parts, frames, strict=True)
    ]
    write_tables(folder / files[0], tables, versioned(tables[0].schema))
    write_document(folder / files[1], {"episodes": episodes})
    for key, feature in parts[0].facts["videos"].items():
        files.append(f"{home}/{video_name(key, 0)}")
        clips, fps = [Clip(file_of(part, video_name(key, 0))) for part in parts], feature["info"]["video.fps"]
        if stream := template and template.streams[key]:
            remux.join(folder / files[-1], clips, fps, stream.delay, stream.ticks_per_frame, frames=frames)
        else:
            remux.join(folder / files[-1], clips, fps, max(map(remux.delay_of, clips, frames)), frames=frames)
    return Pack(files, [files[0]] * len(episodes), {**parts[0].facts, "home": home})


def video_name(key: str, first_episode: int) -> str:
    return f"{key}-{first_episode:04d}.mp4"


def _depth_video(view: CameraView, path: Path, fps: int) -> Path:
    """Linear from 0, so that "no reading" stays exactly 0. A level is 0.13 mm."""
    levels = (np.rint(depth * (_DEPTH_LEVELS / FARTHEST_M)).astype(np.uint16) for depth in view.depths())
    frames = (av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "gray12le") for each in levels)
    write_video(path, frames, view.size, fps, LOSSLESS_12_BIT)
    return path


def _picture_summary(video: Path, is_depth: bool) -> Summary:
    """Of keyframes alone, which decode without the rest: copying stays cheap."""
    pixels = []
    with open_video(Clip(video), to_decode=False) as (container, stream):
        step = max(1, int((stream.codec_context.width * stream.codec_context.height / _SAMPLED_PIXELS) ** 0.5))
        keyframes = [packet for packet in container.demux(stream) if packet.is_keyframe]
        apart = math.ceil(len(keyframes) / _SAMPLED_KEYFRAMES)
        for packet in (*keyframes[apart // 2 :: apart], None):
            for frame in stream.codec_context.decode(packet):
                picture = frame.to_ndarray(format="gray12le" if is_depth else "rgb24", threads=1)
                pixels.append(picture[step // 2 :: step, step // 2 :: step].reshape(-1, 1 if is_depth else 3))
    return Summary.of(np.vstack(pixels).astype(np.float64) * (FARTHEST_M / _DEPTH_LEVELS if is_depth else 1 / 255))


def _feature(view: CameraView, coding: remux.Coding, fps: int, is_depth: bool) -> dict[str, Any]:
    (width, height), channels = view.size, 1 if is_depth else 3
    info = {
        "video.height": height,
        "video.width": width,
        "video.codec": coding.codec,
        "video.pix_fmt": coding.pixel_format,
        "video.fps": fps,
        "video.channels": channels,
        "video.is_depth_map": is_depth,
        "is_depth_map": is_depth,
        "has_audio": False,
    }
    names = ["height", "width", "channels"]
    return {
        "dtype": "video",
        "shape": [height, width, channels],
        "names": names,
        "info": info | (_DEPTH_INFO if is_depth else {}),
    }
