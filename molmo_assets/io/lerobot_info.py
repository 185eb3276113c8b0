"""`meta/info.json`: a LeRobot data set's features, its frame rate, and the patterns of its paths."""

import math
import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from molmo_assets.core.errors import UsageError
from molmo_assets.core.robots import UNKNOWN_ROBOT

INFO_FILE = "meta/info.json"
_VERSIONS = ("2.0", "2.1", "3.0")  # 2.0 differs from 2.1 only in its stats, which are not read.
_FIELD = re.compile(r"\{(episode_chunk|episode_index|chunk_index|file_index)(:0?\d{1,2}d)?\}|\{video_key\}")


def _inside_the_data_set(pattern: str) -> str:
    path = PurePosixPath(_FIELD.sub("0", pattern))
    if path.is_absolute() or ".." in path.parts or set("{}\0") & set(str(path)):
        raise ValueError("it is not one of LeRobot's patterns for a path inside the data set")
    return pattern


_PathPattern = Annotated[str, AfterValidator(_inside_the_data_set)]
_Key = Annotated[str, Field(pattern=r"^[^./\x00][^/\x00]*$")]


class Feature(BaseModel):
    dtype: str
    shape: tuple[int, ...]
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_colour_video(self) -> bool:
        facts = (self.info or {}) | (self.video_info or {})
        return self.dtype == "video" and not (facts.get("is_depth_map") or facts.get("video.is_depth_map"))

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))

    def dimension_names(self, key: str) -> tuple[str, ...]:
        """Its own, if it has one for each. Many data sets have none, or one word for the whole vector."""
        names, width = _words_in(self.names), math.prod(self.shape)
        if len(names) == len(set(names)) == width:
            return tuple(names)
        return tuple(f"{key.removeprefix('observation.')}_{place}" for place in range(width))


def _words_in(names: Any) -> list[str]:
    """They come as a list, as lists under headings such as `motors`, or as a mapping from name to place."""
    if isinstance(names, dict):
        are_places = all(isinstance(place, int) for place in names.values())
        return sorted(names, key=names.__getitem__) if are_places else _words_in(list(names.values()))
    if isinstance(names, list):
        return [word for each in names for word in _words_in(each)]
    return [names] if isinstance(names, str) else []


class Description(BaseModel):
    """What all episodes of a data set have in common."""

    fps: Annotated[float, Field(gt=0, le=10_000)]
    robot_type: str | None = None
    features: dict[_Key, Feature]

    @property
    def robot(self) -> str:
        """It may come to name a folder."""
        return re.sub(r"[^\w-]+", "_", self.robot_type or "") or UNKNOWN_ROBOT

    @property
    def video_keys(self) -> dict[str, str]:
        """By camera name."""
        keys = [key for key, feature in self.features.items() if feature.is_colour_video]
        names = [re.sub(r"^observation\.(images\.)?(?=\w)", "", key) for key in keys]
        uses = Counter(names)
        return {name if uses[name] == 1 else key: key for name, key in zip(names, keys, strict=True)}


class Info(Description):
    codebase_version: str
    chunks_size: Annotated[int, Field(gt=0)] = 1000
    splits: dict[str, Any] | None = None
    data_path: _PathPattern
    video_path: _PathPattern | None = None
    storage_format: str | None = None

    @classmethod
    def parse(cls, content: bytes, label: str) -> "Info":
        try:
            info = cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            problem = error.errors()[0]
            cause = ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
            raise UsageError(f"{label} is not as LeRobot 2.1 or 3.0 writes it ({cause}). Mend or restore it.") from None
        if info.codebase_version.lstrip("v") not in _VERSIONS:
            raise UsageError(
                f"{label} is of version {info.codebase_version}, but 2.1 and 3.0 are read. Convert it with LeRobot."
            )
        if info.storage_format not in (None, "lerobot"):
            raise UsageError(f"{label}: its rows are stored as {info.storage_format}. Use a copy with parquet files.")
        if not (info.video_keys and info.video_path):
            raise UsageError(
                f"{label} lists no colour videos, and pictures inside parquet files are not read. "
                "Make videos of them with `lerobot-edit-dataset --operation.type convert_image_to_video`."
            )
        return info

    @property
    def description(self) -> str:
        """As JSON. Unlike the file, it stays the same when episodes are added."""
        return self.model_dump_json(include=set(Description.model_fields))

    @property
    def shares_files(self) -> bool:
        return self.codebase_version.lstrip("v") == "3.0"

    def split_of(self, index: int) -> str:
        """An episode is for training unless another split names it: tools often leave `train` out of date."""
        for name, given in (self.splits or {}).items():
            ends = re.fullmatch(r"(\d+):(\d+)", str(given))
            if ends and name != "train" and re.fullmatch(r"\w+", name) and int(ends[1]) <= index < int(ends[2]):
                return name
        return "train"
