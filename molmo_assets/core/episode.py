"""One episode, as transforms, checks and formats see it: aligned and calibrated, whatever its source."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.clips import Clip, Stretch
from molmo_assets.core.errors import BadEpisode, Reason, suggest
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.robots import UNKNOWN_ROBOT
from molmo_assets.core.vectors import Floats, LazyVectors, Vectors, fits_float32

ImagePoints = dict[str, dict[str, list[list[float]]]]
"""Where each object shows in each camera: x and y, as fractions of the picture."""


def require_cameras(names: Iterable[str] | None, offered: Collection[str]) -> None:
    for name in names or ():
        if name not in offered:
            raise BadEpisode(Reason.CAMERA_MISSING, f"it has no camera '{name}'. {suggest(name, offered)}")


@dataclass(frozen=True)
class Referral:
    """One thing that an instruction may call the `object` or the `receptacle`. A role's probabilities sum to 1."""

    role: str
    phrase: str
    probability: float


@dataclass(frozen=True, kw_only=True)
class Scene:
    instruction: str | None = None
    step_ms: float | None = None
    task_type: str | None = None
    object: str | None = None
    """The category, as is `receptacle`."""
    receptacle: str | None = None
    object_id: str | None = None
    receptacle_id: str | None = None
    object_phrases: tuple[str, ...] = ()
    """What instructions may call it, the likeliest first."""
    referrals: tuple[Referral, ...] = ()
    stated_fps: float | None = None
    """The rate that `step_ms` was worked out from. Dividing back would turn 30 into 29.999999999999996."""

    @property
    def fps(self) -> float | None:
        if self.stated_fps and self.step_ms == 1000 / self.stated_fps:
            return self.stated_fps
        return 1000 / self.step_ms if self.step_ms else None


@dataclass(frozen=True)
class Camera:
    """Its arrays and functions go by the frames of `clip()`, not by the episode's steps."""

    name: str
    video: Path
    _: KW_ONLY
    stretch: Stretch | None = None
    """Its own part of `video`, where episodes share a file."""
    intrinsics: Floats | Callable[[int, int], Floats] | None = None
    """(frames, 4): fx, fy, cx, cy in the video's pixels; or a function from the video's width and height to that."""
    world_from_camera: Floats | None = None
    """(frames, 4, 4) with OpenCV axes: x right, y down, z forward."""
    depth_video: Path | None = None
    depths: Callable[[int], NDArray[np.float32]] | None = None
    """A frame's (H, W) metres with 0 for no reading, from a source whose depth is not a video."""
    masks: Callable[[int], NDArray[np.uint8]] | None = None
    """A frame's (H, W) labels."""
    flow: Callable[[int], NDArray[np.float32]] | None = None
    """A frame's (H, W, 2) motion in pixels, back to the frame before."""
    caption: str | None = None
    """From a source that describes each camera apart."""

    @property
    def has_depth(self) -> bool:
        return self.depth_video is not None or self.depths is not None

    @property
    def videos(self) -> tuple[Path, ...]:
        return (self.video, self.depth_video) if self.depth_video else (self.video,)

    def clip(self) -> Clip:
        """Exactly this episode's frames. Read them by this, since `video` may hold other episodes too."""
        # Cameras that share files between episodes also number them alike.
        location = "/".join(self.video.parts[-3:]) if self.stretch else None
        return Clip(self.video, location=location, stretch=self.stretch)

    def intrinsics_for(self, width: int, height: int) -> Floats:
        """(frames, 4), given the size of this camera's video."""
        found = self.intrinsics(width, height) if callable(self.intrinsics) else self.intrinsics
        if found is None or found.shape[1:] != (4,) or not (fits_float32(found) and (found[:, :2] > 0).all()):
            raise BadEpisode(Reason.CAMERA_INVALID, f"camera {self.name} has no usable intrinsics.")
        return found

    def camera_from_world(self) -> Floats:
        """(frames, 4, 4), rigid."""
        if self.world_from_camera is None or self.world_from_camera.shape[1:] != (4, 4):
            raise BadEpisode(Reason.CAMERA_INVALID, f"camera {self.name} has no poses.")
        rotations = self.world_from_camera[:, :3, :3]
        orthonormal = np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3), atol=1e-3)
        if not (orthonormal and fits_float32(self.world_from_camera)) or (np.linalg.det(rotations) < 0).any():
            raise BadEpisode(Reason.CAMERA_INVALID, f"camera {self.name} has a pose that is not rigid.")
        return np.linalg.inv(self.world_from_camera).astype(np.float64)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """Step t shows frame `frames[t]`, has row t of each state, and takes row t of each action from there."""

    ref: EpisodeRef
    frames: Sequence[int]
    cameras: Mapping[str, Camera]
    states: Mapping[str, Vectors] = field(default_factory=dict)
    actions: Mapping[str, Vectors] = field(default_factory=dict)
    robot: str = UNKNOWN_ROBOT
    scene: Scene = Scene()
    success: bool | None = None
    last_frames: Sequence[int] = ()
    """Those after the last action. Exported videos keep them."""
    video_length: int = 0
    """How many frames each video holds. By default, `frames` and `last_frames` are all."""
    image_points: Callable[[], Sequence[ImagePoints] | None] | None = None
    """Gives them by frame. They are costly to read."""
    phases: Sequence[str] = ()
    """By frame, what the policy was doing, such as `grasp`."""
    base_poses: Floats | None = None
    """(frames, 7): the robot's base in the world, as xyz and a wxyz quaternion."""
    retries: int | None = None
    """How often the policy started over, by its own count."""

    def __post_init__(self) -> None:
        if not self.video_length:
            object.__setattr__(self, "video_length", len(self.frames) + len(self.last_frames))

    def __len__(self) -> int:
        return len(self.frames)

    def select(self, steps: Iterable[int]) -> "Episode":
        """Only those steps, which must ascend. Frames, states and actions stay together."""
        kept = list(map(operator.index, steps))
        if any(before >= after for before, after in pairwise([-1, *kept, len(self)])):
            raise ValueError(f"The steps must ascend, each once, from 0 to at most {len(self) - 1}.")
        if len(kept) == len(self):
            return self
        states, actions = (
            LazyVectors({name: partial(_rows_of, vectors, name, kept) for name in vectors})
            for vectors in (self.states, self.actions)
        )
        return replace(
            self, frames=[self.frames[step] for step in kept], last_frames=(), states=states, actions=actions
        )

    def choose_cameras(self, names: Sequence[str] | None) -> list[Camera]:
        """The named cameras in the order given; all of them for None."""
        require_cameras(names, self.cameras)
        return [self.cameras[name] for name in (self.cameras if names is None else names)]


def _rows_of(vectors: Mapping[str, Vectors], name: str, steps: list[int]) -> Vectors:
    if vectors[name].is_relative and steps and steps[-1] - steps[0] >= len(steps):
        sentence = f"steps were dropped from its middle, and with them the motion of {name}. Use an absolute `action`."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    return replace(vectors[name], values=vectors[name].values[steps])
