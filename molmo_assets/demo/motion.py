"""What happens in a synthetic episode: a hand carries a ball to a bowl, watched by the robot's cameras."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from molmo_assets.core.vectors import Floats
from molmo_assets.demo.marks import joint_mark
from molmo_assets.demo.scene import Ball, Lens, look_at

Fault = Literal["short_video", "cut_row", "damaged_video", "missing_video"]

Task = Literal["pick_and_place", "open", "door_open"]
"""The last two are RBY1's, and are logged in ways of their own."""
LANDMARK = Ball(np.array([0.5, 0.0, 0.025]), 0.025, (0, 255, 0))
"""The one green thing, at the same place in every episode."""


@dataclass(frozen=True)
class Rig:
    name: str
    size: tuple[int, int]
    """Width and height, as released."""
    joints: dict[str, int]
    commanded: tuple[str, ...]
    """The move groups that `joint_pos` has."""
    fingers: tuple[tuple[float, float], tuple[float, float]]
    """A gripper's two joints, open and closed."""
    grips: tuple[float, float]
    """The commands to open and to close."""
    fixed_cameras: tuple[str, ...]
    wrist_cameras: tuple[str, ...]

    @property
    def cameras(self) -> list[str]:
        return sorted(self.fixed_cameras + self.wrist_cameras)


RIGS = {
    "franka": Rig(
        "franka_droid",
        (624, 352),
        {"arm": 7, "base": 0, "gripper": 2},
        ("arm", "gripper"),
        ((0.0, 0.0), (0.824033, 0.824033)),
        (0.0, 255.0),
        (
            "droid_shoulder_light_randomization",
            "randomized_zed2_analogue_1",
            "randomized_zed2_analogue_2",
            "randomized_gopro_analogue_1",
        ),
        ("wrist_camera_zed_mini",),
    ),
    "rby1": Rig(
        "rby1m",
        (1024, 576),
        {
            "base": 3,
            "head": 2,
            "left_arm": 7,
            "left_gripper": 2,
            "right_arm": 7,
            "right_gripper": 2,
            "torso": 6,
        },
        ("base", "left_arm", "left_gripper", "right_arm", "right_gripper", "torso"),
        ((-0.05, 0.05), (-0.01, 0.01)),
        (-100.0, 100.0),
        ("head_camera",),
        ("wrist_camera_l", "wrist_camera_r"),
    ),
}


