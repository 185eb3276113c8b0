"""`state: aligned`, for trainers that subtract the state from the action by position."""

from collections import Counter
from dataclasses import replace

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.robots import measured_joint
from molmo_assets.core.vectors import Vectors
from molmo_assets.transforms.dimensions import DELTA, has_mark


def aligned_state(joints: Vectors, action: Vectors, robot: str) -> Vectors:
    """The joint that each column of the action commands, and then the other joints."""
    if any(has_mark(name, DELTA) for name in action.names):
        sentence = "`state: aligned` is for a trainer that makes deltas itself. Remove it, or `delta_actions`."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    measured, commanded = (Counter(name.rpartition("_")[0] for name in each.names) for each in (joints, action))
    first = []
    for name in action.names:
        group = name.rpartition("_")[0]
        if commanded[group] == measured[group]:
            joint = name
        else:
            joint = f"{group}_{measured_joint(robot, group) if commanded[group] == 1 else None}"
        if joint not in joints.names:
            sentence = f"no joint is known to follow its action's {name}. Use `state: joints`."
            raise BadEpisode(Reason.STATE_MISSING, sentence)
        first.append(joint)
    names = tuple(dict.fromkeys([*first, *joints.names]))
    return replace(joints, values=joints.values[:, [joints.names.index(name) for name in names]], names=names)
