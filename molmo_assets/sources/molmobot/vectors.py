"""A log's rows by move group, as flat vectors with named dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.geometry import without_sign_jumps
from molmo_assets.core.robots import in_vector_order, is_arm, is_gripper
from molmo_assets.core.vectors import AXES, POSE_AXES, RELATIVE_KEYS, Floats, LazyVectors, Vectors, fits_float32
from molmo_assets.sources.molmobot.log import GroupRow, Log, acted_from, action_count

_END_FLAG = "done"  # A policy's own signal, which it logs beside the move groups.
_WORKING_RANGE = 0.02
"""Radians or metres. A group that only holds its place wanders by far less."""


@dataclass(frozen=True)
class GroupValues:
    rows: NDArray[np.intp]
    """Which rows have this group."""
    values: Floats
    """(len(rows), width)"""


def by_group(rows: Sequence[GroupRow], label: str, *, keep_empty: bool = False) -> dict[str, GroupValues]:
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


def joint_positions(log: Log) -> dict[str, Floats]:
    """(T, width) by move group. A state is a measurement, so one that is missing is never made up."""
    groups = by_group(log.qpos, "obs/agent/qpos")
    for name, found in groups.items():
        if len(found.rows) < log.steps:
            row = np.setdiff1d(np.arange(log.steps), found.rows)[0]
            raise BadEpisode(Reason.STATE_MISSING, f"obs/agent/qpos row {row} has no '{name}'.")
    return {name: groups[name].values for name in in_vector_order(log.robot, groups)}


def action_vectors(log: Log, key: str) -> Vectors:
    """(T - 2, D): row t is the action taken from frame t."""
    logged, length = _logged(log, key), len(log.actions(key))
    if not logged:
        raise BadEpisode(Reason.ACTIONS_MISSING, f"actions/{key} holds no numbers.")
    targets = _targets(log) if key != "joint_pos" else {}
    warnings: tuple[str, ...] = ()
    if key in AXES:
        logged, warnings = _of_arms(log, key, logged, targets)
    # No key but joint_pos has every command: the relative form lacks those of another width than their state,
    # the end effector forms lack the grippers', and a policy may name only the groups that it moves.
    borrowed = {
        name: found for name, found in targets.items() if name not in logged and (key not in AXES or is_gripper(name))
    }
    columns = {name: _with_held_target(found, length, _starts(log, name)) for name, found in borrowed.items()}
    for name, found in logged.items():
        if key in RELATIVE_KEYS:
            columns[name] = _filled(found, np.zeros((length, found.values.shape[1])))
        elif key == "commanded_action" and len(found.rows) < length:
            columns[name] = _filled(found, _uncommanded(log, name, found, targets.get(name)))
        elif key == "ee_pose":
            start = [row[name] for row in log.stored_actions[key][:1] if name in row]
            columns[name] = _continuous(_with_held_target(found, length, start))
        else:
            columns[name] = _with_held_target(found, length, _starts(log, name))
    present = np.bincount(np.concatenate([found.rows for found in (logged | borrowed).values()]), minlength=length)
    is_filled = (present < len(columns)) | (key == "commanded_action" and bool(borrowed))
    ordered = {name: columns[name] for name in in_vector_order(log.robot, columns)}
    vectors = _flatten(ordered, AXES.get(key, ()))
    return replace(vectors, is_relative=key in RELATIVE_KEYS, filled_rows=int(is_filled.sum()), warnings=warnings)


def state_vectors(log: Log, kind: str) -> Vectors:
    """(T - 2, D): the states that have an action, as `joints` or as `end_effector` poses and grippers."""
    joints = {name: acted_from(values) for name, values in joint_positions(log).items()}
    if not joints:
        raise BadEpisode(Reason.STATE_MISSING, "obs/agent/qpos holds no numbers.")
    if kind == "joints":
        return _flatten(joints)
    poses = {name: acted_from(values) for name, values in log.end_effectors.items()}
    if not poses or not all(map(fits_float32, poses.values())):
        raise BadEpisode(Reason.STATE_MISSING, "it has no finite end effector poses (obs/extra/tcp_pose).")
    warnings = tuple(
        f"state: end_effector lacks the hand of {arm}, which does the work in some episodes: the source records "
        f"only {', '.join(poses)}. Use `state: joints`."
        for arm, values in joints.items()
        if is_arm(arm) and f"{arm.removesuffix('arm')}tcp" not in poses and _moves(values)
    )
    grippers = {name: values for name, values in joints.items() if is_gripper(name)}
    vectors = _flatten({name: _continuous(values) for name, values in poses.items()} | grippers, POSE_AXES)
    return replace(vectors, warnings=warnings)


def _logged(log: Log, key: str) -> dict[str, GroupValues]:
    groups = by_group(log.actions(key), f"actions/{key}")
    groups.pop(_END_FLAG, None)
    return groups


def _targets(log: Log) -> dict[str, GroupValues]:
    return _logged(log, "joint_pos") if "joint_pos" in log.stored_actions else {}


def _of_arms(
    log: Log, key: str, logged: Mapping[str, GroupValues], targets: Mapping[str, GroupValues]
) -> tuple[dict[str, GroupValues], tuple[str, ...]]:
    """The simulator logs a pose for every move group, of which only the arms' are commands. Also gives warnings."""
    joints, arms = joint_positions(log), {name: found for name, found in logged.items() if is_arm(name)}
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
    return np.hstack([poses[:, :3], without_sign_jumps(poses[:, 3:])]) if poses.shape[1] == len(POSE_AXES) else poses


def _filled(found: GroupValues, otherwise: Floats) -> Floats:
    values = otherwise.copy()
    values[found.rows] = found.values
    return values


def _uncommanded(log: Log, group: str, found: GroupValues, target: GroupValues | None) -> Floats:
    """A group that the policy leaves out is held where it is, which is not where it was last sent."""
    length, width = log.steps - 2, found.values.shape[1]
    values = _with_held_target(found, length, _starts(log, group))
    if (measured := joint_positions(log).get(group)) is not None and measured.shape[1] == width:
        values = acted_from(measured)
    return values if target is None or target.values.shape[1] != width else _filled(target, values)


def _starts(log: Log, group: str) -> list[Any]:
    """Where a group stood before its first command, from the best source to the least."""
    # Row 0 of an action log is no action, but holds the targets that the controllers began with.
    sources = log.stored_actions.get("joint_pos", [{}]), log.qpos
    return [rows[0][group] for rows in sources if group in rows[0]]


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
    return Vectors(np.hstack(list(columns.values())), tuple(names))


def episode_of(log: Log) -> Episode:
    steps = action_count(log.steps)
    return Episode(
        ref=log.ref,
        frames=range(steps),
        last_frames=range(steps, log.steps),
        cameras=log.cameras,
        states=LazyVectors({kind: partial(state_vectors, log, kind) for kind in ("joints", "end_effector")}),
        actions=LazyVectors({key: partial(action_vectors, log, key) for key in log.stored_actions}),
        robot=log.robot,
        scene=log.scene,
        success=log.success,
        phases=log.phases,
        retries=log.retries,
        base_poses=None if log.base_poses is None else _continuous(log.base_poses),
    )
