"""Columns that find bad demonstrations from their rows alone."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.transforms.dimensions import Amount, columns_of, is_of_gripper, preferred
from molmo_assets.transforms.grippers import Ends, closures


def jerk(episode: Episode) -> float | None:
    """The root mean square of the joints' third derivative, without the grippers', in radians a second cubed."""
    state = preferred(episode.states, "joints")
    changes = np.diff(columns_of(state, [name for name in state.names if not is_of_gripper(name)]), 3, axis=0)
    if not (changes.size and episode.scene.fps):
        return None
    return float(np.sqrt(np.square(changes).sum(axis=1).mean()) * episode.scene.fps**3)


def gripper_chatter(episode: Episode, within_s: Amount = 0.3, action: Ends | None = None) -> int | None:
    """How often a command to open or close is taken back within `within_s`."""
    if not episode.scene.fps:
        return None
    return sum(int((np.diff(steps) <= within_s * episode.scene.fps).sum()) for steps in _switches(episode, action))


def retries(episode: Episode) -> int | None:
    """By the policy's own count. The door policy keeps none, but has a phase for it."""
    if episode.retries is None and episode.phases and episode.scene.task_type == "door_open":
        return sum(phase == "recovery" for phase, _ in groupby(episode.phases))
    return episode.retries


def _switches(episode: Episode, ends: Ends | None) -> list[NDArray[np.intp]]:
    """For each gripper, the steps at which it is told to change. Wavering about the middle is no change."""
    action = preferred(episode.actions, "joint_pos")
    try:
        grippers = closures(action, episode.robot, "action", ends).values()
    except BadEpisode as why:  # Else the whole column would be null, and nobody would be told why.
        raise UsageError(f"gripper_chatter, on {episode.ref.label}: {why}") from None
    clear = [np.flatnonzero(np.abs(closure - 0.5) > 1 / 6) for closure in grippers]
    return [steps[1:][np.diff(closure[steps] > 0.5)] for steps, closure in zip(clear, grippers, strict=True)]
