"""A trajectory as the simulator logged it: T rows of each kind, by move group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from molmo_assets.core.episode import Camera, Scene
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.vectors import Floats

GroupRow = dict[str, Any]
"""One step's values by move group."""
_T = TypeVar("_T")


def taken_actions(stored_rows: Sequence[_T]) -> Sequence[_T]:
    """Item t is the action taken from state t.

    The simulator logs each action with the state that it led to, so stored row 0 is a dummy, and
    the last row only marks the end. An episode of T steps has T - 2 actions.
    """
    return stored_rows[1:-1]


def acted_from(states: Floats) -> Floats:
    """The T - 2 states that `taken_actions` pairs with an action."""
    return states[:-2]


@dataclass(frozen=True)
class Log:
    ref: EpisodeRef
    robot: str
    steps: int
    """T: the number of frames and states."""
    scene: Scene
    success: bool | None
    cameras: Mapping[str, Camera]
    qpos: Sequence[GroupRow]
    qvel: Sequence[GroupRow]
    stored_actions: Mapping[str, Sequence[GroupRow]]
    """T rows for each action key, as logged: use `actions`."""
    end_effectors: Mapping[str, Floats]
    """(T, 7) by name: xyz and a wxyz quaternion, in the robot's base frame."""
    base_poses: Floats | None = None
    phases: Sequence[str] = ()
    retries: int | None = None

    def actions(self, key: str) -> Sequence[GroupRow]:
        """T - 2 rows; row t is the action taken from frame t."""
        if key not in self.stored_actions:
            raise BadEpisode(Reason.ACTIONS_MISSING, f"it has no actions/{key}, only {', '.join(self.stored_actions)}.")
        return taken_actions(self.stored_actions[key])


def action_count(steps: int) -> int:
    return len(taken_actions(range(steps)))
