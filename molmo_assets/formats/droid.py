"""The conventions of DROID, the real Franka data that pre-trained policies know."""

from collections.abc import Iterable, Mapping

import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats, Vectors
from molmo_assets.transforms.dimensions import CLOSURE, columns_of, marked

SIZE = (180, 320)
WRIST, EXTERIOR_1, EXTERIOR_2 = "wrist_image_left", "exterior_image_1_left", "exterior_image_2_left"
JOINT_NAMES = tuple(f"joint_position_{joint}" for joint in range(7))
GRIPPER_NAME = "gripper_position_0"
CLOSED_POSITION, CLOSED_COMMAND = 0.824033, 255.0
_ARM = tuple(f"arm_{joint}" for joint in range(7))
# Franka's modified Denavit-Hartenberg table, with the flange last: a and d in metres, and alpha in right angles.
_LINKS = (
    (0, 0.333, 0),
    (0, 0, -1),
    (0, 0.316, 1),
    (0.0825, 0, 1),
    (-0.0825, 0.384, -1),
    (0, 0, 1),
    (0.088, 0, 1),
    (0, 0.107, 0),
)


def is_on_wrist(camera: str) -> bool:
    return "wrist" in camera.lower()


def rank_of(camera: str) -> tuple[bool, bool, str]:
    """Exterior cameras first. DROID's are ZED 2s, so their likenesses lead."""
    return is_on_wrist(camera), "zed2" not in camera, camera


def cameras_by_role(cameras: Iterable[str]) -> dict[str, str]:
    ranked = sorted(cameras, key=rank_of)
    wrists, exteriors = [name for name in ranked if is_on_wrist(name)], [n for n in ranked if not is_on_wrist(n)]
    return dict([*zip([WRIST], wrists, strict=False), *zip((EXTERIOR_1, EXTERIOR_2), exteriors, strict=False)])


def lacking_camera(roles: Mapping[str, str]) -> str | None:
    if WRIST in roles and EXTERIOR_1 in roles:
        return None
    lacking = "an exterior camera" if WRIST in roles else "a camera with 'wrist' in its name"
    return f"needs {lacking} beside {', '.join(roles.values())}."


def joints_and_gripper(vectors: Vectors, closed: float) -> Floats:
    """(steps, 8), with the gripper from 0, which is open, to 1."""
    if vectors.is_relative:
        sentence = "the preset's trainer makes deltas itself, and needs absolute actions. Remove `delta_actions`."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    if vectors.names[:7] != _ARM or (gripper := closure(vectors, closed)) is None:
        sentence = "it lacks the 7 joints and the gripper that DROID has, as arm_0 to arm_6 and gripper_0."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    return np.hstack([vectors.values[:, :7], gripper])


def closure(vectors: Vectors, closed: float) -> Floats | None:
    """(steps, 1). After `scale_gripper`, it is from 0 to 1 already."""
    for name, whole in (("gripper_0", closed), (marked("gripper_0", CLOSURE), 1.0)):
        if name in vectors.names:
            return (columns_of(vectors, [name]) / whole).clip(0, 1)
    return None


def flange_poses(joints: Floats) -> Floats:
    """(steps, 7) to (steps, 4, 4). DROID's end effector is the flange, seen from the arm's own base."""
    poses = np.tile(np.eye(4), (len(joints), 1, 1))
    zero, one = np.zeros(len(joints)), np.ones(len(joints))
    for (a, d, turn), angle in zip(_LINKS, [*joints.T, zero], strict=True):
        cos, sin, level = np.cos(angle), np.sin(angle), 1 - abs(turn)
        rows = [
            [cos, -sin, zero, a * one],
            [sin * level, cos * level, -turn * one, -d * turn * one],
            [sin * turn, cos * turn, level * one, d * level * one],
            [zero, zero, zero, one],
        ]
        poses = poses @ np.array(rows).transpose(2, 0, 1)
    return poses
