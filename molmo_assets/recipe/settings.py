"""A recipe's keys, as typed settings."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    model_validator,
)

from molmo_assets.errors import suggest
from molmo_assets.keys import ActionKey
from molmo_assets.robots import MOVE_GROUPS

REPO_ID = r"\w[\w.-]*/\w[\w.-]*"
_SHARD_STAGES = ("manifest", "scouted", "downloaded", "validation_mask", "trajectory_index")
_ASSET_NAMES = ("hub_snapshot", "selection", *_SHARD_STAGES, "catalog")

VideoCheck = Literal["structure", "sampled", "full"]
TrustedMasks = Literal["shipped", "rejections", "all"]
"""Whether a mask that `validate` wrote is ignored, rejects episodes, or also spares the rest a decode."""
DecoderName = Literal["auto", "pyav", "decord", "decord-gpu", "nvdec"]
FormatName = Literal["cosmos", "webdataset", "radym", "lerobot"]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _some_and_distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise ValueError("the list is empty. Name at least one, or leave the key out.")
    return tuple(dict.fromkeys(values))


def _usable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError(f"'{name}' cannot name a folder and an asset. Use up to 64 letters, digits, '_' and '-'.")
    if re.search(r"[_-]([_-]|$)", name):
        raise ValueError(
            f"'{name}' could clash with another asset's name. Put a letter or digit after each '_' and '-'."
        )
    return name


def _repo_id(repo: str) -> str:
    if not re.fullmatch(REPO_ID, repo):
        raise ValueError(f"'{repo}' is not a repo id. Write owner/name, as in allenai/molmobot-data.")
    return repo


def _size(value: Any) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"(-1|[1-9]\d{0,3})\s*x\s*(-1|[1-9]\d{0,3})", text.strip().lower())
    sides = (int(match[1]), int(match[2])) if match else (-1, -1)
    if sides == (-1, -1) or any(side % 2 for side in sides if side > 0):
        raise ValueError(f"'{text[:40]}' is not a size. Write even HEIGHTxWIDTH, as in 320x576; one side may be -1.")
    return sides


def _borders(value: Any) -> list[int]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not re.fullmatch(r"\d{1,4}(, ?\d{1,4}){3}", text):
        raise ValueError(f"'{text[:40]}' is not a crop. Write the pixels to cut from top, bottom, left and right.")
    return [int(side) for side in text.split(",")]


def _on_or_off(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


def _version(value: Any) -> Any:
    return str(value).removeprefix("v") + ".0" * (str(value).removeprefix("v") == "3")


def _pairs(value: Any) -> Any:
    is_one_pair = isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
    pairs = [value] if is_one_pair else _as_list(value)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("write pairs of camera and object, as in [[head_camera, pickup_obj]].")
    return pairs


def _cameras_by_robot(value: Any) -> Any:
    if not isinstance(value, dict):
        return {ANY_ROBOT: value}
    for robot in value:
        if str(robot).lower() not in (*MOVE_GROUPS, ANY_ROBOT):
            raise ValueError(f"'{robot}' is not a robot. {suggest(str(robot), MOVE_GROUPS)}")
    return {robot.lower(): names for robot, names in value.items()}


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


ANY_ROBOT = "*"
_T = TypeVar("_T")
Some = Annotated[tuple[_T, ...], BeforeValidator(_as_list), AfterValidator(_some_and_distinct)]
Name = Annotated[StrictStr, AfterValidator(_usable_name)]
Count = Annotated[StrictInt, Field(ge=1)]
Size = Annotated[tuple[int, int], BeforeValidator(_size)]
"""Height and width."""
Cameras = Annotated[dict[str, Some[StrictStr]], BeforeValidator(_cameras_by_robot)]
"""Camera names by robot; a plain list stands under `ANY_ROBOT`."""


def cameras_for(cameras: Cameras | None, robot: str | None) -> tuple[str, ...] | None:
    """The cameras chosen for a robot; None means all of them."""
    return cameras.get(robot or ANY_ROBOT, cameras.get(ANY_ROBOT)) if cameras else None


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {key: value for key, value in given.items() if value is not None or key not in known}

    def changed(self, *, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
        """The keys that differ from their defaults, so that a new key alters no fingerprint."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(leave_out))


class Source(Settings):
    repo: Annotated[StrictStr, AfterValidator(_repo_id)] | None = None
    folder: Path | None = None
    format: Literal["molmobot", "radym"] = "molmobot"
    revision: Annotated[StrictStr, Field(min_length=1)] = "main"
    configs: Some[StrictStr] | None = None
    splits: Some[StrictStr] = ("train",)
    parts: Some[Annotated[StrictInt, Field(ge=0)]] | None = None
    max_shards: Count | None = None
    poll_seconds: Count = 30
    settle_seconds: Annotated[StrictInt, Field(ge=0)] = 60

    def identity(self) -> dict[str, Any]:
        """The keys that say which data it is."""
        return self.changed(leave_out=("poll_seconds", "settle_seconds"))

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.repo is None) == (self.folder is None):
            raise ValueError("give exactly one of 'repo' and 'folder'.")
        return self


