"""The columns that `features` adds to a row."""

from collections.abc import Collection, Mapping

import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import quaternions_xyzw, without_sign_jumps
from molmo_assets.core.vectors import POSE_AXES, Vectors, fits_float32
from molmo_assets.formats.base import chosen_vectors
from molmo_assets.formats.lerobot import schema
from molmo_assets.transforms.dimensions import columns_of, names_of
from molmo_assets.transforms.rotations import rotation_axes
from molmo_assets.transforms.views import CameraView, ExportedEpisode

Column = Vectors | list[str]
"""With a row for each exported frame."""


def extra_columns(
    exported: ExportedEpisode, views: Mapping[str, CameraView], wanted: Collection[str]
) -> dict[str, Column]:
    """None is named `observation.…`, which LeRobot would give to every policy as an input."""
    columns: dict[str, Column] = {}
    for key, view in views.items():
        # LeRobot takes any feature with "image" in its name for a picture.
        camera = key.removeprefix(schema.IMAGES).replace("image_", "").replace("image", "img")
        if "intrinsics" in wanted:
            columns[f"camera_intrinsics.{camera}"] = Vectors(view.intrinsics(), ("fx", "fy", "cx", "cy"))
        if "poses" in wanted:
            poses = np.linalg.inv(view.camera_from_world()).astype(np.float64)
            turns = without_sign_jumps(np.roll(quaternions_xyzw(poses[:, :3, :3]), 1, axis=1))
            columns[f"camera_pose.{camera}"] = Vectors(np.hstack([poses[:, :3, 3], turns]), POSE_AXES)
    if "end_effector" in wanted:
        columns |= _hands_and_base(exported)
    if "phase" in wanted:
        phases = exported.episode.phases
        columns["policy_phase"] = [phases[time] if phases else "unknown" for time in exported.views[0].times]
    return columns


def _hands_and_base(exported: ExportedEpisode) -> dict[str, Column]:
    episode, columns = exported.episode, dict[str, Column]()
    state = chosen_vectors(episode.states, "end_effector", "states", Reason.STATE_MISSING)
    exported.dropped_fields.update(state.warnings)
    for hand in (group for group in state.groups if rotation_axes(state, group)):
        axes = tuple(name.removeprefix(f"{hand}_") for name in names_of(state, hand))
        columns[f"end_effector.{hand}"] = Vectors(columns_of(state, names_of(state, hand))[:: exported.stride], axes)
    if episode.base_poses is None or not fits_float32(episode.base_poses):
        raise BadEpisode(Reason.STATE_MISSING, "it has no finite poses of its base (obs/extra/robot_base_pose).")
    return columns | {"base_pose": Vectors(episode.base_poses[exported.views[0].times], POSE_AXES)}
