"""Whether an episode's rows, its metadata and its videos agree on which frame belongs to which row."""

import hashlib

import numpy as np

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats
from molmo_assets.sources.lerobot.episodes import StoredEpisode
from molmo_assets.sources.lerobot.metadata import Video
from molmo_assets.sources.lerobot.rows import numbers_in
from molmo_assets.validation.verdicts import Measures
from molmo_assets.video.container import frame_times_s

_LEEWAY_FRAMES = 0.24
"""A row and its frame may each be this far off, and still be nearest to each other."""
_STILL = 1e-3


def check_rows(stored: StoredEpisode) -> None:
    steps, span = np.arange(len(stored.rows)), stored.placement.row_span
    if (row := _first_astray(numbers_in(stored.rows, "frame_index")[:, 0], steps)) is not None:
        raise BadEpisode(Reason.OFFSETS, f"its frame_index does not count from 0 in steps of 1, at row {row}.")
    indexes = numbers_in(stored.rows, "index")[:, 0]
    if span and (span[1] - span[0] != len(steps) or _first_astray(indexes, span[0] + steps) is not None):
        raise BadEpisode(
            Reason.OFFSETS,
            f"its metadata gives the rows {span[0]} to {span[1] - 1}, but its `index` runs from {indexes[0]:.0f} to "
            f"{indexes[-1]:.0f}.",
        )
    times_s, fps = numbers_in(stored.rows, "timestamp")[:, 0], stored.description.fps
    if (row := _first_astray(times_s * fps, steps)) is not None:
        sentence = f"its row {row} has the timestamp {times_s[row]:.4f}, where {fps:g} fps call for {row / fps:.4f}."
        raise BadEpisode(Reason.TIMESTAMPS, sentence)


def check_stretch(camera: Camera, video: Video, steps: int, fps: float) -> None:
    """It opens no video."""
    if (stretch := video.stretch) is None:
        return
    frames = (stretch.end_s - stretch.start_s) * fps
    if abs(frames - steps) > _LEEWAY_FRAMES or stretch.start_s < 0:
        raise BadEpisode(
            Reason.OFFSETS,
            f"its metadata gives camera {camera.name} the time from {stretch.start_s:.3f} s to {stretch.end_s:.3f} s, "
            f"which is {frames:.4g} frames for {steps} rows.",
        )
    if video.overlaps is not None:
        sentence = f"its metadata gives camera {camera.name} frames that it also gives to episode {video.overlaps}."
        raise BadEpisode(Reason.OFFSETS, sentence)


def check_frame_times(camera: Camera, fps: float) -> None:
    """LeRobot finds a row's frame by its time, and we by its place. The two must be the same frame."""
    clip = camera.clip()
    times_s = np.array(frame_times_s(clip)) - (clip.stretch.start_s if clip.stretch else 0)
    if (frame := _first_astray(times_s * fps, np.arange(len(times_s)))) is not None:
        raise BadEpisode(
            Reason.TIMESTAMPS,
            f"{clip.label} shows frame {frame} at {times_s[frame]:.4f} s, "
            f"where {fps:g} fps call for {frame / fps:.4f}.",
        )


def _first_astray(found: Floats, expected: np.ndarray) -> int | None:
    astray = np.flatnonzero(~(np.abs(found - expected) <= _LEEWAY_FRAMES))
    return int(astray[0]) if len(astray) else None


def measure(episode: Episode) -> Measures:
    """In the data set's own units."""
    state, action = episode.states["joints"], episode.actions["joint_pos"]
    changes = np.abs(np.diff(state.values, axis=0))
    is_joint = ["gripper" not in name.lower() for name in state.names]
    digest = hashlib.sha256(np.hstack([state.values, action.values]).astype("<f8").tobytes())
    return Measures(
        idle_share=float(np.mean(changes.max(axis=1, initial=0) < _STILL)),
        max_joint_jump=float(changes[:, is_joint].max(initial=0)),
        content_hash=digest.hexdigest()[:32],
    )
