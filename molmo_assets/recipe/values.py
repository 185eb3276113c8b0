"""The kinds of value in a recipe, each from the ways in which people write it."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Discriminator,
    Field,
    StrictInt,
    StrictStr,
    Tag,
)

from molmo_assets.core.errors import suggest
from molmo_assets.core.keys import REPO_ID
from molmo_assets.core.plugins import PluginGroup, reference_to
from molmo_assets.core.robots import MOVE_GROUPS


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
    number = str(value).lower().removeprefix("v")
    return number + ".0" * (number == "3")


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


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _plain_size(value: Any) -> Any:
    """pydantic reads as far as it can, and would take `1,500 GB` for one byte."""
    if isinstance(value, str) and "," in value:
        raise ValueError(f"the comma in '{value[:40]}' can be read in two ways. Write 1500GB, or 1.5GB.")
    if not re.fullmatch(r"\s*\d{0,18}\.?\d{1,18}\s*[a-zA-Z]*\s*", str(value)):
        raise ValueError(f"'{str(value)[:40]}' is not a size. Write a number and a unit, as in 50GB.")
    return value


def plugin_named(group: PluginGroup) -> AfterValidator:
    def known(name: str) -> str:
        reference_to(group, name)
        return name

    return AfterValidator(known)


def _column_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", name):
        raise ValueError(f"'{name[:70]}' cannot name a column. Use lower-case letters, digits and '_', a letter first.")
    return name


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


ANY_ROBOT = "*"
_T = TypeVar("_T")
Some = Annotated[tuple[_T, ...], BeforeValidator(_as_list), AfterValidator(_some_and_distinct)]
Name = Annotated[StrictStr, AfterValidator(_usable_name)]
Choice = Annotated[_T, BeforeValidator(_lower_case)]
"""One of some fixed words, in any letter case."""
Whole = Annotated[StrictInt, Field(ge=0, le=10**9)]
Count = Annotated[Whole, Field(ge=1)]
Parts = Annotated[
    Annotated[Some[Whole], Tag("[list]")] | Annotated[dict[StrictStr, Some[Whole]], Field(min_length=1), Tag("[map]")],
    Discriminator(lambda given: "[map]" if isinstance(given, dict) else "[list]"),
]
"""For every config, or by config."""
Bytes = Annotated[ByteSize, Field(gt=0, le=10**18), BeforeValidator(_plain_size)]
ColumnName = Annotated[StrictStr, AfterValidator(_column_name)]
Size = Annotated[tuple[int, int], BeforeValidator(_size)]
"""Height and width."""
Borders = Annotated[tuple[int, int, int, int], BeforeValidator(_borders)]
"""Top, bottom, left and right."""
Many = Annotated[tuple[_T, ...], BeforeValidator(_as_list)]
Pairs = Annotated[tuple[tuple[StrictStr, StrictStr], ...], BeforeValidator(_pairs)]
RepoId = Annotated[StrictStr, AfterValidator(_repo_id)]
Seed = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Text = Annotated[StrictStr, BeforeValidator(_as_text)]
LeRobotVersion = Annotated[Literal["3.0", "2.1"], BeforeValidator(_version)]
OnOrOff = BeforeValidator(_on_or_off)
"""For a group of keys that `true` switches on with its defaults."""
Cameras = Annotated[dict[str, Some[StrictStr]], BeforeValidator(_cameras_by_robot)]
"""Camera names by robot; a plain list stands under `ANY_ROBOT`."""


def cameras_for(cameras: Cameras | None, robot: str | None) -> tuple[str, ...] | None:
    """The cameras chosen for a robot; None means all of them."""
    return cameras.get(robot or ANY_ROBOT, cameras.get(ANY_ROBOT)) if cameras else None