class Select(Settings):
    where: StrictStr | None = None
    episodes: Count | None = None
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)] = 0
    per_house: Count = 2
    commercial_only: StrictBool = False

    @property
    def is_used(self) -> bool:
        return self.where is not None or self.episodes is not None or self.commercial_only


class Validation(Settings):
    video: VideoCheck = "full"
    visibility: Annotated[tuple[tuple[StrictStr, StrictStr], ...], BeforeValidator(_pairs)] = ()
    min_steps: Annotated[StrictInt, Field(ge=3)] = 3
    max_invalid: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None


class Compute(Settings):
    executor: Literal["local", "ray"] = "local"
    workers: Count | None = None
    decoder: DecoderName = "auto"
    address: StrictStr | None = None
    cpus: Annotated[float, Field(strict=True, ge=0.01, allow_inf_nan=False)] = 1.0
    gpus: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None
    downloads: Count = 2


class Latents(Settings):
    vae: StrictStr = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    text_encoder: StrictStr = "google/umt5-xxl"
    only: StrictBool = False
    batch: Count = 4


class Export(Settings):
    format: FormatName
    name: Name
    cameras: Cameras | None = None
    action: ActionKey = "joint_pos"
    state: Literal["joints", "end_effector"] = "joints"
    samples_per_file: Count = 100
    group_by: Annotated[tuple[Literal["robot", "fps", "cameras"], ...], BeforeValidator(_as_list)] = ()
    frame_stride: Count = 1
    resize: Size | None = None
    crop: Annotated[tuple[int, int, int, int], BeforeValidator(_borders)] | None = None
    depth: StrictBool = False
    video: Literal["copy", "transcode"] = "copy"
    to: Annotated[StrictStr, Field(min_length=1)] | None = None
    latents: Annotated[Latents | None, BeforeValidator(_on_or_off)] = None
    buffer: Annotated[StrictStr, BeforeValidator(_as_text)] = "-1"
    horizon: Annotated[Count, Field(le=10_000)] = 16
    lowdim: StrictBool = False
    quality: Annotated[Count, Field(le=100)] = 90
    check_resolution: Size | None = None
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)] = 0
    layout: Literal["shards", "folder"] = "shards"
    version: Annotated[Literal["3.0", "2.1"], BeforeValidator(_version)] | None = None
    preset: Literal["groot"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_format(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"format": given}
        if isinstance(given, dict) and given.get("name") is None:
            known = given.get("format") in get_args(FormatName)
            return given | {"name": given["format"] if known else "export"}
        return given

    @property
    def shards_asset(self) -> str:
        return f"{self.name}_shards"


class Recipe(Settings):
    name: Name
    source: Source
    select: Select = Select()
    cameras: Cameras | None = None
    validation: Validation = Field(default=Validation(), alias="validate")
    keep_raw: StrictBool = True
    disk_budget: Annotated[ByteSize, Field(gt=0)] | None = None
    schedule: StrictStr | None = None
    compute: Compute = Compute()
    exports: Annotated[tuple[Export, ...], BeforeValidator(_as_list)] = ()
    file: Path | None = Field(default=None, exclude=True)
    """Where the recipe was read from, for messages. It is not a key."""

    @model_validator(mode="after")
    def _exports_have_names_of_their_own(self) -> Self:
        taken = set(_ASSET_NAMES)
        for index, export in enumerate(self.exports):
            names = {identifier(export.name), identifier(export.shards_asset), identifier(f"{export.name}_verify")}
            if names & taken:
                raise ValueError(
                    f"exports[{index}].name: '{export.name}' is taken by another export or asset. "
                    "Give this export a name of its own."
                )
            taken |= names
        return self

    @model_validator(mode="after")
    def _exports_use_validated_cameras(self) -> Self:
        for index, export in enumerate(self.exports):
            for robot in MOVE_GROUPS:
                fetched = cameras_for(self.cameras, robot)
                for name in cameras_for(export.cameras, robot) or ():
                    if fetched is not None and name not in fetched:
                        raise ValueError(
                            f"exports[{index}].cameras: '{name}' is not among the recipe's own cameras. "
                            f"{suggest(name, fetched)}"
                        )
        return self

    @property
    def shard_stages(self) -> tuple[str, ...]:
        """The assets that every shard passes in turn, before its exports."""
        return tuple(stage for stage in _SHARD_STAGES if stage != "scouted" or self.select.is_used)

    @property
    def label(self) -> str:
        return str(self.file or f"recipe {self.name}")


def identifier(name: str) -> str:
    """A name as Dagster and a case-blind file system see it."""
    return name.replace("-", "_").lower()
