"""A camera whose picture stands still while the robot moves. Unlike other columns, this one decodes video."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.transforms.dimensions import Amount, columns_of, is_of_gripper, preferred
from molmo_assets.video.pyav import decoded_frames

_THUMBNAIL = (64, 36)
_CODEC_NOISE = 6
"""Grey levels of a thumbnail. A repeated picture varies by up to 4, in H.264 at crf 30."""
_CAMERA_MOTION = 2e-3
"""Metres or radians in a step."""


def frozen_camera(episode: Episode, cameras: list[str] | None = None) -> float | None:
    """The most seconds of motion that any camera shows as one picture. It passes over names that the episode lacks."""
    chosen = [camera for name, camera in episode.cameras.items() if cameras is None or name in cameras]
    if not chosen:
        episode.choose_cameras(cameras)
    if not (chosen and episode.scene.fps):
        return None
    return max(_missed_steps(episode, camera) for camera in chosen) / episode.scene.fps


def drop_frozen(episode: Episode, over_s: Amount = 1.0, cameras: list[str] | None = None) -> Episode | None:
    return None if (frozen_camera(episode, cameras) or 0) > over_s else episode


def _missed_steps(episode: Episode, camera: Camera) -> int:
    if not camera.video.is_file():
        sentence = f"the video of {camera.name} is not on disk. Beside `use`, give the recipe's `cameras` again."
        raise BadEpisode(Reason.VIDEO_MISSING, sentence)
    numbers = np.array(list(_picture_numbers(camera)))
    if len(numbers) <= episode.frames[-1]:
        raise BadEpisode(Reason.FRAME_COUNT, f"{camera.clip().label} has no frame {episode.frames[-1]}.")
    shown = numbers[list(episode.frames)]
    return max(Counter(shown[1:][(np.diff(shown) == 0) & _should_change(episode, camera)]).values(), default=0)


def _picture_numbers(camera: Camera) -> Iterator[int]:
    """For each frame, the first that looks the same. Compared with that one, slow motion adds up."""
    reformatter, first, known = VideoReformatter(), 0, None
    for index, frame in enumerate(decoded_frames(camera.clip())):
        small = reformatter.reformat(frame, *_THUMBNAIL, "gray", interpolation="AREA").to_ndarray().astype(np.int16)
        if known is None or np.abs(small - known).max() > _CODEC_NOISE:
            first, known = index, small
        yield first


def _should_change(episode: Episode, camera: Camera) -> NDArray[np.bool_]:
    """From each step to the next."""
    if "wrist" in camera.name.lower() and camera.world_from_camera is not None:  # Its arm may be the idle one.
        poses = camera.world_from_camera[list(episode.frames)]
        return np.asarray(np.abs(np.diff(poses, axis=0)).max(axis=(1, 2), initial=0) > _CAMERA_MOTION)
    state = preferred(episode.states, "joints")
    joints = columns_of(state, [name for name in state.names if not is_of_gripper(name)])
    moves = np.abs(np.diff(joints, axis=0)).max(axis=1, initial=0)
    # By the episode's own pace, since joints may be in radians or in degrees.
    return np.asarray(moves > (np.quantile(moves, 0.9) / 5 if len(moves) else 0))
