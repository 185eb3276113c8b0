"""The data set that `like` names, as far as LeRobot's merge compares it with another."""

import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.formats.lerobot import schema
from molmo_assets.io.lerobot_info import INFO_FILE, Info
from molmo_assets.video.container import open_video
from molmo_assets.video.encode import Codec, av1
from molmo_assets.video.types import Clip

_WIDEST = 10_000
_OWN_TYPES = {"timestamp": "float32", **dict.fromkeys(schema.INDEX_COLUMNS, "int64")}
FLOAT_TYPES = ("float32", "float64")
_NUMBER_TYPES = (*FLOAT_TYPES, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_REMOVE = "Drop it from a copy of that data set, with `lerobot-edit-dataset --operation.type remove_feature`."
_ENCODE_AGAIN = "Encode that data set again, with `lerobot-edit-dataset --operation.type reencode_videos`."


@dataclass(frozen=True)
class Stream:
    """A video feature, by its first file. The merge appends packets to that file, and converts no timestamp."""

    size: tuple[int, int]
    """Height and width."""
    codec: Codec
    ticks_per_frame: int
    delay: int
    """By how many frames decoding runs ahead of showing. Only a file with no more of it can be appended."""


@dataclass(frozen=True)
class Template:
    version: str
    fps: int
    robot_type: str | None
    features: dict[str, dict[str, Any]]
    streams: dict[str, Stream]
    vectors: dict[str, tuple[str, ...]]
    """By feature, the names of its dimensions."""
    unnamed: tuple[str, ...]
    """The features whose dimensions are only numbered, which says nothing of what they are."""
    index_stats: tuple[str, ...]
    """The stats that its episodes have of their own numbers. Older data sets have no quantiles."""

    @property
    def fingerprint(self) -> str:
        """Recording more episodes there does not change it."""
        return fingerprint(asdict(self))


def read_template(folder: Path) -> Template:
    """Its error starts with the recipe's key."""
    try:
        return _parse(folder, (folder / INFO_FILE).read_bytes())
    except OSError as error:
        remedy = "Give the folder of a LeRobot data set. One on the hub has to be downloaded first."
        raise UsageError(f"like: {folder / INFO_FILE}: {error.strerror}. {remedy}") from None


@lru_cache(8)
def _parse(folder: Path, content: bytes) -> Template:
    info = Info.parse(content, f"like: {folder / INFO_FILE}")
    features = json.loads(content)["features"]
    if not info.fps.is_integer():
        raise UsageError(f"like: {folder} has {info.fps:g} fps. Give a data set with a whole rate, as LeRobot records.")
    for key, dtype in _OWN_TYPES.items():
        if features.get(key, {}).get("dtype") != dtype:
            raise UsageError(f"like: {folder} has no {dtype} feature {key}. Give a data set that LeRobot wrote.")
    streams, vectors = {}, {}
    for key, feature in info.features.items():
        if feature.dtype == "video":
            streams[key] = _stream(folder, key, features[key], int(info.fps))
        elif feature.dtype not in _NUMBER_TYPES or len(feature.shape) != 1 or not 0 < feature.shape[0] <= _WIDEST:
            what = f"{feature.dtype} of shape {list(feature.shape)}"
            raise UsageError(f"like: {key} of {folder} is {what}, and we write video and rows of numbers. {_REMOVE}")
        elif key not in _OWN_TYPES:
            vectors[key] = feature.dimension_names(key)
    # Only the names that stand in for missing ones depend on the key.
    unnamed = tuple(key for key, names in vectors.items() if names != info.features[key].dimension_names(""))
    version = info.codebase_version.removeprefix("v")
    return Template(version, int(info.fps), info.robot_type, features, streams, vectors, unnamed, _index_stats(folder))


def _index_stats(folder: Path) -> tuple[str, ...]:
    first = min(folder.glob("meta/episodes/*/*.parquet"), default=None)
    try:
        names = pq.read_schema(first).names if first else []
    except ValueError:
        raise UsageError(f"like: {first} is cut off or damaged. If it is being recorded, wait for the end.") from None
    return tuple(name.removeprefix("stats/index/") for name in names if name.startswith("stats/index/"))


def _stream(folder: Path, key: str, feature: dict[str, Any], fps: int) -> Stream:
    """Corrects what `feature` says of the encoder's settings, which the merge does not compare."""
    info = feature.get("info") or {}
    if info.get("is_depth_map") or info.get("video.is_depth_map") or info.get("has_audio"):
        raise UsageError(f"like: {key} of {folder} has depth or sound, which `like` does not write. {_REMOVE}")
    first = min((each for each in folder.glob("videos/*/*/*.mp4") if key in each.parts[-3:-1]), default=None)
    if first is None:
        raise UsageError(f"like: {folder} has no video of {key}, whose timing ours must match. Download all of it.")
    try:
        with open_video(Clip(first)) as (container, stream):
            codec, tick, packet = stream.codec_context, stream.time_base, next(container.demux(stream))
            kind, size = (codec.codec.canonical_name, codec.pix_fmt), (codec.height, codec.width)
            ticks, lead = 1 / (tick * fps) if tick else 0, (packet.pts or 0) - (packet.dts or 0)
    except BadEpisode as why:
        raise UsageError(f"like: in {folder}, {why} Download it again.") from None
    if kind not in (("av1", "yuv420p"), ("h264", "yuv420p")) or size[0] % 2 or size[1] % 2 or not ticks or ticks % 1:
        found = f"{kind[0]} in {kind[1]}, {size[0]}x{size[1]}, timed in {tick} s"
        wanted = f"AV1 or H.264 in yuv420p, with even sides and whole ticks at {fps} fps"
        raise UsageError(f"like: {key} of {folder} is {found}. We match {wanted}. {_ENCODE_AGAIN}")
    # At their quality, so that a policy cannot tell the two kinds of episode apart by the codec's marks.
    keyframe_every, crf = _stated(info, "video.g", 2, 1000), _stated(info, "video.crf", 30, 51)
    options = {"crf": str(crf), "g": str(keyframe_every), "preset": "superfast", "bf": "0"}
    ours = av1(keyframe_every, crf) if kind[0] == "av1" else Codec("libx264", "yuv420p", options)
    used = {"g": keyframe_every, "crf": crf, "fast_decode": 0, "extra_options": {}}
    used["preset"] = int(preset) if (preset := ours.options["preset"]).isdigit() else preset
    info.update({f"video.{name}": value for name, value in used.items() if f"video.{name}" in info})
    return Stream(size, ours, int(ticks), round(lead / ticks))


def _stated(info: dict[str, Any], key: str, lerobots_default: int, most: int) -> int:
    return int(info[key]) if type(info.get(key)) is int and 1 <= info[key] <= most else lerobots_default