@dataclass(frozen=True)
class Motion:
    serial: int
    """Below 1024. It seeds the episode, and is marked in its frames and rows."""
    robot: str = "franka"
    steps: int = 52
    step_ms: int = 66
    thing: str = "mug"
    success: bool = True
    fault: Fault | None = None
    scale: float = 1.0
    """The pictures' size, as a share of the released size."""
    task: Task = "pick_and_place"

    @property
    def rig(self) -> Rig:
        return RIGS[self.robot]

    @property
    def idle_side(self) -> str:
        """What the groups of RBY1's resting arm start with. Either arm may do the work."""
        return "left" if self.serial % 2 and self.task == "pick_and_place" else "right"

    def lens(self, camera: str) -> Lens:
        width, height = (2 * round(side * self.scale / 2) for side in self.rig.size)
        return Lens(
            width,
            height,
            70.0 if camera in self.rig.wrist_cameras else 46.0 + 3 * self.rig.cameras.index(camera),
        )

    @cached_property
    def _places(self) -> tuple[Floats, Floats]:
        jitter = np.random.default_rng(self.serial).uniform(-0.04, 0.04, (2, 3)) * [1, 1, 0]
        return jitter[0] + [0.42, -0.17, 0.03], jitter[1] + [0.45, 0.2, 0.0]

    @cached_property
    def is_holding(self) -> np.typing.NDArray[np.bool_]:
        progress = np.linspace(0, 1, self.steps)
        return (progress >= 0.35) & (progress < (0.9 if self.success else 0.5))

    @cached_property
    def hand(self) -> Floats:
        """(T, 3)"""
        start, bowl = self._places
        path = np.array(
            [[0.3, 0, 0.25], start, (start + bowl) / 2 + [0, 0, 0.18], np.add(bowl, [0, 0, 0.08]), [0.35, 0.1, 0.2]]
        )
        times, progress = [0, 0.35, 0.62, 0.9, 1], np.linspace(0, 1, self.steps)
        return np.column_stack([np.interp(progress, times, axis) for axis in path.T])

    def hand_pose(self, group: str) -> Floats:
        """(T, 7) of an arm or its gripper. It points down, and the working one turns as it goes."""
        if group.startswith(self.idle_side):
            return np.tile([0.24, 0.22 if self.idle_side == "left" else -0.22, 0.3, 0, 1, 0, 0], (self.steps, 1))
        half_turn = np.radians(np.linspace(-60, -120, self.steps)) / 2
        x, y = np.cos(half_turn), np.sin(half_turn)
        # The simulator makes the largest component positive, so the sign jumps on the way.
        sign, zero = np.where(x >= -y, 1, -1), np.zeros(self.steps)
        return np.column_stack([self.hand, zero, sign * x, sign * y, zero])

    @cached_property
    def thing_path(self) -> Floats:
        last_held = np.maximum.accumulate(np.where(self.is_holding, np.arange(self.steps), -1))
        return np.where(last_held[:, None] < 0, self._places[0], self.hand[last_held])

    @property
    def bowl(self) -> Floats:
        return self._places[1]

    def balls(self, step: int) -> list[Ball]:
        hand, grip = self.hand[step], 0.035 if self.is_holding[step] else 0.06
        fingers = [Ball(hand + np.array([0, side * grip, 0.01]), 0.012, (40, 40, 50)) for side in (-1, 1)]
        arm = [
            Ball(hand * share + np.array([0, 0, 0.3 - 0.22 * share]), 0.025, (240, 240, 245))
            for share in (0.4, 0.6, 0.8, 1)
        ]
        return [
            LANDMARK,
            Ball(self.bowl, 0.06, (50, 90, 230)),
            Ball(self.thing_path[step], 0.03, (230, 50, 40)),
            *fingers,
            *arm,
        ]

    def poses(self, camera: str) -> Floats:
        """(T, 4, 4), camera to world."""
        place = self.rig.cameras.index(camera)
        if camera in self.rig.wrist_cameras:
            offset = np.array([0.2, 0.05 * (-1) ** place, 0.2])
            return np.array([look_at(hand + offset, hand) for hand in self.hand])
        angle = 0.6 * place - 0.9 + np.random.default_rng([self.serial, place]).uniform(-0.2, 0.2)
        eye = np.array([0.4 + 0.75 * np.cos(angle), 0.75 * np.sin(angle), 0.55])
        return np.tile(look_at(eye, np.array([0.38, 0.02, 0.08])), (self.steps, 1, 1))

    @cached_property
    def qpos(self) -> dict[str, Floats]:
        """Joints follow the hand smoothly, but are not a real robot's."""
        random, joints = np.random.default_rng([self.serial, 99]), {}
        for group, width in self.rig.joints.items():
            joints[group] = np.sin(self.hand @ random.normal(0, 3, (3, width)) + random.uniform(-1, 1, width))
            if group.endswith("gripper"):
                joints[group] = np.array(self.rig.fingers)[self._is_closed(group)]
            elif group.startswith((self.idle_side, "head")):
                joints[group] = joints[group][0] + 5e-4 * joints[group]
        joints["arm" if "arm" in joints else "left_arm"][:, 0] = joint_mark(self.serial, self.steps)
        return {group: values.astype(np.float32).astype(np.float64) for group, values in joints.items()}

    @cached_property
    def targets(self) -> dict[str, Floats]:
        """Row t is the command that led to state t, as the simulator logs it."""
        grips = np.array(self.rig.grips)[:, None]
        targets = {
            group: grips[self._is_closed(group)] if group.endswith("gripper") else self.qpos[group]
            for group in self.rig.commanded
        }
        height = np.linspace(0, 0.4, self.steps, dtype=np.float32).astype(np.float64)[:, None]
        return targets | ({"torso": height} if self.task == "open" else {})

    def _is_closed(self, gripper: str) -> np.typing.NDArray[np.int64]:
        return (self.is_holding & (not gripper.startswith(self.idle_side))).astype(np.int64)
