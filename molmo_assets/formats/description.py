"""What every export says about itself, whatever its format."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from molmo_assets.catalog.tables import EPISODES
from molmo_assets.io.parquet import described, read_table

EPISODES_FILE = "episodes.parquet"
PER_PIXEL_KEYS = ("depth", "mask", "flow")
"""Only some Cosmos samples have these. A folder's name says which, since the reader pairs tars by position."""

CONVENTIONS = {
    "alignment": "the action at time t is the one taken from frame t; an episode of T frames has T - 2 actions",
    "intrinsics": "in the exported pixels, with the picture's top left corner at (0, 0)",
    "camera_axes": "OpenCV: x right, y down, z forward",
    "units": "metres and radians, and grippers as stored; a depth of 0 means no reading",
    "missing_groups": "a move group without a command has that step's target, or for relative actions does not move",
    "quaternions": "their sign does not jump within an episode",
}

_MEANINGS = {
    "units": (
        r"gripper.*_closure(_|$)|^gripper_position_",
        "joints and poses are as stored, in metres and radians unless the source has others; grippers go from 0, "
        "which is open, to 1, which is closed; a depth of 0 means no reading",
    ),
    "deltas": (
        r"_delta(_|$)",
        "an action with `delta` in its name is the target less the measured position at its own step, and a rotation "
        "is R_target R_hand^T, in the base's frame; the other actions are absolute",
    ),
    "rotations": (r"_r00$", "r00 to r12 are the first two rows of a rotation matrix; the third is their cross product"),
}
"""What the names that transforms and presets give to dimensions stand for."""

_FROM_CATALOG = "episode_id config split part house batch traj shard_id robot instruction success steps fps"
_OWN = described(
    ("filled_rows", pa.int64(), "how many actions lacked a move group"),
    ("episode_index", pa.int64(), "its number, in a format that has them"),
    ("group", pa.string(), "the folder that group_by chose"),
    ("keys", pa.list_(pa.string()), "its samples' keys"),
    ("files", pa.list_(pa.string()), "the file that holds each of those samples"),
)
EXPORTED_EPISODES = pa.schema([*map(EPISODES.field, _FROM_CATALOG.split()), *_OWN], metadata=_OWN.metadata)

TRANSFORMED_EPISODES = EXPORTED_EPISODES.append(EPISODES.field("frames"))
"""For episodes whose number of actions does not follow from `steps`, as CONVENTIONS has it."""
STATED_LENGTHS = {
    "alignment": "the action at time t is the one taken from frame t",
    "frames": "in episodes.parquet, `frames` counts an episode's actions and `steps` its frames, before any stride",
}


def meanings_of(groups: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Conventions that add to CONVENTIONS or replace some. They follow from the names, and so are never stale."""
    names = [name for group in groups for name in (*group["action_names"], *group["state_names"])]
    return {key: text for key, (mark, text) in _MEANINGS.items() if any(re.search(mark, name) for name in names)}


def read_exported_episodes(path: Path) -> list[dict[str, Any]]:
    """Each with `frames`."""
    return [row | {"frames": frames_of(row)} for row in read_table(path).to_pylist()]


def read_frames(path: Path) -> list[int]:
    column = "frames" if "frames" in pq.read_schema(path).names else "steps"
    return [frames_of({column: count}) for count in read_table(path, [column])[column].to_pylist()]


def frames_of(episode: dict[str, Any]) -> int:
    """Before any stride. The first release did not store it."""
    return int(episode["frames"] if "frames" in episode else episode["steps"] - 2)
