"""The data set that `like` names, as far as LeRobot's merge compares it with another."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.formats.lerobot import schema
from molmo_assets.video.container import open_video
from molmo_assets.video.encode import Codec, av1
from molmo_assets.video.types import Clip

_INFO_FILE = "meta/info.json"
_OWN_TYPES = {"timestamp": "float32", **dict.fromkeys(schema.INDEX_COLUMNS, "int64")}
FLOAT_TYPES = ("float32", "float64")
_NUMBER_TYPES = (*FLOAT_TYPES, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_REMOVE = "Drop it from a copy of that data set, with `lerobot-edit-dataset --operation.type remove_feature`."
_ENCODE_AGAIN = "Encode that data set again, with `lerobot-edit-dataset --operation.type reencode_videos`."


class _Feature(BaseModel, extra="allow"):
    dtype: str
    shape: list[Annotated[int, Field(ge=1, le=10_000)]]
    names: list[Any] | dict[str, Any] | None = None
    info: dict[str, Any] | None = None


class _Info(BaseModel):
    codebase_version: str
    fps: Annotated[int, Field(ge=1, le=1000)]
    robot_type: str | None = None
    features: dict[Annotated[str, Field(pattern=r"^[^/\x00.][^/\x00]*$")], _Feature]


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

    @property
    def fingerprint(self) -> str:
        """Recording more episodes there does not change it."""
        return fingerprint(asdict(self))

    @property
    def vectors(self) -> dict[str, tuple[str, ...]]:
        """By feature, the names of its dimensions. One without usable names has its places for names."""
        return {key: _names(each) for key, each in self.features.items() if key not in {*self.streams, *_OWN_TYPES}}


def read_template(folder: Path) -> Template:
    """Its error starts with the recipe's key."""
    try:
        return _parse(folder, (folder / _INFO_FILE).read_bytes())
    except OSError as error:
        remedy = "Give the folder of a LeRobot data set. One on the hub has to be downloaded first."
        raise UsageError(f"like: {folder / _INFO_FILE}: {error.strerror}. {remedy}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        raise UsageError(f"like: {folder / _INFO_FILE}: {cause}. Give a data set that LeRobot can open.") from None


@lru_cache(8)
def _parse(folder: Path, content: bytes) -> Template:
    info = _Info.model_validate_json(content)
    features = {key: each.model_dump(exclude_unset=True) for key, each in info.features.items()}
    for key, dtype in _OWN_TYPES.items():
        if features.get(key, {}).get("dtype") != dtype:
            raise UsageError(f"like: {folder} has no {dtype} feature {key}. Give a data set that LeRobot wrote.")
    streams = {}
    for key, feature in features.items():
        if feature["dtype"] == "video":
            streams[key] = _stream(folder, key, feature, info.fps)
        elif feature["dtype"] == "image":
            remedy = "Convert that data set, with `lerobot-edit-dataset --operation.type convert_image_to_video`."
            raise UsageError(f"like: {key} of {folder} is stored as single pictures, and we write video. {remedy}")
        elif feature["dtype"] not in _NUMBER_TYPES or len(feature["shape"]) != 1:
            what = f"{feature['dtype']} of shape {feature['shape']}"
            raise UsageError(f"like: {key} of {folder} is {what}, and we write rows of numbers. {_REMOVE}")
    if not streams:
        raise UsageError(f"like: {folder} has no video. Give a data set with a camera.")
    return Template(info.codebase_version.removeprefix("v"), info.fps, info.robot_type, features, streams)


def _names(feature: dict[str, Any]) -> tuple[str, ...]:
    names, (width,) = feature.get("names") or [], feature["shape"]
    if isinstance(names, dict):  # As in {"motors": [...]}.
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    is_usable = len({str(name) for name in names}) == len(names) == width
    return tuple(map(str, names if is_usable else range(width)))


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
