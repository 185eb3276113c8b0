"""Rows by move group, as flat vectors with named dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.episode import Episode, Floats, Row, acted_from
from molmo_assets.errors import BadEpisode, Reason
from molmo_assets.robots import in_vector_order, is_gripper

RELATIVE_KEYS = {"joint_pos_rel", "ee_twist"}
_POSE_AXES = ("x", "y", "z", "qw", "qx", "qy", "qz")
AXES = {"ee_pose": _POSE_AXES, "ee_twist": ("vx", "vy", "vz", "wx", "wy", "wz")}
_END_FLAG = "done"  # A policy's own signal, which it logs beside the move groups.
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class GroupValues:
    rows: NDArray[np.intp]
    """Which rows have this group."""
    values: Floats
    """(len(rows), width)"""


@dataclass(frozen=True)
class Vectors:
    values: Floats
    names: tuple[str, ...]
    groups: tuple[str, ...]
    filled_rows: int = 0
    """How many rows lacked a move group."""


def by_group(rows: Sequence[Row], label: str, *, keep_empty: bool = False) -> dict[str, GroupValues]:
    """The numbers of each move group that has any. Rejects rows that are ragged or not finite."""
    groups = {}
    for group in sorted(set().union(*rows)):
        present = [index for index, row in enumerate(rows) if group in row]
        if all(isinstance(rows[index][group], str | dict) for index in present):
            continue  # A note that was logged beside the move groups.
        try:
            values = np.array([rows[index][group] for index in present], dtype=np.float64)
        except (TypeError, ValueError, OverflowError):
            raise BadEpisode(
                Reason.ROW_UNREADABLE, f"{label}: '{group}' is not a list of as many numbers in every row."
            ) from None
        if not (np.abs(values) <= _LARGEST).all():
            raise BadEpisode(Reason.NOT_FINITE, f"{label}: '{group}' holds a value that is not finite.")
        if values.size or keep_empty:
            groups[group] = GroupValues(np.array(present), values.reshape(len(present), values[0].size))
    return groups


def action_vectors(episode: Episode, key: str) -> Vectors:
    """(T - 2, D): row t is the action taken from frame t."""
    rows = episode.actions(key)
    groups = by_group(rows, f"actions/{key}")
    groups.pop(_END_FLAG, None)
    borrowed = {}
    if key == "joint_pos_rel" and "joint_pos" in episode.stored_actions:
        # Grippers have no relative form, and an action without them cannot grasp.
        absolute = by_group(episode.actions("joint_pos"), "actions/joint_pos")
        borrowed = {name: found for name, found in absolute.items() if is_gripper(name) and name not in groups}
    if not groups:
        raise BadEpisode(Reason.ACTIONS_MISSING, f"actions/{key} holds no numbers.")

    columns, filled = {}, np.zeros(len(rows), dtype=bool)
    for name, found in (groups | borrowed).items():
        filled |= ~np.isin(np.arange(len(rows)), found.rows)
        if key in RELATIVE_KEYS and name not in borrowed:
            columns[name] = _with_no_motion(found, len(rows))
        else:
            columns[name] = _with_held_target(found, len(rows), _starts(episode, key, name))
    ordered = {name: columns[name] for name in in_vector_order(episode.robot, columns)}
    return _flatten(ordered, AXES.get(key, ()), int(filled.sum()))


def state_vectors(episode: Episode, kind: str) -> Vectors:
    """(T - 2, D): the states that have an action, as `joints` or as `end_effector` poses and grippers."""
    groups = by_group(episode.qpos, "obs/agent/qpos")
    joints = {
        name: acted_from(_with_held_target(groups[name], episode.steps, []))
        for name in in_vector_order(episode.robot, groups)
    }
    if not joints:
        raise BadEpisode(Reason.STATE_MISSING, "obs/agent/qpos holds no numbers.")
    if kind == "joints":
        return _flatten(joints)
    poses = {name: acted_from(values) for name, values in episode.end_effectors.items()}
    if not poses or not all(np.isfinite(values).all() for values in poses.values()):
        raise BadEpisode(Reason.STATE_MISSING, "it has no finite end effector poses (obs/extra/tcp_pose).")
    return _flatten(poses | {name: values for name, values in joints.items() if is_gripper(name)}, _POSE_AXES)


def _with_no_motion(found: GroupValues, length: int) -> Floats:
    values = np.zeros((length, found.values.shape[1]))
    values[found.rows] = found.values
    return values


def _starts(episode: Episode, key: str, group: str) -> list[Any]:
    """Where a group stood before its first command, from the best source to the least."""
    # Row 0 of an action log is no action, but holds the targets that the controllers began with.
    stored = episode.stored_actions
    logs = [stored[key]] if key == "ee_pose" else [stored.get("joint_pos", [{}]), episode.qpos]
    return [log[0][group] for log in logs if group in log[0]]


def _with_held_target(found: GroupValues, length: int, starts: Sequence[Any]) -> Floats:
    """A group without a command stays where it is: at its last target, or else where it started."""
    latest = np.searchsorted(found.rows, np.arange(length), side="right") - 1
    values: Floats = found.values[np.maximum(latest, 0)]
    if latest[0] < 0:
        values[latest < 0] = next((start for start in starts if np.size(start) == values.shape[1]), values[0])
    return values


def _flatten(columns: Mapping[str, Floats], axes: tuple[str, ...] = (), filled_rows: int = 0) -> Vectors:
    names = [
        f"{group}_{axis}"
        for group, values in columns.items()
        for axis in (axes if len(axes) == values.shape[1] else range(values.shape[1]))
    ]
    return Vectors(np.hstack(list(columns.values())), tuple(names), tuple(columns), filled_rows)
