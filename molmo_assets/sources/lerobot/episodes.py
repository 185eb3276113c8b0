"""Makes an `Episode` of LeRobot's rows and videos. Row t has frame t, and the action that is taken from there."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from molmo_assets.core.episode import Camera, Episode, Scene
from molmo_assets.core.errors import BadEpisode, Reason, suggest
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.vectors import LazyVectors, Vectors
from molmo_assets.io.lerobot_info import Description
from molmo_assets.recipe.settings import Settings
from molmo_assets.sources.lerobot.metadata import Placement, metadata_at
from molmo_assets.sources.lerobot.rows import numbers_in, read_rows

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_SUCCESS = "next.success"
_DELTA = re.compile(r"(?<![a-z])delta(?![a-z])", re.IGNORECASE)
"""Nothing but a name, such as `delta_x` or our own `arm_delta_0`, says that an action is relative."""


class Roles(Settings):
    """Which features are the state and the action."""

    state: str = "observation.state"
    action: str = "action"

    def lack(self, description: Description) -> str | None:
        offered = [key for key in numeric_columns(description) if key not in _BOOKKEEPING]
        for role, key in self.model_dump().items():
            if key not in offered:
                return f"has no feature '{key}'. Name its {role} in `source.options.{role}`. {suggest(key, offered)}"
        return None


@dataclass(frozen=True)
class StoredEpisode:
    root: Path
    """The folder that the placement's paths start from."""
    description: Description
    placement: Placement
    rows: pa.Table
    tasks: Mapping[int, str]


def numeric_columns(description: Description) -> list[str]:
    return list(dict.fromkeys([*_BOOKKEEPING, *(key for key, each in description.features.items() if each.is_numeric)]))


def in_data_set(root: Path, index: int) -> StoredEpisode:
    metadata = metadata_at(root)
    placement = metadata.episode(index)
    rows = read_rows(root / placement.rows, index, numeric_columns(metadata.info), placement.rows)
    return StoredEpisode(root, metadata.info, placement, rows, metadata.tasks)


def episode_of(stored: StoredEpisode, ref: EpisodeRef, roles: Roles) -> Episode:
    description, placement, rows = stored.description, stored.placement, stored.rows
    if lack := roles.lack(description):
        raise BadEpisode(Reason.ACTIONS_MISSING, f"its data set {lack}")
    if len(rows) != placement.length:
        sentence = f"{placement.rows} holds {len(rows)} rows of it, but its metadata gives {placement.length}."
        raise BadEpisode(Reason.LENGTH_MISMATCH, sentence)
    tasks = _tasks_of(stored)
    warnings = _losses(description, roles, tasks)

    def vectors(key: str, *, is_action: bool = False) -> Vectors:
        feature = description.features[key]
        values = numbers_in(rows, key, math.prod(feature.shape))
        names = feature.dimension_names(key)
        return Vectors(values, names, is_relative=is_action and any(map(_DELTA.search, names)), warnings=warnings)

    others = [key for key in numeric_columns(description) if key not in (roles.state, roles.action)]
    states = {"joints": roles.state} | {key: key for key in others if key.startswith("observation.")}
    actions = {"joint_pos": roles.action} | {key: key for key in others if key.startswith("action.")}
    has_success = _SUCCESS in rows.column_names and len(rows) > 0
    return Episode(
        ref=ref,
        frames=range(len(rows)),
        cameras={
            name: Camera(name, stored.root / video.path, stretch=video.stretch)
            for name, video in placement.videos.items()
        },
        states=LazyVectors({name: partial(vectors, key) for name, key in states.items()}),
        actions=LazyVectors({name: partial(vectors, key, is_action=True) for name, key in actions.items()}),
        robot=description.robot,
        scene=Scene(instruction=next(iter(tasks), None), step_ms=1000 / description.fps, stated_fps=description.fps),
        success=bool(numbers_in(rows, _SUCCESS)[-1, 0] > 0) if has_success else None,
    )


def task_indexes(rows: pa.Table) -> list[float]:
    """In the order in which they first occur."""
    return list(dict.fromkeys(numbers_in(rows, "task_index")[:, 0].tolist()))


def _tasks_of(stored: StoredEpisode) -> list[str]:
    for index in (indexes := task_indexes(stored.rows)):
        if index not in stored.tasks:
            raise BadEpisode(Reason.ROW_UNREADABLE, f"its task_index {index:g} is not in the data set's list of tasks.")
    return [stored.tasks[int(index)] for index in indexes]


def _losses(description: Description, roles: Roles, tasks: list[str]) -> tuple[str, ...]:
    """What an export of the episode will lack."""
    kept = {*_BOOKKEEPING, _SUCCESS, roles.state, roles.action, *description.video_keys.values()}
    others = [key for key in description.features if key not in kept]
    losses = [f"Of the source's features, these are not exported as they are: {', '.join(others)}."] * bool(others)
    return (*losses, *["An episode whose task changes on the way has its first task throughout."] * (len(tasks) > 1))
