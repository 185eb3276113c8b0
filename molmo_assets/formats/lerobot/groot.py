"""GR00T: its DROID embodiment for Franka, and `meta/modality.json` for any robot."""

from collections.abc import Sequence
from itertools import count, groupby
from typing import Any

import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import rotations_from_wxyz
from molmo_assets.core.vectors import Floats, Vectors
from molmo_assets.formats.base import chosen_vectors
from molmo_assets.transforms.views import ExportedEpisode
from molmo_assets.validation.checks import check_steps

SIZE = (180, 320)
_CLOSED_POSITION, _CLOSED_COMMAND = 0.824033, 255.0
_NAMES = (
    *(f"eef_9d_{axis}" for axis in ("x", "y", "z", "r00", "r01", "r02", "r10", "r11", "r12")),
    "gripper_position_0",
    *(f"joint_position_{joint}" for joint in range(7)),
)


def usual_cameras(cameras: Sequence[str]) -> list[str]:
    """A wrist camera and two others; DROID's own are ZED 2s, so their likenesses come first."""
    others = sorted((name for name in cameras if "wrist" not in name), key=lambda name: "zed2" not in name)
    return [name for name in cameras if "wrist" in name][:1] + others[:2]


def view_names(cameras: Sequence[str]) -> list[str]:
    wrist, numbers = next((name for name in cameras if "wrist" in name), None), count(1)
    return ["wrist_left" if name == wrist else f"exterior_{next(numbers)}_left" for name in cameras]


def droid_vectors(exported: ExportedEpisode) -> tuple[Vectors, Vectors]:
    """State and action: position, the rotation's first two rows, the gripper from 0 to 1, and 7 joints."""
    poses = (
        chosen_vectors(exported.episode.states, "end_effector", "states", Reason.STATE_MISSING),
        chosen_vectors(exported.episode.actions, "ee_pose", "actions", Reason.ACTIONS_MISSING),
    )
    check_steps(exported.episode, {"end_effector": poses[0], "ee_pose": poses[1]})
    if (len(exported.state.names), len(exported.action.names), poses[1].names[0]) != (9, 8, "arm_x"):
        raise BadEpisode(Reason.ACTIONS_MISSING, "it lacks the 7 joints, gripper or arm pose that DROID has.")

    def droid(pose: Floats, joints: Vectors, closed: float) -> Vectors:
        rows = rotations_from_wxyz(pose[:, 3:7])[:, :2].reshape(-1, 6)
        values = np.hstack([pose[:, :3], rows, joints.values[:, 7:8] / closed, joints.values[:, :7]])
        if not np.isfinite(values).all():
            raise BadEpisode(Reason.NOT_FINITE, "an end effector pose has a quaternion of zeros.")
        return Vectors(values, _NAMES, filled_rows=joints.filled_rows)

    return droid(poses[0].values, exported.state, _CLOSED_POSITION), droid(
        poses[1].values, exported.action, _CLOSED_COMMAND
    )


def modality(state_names: Sequence[str], action_names: Sequence[str], video_keys: Sequence[str]) -> dict[str, Any]:
    return {
        "state": _slices(state_names),
        "action": _slices(action_names),
        "video": {key.rpartition(".")[2]: {"original_key": key} for key in video_keys},
        "annotation": {
            name: {"original_key": "task_index"} for name in ("language.language_instruction", "human.task_description")
        },
    }


def _slices(names: Sequence[str]) -> dict[str, dict[str, int]]:
    slices, start = {}, 0
    for group, members in groupby(names, key=lambda name: name.rpartition("_")[0]):
        slices[group] = {"start": start, "end": (start := start + len(list(members)))}
    return slices
