"""`layout: action`: what Cosmos's action-conditioned post-training reads for an episode, beside its videos."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import euler_xyz
from molmo_assets.core.vectors import Floats
from molmo_assets.formats import droid
from molmo_assets.formats.base import chosen_vectors
from molmo_assets.transforms.rotations import matrices_of, rotation_axes
from molmo_assets.transforms.views import ExportedEpisode

CLIP_FRAMES = 13
_HAND = ("tcp_x", "tcp_y", "tcp_z")
_KEYS = ("train_annotation_path", "val_annotation_path", "test_annotation_path")
OVERRIDES = {**dict.fromkeys(_KEYS, "$DATA/annotation"), "video_path": "$DATA"}


def hand_states(exported: ExportedEpisode) -> Floats:
    """(frames, 7): x, y, z, roll, pitch, yaw, and the gripper from 0, which is open, to 1."""
    state = chosen_vectors(exported.episode.states, "end_effector", "states", Reason.STATE_MISSING)
    gripper = droid.closure(state, droid.CLOSED_POSITION)
    if (
        exported.episode.robot != "franka"
        or state.names[:3] != _HAND
        or not rotation_axes(state, "tcp")
        or gripper is None
    ):
        sentence = f"`layout: action` is for Franka's one hand and gripper, and this is {exported.episode.robot}."
        raise BadEpisode(Reason.STATE_MISSING, sentence)
    return np.hstack([state.values[:, :3], euler_xyz(matrices_of(state, "tcp")), gripper])[:: exported.stride]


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
