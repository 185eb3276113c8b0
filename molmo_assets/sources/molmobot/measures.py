"""Numbers that tell a good episode from a merely valid one. They need the h5 file alone."""

import hashlib

import numpy as np

from molmo_assets.core.robots import is_gripper
from molmo_assets.core.vectors import fits_float32
from molmo_assets.sources.molmobot.log import Log
from molmo_assets.sources.molmobot.vectors import by_group
from molmo_assets.validation.verdicts import Measures

STILL = 1e-3
"""Radians or metres in a step."""


def measure(log: Log) -> Measures:
    """The episode's rows must have passed their checks."""
    joints = by_group(log.qpos, "obs/agent/qpos")
    moves, jumps = np.zeros(log.steps), [0.0]
    for name, group in joints.items():
        change = np.abs(np.diff(group.values, axis=0)).max(axis=1)
        np.maximum.at(moves, group.rows[1:], change)
        jumps += [] if is_gripper(name) else [float(change.max(initial=0))]
    poses = log.end_effectors.values() if all(map(fits_float32, log.end_effectors.values())) else ()
    paths = [np.linalg.norm(np.diff(pose[:, :3], axis=0), axis=1).sum() for pose in poses]

    key = "joint_pos" if "joint_pos" in log.stored_actions else min(log.stored_actions)
    digest = hashlib.sha256()
    for name, group in (*joints.items(), *by_group(log.actions(key), f"actions/{key}").items()):
        digest.update(f"{name}{group.values.shape}".encode() + group.values.astype("<f8").tobytes())
    return Measures(
        idle_share=float(np.mean(moves[1:] < STILL)) if joints else None,
        max_joint_jump=max(jumps) if joints else None,
        path_length=float(sum(paths)) if paths else None,
        content_hash=digest.hexdigest()[:32],
    )
