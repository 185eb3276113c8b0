"""`layout: action`: what Cosmos's action-conditioned post-training reads for an episode, beside its videos."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import euler_xyz, rotations_from_wxyz
from molmo_assets.core.vectors import POSE_AXES, Floats
from molmo_assets.formats import droid
from molmo_assets.formats.base import chosen_vectors
from molmo_assets.transforms.views import ExportedEpisode

CLIP_FRAMES = 13
_HAND_AND_GRIPPER = (*(f"tcp_{axis}" for axis in POSE_AXES), "gripper_0")
_KEYS = ("train_annotation_path", "val_annotation_path", "test_annotation_path")
OVERRIDES = {**dict.fromkeys(_KEYS, "$DATA/annotation"), "video_path": "$DATA"}


def hand_states(exported: ExportedEpisode) -> Floats:
    """(frames, 7): x, y, z, roll, pitch, yaw, and the gripper from 0, which is open, to 1."""
    state = chosen_vectors(exported.episode.states, "end_effector", "states", Reason.STATE_MISSING)
    if exported.episode.robot != "franka" or state.names[:8] != _HAND_AND_GRIPPER:
        sentence = f"`layout: action` is for Franka's one hand and gripper, and this is {exported.episode.robot}."
        raise BadEpisode(Reason.STATE_MISSING, sentence)
    values = state.values[:: exported.stride]
    angles = euler_xyz(rotations_from_wxyz(values[:, 3:7]))
    if not np.isfinite(angles).all():
        raise BadEpisode(Reason.NOT_FINITE, "an end effector pose has a quaternion of zeros.")
    return np.hstack([values[:, :3], angles, (values[:, 7:8] / droid.CLOSED_POSITION).clip(0, 1)])


def annotation(exported: ExportedEpisode, videos: Mapping[str, str]) -> dict[str, Any]:
    """Cosmos works the actions out from the states. By default it reads the first video alone."""
    states = hand_states(exported).round(9)
    return {
        "episode_id": exported.episode.ref.id,
        "texts": [exported.instruction],
        "success": exported.episode.success,
        "fps": exported.fps,
        "videos": [{"video_path": path, "camera": camera} for camera, path in videos.items()],
        "state": states[:, :6].tolist(),
        "continuous_gripper_state": states[:, 6].tolist(),
    }
