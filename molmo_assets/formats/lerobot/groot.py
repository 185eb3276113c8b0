"""GR00T: its DROID embodiment for Franka, and `meta/modality.json` for any robot."""

import hashlib
import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from molmo_assets.core.vectors import Vectors
from molmo_assets.formats import droid
from molmo_assets.formats.lerobot import schema

VIDEO_KEYS = {
    droid.WRIST: f"{schema.IMAGES}wrist_left",
    droid.EXTERIOR_1: f"{schema.IMAGES}exterior_1_left",
    droid.EXTERIOR_2: f"{schema.IMAGES}exterior_2_left",
}
OWN_STATS = "meta/relative_stats.json"
"""GR00T writes it on first use, and never notices that episodes have come or gone."""
_NAMES = (
    *(f"eef_9d_{axis}" for axis in ("x", "y", "z", "r00", "r01", "r02", "r10", "r11", "r12")),
    droid.GRIPPER_NAME,
    *droid.JOINT_NAMES,
)
_FLANGE_FROM_HAND = np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])
"""The pre-trained model names the hand's axes in its own way."""


def vectors(joints: Vectors, closed: float) -> Vectors:
    """A state or an action: position, the rotation's first two rows, the gripper, and 7 joints."""
    values = droid.joints_and_gripper(joints, closed)
    poses = droid.flange_poses(values[:, :7])
    rows = (poses[:, :2, :3] @ _FLANGE_FROM_HAND).reshape(-1, 6)
    columns = np.hstack([poses[:, :3, 3], rows, values[:, 7:], values[:, :7]])
    return Vectors(columns, _NAMES, filled_rows=joints.filled_rows)


def documents(features: Mapping[str, Any], stats: Mapping[str, Any]) -> dict[str, Any]:
    roles = {key: role for role, key in VIDEO_KEYS.items()}
    videos = (key for key, feature in features.items() if feature["dtype"] == "video")
    modality = {
        "state": _slices(features[schema.STATE]["names"]),
        "action": _slices(features[schema.ACTION]["names"]),
        "video": {roles.get(key, key.removeprefix(schema.IMAGES)): {"original_key": key} for key in videos},
        "annotation": {
            name: {"original_key": "task_index"} for name in ("language.language_instruction", "human.task_description")
        },
    }
    # GR00T would rewrite stats that hold anything else, or that lack its marks.
    floats = {key: feature for key, feature in features.items() if feature["dtype"] == "float32"}
    marks = {key: _mark(key, feature) for key, feature in floats.items()}
    return {
        "meta/modality.json": modality,
        "meta/stats.json": {key: stats[key] for key in floats} | {"__fingerprints__": marks},
    }


def training_command(robot: str) -> str:
    embodiment = "OXE_DROID_RELATIVE_EEF_RELATIVE_JOINT"
    if robot != "franka":
        embodiment = "NEW_EMBODIMENT --modality-config-path YOUR_CONFIG.py"
    return (
        'uv run bash examples/finetune.sh --base-model-path nvidia/GR00T-N1.7-3B --dataset-path "$DATA" '
        f"--embodiment-tag {embodiment} --output-dir checkpoints"
    )


def _mark(key: str, feature: Mapping[str, Any]) -> str:
    text = json.dumps({"dtype": feature["dtype"], "feature": key, "shape": feature["shape"]}, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _slices(names: list[str]) -> dict[str, dict[str, int]]:
    """By move group. Where another source's names do not fall into whole groups, each dimension stands alone."""
    groups = [name.rpartition("_")[0] for name in names]
    if "" in groups or len(list(groupby(groups))) > len(set(groups)):
        groups = [name.replace(".", "_") for name in names]
    slices, start = {}, 0
    for group, members in groupby(groups):
        slices[group] = {"start": start, "end": (start := start + len(list(members)))}
    return slices
