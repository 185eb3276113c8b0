"""`trim_idle`: cuts the still stretches at an episode's two ends."""

import math
from contextlib import suppress

import numpy as np

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats
from molmo_assets.transforms.dimensions import Amount, columns_of, is_of_gripper, preferred
from molmo_assets.transforms.grippers import closures


def trim_idle(episode: Episode, tolerance: Amount = 0.005, wait_s: Amount = 1.0) -> Episode | None:
    """A step is still while no joint or target is more than `tolerance` from where the episode starts, or ends.

    Distance from the end, unlike speed, does not depend on the frame rate, and slow motion adds up to it.
    `wait_s` is kept after a gripper's last command: fingers that press on an object do not move.
    """
    state, action = preferred(episode.states, "joints"), preferred(episode.actions, "joint_pos")
    grips = columns_of(action, [name for name in action.names if is_of_gripper(name)])
    with suppress(BadEpisode):  # Where the range is known, commands beyond its end are one and the same.
        grips = np.reshape([*closures(action, episode.robot, "action", None).values()], grips.T.shape).T
    targets = np.hstack([columns_of(action, [name for name in action.names if not is_of_gripper(name)]), grips])

    def away(values: Floats, step: int) -> list[int]:
        return [*np.flatnonzero((np.abs(values - values[step]) > tolerance).any(axis=1))]

    # A state shows what the action before it did.
    starts = [step - 1 for step in away(state.values, 0)[:1]] + away(targets, 0)[:1]
    if not starts:
        return None
    ends = [step + 1 for values in (state.values, targets) for step in away(values, -1)[-1:]]
    for step in away(grips, -1)[-1:]:
        if not episode.scene.fps:
            raise BadEpisode(Reason.STATE_MISSING, "its frame rate is not recorded, which `trim_idle` needs.")
        ends.append(step + 1 + math.ceil(min(wait_s * episode.scene.fps, len(episode))))
    return episode.select(range(min(starts), min(max(ends, default=len(episode)) + 1, len(episode))))
