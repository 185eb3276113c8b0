"""One episode, as checks, formats and loaders see it. It knows nothing of HDF5."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from molmo_assets.errors import BadEpisode, Reason, suggest
from molmo_assets.keys import EpisodeKey

Floats = NDArray[np.float64]
Row = dict[str, Any]
"""One step's values by move group."""
ImagePoints = dict[str, dict[str, list[list[float]]]]
"""Where each object shows in each camera: x and y, as fractions of the picture."""

_T = TypeVar("_T")
_MACROBLOCK = 16


def taken_actions(stored_rows: Sequence[_T]) -> Sequence[_T]:
    """Item t is the action taken from state t.

    The simulator logs each action with the state that it led to, so stored row 0 is a dummy, and
    the last row only marks the end. An episode of T steps has T - 2 actions.
    """
    return stored_rows[1:-1]


def acted_from(states: Floats) -> Floats:
    """The T - 2 states that `taken_actions` pairs with an action."""
    return states[:-2]


def require_cameras(names: Iterable[str] | None, offered: Collection[str]) -> None:
    for name in names or ():
        if name not in offered:
            raise BadEpisode(Reason.CAMERA_MISSING, f"it has no camera '{name}'. {suggest(name, offered)}")


@dataclass(frozen=True)
class Scene:
    task_type: str | None = None
    instruction: str | None = None
    object_name: str | None = None
    receptacle_name: str | None = None
    step_ms: float | None = None
    object_phrases: tuple[str, ...] = ()
    """What instructions may call it, the likeliest first."""
    receptacle_phrases: tuple[str, ...] = ()

    @property
    def fps(self) -> float | None:
        return 1000 / self.step_ms if self.step_ms else None


@dataclass(frozen=True)
class Camera:
    name: str
    video: Path
    depth_video: Path | None
    stored_intrinsics: Floats | None
    """(T, 3, 3), perhaps for a picture of another size: use `intrinsics`."""
    world_from_camera: Floats | None
    """(T, 4, 4) with OpenCV axes: x right, y down, z forward."""
    masks: Callable[[int], NDArray[np.uint8]] | None = None
    """A frame's (H, W) labels, from a source that has them. MolmoBot has none, and no flow."""
    flow: Callable[[int], NDArray[np.float32]] | None = None
    """A frame's (H, W, 2) motion in pixels, back to the frame before."""
    depths: Callable[[int], NDArray[np.float32]] | None = None
    """A frame's (H, W) metres with 0 for no reading, from a source whose depth is not a video."""
    caption: str | None = None
    """From a source that describes each camera apart."""
    has_exact_intrinsics: bool = False
    """Whether the stored matrices describe the video itself, wherever their centre lies."""
    render_size: tuple[int, int] | None = None
    """Width and height before the video was written, from a source that states them."""

    @property
    def has_depth(self) -> bool:
        return self.depth_video is not None or self.depths is not None

    @property
    def videos(self) -> tuple[Path, ...]:
        return (self.video, self.depth_video) if self.depth_video else (self.video,)

    def intrinsics(self, width: int, height: int) -> Floats:
        """(T, 4): fx, fy, cx, cy for this camera's video, given that video's size.

        The release stores the matrix of a 480x480 picture with the same vertical field of view.
        A centred matrix that already describes the video comes through unchanged, as does any exact one.
        """
        stored = self.stored_intrinsics
        if stored is not None and self.has_exact_intrinsics and (stored[:, [0, 1], [0, 1]] > 0).all():
            return stored[:, [0, 1, 0, 1], [0, 1, 2, 2]]
        if stored is None or (stored[:, [0, 1, 1], [0, 1, 2]] <= 0).any():
            raise BadEpisode(Reason.CAMERA_INVALID, f"camera {self.name} has no usable intrinsics.")
        scale = height / (2 * stored[:, 1, 2])
        centre = np.broadcast_to([width / 2, height / 2], (len(stored), 2))
        return np.column_stack([stored[:, 0, 0] * scale * self.stretch(width, height), stored[:, 1, 1] * scale, centre])

    def stretch(self, width: int, height: int) -> float:
        """How much wider than high the render's pixels are in the video. The writer fills up multiples of 16."""
        if self.stored_intrinsics is None or self.has_exact_intrinsics:
            return 1.0
        described = 2 * self.stored_intrinsics[0, :2, 2]
        wide, high = self.render_size or (width, height) if described[0] == described[1] else described
        is_filled_up = 0 <= width - wide < _MACROBLOCK and 0 <= height - high < _MACROBLOCK
        return float(width * high / (height * wide)) if is_filled_up and wide > 0 else 1.0

    def camera_from_world(self) -> Floats:
        """(T, 4, 4), rigid."""
        if self.world_from_camera is None:
            raise BadEpisode(Reason.CAMERA_INVALID, f"camera {self.name} has no poses.")
        rotations = self.world_from_camera[:, :3, :3]
        orthonormal = np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3), atol=1e-3)
        if not orthonormal or (np.linalg.det(rotations) < 0).any():
            raise BadEpisode(Reason.CAMERA_INVALID, f"camera {self.name} has a pose that is not rigid.")
        return np.linalg.inv(self.world_from_camera).astype(np.float64)


@dataclass(frozen=True)
class Episode:
    key: EpisodeKey
    robot: str
    steps: int
    """T: the number of frames and states."""
    scene: Scene
    success: bool | None
    cameras: Mapping[str, Camera]
    qpos: Sequence[Row]
    qvel: Sequence[Row]
    stored_actions: Mapping[str, Sequence[Row]]
    """T rows for each action key, as logged: use `actions`."""
    end_effectors: Mapping[str, Floats]
    """(T, 7) by name: xyz and a wxyz quaternion, in the robot's base frame."""
    image_points: Sequence[ImagePoints] | None = None
    """For each step. They are costly to read, so only a format that asks gets them."""

    def actions(self, key: str) -> Sequence[Row]:
        """T - 2 rows; row t is the action taken from frame t."""
        if key not in self.stored_actions:
            raise BadEpisode(Reason.ACTIONS_MISSING, f"it has no actions/{key}, only {', '.join(self.stored_actions)}.")
        return taken_actions(self.stored_actions[key])

    def choose_cameras(self, names: Sequence[str] | None) -> list[Camera]:
        """The named cameras in the order given; all of them for None."""
        require_cameras(names, self.cameras)
        return [self.cameras[name] for name in (self.cameras if names is None else names)]
