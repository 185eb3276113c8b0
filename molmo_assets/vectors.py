"""Rows by move group, as flat vectors with named dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.episode import Episode, Floats, Row, acted_from
from molmo_assets.errors import BadEpisode, Reason
from molmo_assets.geometry import without_sign_jumps
from molmo_assets.robots import in_vector_order, is_arm, is_gripper

RELATIVE_KEYS = {"joint_pos_rel", "ee_twist"}
_POSE_AXES = ("x", "y", "z", "qw", "qx", "qy", "qz")
AXES = {"ee_pose": _POSE_AXES, "ee_twist": ("vx", "vy", "vz", "wx", "wy", "wz")}
_END_FLAG = "done"  # A policy's own signal, which it logs beside the move groups.
_LARGEST = float(np.finfo(np.float32).max)
_WORKING_RANGE = 0.02
"""Radians or metres. A group that only holds its place wanders by far less."""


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
    warnings: tuple[str, ...] = ()
    """About motion that these numbers do not show."""


def fits_float32(values: NDArray[Any]) -> bool:
    """Exports hold float32, in which a larger number would be infinite."""
    return bool((np.abs(values) <= _LARGEST).all())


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
        if not fits_float32(values):
            raise BadEpisode(Reason.NOT_FINITE, f"{label}: '{group}' holds a value that is not finite.")
        if values.size or keep_empty:
            groups[group] = GroupValues(np.array(present), values.reshape(len(present), values[0].size))
    return groups


def joint_positions(episode: Episode) -> dict[str, Floats]:
    """(T, width) by move group. A state is a measurement, so one that is missing is never made up."""
    groups = by_group(episode.qpos, "obs/agent/qpos")
    for name, found in groups.items():
        if len(found.rows) < episode.steps:
            row = np.setdiff1d(np.arange(episode.steps), found.rows)[0]
            raise BadEpisode(Reason.STATE_MISSING, f"obs/agent/qpos row {row} has no '{name}'.")
    return {name: groups[name].values for name in in_vector_order(episode.robot, groups)}


def action_vectors(episode: Episode, key: str) -> Vectors:
    """(T - 2, D): row t is the action taken from frame t."""
    logged, length = _logged(episode, key), len(episode.actions(key))
    if not logged:
        raise BadEpisode(Reason.ACTIONS_MISSING, f"actions/{key} holds no numbers.")
    targets = _targets(episode) if key != "joint_pos" else {}
    warnings: tuple[str, ...] = ()
    if key in AXES:
        logged, warnings = _of_arms(episode, key, logged, targets)
    # No key but joint_pos has every command: the relative form lacks those of another width than their state,
    # the end effector forms lack the grippers', and a policy may name only the groups that it moves.
    borrowed = {
        name: found for name, found in targets.items() if name not in logged and (key not in AXES or is_gripper(name))
    }
    columns = {name: _with_held_target(found, length, _starts(episode, name)) for name, found in borrowed.items()}
    for name, found in logged.items():
        if key in RELATIVE_KEYS:
            columns[name] = _filled(found, np.zeros((length, found.values.shape[1])))
        elif key == "commanded_action" and len(found.rows) < length:
            columns[name] = _filled(found, _uncommanded(episode, name, found, targets.get(name)))
        elif key == "ee_pose":
            start = [row[name] for row in episode.stored_actions[key][:1] if name in row]
            columns[name] = _continuous(_with_held_target(found, length, start))
        else:
            columns[name] = _with_held_target(found, length, _starts(episode, name))
    present = np.bincount(np.concatenate([found.rows for found in (logged | borrowed).values()]), minlength=length)
    is_filled = (present < len(columns)) | (key == "commanded_action" and bool(borrowed))
    ordered = {name: columns[name] for name in in_vector_order(episode.robot, columns)}
    return replace(_flatten(ordered, AXES.get(key, ())), filled_rows=int(is_filled.sum()), warnings=warnings)


def state_vectors(episode: Episode, kind: str) -> Vectors:
    """(T - 2, D): the states that have an action, as `joints` or as `end_effector` poses and grippers."""
    joints = {name: acted_from(values) for name, values in joint_positions(episode).items()}
    if not joints:
        raise BadEpisode(Reason.STATE_MISSING, "obs/agent/qpos holds no numbers.")
    if kind == "joints":
        return _flatten(joints)
    poses = {name: acted_from(values) for name, values in episode.end_effectors.items()}
    if not poses or not all(map(fits_float32, poses.values())):
        raise BadEpisode(Reason.STATE_MISSING, "it has no finite end effector poses (obs/extra/tcp_pose).")
    warnings = tuple(
        f"state: end_effector lacks the hand of {arm}, which does the work in some episodes: the source records "
        f"only {', '.join(poses)}. Use `state: joints`."
        for arm, values in joints.items()
        if is_arm(arm) and f"{arm.removesuffix('arm')}tcp" not in poses and _moves(values)
    )
    grippers = {name: values for name, values in joints.items() if is_gripper(name)}
    vectors = _flatten({name: _continuous(values) for name, values in poses.items()} | grippers, _POSE_AXES)
    return replace(vectors, warnings=warnings)


def _logged(episode: Episode, key: str) -> dict[str, GroupValues]:
    groups = by_group(episode.actions(key), f"actions/{key}")
    groups.pop(_END_FLAG, None)
    return groups


def _targets(episode: Episode) -> dict[str, GroupValues]:
    return _logged(episode, "joint_pos") if "joint_pos" in episode.stored_actions else {}


def _of_arms(
    episode: Episode, key: str, logged: Mapping[str, GroupValues], targets: Mapping[str, GroupValues]
) -> tuple[dict[str, GroupValues], tuple[str, ...]]:
    """The simulator logs a pose for every move group, of which only the arms' are commands. Also gives warnings."""
    joints, arms = joint_positions(episode), {name: found for name, found in logged.items() if is_arm(name)}
    if not arms:
        raise BadEpisode(Reason.ACTIONS_MISSING, f"actions/{key} has no arm, only {', '.join(logged)}.")
    for name, values in joints.items():
        if is_gripper(name) and name not in targets:
            raise BadEpisode(Reason.ACTIONS_MISSING, f"actions/joint_pos has no command for its {name}.")
        if not is_gripper(name) and name in targets and (width := targets[name].values.shape[1]) != values.shape[1]:
            raise BadEpisode(
                Reason.ACTIONS_WRONG,
                f"its {name} has {values.shape[1]} joints but a command of {width}, from which the simulator worked "
                f"out a wrong actions/{key}. Use `action: joint_pos` or `joint_pos_rel`.",
            )
    drives = "base" in targets and _moves(targets["base"].values)
    warning = f"action: {key} is relative to the base, and lacks its motion in some episodes. `joint_pos` has that."
    return arms, (warning,) if drives else ()


