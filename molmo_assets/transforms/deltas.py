"""`delta_actions`: each target, less where the robot is at that step."""

from dataclasses import replace
from functools import partial

import numpy as np

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats, Vectors
from molmo_assets.transforms.dimensions import (
    DELTA,
    columns_of,
    each_changed,
    group_of,
    is_of_gripper,
    marked,
    names_of,
    preferred,
)
from molmo_assets.transforms.rotations import as_axes, matrices_of, rotation_axes


def delta_actions(episode: Episode) -> Episode:
    """Grippers stay absolute, as does a group whose command is not its joints' positions."""
    return replace(episode, actions=each_changed(episode.actions, partial(_deltas, episode)))


def _deltas(episode: Episode, action: Vectors) -> Vectors:
    if action.is_relative:
        return action
    if episode.frames[-1] - episode.frames[0] >= len(episode):
        sentence = "steps were dropped from its middle, so deltas would lack their motion. Remove `delta_actions`."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    changes: dict[str, Floats] = {}
    for group in dict.fromkeys(group_of(name) for name in action.names if not is_of_gripper(name)):
        changes |= (_of_pose if rotation_axes(action, group) else _of_joints)(episode, action, group)
    if not changes:
        sentence = f"`delta_actions` pairs by name, and no state is named like its action's {action.names[0]}."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    values = [changes.get(name, column) for name, column in zip(action.names, action.values.T, strict=True)]
    names = tuple(marked(name, DELTA) if name in changes else name for name in action.names)
    return replace(action, values=np.column_stack(values), names=names, is_relative=True)


def _of_joints(episode: Episode, action: Vectors, group: str) -> dict[str, Floats]:
    joints, names = preferred(episode.states, "joints"), names_of(action, group)
    if set(names) != set(names_of(joints, group)):  # RBY1's torso_0 may be a height, and is a joint in the state.
        return {}
    return dict(zip(names, (columns_of(action, names) - columns_of(joints, names)).T, strict=True))


def _of_pose(episode: Episode, action: Vectors, group: str) -> dict[str, Floats]:
    """Both in the base's frame: the target is the hand, moved by the one and turned by the other."""
    hands = preferred(episode.states, "end_effector")
    hand = f"{group.removesuffix('arm')}tcp" if group.endswith("arm") else group
    place, hand_place = ([f"{each}_{axis}" for axis in "xyz"] for each in (group, hand))
    if not (rotation_axes(hands, hand) and {*hand_place} <= {*hands.names} and {*place} <= {*action.names}):
        sentence = f"the pose of {hand} is not recorded, so {group} has no deltas. Use `action: ee_twist`, or joints."
        raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
    axes = rotation_axes(action, group)
    turns = as_axes(matrices_of(action, group) @ matrices_of(hands, hand).transpose(0, 2, 1), axes)
    values = np.hstack([columns_of(action, place) - columns_of(hands, hand_place), turns])
    return dict(zip([*place, *(f"{group}_{axis}" for axis in axes)], values.T, strict=True))
