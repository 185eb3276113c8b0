"""`scale_gripper`: grippers from 0, which is open, to 1, which is closed."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, FiniteFloat

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats, Vectors
from molmo_assets.transforms.dimensions import CLOSURE, each_changed, has_mark, is_of_gripper, marked


def _two_ends(ends: list[float]) -> list[float]:
    if len(ends) != 2 or ends[0] == ends[1]:
        raise ValueError("give the gripper's value when open and when closed, as in [0, 100]")
    return ends


Ends = Annotated[list[FiniteFloat], AfterValidator(_two_ends)]
"""Open, then closed."""
_RBY1_FINGERS = {
    f"{side}_gripper_{finger}": [opened, 0.0]
    for side in ("left", "right")
    for finger, opened in enumerate((-0.05, 0.05))
}
KNOWN_ENDS = {
    ("franka", "action"): {"gripper_0": [0.0, 255.0]},
    ("franka", "state"): {"gripper_0": [0.0, 0.824033], "gripper_1": [0.0, 0.824033]},
    # The command is a finger's position. The planner's -100 and 100 overshoot it, and an idle gripper's is -0.05.
    ("rby1", "action"): _RBY1_FINGERS,
    ("rby1", "state"): _RBY1_FINGERS,
}


def scale_gripper(episode: Episode, action: Ends | None = None, state: Ends | None = None) -> Episode:
    """`action` and `state` are the ends of a gripper that is not MolmoBot's."""
    return replace(
        episode,
        actions=each_changed(episode.actions, partial(_scaled, robot=episode.robot, kind="action", ends=action)),
        states=each_changed(episode.states, partial(_scaled, robot=episode.robot, kind="state", ends=state)),
    )


def closures(vectors: Vectors, robot: str, kind: str, ends: Ends | None) -> dict[str, Floats]:
    """By the name of each gripper dimension, how far it is closed."""
    found = {}
    for name, values in zip(vectors.names, vectors.values.T, strict=True):
        if has_mark(name, CLOSURE):
            found[name] = values
        elif is_of_gripper(name):
            if not (own := ends or KNOWN_ENDS.get((robot, kind), {}).get(name)):
                sentence = f"the range of its {kind}'s {name} is not known. Give `{kind}: [OPEN, CLOSED]` beside `use`."
                raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
            found[name] = ((values - own[0]) / (own[1] - own[0])).clip(0, 1) + 0.0  # Never -0.
    return found


def _scaled(vectors: Vectors, robot: str, kind: str, ends: Ends | None) -> Vectors:
    found = closures(vectors, robot, kind, ends)
    if not found and kind == "action":
        raise BadEpisode(Reason.ACTIONS_MISSING, "`scale_gripper` finds no action with 'gripper' in its name.")
    values = [found.get(name, column) for name, column in zip(vectors.names, vectors.values.T, strict=True)]
    names = (marked(name, CLOSURE) if name in found and not has_mark(name, CLOSURE) else name for name in vectors.names)
    return replace(vectors, values=np.column_stack(values), names=tuple(names))
