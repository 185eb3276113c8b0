"""A recipe's keys, as typed settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    StrictStr,
    ValidationError,
    model_validator,
)
from typing_extensions import Self

from molmo_assets.core.errors import UsageError, suggest
from molmo_assets.core.keys import ActionKey, DecoderName, VideoCheck
from molmo_assets.core.plugins import PluginGroup, reference_to
from molmo_assets.core.robots import MOVE_GROUPS
from molmo_assets.core.user_code import UserCode
from molmo_assets.recipe.values import (
    Borders,
    Bytes,
    Cameras,
    Choice,
    ColumnName,
    Count,
    LeRobotVersion,
    Many,
    Name,
    OnOrOff,
    Pairs,
    Parts,
    RepoId,
    Seed,
    Size,
    Some,
    Text,
    Whole,
    cameras_for,
    plugin_named,
)

_ASSET_NAMES = {
    "catalog",
    "downloaded",
    "hub_snapshot",
    "manifest",
    "scouted",
    "selection",
    "trajectory_index",
    "validation_mask",
}
TrustedMasks = Literal["shipped", "rejections", "all"]
"""Whether a mask that `validate` wrote is ignored, rejects episodes, or also spares the rest a decode."""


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


class SourceSettings(Settings):
    repo: RepoId | None = None
    folder: Path | None = None
    local_dir: Path | None = None
    catalog: Annotated[StrictStr, Field(min_length=1)] | None = None
    format: Choice[Annotated[StrictStr, plugin_named("sources")]] = "molmobot"
    options: dict[str, JsonValue] = {}
    revision: Annotated[StrictStr, Field(min_length=1)] = "main"
    configs: Some[StrictStr] | None = None
    splits: Some[StrictStr] = ("train",)
    parts: Parts | None = None
    max_shards: Count | None = None
    poll_seconds: Count = 30
    settle_seconds: Whole = 60
    robot: Choice[Name] | None = None
    licence: Text | None = None
    credit: Text | None = None

    @property
    def chosen_configs(self) -> tuple[str, ...] | None:
        return self.configs or (tuple(self.parts) if isinstance(self.parts, dict) else None)

    def parts_of(self, config: str) -> tuple[int, ...] | None:
        return self.parts.get(config) if isinstance(self.parts, dict) else self.parts

    def changed(self, *, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
        """A saved catalog spares work, and changes no result."""
        return super().changed(leave_out=(*leave_out, "catalog"))

    def identity(self) -> dict[str, Any]:
        """The keys that say which data it is."""
        return self.changed(leave_out=("local_dir", "poll_seconds", "settle_seconds", "robot", "licence", "credit"))

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.repo is None) == (self.folder is None):
            raise ValueError("give exactly one of 'repo' and 'folder'.")
        if self.catalog and self.folder:
            raise ValueError("catalog: a saved catalog describes a `repo`. A `folder` is scouted in place.")
        if self.local_dir and self.folder:
            raise ValueError("local_dir: it holds files of a `repo`. Give that in place of `folder`.")
        for config in self.parts if isinstance(self.parts, dict) and self.configs else ():
            if config not in (self.configs or ()):
                raise ValueError(f"parts: '{config}' is not among `configs`. Add it there, or leave `configs` out.")
        return self


class Holdout(Settings):
    by: Choice[StrictStr]
    share: Annotated[float, Field(strict=True, gt=0, lt=1)] = 0.1


class Select(Settings):
    where: StrictStr | None = None
    episodes: Count | None = None
    seed: Seed = 0
    per_house: Count = 2
    commercial_only: StrictBool = False
    from_: Path | None = Field(default=None, alias="from")
    balance: Choice[StrictStr] | None = None
    holdout: Holdout | None = None
    rare: StrictBool = False

    @property
    def is_used(self) -> bool:
        return self.where is not None or self.has_picks or self.commercial_only or self.holdout is not None

    @property
    def has_picks(self) -> bool:
        """Whether the asset `selection` chooses, from all shards at once."""
        return self.episodes is not None or self.from_ is not None

    @property
    def grouping_columns(self) -> dict[str, str]:
        """By the key that names it."""
        named = {"select.balance": self.balance, "select.holdout.by": self.holdout.by if self.holdout else None}
        return {key: column for key, column in named.items() if column is not None}

    def changed(self, *, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
        changed = super().changed(leave_out=(*leave_out, "rare"))  # It says how long to look, not what to choose.
        return {key.rstrip("_"): value for key, value in changed.items()}

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        for key in self.changed(leave_out=("from_", "seed", "holdout")) if self.from_ else ():
            raise ValueError(f"`from` names the episodes, so `{key}` would not be followed. Remove one of the two.")
        if self.balance is not None and self.episodes is None:
            raise ValueError("`balance` shares out `episodes`, which is not given. Add it.")
        return self


class Validation(Settings):
    video: Choice[VideoCheck] = "full"
    visibility: Pairs = ()
    min_steps: Annotated[Whole, Field(ge=3)] = 3
    max_invalid: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None


class Compute(Settings):
    executor: Choice[Literal["local", "ray"]] = "local"
    workers: Count | None = None
    decoder: Choice[DecoderName] = "auto"
    address: StrictStr | None = None
    cpus: Annotated[float, Field(strict=True, ge=0.01, allow_inf_nan=False)] = 1.0
    gpus: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None
    downloads: Annotated[Count, Field(le=1000)] = 2
    shards: Annotated[Count, Field(le=64)] | None = None


class Latents(Settings):
    vae: StrictStr = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    text_encoder: StrictStr = "google/umt5-xxl"
    only: StrictBool = False
    batch: Count = 4


class Export(Settings):
    format: Choice[Annotated[StrictStr, plugin_named("formats")]]
    name: Name
    cameras: Cameras | None = None
    action: Choice[ActionKey] = "joint_pos"
    state: Choice[Literal["joints", "end_effector", "aligned"]] = "joints"
    samples_per_file: Count = 100
    group_by: Many[Choice[Literal["robot", "task", "fps", "cameras"]]] = ()
    frame_stride: Count = 1
    resize: Size | None = None
    crop: Borders | None = None
    depth: StrictBool = False
    video: Choice[Literal["copy", "transcode"]] = "copy"
    to: Annotated[StrictStr, Field(min_length=1)] | None = None
    private: StrictBool = True
    latents: Annotated[Latents | None, OnOrOff] = None
    buffer: Choice[Text] = "-1"
    horizon: Annotated[Count, Field(le=10_000)] = 16
    lowdim: StrictBool = False
    quality: Annotated[Count, Field(le=100)] = 90
    check_resolution: Size | None = None
    seed: Seed = 0
    layout: Choice[Literal["shards", "folder", "action"]] = "shards"
    version: LeRobotVersion | None = None
    preset: Choice[Literal["groot", "openpi"]] | None = None
    features: Many[Choice[Literal["intrinsics", "poses", "end_effector", "phase"]]] = ()
    like: Path | None = None
    map: dict[StrictStr, JsonValue] = {}
    options: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_format(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"format": given}
        if isinstance(given, dict) and given.get("name") is None:
            name = str(given.get("format")).lower()
            return given | {"name": name if re.fullmatch(r"[a-z0-9]+([_-][a-z0-9]+)*", name) else "export"}
        return given

    @model_validator(mode="before")
    @classmethod
    def _encoded_if_read_at_random(cls, given: Any) -> Any:
        fields = {"format": given} if isinstance(given, str) else given
        if isinstance(fields, dict) and fields.get("video") is None:
            format, layout = (str(fields.get(key)).lower() for key in ("format", "layout"))
            return fields | {"video": "transcode"} if format == "lerobot" or layout == "action" else given
        return given

    @property
    def shards_asset(self) -> str:
        return f"{self.name}_shards"


class Use(BaseModel):
    """A transform: a built-in's or a plug-in's name, or `module:function`. Its other keys are its arguments."""

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, JsonValue]
    group: ClassVar[PluginGroup] = "transforms"
    use: StrictStr

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_bare_name(cls, given: Any) -> Any:
        return {"use": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _can_be_looked_for(self) -> Self:
        if ":" not in self.use:
            try:
                reference_to(self.group, self.use)
            except ValueError as error:
                raise ValueError(f"{error} For a function of your own, write module:function.") from None
        elif not all(word.isidentifier() for word in self.use.replace(":", ".", 1).split(".")):
            raise ValueError(f"'{self.use[:80]}' is not module:function. Write my_code:trim for trim in my_code.py.")
        return self

    def code(self, folder: Path | None) -> UserCode:
        if ":" in self.use:
            return UserCode.find(self.use, folder, self.model_extra)
        return UserCode.find(reference_to(self.group, self.use), None, self.model_extra)


class ColumnUse(Use):
    group: ClassVar[PluginGroup] = "columns"


def _named_after_their_functions(given: Any) -> Any:
    """`columns: [jerk, retries]`"""
    is_list_of_names = isinstance(given, list) and all(isinstance(each, str) for each in given)
    return {each.rpartition(":")[2].lower(): each for each in given} if is_list_of_names else given


class Recipe(Settings):
    name: Name
    source: SourceSettings
    select: Select = Select()
    cameras: Cameras | None = None
    validation: Validation = Field(default=Validation(), alias="validate")
    keep_raw: StrictBool = True
    disk_budget: Bytes | None = None
    schedule: StrictStr | None = None
    compute: Compute = Compute()
    exports: Many[Export] = ()
    transforms: Many[Use] = ()
    columns: Annotated[dict[ColumnName, ColumnUse], BeforeValidator(_named_after_their_functions)] = {}
    code_folder: Path | None = None
    file: Path | None = Field(default=None, exclude=True)
    """Where the recipe was read from, for messages. It is not a key."""

    @model_validator(mode="after")
    def _exports_have_names_of_their_own(self) -> Self:
        taken = _ASSET_NAMES | ({"columns"} if self.columns else set())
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
    def exports_depth(self) -> bool:
        return any(export.depth for export in self.exports)

    @property
    def label(self) -> str:
        return str(self.file or f"recipe {self.name}")


def identifier(name: str) -> str:
    """A name as Dagster and a case-blind file system see it."""
    return name.replace("-", "_").lower()


def options_of(model: type[BaseModel], given: Mapping[str, Any], key: str) -> BaseModel:
    """A plug-in's own options. A key that it does not know is refused, whatever its model would do."""
    for name in given.keys() - model.model_fields.keys():
        raise UsageError(f"{key}.{name}: unknown key. {suggest(name, model.model_fields)}")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{'.'.join(map(str, (key, *problem['loc'])))}: {problem['msg']}.") from None