def _moves(values: Floats) -> bool:
    return bool(np.ptp(values, axis=0).max() > _WORKING_RANGE)


def _continuous(poses: Floats) -> Floats:
    return np.hstack([poses[:, :3], without_sign_jumps(poses[:, 3:])]) if poses.shape[1] == len(_POSE_AXES) else poses


def _filled(found: GroupValues, otherwise: Floats) -> Floats:
    values = otherwise.copy()
    values[found.rows] = found.values
    return values


def _uncommanded(episode: Episode, group: str, found: GroupValues, target: GroupValues | None) -> Floats:
    """A group that the policy leaves out is held where it is, which is not where it was last sent."""
    length, width = episode.steps - 2, found.values.shape[1]
    values = _with_held_target(found, length, _starts(episode, group))
    if (measured := joint_positions(episode).get(group)) is not None and measured.shape[1] == width:
        values = acted_from(measured)
    return values if target is None or target.values.shape[1] != width else _filled(target, values)


def _starts(episode: Episode, group: str) -> list[Any]:
    """Where a group stood before its first command, from the best source to the least."""
    # Row 0 of an action log is no action, but holds the targets that the controllers began with.
    logs = episode.stored_actions.get("joint_pos", [{}]), episode.qpos
    return [log[0][group] for log in logs if group in log[0]]


def _with_held_target(found: GroupValues, length: int, starts: Sequence[Any]) -> Floats:
    """A group without a target keeps its last, or else stays where it started."""
    latest = np.searchsorted(found.rows, np.arange(length), side="right") - 1
    values: Floats = found.values[np.maximum(latest, 0)]
    if latest[0] < 0:
        values[latest < 0] = next((start for start in starts if np.size(start) == values.shape[1]), values[0])
    return values


def _flatten(columns: Mapping[str, Floats], axes: tuple[str, ...] = ()) -> Vectors:
    names = [
        f"{group}_{axis}"
        for group, values in columns.items()
        for axis in (axes if len(axes) == values.shape[1] else range(values.shape[1]))
    ]
    return Vectors(np.hstack(list(columns.values())), tuple(names), tuple(columns))
